"""The wide kernel, its plan and the choice of it, against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend import PagedBatch, paged_attention, plan_decode, plan_prefill
from fp4_backend.common.device import CPU
from fp4_backend.common.tuning import tuning_table
from fp4_backend.dense import routing
from fp4_backend.dense.wide import ops
from fp4_backend.dense.wide.plan import wide_settings
from tests.mock_gpu import mock_gpu
from tests.poison import poisoned_scratch
from tests.steps import DEVICE, KERNELS, Sequences, assert_rows_close, moved, step_after_prefix

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
each_worker = pytest.mark.parametrize("queries", [16, 32])  # of four rows each
each_kernel = pytest.mark.parametrize("kernels", KERNELS)


@pytest.fixture(autouse=True)
def poisoned(monkeypatch):
    monkeypatch.setattr(ops, "allocate_scratch", poisoned_scratch)


def blind(step):
    """With no lengths on the host, every chunk takes the wide kernel."""
    return replace(step, batch=replace(step.batch, host_lengths=None))


@each_kernel
@pytest.mark.parametrize(
    ("group", "head_size"),
    [
        (4, 128),
        (7, 64),
        (80, 64),
        (3, 256),
        (8, 512),
        (4, (192, 128)),
        pytest.param(16, (128, 64), marks=pytest.mark.gpu),
    ],
)
def test_chunks_and_drafts_of_any_group(kernels, group, head_size):
    for query_lens in [8, 1, 5], [160 // group + 9, 1, 9], [max(64 // group, 9), 1, 9]:
        step = step_after_prefix(query_lens, [400, 66, 135], heads=group, kv_heads=1, head_size=head_size)
        step.check(kernels, planned=True)


@each_kernel
@pytest.mark.parametrize(("planes", "ring_tokens"), [("keys", 32), ("both", 64), (None, 64)])
def test_a_chunk_reads_every_residual(kernels, planes, ring_tokens):
    for heads in 4, 16:
        shape = {"heads": heads, "head_size": 128, "residual_planes": planes, "ring_tokens": ring_tokens}
        step_after_prefix([9, 12], [330, 97], **shape).check(kernels, planned=True)


@each_kernel
@each_worker
def test_every_way_of_scoring(kernels, queries):
    step, slopes = step_after_prefix([queries, 9], [700, 90], kv_heads=1), torch.tensor([0.7, 0.1, 0.004, 0])
    step.check(kernels, planned=True, alibi_slopes=slopes, window=400)
    step.check(kernels, planned=True, sinks=torch.tensor([4.0, -2, 1, -torch.inf]), soft_cap=3.0, scale=0.3)


@each_kernel
@settings(max_examples=60 if DEVICE == "cuda" else 6)
@given(
    requests=st.lists(st.tuples(st.sampled_from([0, 1, 3, 9, 17, 40]), st.integers(0, 400)), min_size=1, max_size=3),
    window=st.none() | st.integers(1, 250),
    exact=st.booleans(),
)
def test_any_batch(kernels, requests, window, exact):
    torch.manual_seed(0)
    query_lens, kv_lens = [12, *(queries for queries, _ in requests)], [80, *map(sum, requests)]
    blind(step_after_prefix(query_lens, kv_lens, heads=4, kv_heads=1)).check(kernels, window=window, exact=exact)


@each_kernel
@each_worker
@pytest.mark.parametrize("growth", [-2, -0.05, 1])
def test_scores_that_keep_rising_or_falling(kernels, queries, growth, monkeypatch):
    """A page is done again if its weights are too large, so try that always, now and then, and never."""
    monkeypatch.setattr("fp4_backend.dense.decode.plan.DecodeShape.splits_at_once", 1)
    length = 4500 if DEVICE == "cuda" else 600  # beyond one run of anchors
    sequences, direction = Sequences([length], heads=4, kv_heads=1), torch.randn(64)
    ramp = growth * (torch.arange(sequences.keys.shape[1]) % 600)[:, None, None] / 64
    sequences.keys = (sequences.keys + ramp * direction).bfloat16()
    sequences.step([length - queries])
    step = sequences.step([queries])
    step.query = (direction + 0.1 * step.query).bfloat16()
    assert_rows_close(step.attend(kernels, DEVICE, planned=True)[0], step.attend()[0], 5e-2)


@each_kernel
@each_worker
@pytest.mark.parametrize(("query_size", "key_size", "value_size"), [(1e7, 1e-7, 1e5), (1e-5, 1e5, 1e-6), (0, 0, 0)])
def test_extreme_magnitudes(kernels, queries, query_size, key_size, value_size):
    sequences = Sequences([300], kv_heads=1)
    sequences.keys *= key_size
    sequences.values *= value_size
    sequences.step([300 - queries])
    step = sequences.step([queries])
    step.query *= query_size
    step.query[3] *= 1e-9
    step.check(kernels, planned=True)


@each_kernel
def test_a_block_with_many_splits_beside_those_with_few(kernels, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr("fp4_backend.common.device.describe", lambda _: replace(CPU, multiprocessors=32))
    step = step_after_prefix([9, 9], [2600, 70], heads=1, kv_heads=1)
    plan = plan_prefill(moved(step.batch, DEVICE), 1, 1, 64, kernels=kernels).wide
    assert plan.tasks.counts[1] == 1
    step.check(kernels, planned=True, sinks=torch.tensor([5.0]))


@each_kernel
def test_the_output_may_replace_the_query(kernels):
    step = step_after_prefix([4, 40], [200, 300], heads=16)
    query, key, value, cache, batch = (moved(part, DEVICE) for part in vars(step).values())
    plan = plan_prefill(batch, 16, 2, 64, kernels=kernels)
    paged_attention(query, cache, batch, key=key, value=value, out=query, prefill_plan=plan, kernels=kernels)
    assert_rows_close(query, step.attend()[0], 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("head_size", "queries"), [(64, 40), (128, 8), (128, 40), (256, 40), (512, 1), ((192, 128), 8)]
)
def test_without_wgmma(head_size, queries, monkeypatch):
    monkeypatch.setattr(ops, "HOPPER", None)
    monkeypatch.setattr(
        routing, "wide_settings", lambda gpu, *rest: wide_settings(replace(gpu, capability=(8, 0)), *rest)
    )
    step = step_after_prefix([queries] * 2, [3000, 200], heads=8, head_size=head_size)
    step.check("auto", planned=True)


@pytest.mark.gpu
def test_more_tasks_than_workers_give_the_same_bits_every_time():
    sequences = Sequences([9000], heads=32, kv_heads=8, head_size=128)
    sequences.step([9000])
    lens, chosen = [9000 - 97 * request for request in range(80)], [0, 41, 79]
    batch = PagedBatch.from_lengths([24] * 80, lens, sequences.table.expand(80, -1))
    query, cache, batch = torch.randn(80, 24, 32, 128).bfloat16(), moved(sequences.cache, "cuda"), moved(batch, "cuda")
    plan = plan_prefill(batch, 32, 8, 128, exact_chunks=False)
    first, *others = (paged_attention(query.flatten(0, 1).cuda(), cache, batch, prefill_plan=plan) for _ in range(10))
    assert all(torch.equal(first, other) for other in others)
    few = PagedBatch.from_lengths([24] * 3, [lens[request] for request in chosen], sequences.table.expand(3, -1))
    expected = paged_attention(query[chosen].flatten(0, 1), sequences.cache, few)
    assert_rows_close(first.view_as(query)[chosen].flatten(0, 1), expected, 2e-2)


def batch_of(query_lens, kv_lens):
    return PagedBatch.from_lengths(query_lens, kv_lens, torch.zeros(len(kv_lens), 1024, dtype=torch.int32))


def test_each_request_takes_the_kernel_that_suits_it():
    most = tuning_table()["wide"]["most_unpackings"] * 32
    batch = batch_of([1, 16, most, most + 1, 100, 1, 0], [900, 16384, 32768, 32768, 120, 5, 0])
    with mock_gpu():
        plans, windowed = (plan_prefill(batch, 32, 8, 128, window=window) for window in (None, 128))
        assert not plan_decode(batch, 32, 8, 128).shape.settings.wide
        drafts = [plan_decode(batch_of([queries], [99]), 32, 8, 128).shape.settings for queries in (4, 5)]
        assert [(each.wide, each.rows) for each in drafts] == [(False, 16), (True, 32)]
        assert not plan_decode(batch_of([8], [99]), 32, 8, 128, repairs=True).shape.settings.wide
    assert np.flatnonzero(plans.is_wide).tolist() == [1, 2, 5]
    assert plans.prefill.layout.table[0, :-1].tolist() == [0, 0, most + 1, 100, 0, 0]
    assert np.flatnonzero(windowed.is_wide).tolist() == [1, 5]


def test_chunks_beyond_the_scratch_memory_take_the_prefill_kernel():
    with mock_gpu():
        plans = plan_prefill(batch_of([128] * 200, [8192] * 200), 32, 8, 128)
    scratch = ops.allocate_scratch(plans.wide.shape, torch.empty(0, 32, 128, device="meta"), 128)
    assert 0 < plans.is_wide.sum() == 200 - np.count_nonzero(plans.prefill.layout.table[0]) < 200
    assert 2 * scratch.queries.nbytes <= tuning_table()["wide"]["blocks_mib"] << 20
