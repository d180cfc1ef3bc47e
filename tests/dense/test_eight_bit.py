"""The prefill in 8 bits: its kernels against its reference, and that against exact attention."""

from dataclasses import replace

import pytest
import torch

from fp4_backend import AttentionLayer, PagedBatch, StepPlanner, paged_append, paged_attention, plan_prefill, plan_ring
from fp4_backend.common.scoring import Scoring
from fp4_backend.common.tuning import tuning_table
from fp4_backend.dense import reference as exact
from fp4_backend.dense import routing
from fp4_backend.dense.prefill import ops, rounds
from fp4_backend.dense.prefill.distant import reference
from fp4_backend.dense.prefill.plan import prefill_settings
from tests.mock_gpu import mock_gpu
from tests.poison import poisoned_partials, poisoned_scales, poisoned_workspace
from tests.steps import DEVICE, KERNELS, Sequences, assert_rows_close, moved, step_after_prefix

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),
    pytest.mark.skipif(DEVICE == "cuda" and torch.cuda.get_device_capability() != (9, 0), reason="needs Hopper"),
]
ONE_HEAD = {"heads": 2, "kv_heads": 1, "head_size": 128}


@pytest.fixture
def small(monkeypatch):
    """Short prompts then take 8 bits, with cut tasks and several rounds."""
    few = {"workers": 5, "round_bytes": 1 << 19}
    for module in ops, routing:
        monkeypatch.setattr(module, "prefill_settings", lambda *given: replace(prefill_settings(*given), **few))
    monkeypatch.setitem(tuning_table()["wide"], "most_unpackings", 0)
    monkeypatch.setitem(tuning_table()["prefill"], "eight_bit_keys", 0)
    monkeypatch.setattr(rounds, "allocate_workspace", poisoned_workspace)
    monkeypatch.setattr(rounds, "allocate_partials", poisoned_partials)
    monkeypatch.setattr(rounds, "allocate_scales", poisoned_scales)


def attend(step, kernels, planned_lens=None, **scoring):
    """The output, the log-sum-exp and the plan."""
    query, key, value, cache, batch = (moved(x, DEVICE) for x in vars(step).values())
    if planned_lens:
        batch = replace(batch, host_lengths=batch.host_lengths._replace(kv_lens=torch.tensor(planned_lens).numpy()))
    plan = plan_prefill(batch, query.shape[1], cache.kv_heads, 128, bits=8, kernels=kernels)
    assert plan.prefill.shape.settings.bits == 8
    out, lse = torch.full_like(query, torch.nan), torch.full(query.shape[:2], torch.nan, device=DEVICE)
    given = {name: moved(value, DEVICE) for name, value in scoring.items()}
    paged_attention(
        query, cache, batch, key=key, value=value, out=out, lse=lse, prefill_plan=plan, kernels=kernels, **given
    )
    return out.cpu().float(), lse.cpu(), plan.prefill


def modelled(step, scale=128**-0.5, sinks=None):
    offsets, results = step.batch.query_offsets.tolist(), []
    for request, kv_len in enumerate(step.batch.kv_lens.tolist()):
        tokens, pages = slice(*offsets[request : request + 2]), step.batch.page_table[request]
        rows = exact.read_request((step.key, step.value), step.cache, pages, tokens, kv_len)
        stored, scoring = exact.read_request(None, step.cache, pages, tokens, kv_len), Scoring(scale, sinks=sinks)
        results.append(reference.attend(step.query[tokens], *rows, step.cache.smoothing, scoring, stored))
    return map(torch.cat, zip(*results, strict=True))


def error(found, expected):
    return ((found - expected).norm() / expected.norm()).item()


def check(step, kernels, planned_lens=None, **scoring):
    """Some codes round the other way, but the kernel is much nearer to the model than that is to exact attention."""
    out, lse, plan = attend(step, kernels, planned_lens, **scoring)
    expected, expected_lse = modelled(step, **scoring)
    assert_rows_close(out, expected, 0.1)  # one step of a heavy key's weight, or of its value
    rounding = 3e-3 if step.query.dtype == torch.bfloat16 else 5e-4  # to 16 bits, which the model leaves out
    assert error(out, expected) < 0.5 * error(expected, step.attend(**scoring)[0]) + rounding
    torch.testing.assert_close(lse, expected_lse, atol=2e-2, rtol=0)
    return plan


