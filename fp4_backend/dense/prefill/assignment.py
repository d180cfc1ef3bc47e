"""Dealing a round's sorted tasks to the workers, many at a time, and cutting those that are too long.

A task that would take the lightest worker past an even share is cut there, and its rest is dealt
next. Each cut fills a worker, so there are at most as many cuts as workers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.common.kernels import schedule
from fp4_backend.common.kernels.schedule import NO_WORKER, Dealt, Loads
from fp4_backend.dense.prefill import plan
from fp4_backend.dense.prefill.tasks import CUT, CUT_FIELDS, PART, PART_FIELDS, TASK_COST, TILE_COST

NO_STOP = tl.constexpr(1 << 30)
_MIN_PART_COST = tl.constexpr(plan.MIN_PART_TILES * plan.TILE_COST + plan.TASK_COST)


class Queue(NamedTuple):
    """A round's tasks, in the order of dealing."""

    tasks: tl.tensor  # [task, Part]
    groups: tl.tensor
    first: tl.tensor
    stop: tl.tensor
    total_cost: tl.tensor


class Turns(NamedTuple):
    """int32 arrays beside `Dealt`: which part was dealt at each turn."""

    tasks: tl.tensor
    first_tiles: tl.tensor
    stop_tiles: tl.tensor
    partials: tl.tensor


class Progress(NamedTuple):
    loads: Loads
    turn: tl.tensor
    undealt: tl.tensor  # the cost of the tasks that are left
    to_share: tl.tensor  # how far the lightest worker is from an even share
    partials: tl.tensor
    cut_tasks: tl.tensor


@triton.jit
def deal_tasks(
    queue: Queue,
    dealt: Dealt,
    turns: Turns,
    first_turn: tl.tensor,
    cut_tasks: tl.tensor,
    max_cuts: tl.tensor,
    num_workers: tl.tensor,
    scratch: tl.tensor,
    LANES: tl.constexpr,
) -> Progress:
    lanes, task, none = tl.arange(0, LANES), queue.first, queue.first * 0
    tl.store(cut_tasks + lanes * CUT_FIELDS + CUT.parts, 0, lanes < max_cuts)
    idle = schedule.idle_workers(num_workers, LANES)
    done = Progress(idle, first_turn, queue.total_cost, queue.total_cost // num_workers, none, none)
    while task < queue.stop:
        place = schedule.queue_up(done.loads, num_workers, scratch)
        offered = (lanes < num_workers) & (task + place < queue.stop)
        costs = tl.load(queue.tasks + (task + place) * PART_FIELDS + PART.cost, offered, 0)
        groups = tl.load(queue.groups + task + place, offered, 0)
        chosen = schedule.next_in_turn(done.loads, costs, offered)
        too_long = chosen & (done.partials - done.cut_tasks < max_cuts)
        too_long &= _cut_off(costs, done.to_share - done.loads.above_lightest) < costs
        chosen &= place < tl.min(tl.where(too_long, place, NO_WORKER))

        count = tl.sum(chosen.to(tl.int32))
        if count > 0:
            _note_turns(turns, chosen, done.turn + place, task + place, 0, NO_STOP, -1)
            loads, rise = schedule.deal(done.loads, dealt, chosen, done.turn + place, costs, groups)
            undealt = done.undealt - tl.sum(tl.where(chosen, costs, 0))
            done = Progress(loads, done.turn + count, undealt, done.to_share - rise, done.partials, done.cut_tasks)
        else:
            done = _deal_in_parts(queue, task, done, dealt, turns, cut_tasks, max_cuts)
        task += tl.maximum(count, 1)
    return done


@triton.jit
def _deal_in_parts(
    queue: Queue, task: tl.tensor, done: Progress, dealt: Dealt, turns: Turns, cut_tasks: tl.tensor, max_cuts: tl.tensor
) -> Progress:
    whole, group = queue.tasks + task * PART_FIELDS, tl.load(queue.groups + task)
    loads, turn, undealt, to_share, partial, num_cut = done
    cost, first_tile = tl.load(whole + PART.cost), task * 0
    while cost > 0:
        to_share = _even_share(loads, to_share, undealt)
        part_cost = tl.where(partial - num_cut < max_cuts, _cut_off(cost, to_share), cost)
        is_last = part_cost == cost
        is_whole, stop_tile = is_last & (first_tile == 0), first_tile + (part_cost - TASK_COST) // TILE_COST
        chosen, this_turn = schedule.lightest(loads), turn + 0 * loads.lengths
        stop = tl.where(is_last, NO_STOP, stop_tile)
        _note_turns(turns, chosen, this_turn, task, first_tile, stop, tl.where(is_whole, -1, partial))
        loads, rise = schedule.deal(loads, dealt, chosen, this_turn, part_cost, group)
        taken = part_cost - tl.where(is_last, 0, TASK_COST)
        cost, undealt, to_share = cost - taken, undealt - taken, to_share - rise
        turn, first_tile, partial = turn + 1, stop_tile, partial + tl.where(is_whole, 0, 1)

    if partial > done.partials:
        cut_task = cut_tasks + num_cut * CUT_FIELDS
        tl.store(cut_task + CUT.request, tl.load(whole + PART.request))
        tl.store(cut_task + CUT.kv_head, tl.load(whole + PART.kv_head))
        tl.store(cut_task + CUT.first_row, tl.load(whole + PART.first_row))
        tl.store(cut_task + CUT.first_partial, done.partials)
        tl.store(cut_task + CUT.parts, partial - done.partials)
        num_cut += 1
    return Progress(loads, turn, undealt, to_share, partial, num_cut)


@triton.jit
def _note_turns(
    turns: Turns,
    chosen: tl.tensor,
    turn: tl.tensor,
    task: tl.tensor,
    first_tile: tl.tensor,
    stop_tile: tl.tensor,
    partial: tl.tensor,
) -> None:
    tl.store(turns.tasks + turn, task, chosen)
    tl.store(turns.first_tiles + turn, first_tile, chosen)
    tl.store(turns.stop_tiles + turn, stop_tile, chosen)
    tl.store(turns.partials + turn, partial, chosen)


@triton.jit
def _even_share(loads: Loads, last_estimate: tl.tensor, undealt: tl.tensor) -> tl.tensor:
    """Among the workers that have room. Without this, what cuts and rounding add would pile up on the last."""
    has_room = (loads.above_lightest < last_estimate) | (loads.above_lightest == 0)
    has_room &= loads.above_lightest != NO_WORKER
    count = tl.sum(has_room.to(tl.int32))
    theirs = tl.sum(tl.where(has_room, loads.above_lightest, 0).to(tl.int64))
    return (undealt + theirs + (count - 1) * TASK_COST + count - 1) // count


@triton.jit
def _cut_off(cost: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The cost of a first part that makes up a share, or the whole cost where the rest would be too short."""
    wanted = tl.maximum(tl.minimum(share, cost), _MIN_PART_COST).to(tl.int32)
    tiles_cost = (wanted - TASK_COST + TILE_COST // 2) // TILE_COST * TILE_COST
    return tl.where(cost - tiles_cost >= _MIN_PART_COST, tiles_cost + TASK_COST, cost)
