"""The prefill plan, with the Hopper kernel's tiles, against plain Python."""

import itertools
import random
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from fp4_backend import PagedBatch, lpt_schedule, plan_prefill
from fp4_backend.bench.shapes import Shape
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.scoring import NO_WINDOW
from fp4_backend.dense.prefill import plan_kernel
from fp4_backend.dense.prefill.ops import forget_prefill_plans
from fp4_backend.dense.prefill.plan import (
    MIN_SPLIT_TILES,
    TASK_COST,
    TILE_COST,
    CutTask,
    PrefillShape,
    Split,
    lay_out,
    prefill_settings,
    workspace_bound,
)
from tests.steps import DEVICE

H200 = prefill_settings(DeviceInfo("NVIDIA H200", (9, 0), 132, 227 << 10), 128, tuned=True)


def batch_of(requests, device="cpu"):
    """Of (new tokens, cached tokens)."""
    lens = [sum(request) for request in requests]
    table = torch.zeros(len(lens), -(-max(lens) // 64), dtype=torch.int32, device=device)
    return PagedBatch.from_lengths([queries for queries, _ in requests], lens, table)


def plan_for(requests, kv_heads=8, group=4, window=NO_WINDOW, exact=True, balance=True, **settings):
    batch = batch_of(requests)
    span = replace(batch.prefills, requests=range(len(requests)))
    shape = PrefillShape(span, kv_heads, group, 128, window, exact, replace(H200, **settings))
    return plan_kernel.make_plan(shape, lay_out(shape, batch.host_lengths), torch.device(DEVICE), balance)


def lists_of(plan):
    """[round][worker][split]"""
    splits = [Split(*row) for row in plan.splits.tolist()]
    return [[splits[start:stop] for start, stop in itertools.pairwise(edges)] for edges in plan.offsets.tolist()]


def expected_tiles(requests, shape):
    tiles = {}
    for request, (queries, cached) in enumerate(requests):
        for head, row in itertools.product(range(shape.kv_heads), range(0, queries * shape.group, 128)):
            stop = cached + min((row + 127) // shape.group + 1, queries)
            start = max(cached + row // shape.group - shape.window + 1, 0)
            exact_start = max(cached, start) if shape.exact_chunks and queries > 1 else stop
            tiles[request, head, row] = -((start - exact_start) // 128) - (exact_start - stop) // 128
    return tiles


@given(
    requests=st.lists(
        st.tuples(st.sampled_from([0, 1, 9, 33, 300]), st.sampled_from([0, 0, 1, 700, 9000])), min_size=1, max_size=5
    ).filter(lambda requests: any(queries for queries, _ in requests)),
    kv_heads=st.integers(1, 3),
    group=st.sampled_from([1, 4, 7]),
    window=st.sampled_from([NO_WINDOW, NO_WINDOW, 1, 100, 2000]),
    exact=st.booleans(),
    balance=st.sampled_from([True, True, False]),
    workers=st.sampled_from([1, 3, 11, 32, 40, 132]),
    round_bytes=st.sampled_from([1 << 27, 1 << 22]),
)
@example([(9, 0)], 1, 1, NO_WINDOW, True, True, 132, 1 << 27)  # one task, and workers with none
@example([(32, 0)] * 5, 3, 4, NO_WINDOW, True, True, 4, 1 << 27)  # equal tasks
@example([(9, 0), (9, 1 << 20), (9, 0)], 1, 4, NO_WINDOW, True, True, 7, 1 << 27)  # one that dwarfs a round
@example([(3000, 0), (2600, 64)], 7, 4, NO_WINDOW, True, True, 132, 1 << 27)  # more than are sorted at once
@example([(64, 32768), (300, 0), (40, 9000)], 8, 4, NO_WINDOW, True, True, 264, 1 << 30)  # runs of cuts, far apart
def test_every_tile_of_every_task_is_scheduled_once(
    requests, kv_heads, group, window, exact, balance, workers, round_bytes
):
    plan = plan_for(requests, kv_heads, group, window, exact, balance, workers=workers, round_bytes=round_bytes)
    expected, found = expected_tiles(requests, plan.shape), {}
    for number, lists in enumerate(lists_of(plan)):
        by_task, segments = defaultdict(list), {}
        for split in sorted(itertools.chain(*lists), key=lambda split: split.first_tile):
            by_task[split[:3]].append(split)
            segments[split[:2]] = range(split.segment, split.segment + split.segment_pages)
        assert not by_task.keys() & found.keys()
        cut = [CutTask(*row) for row in plan.cut_tasks[number].tolist()] if plan.cut_tasks is not None else []
        cut = {
            task[:3]: range(task.first_partial, task.first_partial + task.num_splits) for task in cut if task.num_splits
        }
        for task, splits in by_task.items():
            edges = [0, *itertools.accumulate((split.cost - TASK_COST) // TILE_COST for split in splits)]
            assert [split.first_tile for split in splits] == edges[:-1]
            assert [split.stop_tile for split in splits] == [*edges[1:-1], 1 << 30]
            assert sorted(split.partial for split in splits) == list(cut.get(task, [-1]))
            found[task] = edges[-1]
        for ranges, size in (cut.values(), 2 * workers), (segments.values(), plan.layout.workspace_pages):
            taken = list(itertools.chain(*ranges))
            assert len(set(taken)) == len(taken)
            assert set(taken) <= set(range(size))
    assert found == expected
    longest = max(map(sum, requests))
    assert plan.layout.workspace_pages * 64 * 128 * 4 <= workspace_bound(plan.shape.settings, 128, longest)


def mixed_batch(seed):
    """Short and long chunks. With an odd seed, some are behind a prefix."""
    rng = random.Random(seed)
    prefixes = [0, 0, 300, 5000, 30000] if seed % 2 else [0]
    return [(round(2 ** rng.uniform(4, 11)), rng.choice(prefixes)) for _ in range(rng.randint(3, 12))]


@pytest.mark.parametrize("seed", range(10))
def test_a_mixed_batch_keeps_its_head_groups_in_order_and_is_as_level_as_by_lpt_schedule(seed):
    requests = mixed_batch(seed)
    plan = plan_for(requests, round_bytes=1 << 40)
    (lists,), tiles, lengths = lists_of(plan), expected_tiles(requests, plan.shape), list(map(sum, requests))

    def head_group(request, head, *_):
        keys_after = 8 * sum(lengths[request + 1 :]) + (7 - head) * lengths[request]
        return -(keys_after * 128 * 4 // H200.head_group_bytes)

    for splits in lists:
        groups = [head_group(*split) for split in splits]
        assert groups == sorted(groups)
    costs = torch.tensor(list(tiles.values())) * TILE_COST + TASK_COST
    tasks, offsets = lpt_schedule(costs, 132, groups=torch.tensor([head_group(*task) for task in tiles]))
    uncut = max(costs[tasks[start:stop]].sum() for start, stop in itertools.pairwise(offsets))
    heaviest = max(sum(split.cost for split in splits) for splits in lists)
    assert heaviest <= 1.01 * uncut + TILE_COST
    if plan.cut_tasks is not None:
        assert heaviest <= 1.01 * costs.sum() / 132 + 2 * TASK_COST + MIN_SPLIT_TILES * TILE_COST


@pytest.mark.parametrize("seed", range(3))
def test_the_plan_is_the_same_however_many_programs_make_it(monkeypatch, seed):
    plans = []
    for programs in 1, 3:
        for name, value in ("_TASKS_PER_WRITER", 1), ("_MAX_WRITERS", programs), ("_MAX_SORTERS", programs):
            monkeypatch.setattr(plan_kernel, name, value)
        plan = plan_for(mixed_batch(seed), kv_heads=2, workers=32, round_bytes=1 << 24)
        cut_tasks = None if plan.cut_tasks is None else plan.cut_tasks[plan.cut_tasks[..., -1] > 0].tolist()
        plans.append((lists_of(plan), cut_tasks))
    assert plans[0] == plans[1]


@pytest.mark.parametrize(
    "requests",
    [
        [(2048, 0)],
        [(8192, 0)],
        [(32768, 0)],
        [(2048, 32768)],
        [(length, 0) for length in Shape.parse("16x64-8k").lengths()],
        [(4096, 0)] + [(32, 0)] * 120,
        [(length, 0) for length in Shape.parse("256x16-256").lengths()],
    ],
    ids=["2k", "8k", "32k", "2k behind 32k", "ragged", "short ones last", "many short ones"],
)
def test_the_heaviest_worker_is_within_one_percent_of_the_bound(requests):
    plan = plan_for(requests)
    total = sum(tiles * TILE_COST + TASK_COST for tiles in expected_tiles(requests, plan.shape).values())
    heaviest = max(sum(split.cost for split in splits) for splits in lists_of(plan)[0])
    assert plan.imbalance() == pytest.approx(heaviest / (total / 132))
    assert plan.imbalance() < 1.01


def test_only_the_tasks_that_overrun_an_even_share_are_cut():
    plan = plan_for([(2048, 32768)])
    assert plan.cut_tasks[..., -1].count_nonzero() == 512 % 132


def test_a_few_long_tasks_are_cut_to_fill_the_gpu():
    (lists,) = lists_of(plan_for([(16, 32768)], kv_heads=1, workers=32))
    assert sum(map(bool, lists)) >= 30
    assert max(sum(split.cost for split in splits) for splits in lists) <= 10 * TILE_COST + TASK_COST


def test_a_plan_is_reused_when_the_lengths_repeat():
    def plan(requests, **options):
        return plan_prefill(batch_of(requests, DEVICE), 4, 2, 64, kernels="triton", **options).prefill

    first = plan([(40, 0), (20, 5)])
    assert plan([(40, 0), (20, 5)]) is first
    others = plan([(40, 0), (20, 6)]), plan([(39, 1), (21, 4)]), plan([(40, 0), (20, 5)], window=9)
    assert all(other is not first for other in others)
    forget_prefill_plans()
    assert plan([(40, 0), (20, 5)]) is not first


def test_only_long_chunks_with_known_lengths_are_planned():
    assert plan_prefill(batch_of([(1, 5), (8, 0)], DEVICE), 4, 2, 64, kernels="triton") is None
    assert plan_prefill(batch_of([(40, 0)]), 4, 2, 64) is None
    with pytest.raises(ValueError, match="pass host_kv_lens"):
        plan_prefill(replace(batch_of([(40, 0)], DEVICE), host_lengths=None), 4, 2, 64, kernels="triton")
    with pytest.raises(ValueError, match="multiple of kv_heads"):
        plan_prefill(batch_of([(40, 0)]), 3, 2, 64)


def test_tasks_that_read_the_same_keys_are_cut_at_about_the_same_tiles():
    """Out of step by eight tiles, they miss L2, and 64 tokens behind 32k take a sixth longer."""
    (lists,) = lists_of(plan_for([(64, 32768)]))
    starts = defaultdict(list)
    for (split,) in (splits for splits in lists if len(splits) == 1):
        starts[split.kv_head, split.first_row].append(split.first_tile)
    for head in range(8):
        assert (
            max(abs(one - two) for one, two in zip(*(sorted(starts[head, row])[:7] for row in (0, 128)), strict=True))
            <= 2
        )