@pytest.mark.parametrize("kernels", KERNELS)
def test_cut_tasks_over_several_rounds(small, kernels):
    step = step_after_prefix([20, 70], [2100, 100], head_size=128, dtype=torch.float16)
    plan = check(step, kernels, sinks=torch.tensor([5.0, -2, 1, -torch.inf]), scale=0.1)
    assert plan.layout.rounds > 1
    assert plan.cut_tasks[..., -1].max() > 1


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("prefix", "new"), [(0, 480), (70, 330), (200, 160), (287, 70), (543, 130)])
def test_a_chunk_may_start_anywhere_in_a_tile(small, kernels, prefix, new):
    check(step_after_prefix([new], [prefix + new], **ONE_HEAD, dtype=torch.float16, plain=prefix == 200), kernels)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("planes", ["keys", "both"])
def test_residual_planes_count(small, kernels, planes):
    check(step_after_prefix([20], [440], **ONE_HEAD, dtype=torch.float16, residual_planes=planes), kernels)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_cached_tokens_of_any_size_around_a_large_centre(small, kernels, size):
    sequences = Sequences([440], **ONE_HEAD)
    sequences.keys = (sequences.keys + 20 * torch.randn(128).bfloat16()) * size
    sequences.values *= 2 ** torch.randn(448, 1, 1).mul(2) / size
    sequences.step([420])
    step = sequences.step([20])
    step.query /= size
    assert_rows_close(attend(step, kernels)[0], next(modelled(step)), 0.1)


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_short_request_keeps_16_bits_beside_one_that_takes_8(small, monkeypatch, kernels):
    """It was planned for a length that takes them."""
    monkeypatch.setitem(tuning_table()["prefill"], "eight_bit_keys", 1210)
    step = step_after_prefix([20, 20], [1209, 1210], **ONE_HEAD, dtype=torch.float16)
    out, _, plan = attend(step, kernels, planned_lens=[1300, 1210])
    assert plan.cut_tasks[..., -1].max() > 1
    assert_rows_close(out[:20], step.attend()[0][:20], 6e-3)
    assert error(out[20:], next(modelled(step))[20:]) < 0.5 * error(out[20:], step.attend()[0][20:])


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_plan_serves_shorter_lengths_and_gives_nan_for_longer_ones(small, kernels):
    step = step_after_prefix([20, 30], [700, 450], **ONE_HEAD)
    check(step, kernels, planned_lens=[2500, 451])
    out = attend(step, kernels, planned_lens=[300, 450])[0]
    assert out[:20].isnan().all()
    assert_rows_close(out[20:], next(modelled(step))[20:], 5e-2)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("lead", [20, 1e6])
def test_a_distant_key_that_outweighs_all_others(small, kernels, lead):
    """By `lead` nats, for every other query."""
    sequences = Sequences([600], **ONE_HEAD)
    sequences.keys[..., 0] = 0
    sequences.keys[0, 140, :, 0] = 128**0.5
    sequences.step([580])
    step = sequences.step([20])
    step.query[::2, :, 0] = lead
    assert_rows_close(attend(step, kernels)[0], next(modelled(step)), 5e-2)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("position", [pytest.param(100, marks=pytest.mark.gpu), 200])
def test_a_broken_token_reaches_only_the_queries_that_see_it(small, kernels, position):
    """It is among the keys that give the centre, or in a distant tile: first in the chunk, and then in the cache."""

    def run(broken):
        torch.manual_seed(0)
        sequences, outputs = Sequences([360, 360], heads=1, kv_heads=1, head_size=128), []
        sequences.values[0, position, 0, 5] = torch.inf if broken else 0
        for query_lens in [340, 0], [20, 340]:
            step = sequences.prepare(query_lens)
            plan_ring(step.cache.ring, step.batch)
            paged_append(step.key, step.value, step.cache, step.batch, quarantine=True)
            outputs.append(attend(step, kernels)[0])
        return torch.cat(outputs)

    expected, found = run(broken=False), run(broken=True)
    assert not found[position:360].isfinite().all(2).any()
    assert torch.equal(found[:position], expected[:position])
    assert torch.equal(found[360:], expected[360:])


