"""Decodes and drafts on the tuned kernels, against the reference."""

from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend import PagedBatch, paged_attention, plan_decode
from tests.poison import poisoned_partials, poisoned_scratch
from tests.steps import Sequences, assert_rows_close, moved, step_after_prefix

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True, scope="module")
def poisoned_workspaces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fp4_backend.dense.wide.ops.allocate_scratch", poisoned_scratch)
        patch.setattr("fp4_backend.dense.decode.kernel.allocate_partials", poisoned_partials)
        yield


@pytest.mark.parametrize(
    ("group", "head_size"),
    [
        (1, 128),
        (3, 64),
        (7, 128),
        (9, 64),
        (16, 128),
        (2, 256),
        (5, 256),
        *product((4, 16), ((192, 128), (128, 64))),
        (8, (256, 128)),
    ],
)
def test_any_group_with_up_to_eight_queries(group, head_size):
    for query_lens in [1, 1, 1, 1], [2, 1, 0, 2], [8, 3, 1, 5]:
        step = step_after_prefix(query_lens, [1300, 66, 130, 5], heads=2 * group, head_size=head_size)
        step.check("auto")


@pytest.mark.parametrize("head_size", [64, 128, 256, (192, 128)])
def test_drafts_with_windows_sinks_and_soft_caps(head_size):
    scoring = {"sinks": torch.tensor([4.0, -2, 1, -torch.inf]), "soft_cap": 3.0, "scale": 0.3}
    for query_lens in [1, 1, 1], [8, 4, 1]:
        step = step_after_prefix(query_lens, [1500, 131, 9], head_size=head_size)
        for window in None, 2, 128:
            step.check("auto", window=window, **scoring)


@settings(max_examples=60)
@given(
    requests=st.lists(st.tuples(st.integers(0, 8), st.integers(0, 140) | st.integers(0, 1400)), min_size=1, max_size=5),
    window=st.none() | st.integers(1, 200),
    exact=st.booleans(),
    ring_tokens=st.sampled_from([32, 64]),
)
def test_any_batch_of_short_requests(requests, window, exact, ring_tokens):
    torch.manual_seed(0)
    requests = [*requests, (1, 5)]
    query_lens, kv_lens = [queries for queries, _ in requests], [sum(request) for request in requests]
    step = step_after_prefix(query_lens, kv_lens, heads=4, kv_heads=1, ring_tokens=ring_tokens)
    step.check("auto", window=window, exact=exact)


@pytest.mark.parametrize("growth", [-1, 0.02, 1])
def test_scores_that_keep_rising_or_falling(growth):
    """The softmax rescales only when it must, so try it never, now and then, and at every tile."""
    sequences = Sequences([2000] * 2, heads=8, kv_heads=8)
    direction = torch.randn(64)
    ramp = growth * torch.arange(sequences.keys.shape[1])[:, None, None] / 64
    sequences.keys = (sequences.keys + ramp * direction).bfloat16()
    sequences.step([2000, 2000])
    batch = PagedBatch.from_lengths([1] * 400, [2000] * 400, sequences.table[:1].expand(400, -1))  # long tasks
    query = (direction + 0.1 * torch.randn(400, 8, 64)).bfloat16()
    out = paged_attention(query.cuda(), moved(sequences.cache, "cuda"), moved(batch, "cuda"))
    few = PagedBatch.from_lengths([1] * 4, [2000] * 4, batch.page_table[:4])
    assert_rows_close(out[::100], paged_attention(query[::100], sequences.cache, few), 5e-2)


@pytest.mark.parametrize("queries", [1, 4])
def test_one_plan_serves_many_layers_of_a_skewed_batch_whatever_their_window(queries):
    sequences = Sequences([20000], heads=32, kv_heads=8, head_size=128)
    sequences.cache = moved(sequences.cache, "cuda")
    sequences.keys, sequences.values, sequences.table = (
        tensor.cuda() for tensor in (sequences.keys, sequences.values, sequences.table)
    )
    sequences.step([20000])
    lens = [20000, *torch.randint(queries, 900, (600,)).tolist(), 15000]
    batch = PagedBatch.from_lengths([queries] * len(lens), lens, sequences.table.expand(len(lens), -1))
    query = torch.randn(len(lens), queries, 32, 128).bfloat16()
    chosen = [0, 1, 300, 600, 601]
    few = PagedBatch.from_lengths([queries] * 5, [lens[request] for request in chosen], batch.page_table[:5].cpu())
    plan, on_cpu = plan_decode(batch, 32, 8, 128), moved(sequences.cache, "cpu")
    for window in None, 500:
        first, *others = (
            paged_attention(query.flatten(0, 1).cuda(), sequences.cache, batch, window=window, plan=plan)
            for _ in range(20)
        )
        assert all(torch.equal(first, other) for other in others)
        expected = paged_attention(query[chosen].flatten(0, 1), on_cpu, few, window=window)
        assert_rows_close(first.view_as(query)[chosen].flatten(0, 1), expected, 2e-2)


def test_a_plan_for_another_batch_is_refused():
    step = step_after_prefix([1, 1], [70, 70])
    batch, cache = moved(step.batch, "cuda"), moved(step.cache, "cuda")
    other = PagedBatch.from_lengths([1], [70], batch.page_table[:1])
    for plan in plan_decode(other, 4, 2, 64), plan_decode(batch, 8, 2, 64):
        with pytest.raises(ValueError, match="plan was made for another batch or other heads"):
            paged_attention(step.query.cuda(), cache, batch, plan=plan)


@pytest.mark.parametrize("queries", [1, 4])
def test_the_output_may_replace_the_query(queries):
    step = step_after_prefix([queries], [3000], heads=32)
    query, key, value, cache, batch = (moved(part, "cuda") for part in vars(step).values())
    paged_attention(query, cache, batch, key=key, value=value, out=query)
    assert_rows_close(query, step.attend()[0], 2e-2)


def test_padding_that_has_a_query_but_no_tokens_gives_zeros():
    step = step_after_prefix([1, 1], [70, 70])
    step.batch.kv_lens[1] = 0
    out, lse = step.attend("auto", "cuda")
    assert not out[1].any()
    assert lse[1].isneginf().all()
