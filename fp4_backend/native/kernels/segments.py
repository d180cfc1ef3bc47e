"""Finding a unit's segment and a task's tiles in a round of the plan, and reading rows before they are packed."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.kernels.mask import Mask, cached_range, window_start
from fp4_backend.common.kernels.rows import Rows, row_pointers
from fp4_backend.dense.prefill.tasks import TABLE, number_columns
from fp4_backend.dense.prefill.units import Unit, Units, extent, unit_at
from fp4_backend.native import plan

ROUND, ROUND_FIELDS = number_columns(plan.Round)
ROWS, TOKENS = tl.constexpr(plan.TILE_ROWS), tl.constexpr(plan.TILE_TOKENS)
_TILE_PAGES = tl.constexpr(plan.TILE_PAGES)


class Step(NamedTuple):
    """A round of a plan, and the batch that it refers to. Its tensors are 16-byte aligned."""

    round: torch.Tensor  # a row of NativePlan.table
    table: torch.Tensor
    query_offsets: torch.Tensor
    key_offsets: torch.Tensor  # into the keys and values that are not cached
    kv_lens: torch.Tensor


class Source(NamedTuple):
    """Keys or values."""

    given: Rows | None
    unpacked: Rows | None  # the round's cached rows, in their segments


class Segment(NamedTuple):
    number: tl.tensor  # of its unit. Like the tile and the task below, it counts from the round's first
    kv_head: tl.tensor
    first_tile: tl.tensor
    first_task: tl.tensor
    first_token: tl.tensor
    query_len: tl.tensor
    prefix_len: tl.tensor  # positions count from the segment's start, here and below
    length: tl.tensor  # no more than the segment holds, even if the request has outgrown its plan
    cached: tl.tensor
    first_given: tl.tensor


class Span(NamedTuple):
    """What a task sees."""

    first_query: tl.tensor  # positions; without causality, every query is at the last key
    last_query: tl.tensor
    first_tile: tl.tensor
    stop_tile: tl.tensor


@triton.jit
def segment_of(step: Step, unit: Unit, KV_HEADS: tl.constexpr, HAS_CACHE: tl.constexpr) -> Segment:
    units, request = _units(step, KV_HEADS), tl.load(step.round + ROUND.first_request) + unit.request
    first_token, kv_len = tl.load(step.query_offsets + request), tl.load(step.kv_lens + request)
    query_len = tl.load(step.query_offsets + request + 1) - first_token
    mask = Mask(tl.load(step.round + ROUND.window), tl.load(step.round + ROUND.exact_chunks))
    start, cached_stop = cached_range(query_len, kv_len, mask)
    origin = start // PAGE * PAGE
    first_page, pages = extent(units, unit, TABLE.pages_before)
    return Segment(
        unit.request * KV_HEADS + unit.kv_head - tl.load(step.round + ROUND.first_unit),
        unit.kv_head,
        (first_page - tl.load(step.round + ROUND.first_page)) // _TILE_PAGES,
        extent(units, unit, TABLE.tasks_before)[0] - tl.load(step.round + ROUND.first_task),
        first_token,
        query_len,
        kv_len - query_len - origin,
        tl.minimum(kv_len - origin, pages * PAGE),
        cached_stop - origin if HAS_CACHE else origin,
        tl.load(step.key_offsets + request),
    )


@triton.jit
def segment_of_task(step: Step, task: tl.tensor, KV_HEADS: tl.constexpr, HAS_CACHE: tl.constexpr) -> Segment:
    unit = unit_at(_units(step, KV_HEADS), TABLE.tasks_before, tl.load(step.round + ROUND.first_task) + task)
    return segment_of(step, unit, KV_HEADS, HAS_CACHE)


@triton.jit
def segment_of_tile(step: Step, tile: tl.tensor, KV_HEADS: tl.constexpr, HAS_CACHE: tl.constexpr) -> Segment:
    page = tl.load(step.round + ROUND.first_page) + tile * _TILE_PAGES
    return segment_of(step, unit_at(_units(step, KV_HEADS), TABLE.pages_before, page), KV_HEADS, HAS_CACHE)


@triton.jit
def position_of(step: Step, segment: Segment, row: tl.tensor, GROUP: tl.constexpr) -> tl.tensor:
    """Of the last key that each of a unit's query rows sees."""
    causal = tl.load(step.round + ROUND.causal) != 0
    return tl.minimum(tl.where(causal, segment.prefix_len + row // GROUP, segment.length), segment.length - 1)


@triton.jit
def span_of(step: Step, segment: Segment, first_row: tl.tensor, GROUP: tl.constexpr) -> Span:
    first, last = (
        position_of(step, segment, first_row, GROUP),
        position_of(step, segment, first_row + (ROWS - 1), GROUP),
    )
    start = window_start(first, tl.load(step.round + ROUND.window))
    return Span(first, last, start // TOKENS, (last + TOKENS) // TOKENS)


@triton.jit
def load_queries(
    query: Rows, segment: Segment, row: tl.tensor, GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr
) -> tl.tensor:
    """`row` is [row, 1]. Rows past the last are zeros."""
    pointers = row_pointers(query, segment.first_token + row // GROUP, segment.kv_head * GROUP + row % GROUP, HEAD_SIZE)
    return tl.load(pointers, row < segment.query_len * GROUP, 0.0)


@triton.jit
def load_tokens(
    source: Source, segment: Segment, position: tl.tensor, HEAD_SIZE: tl.constexpr, BY_DIM: tl.constexpr = False
) -> tl.tensor:
    """`position` is [token, 1]. Tokens past the last are zeros.

    BY_DIM keeps the load narrow, so that with a thread for each dim, each holds whole groups of tokens.
    """
    if source.given is not None:
        pointers = row_pointers(
            source.given, segment.first_given + position - segment.cached, segment.kv_head, HEAD_SIZE
        )
    if source.unpacked is not None:
        unpacked = row_pointers(source.unpacked, segment.first_tile * TOKENS + position, segment.kv_head * 0, HEAD_SIZE)
        pointers = unpacked if source.given is None else tl.where(position < segment.cached, unpacked, pointers)
    if BY_DIM:
        pointers = tl.max_contiguous(tl.multiple_of(pointers, (2, 2)), (1, 2))
    return tl.load(pointers, position < segment.length, 0.0)


@triton.jit
def _units(step: Step, KV_HEADS: tl.constexpr) -> Units:
    return Units(step.table, tl.load(step.round + ROUND.requests), KV_HEADS, 0)