@pytest.mark.gpu
def test_a_tiles_scale_covers_its_largest_key_wherever_that_lies(small):
    """One that overflowed would add to the error, which the model's rounding otherwise explains."""
    step = step_after_prefix([64], [16384], **ONE_HEAD, dtype=torch.float16)
    expected = step.attend()[0]
    assert error(attend(step, "auto")[0], expected) < 1.02 * error(next(modelled(step)), expected)


@pytest.mark.parametrize("length", [1 << 11, 1 << 17])
def test_the_error_does_not_grow_with_length_beside_a_sink(length):
    """The sink has most of the weight, and E4M3 weights that were relative to it would all be zero."""
    query, (keys, values) = torch.randn(4, 1, 128).bfloat16(), torch.randn(2, length, 1, 128)
    query[..., 0], keys[..., 0], values[0] = 128**0.5, 0, 0
    keys[0, 0, 0] = torch.tensor(8.0 * length).log()
    scoring, rotated = Scoring(128**-0.5), exact.rotate_keys(keys, None)
    out, lse = reference.attend(query, rotated, values, None, scoring)
    expected, expected_lse = exact.attend(query.float(), keys, values, scoring)
    assert error(out, expected) < 0.05
    torch.testing.assert_close(lse, expected_lse, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("length", "layer", "bits"),
    [
        (8192, {}, 8),
        (512, {}, 16),
        (8192, {"window": 4096}, 16),
        (8192, {"exact_chunks": False}, 16),
        (8192, {"head_size": 64}, 16),
    ],
)
def test_which_steps_take_eight_bits(length, layer, bits):
    batch = PagedBatch.from_lengths([64], [length], torch.zeros(1, 128, dtype=torch.int32, device=DEVICE))
    layer = {"heads": 32, "kv_heads": 1, "head_size": 128} | layer
    assert plan_prefill(batch, **layer, bits=8, kernels="triton").prefill.shape.settings.bits == bits


@pytest.mark.parametrize(
    ("options", "scoring", "bits"),
    [({}, {}, 8), ({"preset": "accurate"}, {}, 16), ({}, {"soft_cap": 30.0}, 16)],
)
def test_the_option_reaches_a_layer_and_its_replays(options, scoring, bits):
    batch = PagedBatch.from_lengths([8192], [8192], torch.arange(128, dtype=torch.int32)[None])
    with mock_gpu() as launches:
        layers = [AttentionLayer(2, 1, 128, max_requests=1, options=options, **scoring) for _ in range(2)]
        planner = StepPlanner(layers)
        step = planner.plan(batch)
        for layer in layers:
            rows = (torch.empty(8192, heads, 128, dtype=torch.bfloat16) for heads in (2, 1, 1))
            layer(*rows, layer.allocate_cache(128, planner.ring), step)
    assert [name for name, *_ in launches].count("pack_segments_kernel") == (2 if bits == 8 else 0)
    assert [recording.is_whole for recording in step.replays.recordings.values()] == [True]


@pytest.mark.parametrize(("bits", "cached"), [(8, 62 << 10), (16, 32 << 10)])
def test_a_graph_holds_twice_the_prefix(bits, cached):
    options = {"kernels": "triton", "prefill_bits": bits}
    planner = StepPlanner([AttentionLayer(32, 8, 128, max_requests=1, device=DEVICE, options=options)])
    assert planner.fits_graph([512], [cached + 512])
    assert not planner.fits_graph([512], [cached + 2048])


def test_a_soft_cap_is_refused(small):
    with pytest.raises(ValueError, match="plan it with bits=16"):
        attend(step_after_prefix([20], [20], **ONE_HEAD), "triton", soft_cap=30.0)


@pytest.mark.gpu
@pytest.mark.parametrize("group", [1, 4, 7])
def test_a_full_gpu_gives_the_same_answer_every_time(group, monkeypatch):
    monkeypatch.setitem(tuning_table()["prefill"], "eight_bit_keys", 0)
    step = step_after_prefix([1000, 1100], [9000, 1100], heads=2 * group, head_size=128)
    check(step, "auto")
    first = attend(step, "auto")[0]
    assert all(torch.equal(attend(step, "auto")[0], first) for _ in range(5))
