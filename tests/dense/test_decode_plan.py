"""The decode kernel's task list. It is made in plain Triton, so it is checked without a GPU too."""

import heapq
import random

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fp4_backend import PagedBatch
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.scoring import NO_WINDOW
from fp4_backend.dense.decode.plan import DecodePlan, DecodeShape, TaskList, decode_settings
from fp4_backend.dense.decode.plan_kernel import plan_decode
from tests.steps import DEVICE, moved

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def planned(query_lens, kv_lens, window=NO_WINDOW, multiprocessors=132, kv_heads=8, group=4):
    offsets = torch.tensor([0, *query_lens]).cumsum(0).int()
    lens, table = torch.tensor(kv_lens).int(), torch.zeros(len(kv_lens), 1).int()
    batch = moved(PagedBatch.from_offsets(offsets, offsets, lens, table, torch.zeros(0).long(), 0), DEVICE)
    queries, gpu = batch.short.max_query_len, DeviceInfo("NVIDIA H200", (9, 0), multiprocessors, 227 << 10)
    shape = DecodeShape(len(kv_lens), queries, kv_heads, group, decode_settings(gpu, 128, queries * group))
    plan = DecodePlan(shape, TaskList(*(field.fill_(-7) for field in TaskList.allocate(len(kv_lens), device=DEVICE))))
    plan_decode(plan, batch, window)
    return plan, batch


def splits_of(plan):
    return plan.tasks.splits[: plan.tasks.counts[0]].tolist()


def visible_tiles(plan, query_lens, kv_lens, window=NO_WINDOW):
    """Of each split, in the list's order."""
    firsts = [max(length - queries - window + 1, 0) // 32 for queries, length in zip(query_lens, kv_lens, strict=True)]
    return [
        max(min(stop, -(-kv_lens[request] // 32)) - max(start, firsts[request]), 0)
        for request, start, stop, *_ in splits_of(plan)
    ]


@settings(max_examples=12)
@given(
    requests=st.lists(
        st.tuples(st.integers(0, 8), st.integers(0, 300) | st.integers(0, 1 << 20)), min_size=1, max_size=5
    ),
    window=st.sampled_from([NO_WINDOW, 1, 128, 5000]),
    multiprocessors=st.sampled_from([1, 20, 132]),
)
@example(requests=[(0, 0)] * 2, window=NO_WINDOW, multiprocessors=132)
@example(requests=[(1, 1500)] * 9, window=NO_WINDOW, multiprocessors=5)
@example(requests=[(1, 1 << 29)] * 5, window=NO_WINDOW, multiprocessors=1)
def test_splits_cover_each_request_once_and_go_longest_first(requests, window, multiprocessors):
    query_lens = [queries for queries, _ in requests]
    kv_lens = [queries and queries + cached for queries, cached in requests]
    plan, _ = planned(query_lens, kv_lens, window, multiprocessors)
    splits, first_partials = splits_of(plan), plan.tasks.first_partials.tolist()
    assert len(splits) <= plan.shape.max_splits <= len(plan.tasks.splits)
    by_partial = sorted(splits, key=lambda split: split[3])
    assert [split[3] for split in by_partial] == list(range(first_partials[-1]))

    many = []
    for request in range(len(requests)):
        owners, starts, stops, *_ = zip(*by_partial[first_partials[request] : first_partials[request + 1]], strict=True)
        assert set(owners) == {request}
        assert list(starts) == [0, *stops[:-1]] == sorted(starts)
        assert stops[-1] * 32 >= NO_WINDOW
        many += [request] * (len(owners) > plan.shape.few_splits)
    assert plan.tasks.many_splits[: plan.tasks.counts[1]].tolist() == many
    assert plan.tasks.counts[2] == 0
    # Even division and the ring's cost each move a size by a tile.
    sizes = visible_tiles(plan, query_lens, kv_lens, window)
    assert all(max(sizes[index:]) <= size + 3 for index, size in enumerate(sizes))


@pytest.mark.parametrize(
    "kv_lens",
    [
        [131072] + [1024] * 20,
        [round(128 * 1024 ** random.Random(seed).random()) for seed in range(24)],
        [20000] * 11,
        [1000] * 17,
        pytest.param([3000] * 700, marks=pytest.mark.gpu),
    ],
    ids=["one long", "log-uniform", "uniform", "a thin last wave", "many waves"],
)
def test_no_worker_ends_long_after_the_rest(kv_lens):
    plan, _ = planned([1] * len(kv_lens), kv_lens, multiprocessors=10 if len(kv_lens) == 17 else 132)
    sizes, loads = visible_tiles(plan, [1] * len(kv_lens), kv_lens), [0] * plan.shape.splits_at_once
    assert sum(sizes) == sum(-(-length // 32) for length in kv_lens)
    for size in sizes:
        heapq.heapreplace(loads, loads[0] + size)
    assert max(loads) <= 1.25 * sum(sizes) / len(loads)


def test_one_wide_request_does_not_coarsen_the_others():
    plan, _ = planned([8] + [1] * 15, [20000] * 16)
    assert plan.shape.row_sets == 2
    assert len(splits_of(plan)) > 1.5 * plan.shape.splits_at_once


def test_requests_of_a_few_tiles_stay_whole_unless_drafts_need_the_combine():
    assert len(splits_of(planned([1] * 20, [9000 + 7 * request for request in range(20)], window=100)[0])) == 20
    assert len(splits_of(planned([2] * 20, [9000] * 20, window=100)[0])) > 20
    assert len(splits_of(planned([1], [9000], window=100)[0])) > 1
