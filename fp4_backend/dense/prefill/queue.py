"""Listing each round's prefill tasks in the order of assignment: by head group, and then longest first.

Tasks are sorted in blocks. Every program describes a whole block, and ranks and stores one part of it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.common.kernels.mask import Mask
from fp4_backend.common.kernels.schedule import count_below
from fp4_backend.dense.prefill.plan import Split
from fp4_backend.dense.prefill.scratch import divide_scratch
from fp4_backend.dense.prefill.tasks import NO_STOP, SPLIT_FIELDS, TABLE, TASK_COST, TILE_COST, visible_keys
from fp4_backend.dense.prefill.units import Units, extent, look_up, round_starts, total, unit_at

_BLOCK = tl.constexpr(1024)
PART = tl.constexpr(128)
_PARTS = tl.constexpr(_BLOCK.value // PART.value)
_GROUP_RANGE, _TILE_RANGE = tl.constexpr(1 << 9), tl.constexpr(1 << 12)  # of a sort key; those beyond count as equal
_LAST_KEY = tl.constexpr((1 << 31) - 1)


class Tiling(NamedTuple):
    mask: Mask
    causal: tl.tensor
    group: tl.tensor
    rows: tl.tensor
    tile_tokens: tl.tensor
    head_group_tokens: tl.tensor


@triton.jit(do_not_specialize=range(18))  # all of its arguments
def queue_prefill_kernel(
    table: tl.tensor,
    splits: tl.tensor,
    offsets: tl.tensor,
    memory: tl.tensor,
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
    max_cuts: tl.tensor,
    max_splits: tl.tensor,
    balance: tl.tensor,
) -> None:
    """The grid is (round, program). Without `balance` it makes the whole plan: a worker a task, unsorted."""
    this_round, program, programs = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    units, scratch = Units(table, num_requests, kv_heads, round_pages), divide_scratch(memory, max_splits)
    first_page, first_task = round_starts(units, this_round)
    stop_task = round_starts(units, this_round + 1)[1]
    tl.store(scratch.task_range, first_task, program == 0)
    tl.store(scratch.task_range + 1, stop_task, program == 0)
    entries = scratch.entries
    if balance == 0:
        entries = splits
        for first_worker in range(program * PART, max_splits + 1, programs * PART):
            worker = first_worker + tl.arange(0, PART)
            offset = tl.minimum(first_task + worker, stop_task)
            tl.store(offsets + this_round * (max_splits + 1) + worker, offset, worker <= max_splits)

    # Blocks and head groups count from the end, so that the last has short tasks enough to level the workers.
    tiling = Tiling(Mask(window, exact_chunks), causal, group, rows, tile_tokens, head_group_tokens)
    part = program
    while part * PART < stop_task - first_task:
        stop = stop_task - part // _PARTS * _BLOCK
        first, index = tl.maximum(stop - _BLOCK, first_task), tl.arange(0, _BLOCK)
        whole, head_group = _describe(units, tl.minimum(first + index, stop - 1), tiling, first_request, first_page)
        mine = (index // PART == part % _PARTS) & (first + index < stop)
        if balance != 0:
            index = _sort_part(head_group, whole.cost, stop - first, part % _PARTS)
        entry = first + this_round * max_cuts + index
        for field in tl.static_range(SPLIT_FIELDS):
            tl.store(entries + entry * SPLIT_FIELDS + field, whole[field], mine)
        tl.store(scratch.costs + entry, whole.cost, mine)
        tl.store(scratch.groups + entry, head_group, mine)
        part += programs


@triton.jit
def _sort_part(head_group: tl.tensor, cost: tl.tensor, count: tl.tensor, part: tl.tensor) -> tl.tensor:
    """Where the tasks of one part go in their sorted block, repeated for every part."""
    index = tl.arange(0, _BLOCK)
    by_group = tl.minimum(head_group - tl.min(head_group), _GROUP_RANGE - 1)
    by_length = _TILE_RANGE - 1 - tl.minimum(cost // TILE_COST, _TILE_RANGE - 1)
    keys = tl.where(index < count, (by_group * _TILE_RANGE + by_length) * _BLOCK + index, _LAST_KEY)
    ranks = count_below(tl.gather(keys, part * PART + tl.arange(0, PART), 0), keys, count, PART)
    return tl.gather(ranks, index % PART, 0)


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
