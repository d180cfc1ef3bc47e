"""Cutting a run of tasks that are too long for any worker, all at once, by McNaughton's wrap-around rule.

The tasks are laid along one line, and what the workers lack of an even share along another. A task is cut wherever a
worker's span ends. Every task is longer than every span, so a worker gets at most the rest of one task and a split
that ends at a cut. No worker gets a second of those, so there are at most as many cuts as workers.

A split is shorter than MIN_SPLIT_TILES where a span ends that near the end of a task, which is cut in any case.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.common.kernels import schedule
from fp4_backend.common.kernels.schedule import FAR, NO_LIMIT, NO_WORKER, Lists, Queue, Workers, count_below
from fp4_backend.dense.prefill import plan
from fp4_backend.dense.prefill.tasks import CUT, CUT_FIELDS, SPLIT, SPLIT_FIELDS, TASK_COST, TILE_COST

_MIN_TILES_COST = tl.constexpr(plan.MIN_SPLIT_TILES * plan.TILE_COST)
_MIN_SPLIT_COST = tl.constexpr(_MIN_TILES_COST.value + plan.TASK_COST)
_TASK_FIELDS = tl.constexpr(plan.Split._fields.index("first_tile"))  # the columns that all splits of a task share


class Cuts(NamedTuple):
    """Those of a round so far. They have made `count + tasks` partial results."""

    open_workers: tl.tensor  # whose lists have no split that ends at a cut
    count: tl.tensor
    tasks: tl.tensor


@triton.jit
def longest_whole(workers: Workers, loads: tl.tensor) -> tl.tensor:
    """The most that a task may cost and stay whole at this load: what is over the share would not be worth a split."""
    room = tl.minimum(workers.to_share, FAR).to(tl.int32) - loads
    return tl.maximum(room, _MIN_SPLIT_COST) + _MIN_TILES_COST - 1


@triton.jit
def cut_run(
    queue: Queue,
    first: tl.tensor,
    unassigned: tl.tensor,
    workers: Workers,
    num_workers: tl.tensor,
    cuts: Cuts,
    lists: Lists,
    entries: tl.tensor,
    cut_tasks: tl.tensor,
) -> tuple[Workers, Cuts, tl.tensor, tl.tensor]:
    """Assign the too long tasks from `first` on. Also returns how many, and their cost; a new share may leave none."""
    lane = tl.arange(0, workers.loads.shape[0])
    costs = tl.load(queue.costs + first + lane, first + lane < queue.length, 0)
    workers = Workers(workers.loads, workers.lengths, _even_share(workers, cuts.open_workers, unassigned))
    rooms = tl.minimum(workers.to_share, FAR).to(tl.int32) - workers.loads
    spans = tl.where(cuts.open_workers & (rooms >= _MIN_SPLIT_COST), rooms - TASK_COST, 0)
    task_stops = tl.cumsum(costs, 0)
    in_run = (costs >= tl.max(spans) + _MIN_SPLIT_COST) & (task_stops <= tl.sum(spans))
    count = tl.min(tl.where(in_run, lane.shape[0], lane))
    run_cost = tl.sum(tl.where(lane < count, costs, 0))

    # Each worker goes from where the one before stops to a tile of a task, which counts from the run's first.
    span_stops = tl.minimum(tl.cumsum(spans, 0), run_cost)
    stop_task = count_below(span_stops + 1, tl.where(lane < count, task_stops, NO_LIMIT), count)
    stop_tile = tl.maximum(span_stops - _before(task_stops, stop_task) - TASK_COST, 0) // TILE_COST
    start_task, start_tile = _before(stop_task, lane), _before(stop_tile, lane)
    has_rest = stop_task > start_task
    first_tile = tl.where(has_rest, 0, start_tile)
    has_cut = stop_tile > first_tile
    cut = cuts.count + tl.cumsum(has_cut.to(tl.int32), 0) - has_cut.to(tl.int32)

    # A task's last split keeps its entry. Partial results are numbered along the line.
    rest_cost = tl.load(queue.costs + first + start_task, has_rest, 0) - start_tile * TILE_COST
    rest, stored = entries + (first + start_task) * SPLIT_FIELDS, has_rest & schedule.owns(lists, first + start_task)
    tl.store(rest + SPLIT.first_tile, start_tile, stored)
    tl.store(rest + SPLIT.partial, cuts.tasks + start_task + cut, stored)
    tl.store(rest + SPLIT.cost, rest_cost, stored)
    schedule.append_fixed(lists, first + start_task, workers.lengths, has_rest)

    split_cost = (stop_tile - first_tile) * TILE_COST + TASK_COST
    split, stored = entries + (queue.length + cut) * SPLIT_FIELDS, has_cut & schedule.owns(lists, queue.length + cut)
    _copy_columns(split, entries + (first + stop_task) * SPLIT_FIELDS, stored, _TASK_FIELDS)
    shift = _alignment(stop_task, first_tile, stop_tile, num_workers)
    tl.store(split + SPLIT.first_tile, first_tile + shift, stored)
    tl.store(split + SPLIT.stop_tile, stop_tile + shift, stored)
    tl.store(split + SPLIT.partial, cuts.tasks + stop_task + cut, stored)
    tl.store(split + SPLIT.cost, split_cost, stored)
    schedule.append_fixed(lists, queue.length + cut, workers.lengths + has_rest.to(tl.int32), has_cut)

    # Here a lane is a task of the run.
    cuts_through = count_below(lane + 1, tl.where(has_cut, stop_task, NO_LIMIT), num_workers)
    cuts_before = _before(cuts_through, lane)
    row, stored = cut_tasks + (cuts.tasks + lane) * CUT_FIELDS, (lane < count) & schedule.owns(lists, first + lane)
    _copy_columns(row, entries + (first + lane) * SPLIT_FIELDS, stored, CUT.first_partial)
    tl.store(row + CUT.first_partial, cuts.count + cuts.tasks + lane + cuts_before, stored)
    tl.store(row + CUT.num_splits, cuts_through - cuts_before + 1, stored)

    added_costs = tl.where(has_rest, rest_cost, 0) + tl.where(has_cut, split_cost, 0)
    workers = schedule.add_work(workers, added_costs, has_rest.to(tl.int32) + has_cut.to(tl.int32))
    cuts = Cuts(cuts.open_workers & ~has_cut, cuts.count + tl.sum(has_cut.to(tl.int32)), cuts.tasks + count)
    return workers, cuts, count, run_cost.to(tl.int64)


@triton.jit
def _alignment(task: tl.tensor, first_tile: tl.tensor, stop_tile: tl.tensor, num_workers: tl.tensor) -> tl.tensor:
    """How far each split moves when a task's first, which may be short, goes just before its last.

    The whole spans of a KV head's tasks then read the same keys at the same time, and so share them in L2.
    """
    order, last_lane = 2 * task + (stop_tile > 0).to(tl.int32), task.shape[0] - 1
    first_cut = tl.gather(stop_tile, tl.minimum(count_below(2 * task + 1, order, num_workers), last_lane), 0)
    last_cut = _before(stop_tile, count_below(2 * task + 2, order, num_workers))
    return tl.where(first_tile == 0, last_cut, 0) - first_cut


@triton.jit
def _even_share(workers: Workers, open_workers: tl.tensor, unassigned: tl.tensor) -> tl.tensor:
    """Among the workers with room for a split, each of which pays for one more. At least one of them has room."""
    lightest = tl.min(tl.where(open_workers, workers.loads, NO_WORKER))
    has_room = open_workers & ((workers.loads + _MIN_SPLIT_COST <= workers.to_share) | (workers.loads == lightest))
    count = tl.sum(has_room.to(tl.int32))
    theirs = tl.sum(tl.where(has_room, workers.loads + TASK_COST, 0).to(tl.int64))
    # One split above the last share, the other workers have room too.
    share = tl.minimum((unassigned + theirs + count - 1) // count, workers.to_share + _MIN_SPLIT_COST)
    return tl.maximum(share, lightest + _MIN_SPLIT_COST)


@triton.jit
def _before(values: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The value before each index, and 0 before the first."""
    return tl.where(index > 0, tl.gather(values, tl.maximum(index - 1, 0), 0), 0)


@triton.jit
def _copy_columns(to_rows: tl.tensor, from_rows: tl.tensor, chosen: tl.tensor, COLUMNS: tl.constexpr) -> None:
    """The first of each row, in one load, since a load cannot pass the store before it."""
    column = tl.arange(0, 8)[:, None]
    copied = chosen[None, :] & (column < COLUMNS)
    tl.store(to_rows[None, :] + column, tl.load(from_rows[None, :] + column, copied), copied)
