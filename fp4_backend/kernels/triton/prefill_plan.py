"""Costing a step's prefill tasks and dealing them out on the device, so that the host's time does not grow with them.

A task that would take the lightest worker past an even share is cut there, and its rest is dealt
next. Each cut fills a worker, so there are at most as many cuts as workers.
"""

from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl

from fp4_backend.kernels.triton import schedule
from fp4_backend.kernels.triton.prefill_tasks import (
    CUT,
    CUT_FIELDS,
    PART,
    PART_FIELDS,
    TASK_COST,
    TILE_COST,
    UNIT,
    UNIT_FIELDS,
    Sight,
    find_unit,
    keys_seen,
)
from fp4_backend.kernels.triton.schedule import BLOCK, Dealt, Loads
from fp4_backend.metadata import prefill_plan
from fp4_backend.metadata.prefill_plan import CutTask, Layout, Part, PrefillPlan, PrefillShape, Round, Unit

_MIN_PART_COST = tl.constexpr(prefill_plan.MIN_PART_TILES * prefill_plan.TILE_COST + prefill_plan.TASK_COST)
_NO_STOP = tl.constexpr(1 << 30)
_TASK_FIELDS = tl.constexpr(Part._fields.index("first_tile"))  # the columns that all parts of a task share
_GROUP_STEP = tl.constexpr(1 << 30)  # of a sort key; above any cost


class Turns(NamedTuple):
    """int32 arrays beside `Dealt`: which part was dealt at each turn."""

    tasks: tl.tensor
    first_tiles: tl.tensor
    stop_tiles: tl.tensor
    partials: tl.tensor
    by_worker: tl.tensor


_SCRATCH_ARRAYS = len(Dealt._fields) + len(Turns._fields)


def make_plan(shape: PrefillShape, layout: Layout, device: torch.device, balance: bool) -> PrefillPlan:
    settings, num_units, num_rounds = shape.settings, len(layout.units) - 1, len(layout.round_starts) - 1
    lengths = np.stack(layout.lengths, 1).ravel()
    table = _upload(np.concatenate([lengths, layout.units.ravel(), layout.round_starts]), device)
    planned, table = table[: len(lengths)], table[len(lengths) :]
    edges = Unit(*layout.units[layout.round_starts].T.tolist())
    starts, first_tasks, first_pages = layout.round_starts.tolist(), edges.first_task, edges.first_page
    rounds = tuple(
        Round(range(starts[i], starts[i + 1]), first_tasks[i + 1] - first_tasks[i], first_pages[i + 1] - first_pages[i])
        for i in range(num_rounds)
    )
    num_tasks, max_cuts = first_tasks[-1], settings.workers if balance and layout.may_cut else 0

    def int32(*size: int) -> torch.Tensor:
        return torch.empty(size, dtype=torch.int32, device=device)

    tasks, task_costs = int32(num_tasks, len(Part._fields)), int32(num_tasks)
    sort_keys = torch.empty(num_tasks, dtype=torch.int64, device=device)
    list_tasks_kernel[(triton.cdiv(num_tasks, BLOCK.value),)](
        table,
        num_units,
        num_rounds,
        tasks,
        task_costs,
        sort_keys,
        shape.window,
        int(shape.exact_chunks),
        shape.group,
        settings.rows,
        settings.tile_tokens,
    )
    if not balance:
        offsets = _one_task_each(first_tasks, device)
        return PrefillPlan(shape, rounds, planned, table, tasks, offsets, None, task_costs, task_costs)

    max_parts = num_tasks + num_rounds * max_cuts
    parts, offsets = int32(max_parts, len(Part._fields)), int32(num_rounds, settings.workers + 1)
    part_costs, cut_tasks = int32(max_parts), int32(num_rounds, max_cuts, len(CutTask._fields))
    deal_tasks_kernel[(num_rounds,)](
        table,
        num_units,
        tasks,
        *sort_keys.sort(stable=True),
        int32(_SCRATCH_ARRAYS, max_parts),
        max_parts,
        parts,
        part_costs,
        offsets,
        cut_tasks,
        settings.workers,
        max_cuts,
        LANES=triton.next_power_of_2(settings.workers),
        num_warps=1,
    )
    return PrefillPlan(
        shape, rounds, planned, table, parts, offsets, cut_tasks if max_cuts else None, task_costs, part_costs
    )


def _upload(array: np.ndarray, device: torch.device) -> torch.Tensor:
    """A copy from pageable memory could wait for the GPU."""
    host = torch.from_numpy(array)
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


def _one_task_each(first_tasks: list[int], device: torch.device) -> torch.Tensor:
    edges = np.array(first_tasks, np.int32)[:, None]
    workers = np.arange(np.diff(first_tasks).max() + 1, dtype=np.int32)
    return _upload(np.minimum(edges[:-1] + workers, edges[1:]), device)


