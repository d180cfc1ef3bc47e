"""The reference against attention written out in float64 on the unquantised keys and values."""

from dataclasses import replace

import pytest
import torch

from fp4_backend.cache.reference import pages
from tests.steps import Sequences, assert_rows_close


def plain_attention(query, keys, values, window=None, soft_cap=None, sinks=None, alibi_slopes=None):
    group = query.shape[1] // keys.shape[1]
    keys, values = (x.double().repeat_interleave(group, 1) for x in (keys, values))
    outputs, log_sums = [], []
    for stop, row in enumerate(query.double(), len(keys) - len(query) + 1):
        seen = slice(max(0, stop - window) if window else 0, stop)
        scores = (keys[seen] * row).sum(-1) / query.shape[-1] ** 0.5
        weights = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).exp()
        if alibi_slopes is not None:
            weights *= (-torch.arange(len(scores)).flip(0)[:, None] * alibi_slopes).exp()
        total = weights.sum(0) + (0 if sinks is None else sinks.exp())
        outputs.append((weights[..., None] * values[seen]).sum(0) / total[:, None])
        log_sums.append(total.log())
    return torch.stack(outputs), torch.stack(log_sums).float()


@pytest.mark.parametrize(
    "scoring",
    [
        {},
        {"window": 20},
        {"soft_cap": 2.0},
        {"sinks": torch.tensor([3.0, 0, -1, 1])},
        {"alibi_slopes": torch.tensor([0.5, 0.1, 0.01, 0]), "soft_cap": 2.0},
    ],
)
def test_a_fresh_prompt_is_exact(scoring):
    step = Sequences([300], dtype=torch.float16).step([300])
    out, lse = step.attend(**scoring)
    expected, expected_lse = plain_attention(step.query, step.key, step.value, **scoring)
    assert_rows_close(out, expected, 1e-3)
    torch.testing.assert_close(lse, expected_lse, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("prefix", "queries", "tolerance"), [(200, 1, 0.2), (200, 9, 0.2), (31, 1, 0.02)])
def test_queries_behind_a_prefix_align_with_the_last_keys(prefix, queries, tolerance):
    sequences = Sequences([prefix + queries], plain=True)
    sequences.step([prefix])
    step = sequences.step([queries])
    keys, values = sequences.keys[0, : prefix + queries], sequences.values[0, : prefix + queries]
    assert_rows_close(step.attend()[0], plain_attention(step.query, keys, values)[0], tolerance)


def test_smoothing_undoes_stretched_channels_exactly():
    def attend(stretch, smoothing):
        torch.manual_seed(0)
        sequences = Sequences([200])
        sequences.cache = replace(sequences.cache, smoothing=smoothing)
        sequences.keys *= stretch
        sequences.step([190])
        step = sequences.step([10])
        step.query /= stretch.repeat_interleave(2, 0)
        return step.attend()[0]

    stretch = 8.0 ** torch.randint(0, 2, (2, 64))
    expected = attend(torch.ones(2, 64), None)
    assert torch.equal(attend(stretch, stretch), expected)
    assert (attend(stretch, None) - expected).norm() > 0.15 * expected.norm()


@pytest.mark.parametrize("ring_tokens", [32, 64])
def test_exactly_the_latest_tokens_read_finer(ring_tokens):
    sequences = Sequences([150], ring_tokens=ring_tokens)
    slots = torch.cat([sequences.step([queries]).batch.slots for queries in (100, *[1] * 50)])
    _, values = pages.read(sequences.cache, slots, recent=torch.ones(150, dtype=torch.bool))
    expected = sequences.values[0, :150].float()
    error = (values - expected).flatten(1).norm(dim=1) / expected.flatten(1).norm(dim=1)
    assert (error < 0.02).tolist() == [False] * (150 - ring_tokens) + [True] * ring_tokens


def test_pages_do_not_depend_on_how_the_tokens_were_chunked():
    whole = Sequences([200])
    whole.step([200])
    torch.manual_seed(0)
    chunked = Sequences([200])
    for queries in 1, 62, 1, 1, 70, 65:
        chunked.step([queries])
    assert torch.equal(whole.cache.pages, chunked.cache.pages)


def test_drafts_rejected_across_a_page_edge_leave_no_trace():
    straight = Sequences([70])
    straight.step([69])
    expected = straight.step([1])

    torch.manual_seed(0)
    drafted = Sequences([70])
    drafted.step([62])
    accepted = drafted.keys, drafted.values
    drafted.keys, drafted.values = torch.randn(2, *drafted.keys.shape).bfloat16()
    drafted.step([5])
    drafted.lens, (drafted.keys, drafted.values) = [62], accepted
    drafted.step([7])
    step = drafted.step([1])
    step.query = expected.query
    assert torch.equal(step.attend()[0], expected.attend()[0])
