"""Assigning a round's sorted tasks to the workers, many at a time, and cutting those that are too long.

A task that would take the lightest worker past an even share is cut there, and its rest is assigned
next. Each cut fills a worker, so there are at most as many cuts as workers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.common.kernels import schedule
from fp4_backend.common.kernels.schedule import NO_WORKER, Assignments, Loads
from fp4_backend.dense.prefill import plan
from fp4_backend.dense.prefill.tasks import CUT, CUT_FIELDS, SPLIT, SPLIT_FIELDS, TASK_COST, TILE_COST

NO_STOP = tl.constexpr(1 << 30)
_MIN_SPLIT_COST = tl.constexpr(plan.MIN_SPLIT_TILES * plan.TILE_COST + plan.TASK_COST)


class Queue(NamedTuple):
    """A round's tasks, in the order of assignment."""

    tasks: tl.tensor  # [task, Split]
    groups: tl.tensor
    first: tl.tensor
    stop: tl.tensor
    total_cost: tl.tensor


class SplitRanges(NamedTuple):
    """int32 arrays beside `Assignments`: the task and tile range of each entry."""

    tasks: tl.tensor
    first_tiles: tl.tensor
    stop_tiles: tl.tensor
    partials: tl.tensor


class Progress(NamedTuple):
    loads: Loads
    entry: tl.tensor
    unassigned: tl.tensor  # the cost of the tasks that are left
    to_share: tl.tensor  # how far the lightest worker is from an even share
    partials: tl.tensor
    cut_tasks: tl.tensor


@triton.jit
def assign_tasks(
    queue: Queue,
    assigned: Assignments,
    ranges: SplitRanges,
    first_entry: tl.tensor,
    cut_tasks: tl.tensor,
    max_cuts: tl.tensor,
    num_workers: tl.tensor,
    scratch: tl.tensor,
    LANES: tl.constexpr,
) -> Progress:
    lanes, task, none = tl.arange(0, LANES), queue.first, queue.first * 0
    tl.store(cut_tasks + lanes * CUT_FIELDS + CUT.num_splits, 0, lanes < max_cuts)
    idle = schedule.idle_workers(num_workers, LANES)
    done = Progress(idle, first_entry, queue.total_cost, queue.total_cost // num_workers, none, none)
    while task < queue.stop:
        index = schedule.queue_up(done.loads, num_workers, scratch)
        offered = (lanes < num_workers) & (task + index < queue.stop)
        costs = tl.load(queue.tasks + (task + index) * SPLIT_FIELDS + SPLIT.cost, offered, 0)
        groups = tl.load(queue.groups + task + index, offered, 0)
        chosen = schedule.next_assignable(done.loads, costs, offered)
        too_long = chosen & (done.partials - done.cut_tasks < max_cuts)
        too_long &= _cut_off(costs, done.to_share - done.loads.above_lightest) < costs
        chosen &= index < tl.min(tl.where(too_long, index, NO_WORKER))

        count = tl.sum(chosen.to(tl.int32))
        if count > 0:
            _record_ranges(ranges, chosen, done.entry + index, task + index, 0, NO_STOP, -1)
            loads, rise = schedule.assign(done.loads, assigned, chosen, done.entry + index, costs, groups)
            unassigned = done.unassigned - tl.sum(tl.where(chosen, costs, 0))
            done = Progress(loads, done.entry + count, unassigned, done.to_share - rise, done.partials, done.cut_tasks)
        else:
            done = _assign_in_splits(queue, task, done, assigned, ranges, cut_tasks, max_cuts)
        task += tl.maximum(count, 1)
    return done


@triton.jit
def _assign_in_splits(
    queue: Queue,
    task: tl.tensor,
    done: Progress,
    assigned: Assignments,
    ranges: SplitRanges,
    cut_tasks: tl.tensor,
    max_cuts: tl.tensor,
) -> Progress:
    whole, group = queue.tasks + task * SPLIT_FIELDS, tl.load(queue.groups + task)
    loads, entry, unassigned, to_share, partial, num_cut = done
    cost, first_tile = tl.load(whole + SPLIT.cost), task * 0
    while cost > 0:
        to_share = _even_share(loads, to_share, unassigned)
        split_cost = tl.where(partial - num_cut < max_cuts, _cut_off(cost, to_share), cost)
        is_last = split_cost == cost
        is_whole, stop_tile = is_last & (first_tile == 0), first_tile + (split_cost - TASK_COST) // TILE_COST
        chosen, this_entry = schedule.lightest(loads), entry + 0 * loads.lengths
        stop = tl.where(is_last, NO_STOP, stop_tile)
        _record_ranges(ranges, chosen, this_entry, task, first_tile, stop, tl.where(is_whole, -1, partial))
        loads, rise = schedule.assign(loads, assigned, chosen, this_entry, split_cost, group)
        taken = split_cost - tl.where(is_last, 0, TASK_COST)
        cost, unassigned, to_share = cost - taken, unassigned - taken, to_share - rise
        entry, first_tile, partial = entry + 1, stop_tile, partial + tl.where(is_whole, 0, 1)

    if partial > done.partials:
        cut_task = cut_tasks + num_cut * CUT_FIELDS
        tl.store(cut_task + CUT.request, tl.load(whole + SPLIT.request))
        tl.store(cut_task + CUT.kv_head, tl.load(whole + SPLIT.kv_head))
        tl.store(cut_task + CUT.first_row, tl.load(whole + SPLIT.first_row))
        tl.store(cut_task + CUT.first_partial, done.partials)
        tl.store(cut_task + CUT.num_splits, partial - done.partials)
        num_cut += 1
    return Progress(loads, entry, unassigned, to_share, partial, num_cut)


@triton.jit
def _record_ranges(
    ranges: SplitRanges,
    chosen: tl.tensor,
    entry: tl.tensor,
    task: tl.tensor,
    first_tile: tl.tensor,
    stop_tile: tl.tensor,
    partial: tl.tensor,
) -> None:
    tl.store(ranges.tasks + entry, task, chosen)
    tl.store(ranges.first_tiles + entry, first_tile, chosen)
    tl.store(ranges.stop_tiles + entry, stop_tile, chosen)
    tl.store(ranges.partials + entry, partial, chosen)


@triton.jit
def _even_share(loads: Loads, last_estimate: tl.tensor, unassigned: tl.tensor) -> tl.tensor:
    """Among the workers below their share. Otherwise what cuts and rounding add would pile up on the last."""
    below_share = (loads.above_lightest < last_estimate) | (loads.above_lightest == 0)
    below_share &= loads.above_lightest != NO_WORKER
    count = tl.sum(below_share.to(tl.int32))
    theirs = tl.sum(tl.where(below_share, loads.above_lightest, 0).to(tl.int64))
    return (unassigned + theirs + (count - 1) * TASK_COST + count - 1) // count


@triton.jit
def _cut_off(cost: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The cost of a first split that makes up a share, or the whole cost where the rest would be too short."""
    wanted = tl.maximum(tl.minimum(share, cost), _MIN_SPLIT_COST).to(tl.int32)
    tiles_cost = (wanted - TASK_COST + TILE_COST // 2) // TILE_COST * TILE_COST
    return tl.where(cost - tiles_cost >= _MIN_SPLIT_COST, tiles_cost + TASK_COST, cost)
