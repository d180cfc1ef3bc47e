"""The prefill kernels on their plans and workspace, against the reference."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend import PagedBatch, paged_attention, plan_prefill
from fp4_backend.common.tuning import tuning_table
from fp4_backend.dense import routing
from fp4_backend.dense.prefill import ops, rounds
from fp4_backend.dense.prefill.plan import prefill_settings
from tests.poison import poisoned_partials, poisoned_workspace
from tests.steps import DEVICE, KERNELS, Sequences, assert_rows_close, moved, step_after_prefix

pytestmark = [pytest.mark.parametrize("kernels", KERNELS), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
ONE_HEAD = {"heads": 2, "kv_heads": 1}


@pytest.fixture(autouse=True, scope="module")
def five_workers_on_small_poisoned_workspaces():
    """Small batches then have lists of several tasks, cut tasks and several rounds, and no long chunk is wide."""
    with pytest.MonkeyPatch.context() as patch:
        small = {"workers": 5, "round_bytes": 1 << 19, "head_group_bytes": 1 << 16}
        for module in ops, routing:
            patch.setattr(module, "prefill_settings", lambda *given: replace(prefill_settings(*given), **small))
        patch.setitem(tuning_table()["wide"], "most_unpackings", 0)
        patch.setattr(rounds, "allocate_workspace", poisoned_workspace)
        patch.setattr(rounds, "allocate_partials", poisoned_partials)
        yield


def attend_on_device(step, batch, kernels, **options):
    query, key, value, cache = (moved(x, DEVICE) for x in (step.query, step.key, step.value, step.cache))
    return paged_attention(query, cache, batch, key=key, value=value, kernels=kernels, **options)


@pytest.mark.parametrize(
    ("head_size", "dtype"),
    [
        (64, torch.bfloat16),
        (128, torch.float16),
        (256, torch.bfloat16),
        (512, torch.bfloat16),
        ((192, 128), torch.bfloat16),
    ],
)
def test_cut_tasks_over_several_rounds(kernels, head_size, dtype):
    step = step_after_prefix([20, 70], [1300, 170], head_size=head_size, dtype=dtype)
    plan = plan_prefill(moved(step.batch, DEVICE), 4, 2, step.cache.head_size, kernels=kernels).prefill
    assert plan.layout.rounds > 1
    assert plan.cut_tasks[..., -1].max() > 1
    step.check(kernels, planned=True, sinks=torch.tensor([7.0, -2, 1, -torch.inf]), soft_cap=3.0, scale=0.3)


def test_a_plain_grid(kernels):
    step_after_prefix([20, 150], [1300, 150]).check(kernels, planned="plain grid")


@settings(max_examples=40 if DEVICE == "cuda" else 5)
@given(
    requests=st.lists(
        st.tuples(st.sampled_from([0, 1, 9, 63, 64, 65, 129, 200]), st.sampled_from([0, 1, 63, 64, 129, 1100])),
        max_size=3,
    ),
    window=st.none() | st.integers(1, 300),
    exact=st.booleans(),
)
def test_any_ragged_batch(kernels, requests, window, exact):
    torch.manual_seed(0)
    requests = [(30, 10), *requests]
    query_lens, kv_lens = [queries for queries, _ in requests], [sum(request) for request in requests]
    step_after_prefix(query_lens, kv_lens, **ONE_HEAD).check(kernels, planned=True, window=window, exact=exact)


@pytest.mark.parametrize("window", [None, 130])
def test_a_plan_serves_any_shorter_lengths(kernels, window):
    step = step_after_prefix([20, 40, 12], [300, 40, 1149], **ONE_HEAD)
    batch = moved(step.batch, DEVICE)
    bounds = torch.tensor([2000, 90, 1165])
    tensors = batch.query_offsets, batch.kv_lens, batch.page_table, batch.slots
    batch = PagedBatch.from_offsets(step.batch.query_offsets, *tensors, 2000, host_kv_lens=bounds)
    plan = plan_prefill(batch, 2, 1, 64, window=window, kernels=kernels)
    out = attend_on_device(step, batch, kernels, prefill_plan=plan, window=window)
    assert_rows_close(out, step.attend(window=window)[0], 2e-2)


def test_lengths_that_grew_in_place_are_served_without_a_plan_and_are_nan_with_one(kernels):
    step = step_after_prefix([20, 30, 12], [300, 50, 112], **ONE_HEAD)
    batch = moved(PagedBatch.from_lengths([20, 30, 12], [100, 50, 12], step.batch.page_table), DEVICE)
    plan = plan_prefill(batch, 2, 1, 64, kernels=kernels)
    batch.kv_lens.copy_(step.batch.kv_lens)
    expected = step.attend()[0]
    assert_rows_close(attend_on_device(step, batch, kernels), expected, 2e-2)
    out = attend_on_device(step, batch, kernels, prefill_plan=plan)
    assert_rows_close(out[20:50], expected[20:50], 2e-2)
    assert out[:20].isnan().all()
    assert out[50:].isnan().all()


@pytest.mark.parametrize(
    "other",
    [{"heads": 4}, {"window": 9}, {"exact_chunks": False}, {"query_lens": [30, 20]}, {"kv_lens": [100, 59]}],
    ids=lambda other: next(iter(other)),
)
def test_a_plan_for_something_else_is_refused(kernels, other):
    step = step_after_prefix([20, 30], [100, 60], **ONE_HEAD)
    options = {"query_lens": [20, 30], "kv_lens": [100, 60], "heads": 2, "kv_heads": 1, "head_size": 64} | other
    planned = PagedBatch.from_lengths(options.pop("query_lens"), options.pop("kv_lens"), step.batch.page_table)
    plan = plan_prefill(moved(planned, DEVICE), **options, kernels=kernels)
    with pytest.raises(ValueError, match="prefill_plan was made for another"):
        attend_on_device(step, moved(step.batch, DEVICE), kernels, prefill_plan=plan)


def test_a_nan_stays_in_its_request(kernels):
    sequences = Sequences([100] * 3, **ONE_HEAD)
    sequences.keys[::2] = sequences.values[::2] = torch.nan
    sequences.step([50, 13, 70])
    step = sequences.step([45, 50, 20])
    step.query[:45] = step.query[95:] = torch.nan
    assert_rows_close(step.attend(kernels, DEVICE)[0][45:95], step.attend()[0][45:95], 2e-2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("lead", [8, 20, 60, 200])
def test_distant_keys_that_outweigh_the_recent_ones(kernels, dtype, lead):
    """By `lead` nats, for every other query: within what a stale maximum allows, and beyond it."""
    sequences = Sequences([400], **ONE_HEAD, dtype=dtype)
    sequences.keys[..., 0] = 0
    sequences.keys[0, [3, 140], :, 0] = torch.tensor([[8.0], [4.0]], dtype=dtype)
    step = sequences.step([400])
    step.query[::2, :, 0] = lead
    step.check(kernels, planned=True)


def test_values_at_the_end_of_the_fp16_range_stay_finite(kernels):
    sequences = Sequences([100], **ONE_HEAD, dtype=torch.float16)
    sequences.values[:] = 65504 * torch.rand(sequences.values.shape).add(0.7).clamp_max(1)
    sequences.step([80])
    assert sequences.step([20]).attend(kernels, DEVICE)[0].isfinite().all()


def test_unaligned_rows_and_an_output_that_replaces_the_query(kernels):
    step = step_after_prefix([30, 100], [100, 100])

    def unaligned(rows):
        return torch.zeros(*rows.shape[:2], 67, dtype=rows.dtype, device=DEVICE)[..., 3:].copy_(rows)

    cache, batch = moved(step.cache, DEVICE), moved(step.batch, DEVICE)
    for arrange in unaligned, lambda rows: moved(rows, DEVICE).transpose(0, 1).contiguous().transpose(0, 1):
        query, key, value = map(arrange, (step.query, step.key, step.value))
        paged_attention(query, cache, batch, key=key, value=value, out=query, kernels=kernels)
        assert_rows_close(query, step.attend()[0], 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "head_size"), [(1, 128), (4, 128), (7, 128), (8, 64), (3, 64), (2, 256)])
def test_a_full_gpu_gives_the_same_answer_every_time(kernels, group, head_size, monkeypatch):
    for module in ops, routing:
        monkeypatch.setattr(module, "prefill_settings", prefill_settings)
    step = step_after_prefix([1, 700, 17, 1100], [90, 3000, 5000, 1100], heads=2 * group, head_size=head_size)
    step.check(kernels, planned=True)
    first = step.attend(kernels, DEVICE, planned=True)[0]
    assert all(torch.equal(step.attend(kernels, DEVICE, planned=True)[0], first) for _ in range(5))


@pytest.mark.gpu
def test_a_plan_is_made_outside_a_graph_and_runs_inside(kernels):
    step = step_after_prefix([40], [1500], **ONE_HEAD)
    query, key, value, cache, batch = (moved(x, DEVICE) for x in vars(step).values())
    plan = plan_prefill(batch, 2, 1, 64, kernels=kernels)
    out = paged_attention(query, cache, batch, key=key, value=value, prefill_plan=plan, kernels=kernels)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        paged_attention(query, cache, batch, key=key, value=value, out=out, prefill_plan=plan, kernels=kernels)
        with pytest.raises(ValueError, match="cannot be captured"):
            plan_prefill(batch, 2, 1, 64, kernels=kernels)
    out.zero_()
    graph.replay()
    assert_rows_close(out, step.attend()[0], 2e-2)
