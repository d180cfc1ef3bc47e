"""Listing, sorting and assigning a step's prefill tasks in one launch, so that the host's time does not grow."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.device import upload
from fp4_backend.common.kernels import schedule
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.mask import Mask
from fp4_backend.common.kernels.schedule import BLOCK, Assignments
from fp4_backend.dense.prefill.assignment import NO_STOP, Queue, SplitRanges, assign_tasks
from fp4_backend.dense.prefill.plan import CutTask, Layout, PrefillPlan, PrefillShape, Split, pages_in
from fp4_backend.dense.prefill.tasks import CUT_FIELDS, SPLIT, SPLIT_FIELDS, TABLE, TASK_COST, TILE_COST, visible_keys
from fp4_backend.dense.prefill.units import Units, extent, look_up, round_starts, total, unit_at

_TASK_FIELDS = tl.constexpr(Split._fields.index("first_tile"))  # the columns that all splits of a task share
_SCRATCH_ARRAYS = tl.constexpr(
    len(Assignments._fields) + len(SplitRanges._fields) + 2 + len(Split._fields)
)  # as the kernel lays them out
_COST_RANGE = tl.constexpr(1 << 20)  # of a sort key; tasks beyond it count as equal


class Tiling(NamedTuple):
    mask: Mask
    causal: tl.tensor
    group: tl.tensor
    rows: tl.tensor
    tile_tokens: tl.tensor
    head_group_tokens: tl.tensor


def make_plan(shape: PrefillShape, layout: Layout, device: torch.device, balance: bool) -> PrefillPlan:
    settings, rounds = shape.settings, layout.rounds
    workers = settings.workers if balance else layout.tasks
    max_cuts = workers if balance and layout.may_cut else 0
    max_splits, lanes = layout.tasks + rounds * max_cuts, 1 << max(settings.workers - 1, 31).bit_length()
    table = upload(layout.table, device)
    splits = torch.empty(max_splits, len(Split._fields), dtype=torch.int32, device=device)
    offsets = splits.new_empty(rounds, workers + 1)
    scratch = splits.new_empty(_SCRATCH_ARRAYS.value * max_splits + rounds * max(BLOCK.value, lanes))
    cut_tasks = splits.new_empty(rounds, max_cuts, len(CutTask._fields)) if max_cuts else None
    _launch(
        (rounds,),
        device,
        table,
        splits,
        offsets,
        cut_tasks if max_cuts else scratch,
        scratch,
        shape.span.requests.start,
        len(shape.span.requests),
        shape.kv_heads,
        shape.group,
        layout.round_pages,
        shape.window,
        int(shape.exact_chunks),
        int(shape.causal),
        settings.rows,
        settings.tile_tokens,
        pages_in(settings.head_group_bytes, shape.head_size) * PAGE_TOKENS,
        workers,
        max_cuts,
        max_splits,
        int(balance),
        LANES=lanes,
        num_warps=8,
    )
    return PrefillPlan(shape, layout, table, splits, offsets, cut_tasks)


@triton.jit(do_not_specialize=range(20))  # all of its arguments
def plan_prefill_kernel(
    table: tl.tensor,
    splits: tl.tensor,
    offsets: tl.tensor,
    cut_tasks: tl.tensor,
    scratch: tl.tensor,
    first_request: tl.tensor,
    num_requests: tl.tensor,
    kv_heads: tl.tensor,
    group: tl.tensor,
    round_pages: tl.tensor,
    window: tl.tensor,
    exact_chunks: tl.tensor,
    causal: tl.tensor,
    rows: tl.tensor,
    tile_tokens: tl.tensor,
    head_group_tokens: tl.tensor,
    num_workers: tl.tensor,
    max_cuts: tl.tensor,
    max_splits: tl.tensor,
    balance: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """A program a round."""
    this_round, units = tl.program_id(0), Units(table, num_requests, kv_heads, round_pages)
    first_page, first_task = round_starts(units, this_round)
    stop_task = round_starts(units, this_round + 1)[1]
    offsets += this_round * (num_workers + 1)
    cut_tasks += this_round * max_cuts * CUT_FIELDS
    keys = scratch + _SCRATCH_ARRAYS * max_splits + this_round * max(BLOCK, LANES)
    assigned = Assignments(scratch, scratch + max_splits, scratch + 2 * max_splits, scratch + 3 * max_splits)
    ranges = SplitRanges(
        scratch + 4 * max_splits, scratch + 5 * max_splits, scratch + 6 * max_splits, scratch + 7 * max_splits
    )
    by_worker, groups, tasks = scratch + 8 * max_splits, scratch + 9 * max_splits, scratch + 10 * max_splits
    if balance == 0:
        tasks = splits

    # Blocks and head groups count from the end, so that the last has short tasks enough to level the workers.
    tiling = Tiling(Mask(window, exact_chunks), causal, group, rows, tile_tokens, head_group_tokens)
    total_cost = tl.zeros((), tl.int64)
    for from_end in range(0, stop_task - first_task, BLOCK):
        first = tl.maximum(stop_task - from_end - BLOCK, first_task)
        count, index = stop_task - from_end - first, tl.arange(0, BLOCK)
        task, real = first + tl.minimum(index, count - 1), index < count
        whole, head_group = _describe(units, task, tiling, first_request, first_page)
        if balance != 0:
            by_group = tl.minimum(head_group - tl.min(head_group), BLOCK - 1) * _COST_RANGE
            task = first + schedule.ranks(by_group - tl.minimum(whole.cost, _COST_RANGE), count, keys)
        for field in tl.static_range(SPLIT_FIELDS):
            tl.store(tasks + task * SPLIT_FIELDS + field, whole[field], real)
        tl.store(groups + task, head_group, real)
        total_cost += tl.sum(tl.where(real, whole.cost, 0).to(tl.int64))

    if balance == 0:
        for first_worker in range(0, num_workers + 1, BLOCK):
            worker = first_worker + tl.arange(0, BLOCK)
            tl.store(offsets + worker, tl.minimum(first_task + worker, stop_task), worker <= num_workers)
    else:
        queue, first_entry = Queue(tasks, groups, first_task, stop_task, total_cost), first_task + this_round * max_cuts
        done = assign_tasks(queue, assigned, ranges, first_entry, cut_tasks, max_cuts, num_workers, keys, LANES)
        schedule.list_by_worker(done.loads, assigned, first_entry, done.entry, by_worker, offsets, num_workers)
        _write_splits(splits, tasks, assigned, ranges, by_worker, first_entry, done.entry)


@triton.jit
def _describe(
    units: Units, task: tl.tensor, tiling: Tiling, first_request: tl.tensor, first_page: tl.tensor
) -> tuple[Split, tl.tensor]:
    """Tasks as whole splits, and their head groups. A unit's tasks are numbered from its last rows, the longest."""
    unit = unit_at(units, TABLE.tasks_before, task)
    units_first, units_tasks = extent(units, unit, TABLE.tasks_before)
    first_row = (units_first + units_tasks - 1 - task).to(tl.int32) * tiling.rows
    query_len = look_up(units, TABLE.query_lens, unit.request).to(tl.int32)
    kv_len = look_up(units, TABLE.kv_lens, unit.request).to(tl.int32)
    like_row = tl.where(
        tiling.causal != 0, first_row, query_len * tiling.group - 1
    )  # or else all see what the last does
    visible = visible_keys(like_row, query_len, kv_len, tiling.mask, tiling.group, tiling.rows, tiling.tile_tokens)
    request, cost = first_request + unit.request, visible.tiles * TILE_COST + TASK_COST
    segment, segment_pages = extent(units, unit, TABLE.pages_before)
    whole = Split(request, unit.kv_head, first_row, segment - first_page, segment_pages, 0, NO_STOP, -1, cost)
    first_key, num_keys = extent(units, unit, TABLE.keys_before)
    keys_after = total(units, TABLE.keys_before) - first_key - num_keys
    return whole, -(keys_after // tiling.head_group_tokens).to(tl.int32)


@triton.jit
def _write_splits(
    splits: tl.tensor,
    tasks: tl.tensor,
    assigned: Assignments,
    ranges: SplitRanges,
    by_worker: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
) -> None:
    for block in range(first, stop, BLOCK):
        index = tl.minimum(block + tl.arange(0, BLOCK), stop - 1)
        entry, split = tl.load(by_worker + index), splits + index * SPLIT_FIELDS
        task = tasks + tl.load(ranges.tasks + entry) * SPLIT_FIELDS
        for field in tl.static_range(_TASK_FIELDS):
            tl.store(split + field, tl.load(task + field))
        tl.store(split + SPLIT.first_tile, tl.load(ranges.first_tiles + entry))
        tl.store(split + SPLIT.stop_tile, tl.load(ranges.stop_tiles + entry))
        tl.store(split + SPLIT.partial, tl.load(ranges.partials + entry))
        tl.store(split + SPLIT.cost, tl.load(assigned.costs + entry))


_launch = Relauncher(plan_prefill_kernel)