@triton.jit(do_not_specialize=["num_units", "num_rounds", "window", "exact_chunks", "group", "rows", "tile_tokens"])
def list_tasks_kernel(
    units: tl.tensor,
    num_units: tl.tensor,
    num_rounds: tl.tensor,
    tasks: tl.tensor,
    costs: tl.tensor,
    sort_keys: tl.tensor,
    window: tl.tensor,
    exact_chunks: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    tile_tokens: tl.tensor,
) -> None:
    """Every task as one whole part, a unit's longest first. The keys sort by head group, then by falling cost."""
    task = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    task = tl.minimum(task, tl.load(units + num_units * UNIT_FIELDS + UNIT.first_task).to(tl.int32) - 1)
    unit = find_unit(units, UNIT.first_task, task, 0, num_units)
    first_row = (tl.load(unit + UNIT_FIELDS + UNIT.first_task).to(tl.int32) - 1 - task) * rows
    query_len, kv_len = tl.load(unit + UNIT.query_len).to(tl.int32), tl.load(unit + UNIT.kv_len).to(tl.int32)
    seen = keys_seen(first_row, query_len, kv_len, Sight(window, exact_chunks), group, rows, tile_tokens)
    cost = seen.tiles * TILE_COST + TASK_COST
    tl.store(costs + task, cost)
    tl.store(sort_keys + task, (tl.load(unit + UNIT.head_group) + 1) * _GROUP_STEP - cost)

    first_page = tl.load(unit + UNIT.first_page)
    room = first_page
    for later_round in range(1, num_rounds):
        opener = units + tl.load(_round_starts(units, num_units) + later_round) * UNIT_FIELDS
        room = tl.where(task >= tl.load(opener + UNIT.first_task), first_page - tl.load(opener + UNIT.first_page), room)
    part = tasks + task * PART_FIELDS
    tl.store(part + PART.request, tl.load(unit + UNIT.request))
    tl.store(part + PART.kv_head, tl.load(unit + UNIT.kv_head))
    tl.store(part + PART.first_row, first_row)
    tl.store(part + PART.room, room)
    tl.store(part + PART.room_pages, tl.load(unit + UNIT_FIELDS + UNIT.first_page) - first_page)
    tl.store(part + PART.first_tile, 0)
    tl.store(part + PART.stop_tile, _NO_STOP)
    tl.store(part + PART.partial, -1)


@triton.jit(do_not_specialize=["num_units", "max_parts", "num_workers", "max_cuts"])
def deal_tasks_kernel(
    units: tl.tensor,
    num_units: tl.tensor,
    tasks: tl.tensor,
    sorted_keys: tl.tensor,
    sorted_tasks: tl.tensor,
    scratch: tl.tensor,
    max_parts: tl.tensor,
    parts: tl.tensor,
    part_costs: tl.tensor,
    offsets: tl.tensor,
    cut_tasks: tl.tensor,
    num_workers: tl.tensor,
    max_cuts: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """A program a round."""
    this_round = tl.program_id(0)
    edges = _round_starts(units, num_units) + this_round
    first_task = tl.load(units + tl.load(edges) * UNIT_FIELDS + UNIT.first_task).to(tl.int32)
    stop_task = tl.load(units + tl.load(edges + 1) * UNIT_FIELDS + UNIT.first_task).to(tl.int32)
    first_turn = first_task + this_round * max_cuts
    dealt = Dealt(scratch, scratch + max_parts, scratch + 2 * max_parts, scratch + 3 * max_parts)
    scratch += 4 * max_parts
    turns = Turns(scratch, scratch + max_parts, scratch + 2 * max_parts, scratch + 3 * max_parts, scratch + 4 * max_parts)
    cut_tasks += this_round * max_cuts * CUT_FIELDS
    tl.store(cut_tasks + tl.arange(0, LANES) * CUT_FIELDS + CUT.parts, 0, tl.arange(0, LANES) < max_cuts)

    undealt = tl.zeros((), tl.int64)
    for block in range(first_task, stop_task, BLOCK):
        place = block + tl.arange(0, BLOCK)
        undealt += tl.sum(tl.where(place < stop_task, _cost_of(tl.load(sorted_keys + place, place < stop_task)), 0))
    to_share = undealt // num_workers  # how far the lightest worker is from an even share
    loads, turn, num_cut, partial = schedule.idle_workers(num_workers, LANES), first_turn, 0, 0
    key = tl.load(sorted_keys + first_task)
    for place in range(first_task, stop_task):
        cost, group, task = _cost_of(key).to(tl.int32), (key // _GROUP_STEP).to(tl.int32), tl.load(sorted_tasks + place)
        key = tl.load(sorted_keys + tl.minimum(place + 1, stop_task - 1))
        first_tile, first_partial, rest_fits = 0, partial, False
        while not rest_fits:
            part_cost = cost
            if (cost > to_share) & (partial - num_cut < max_cuts):
                to_share = _even_share(loads, to_share, undealt)
                part_cost = _cut_off(cost, to_share)
            rest_fits = part_cost == cost
            stop_tile = first_tile + (part_cost - TASK_COST) // TILE_COST
            is_whole = rest_fits & (first_tile == 0)
            tl.store(turns.tasks + turn, task)
            tl.store(turns.first_tiles + turn, first_tile)
            tl.store(turns.stop_tiles + turn, tl.where(rest_fits, _NO_STOP, stop_tile))
            tl.store(turns.partials + turn, tl.where(is_whole, -1, partial))
            loads, rise = schedule.deal(loads, dealt, turn, part_cost, group)
            taken = part_cost - tl.where(rest_fits, 0, TASK_COST)
            cost, undealt, to_share = cost - taken, undealt - taken, to_share - rise
            turn, first_tile, partial = turn + 1, stop_tile, partial + tl.where(is_whole, 0, 1)
        if partial > first_partial:
            _note_cut(cut_tasks + num_cut * CUT_FIELDS, tasks + task * PART_FIELDS, first_partial, partial)
            num_cut += 1

    offsets += this_round * (num_workers + 1)
    schedule.list_by_worker(loads, dealt, first_turn, turn, turns.by_worker, offsets, num_workers)
    _write_parts(tasks, dealt, turns, first_turn, turn, parts, part_costs)


@triton.jit
def _round_starts(units: tl.tensor, num_units: tl.tensor) -> tl.tensor:
    return units + (num_units + 1) * UNIT_FIELDS


@triton.jit
def _cost_of(sort_key: tl.tensor) -> tl.tensor:
    return -sort_key & _GROUP_STEP - 1


@triton.jit
def _even_share(loads: Loads, last_estimate: tl.tensor, undealt: tl.tensor) -> tl.tensor:
    """Among the workers that have room. Without this, what cuts and rounding add would pile up on the last."""
    has_room = (loads.above_lightest < last_estimate) | (loads.above_lightest == 0)
    has_room &= loads.above_lightest != schedule.NO_WORKER
    count = tl.sum(has_room.to(tl.int32))
    theirs = tl.sum(tl.where(has_room, loads.above_lightest, 0).to(tl.int64))
    return (undealt + theirs + (count - 1) * TASK_COST + count - 1) // count


@triton.jit
def _cut_off(cost: tl.tensor, share: tl.tensor) -> tl.tensor:
    """The cost of a first part that makes up a share, or the whole cost where the rest would be too short."""
    wanted = tl.maximum(tl.minimum(share, cost).to(tl.int32), _MIN_PART_COST)
    tiles_cost = (wanted - TASK_COST + TILE_COST // 2) // TILE_COST * TILE_COST
    return tl.where(cost - tiles_cost >= _MIN_PART_COST, tiles_cost + TASK_COST, cost)


@triton.jit
def _note_cut(cut_task: tl.tensor, task: tl.tensor, first_partial: tl.tensor, stop_partial: tl.tensor) -> None:
    tl.store(cut_task + CUT.request, tl.load(task + PART.request))
    tl.store(cut_task + CUT.kv_head, tl.load(task + PART.kv_head))
    tl.store(cut_task + CUT.first_row, tl.load(task + PART.first_row))
    tl.store(cut_task + CUT.first_partial, first_partial)
    tl.store(cut_task + CUT.parts, stop_partial - first_partial)


@triton.jit
def _write_parts(
    tasks: tl.tensor,
    dealt: Dealt,
    turns: Turns,
    first: tl.tensor,
    stop: tl.tensor,
    parts: tl.tensor,
    part_costs: tl.tensor,
) -> None:
    for block in range(first, stop, BLOCK):
        place = tl.minimum(block + tl.arange(0, BLOCK), stop - 1)
        turn, part = tl.load(turns.by_worker + place), parts + place * PART_FIELDS
        task = tasks + tl.load(turns.tasks + turn) * PART_FIELDS
        for field in tl.static_range(_TASK_FIELDS):
            tl.store(part + field, tl.load(task + field))
        tl.store(part + PART.first_tile, tl.load(turns.first_tiles + turn))
        tl.store(part + PART.stop_tile, tl.load(turns.stop_tiles + turn))
        tl.store(part + PART.partial, tl.load(turns.partials + turn))
        tl.store(part_costs + place, tl.load(dealt.costs + turn))
