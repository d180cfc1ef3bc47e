"""Choosing each task's tiles to repair, from a few of its rows against a few keys of each tile, in full precision."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.common.kernels import ranking, softmax
from fp4_backend.common.kernels.mask import is_visible
from fp4_backend.common.kernels.rows import Rows
from fp4_backend.common.kernels.softmax import MINUS_INFINITY, NO_SCORE_YET
from fp4_backend.common.selection import RANKS
from fp4_backend.native import plan
from fp4_backend.native.kernels import segments
from fp4_backend.native.kernels.packing import SLICES
from fp4_backend.native.kernels.segments import ROUND, ROUND_FIELDS, ROWS, TOKENS, Segment, Source, Span, Step

SCORES, VALUES = tl.constexpr(0), tl.constexpr(1)  # the products
_SAMPLED_ROWS, _SAMPLED_KEYS = tl.constexpr(plan.SAMPLED_ROWS), tl.constexpr(plan.SAMPLED_KEYS)
_ROW_STEP, _SHARE_UNIT = tl.constexpr(plan.ROW_STEP), tl.constexpr(plan.SHARE_UNIT)
_KEY_STEP, _BEST_RANK = tl.constexpr(plan.KEY_STEP), tl.constexpr(RANKS - 1)
_TILES_SCORED, _TILES_RANKED = tl.constexpr(16), tl.constexpr(256)  # at once


class Selection(NamedTuple):
    marks: torch.Tensor  # uint8 [task, product, tile], counted back from the task's last tile
    listed: torch.Tensor  # int32 [task, product, slot]: the selected tiles' numbers in the round, padded with -1


class Scratch(NamedTuple):
    """FP32 [program, tile, ...], counted back likewise."""

    tile_weights: torch.Tensor  # base-2 logarithms, for each sampled row
    sizes: torch.Tensor  # the root mean square of the values


@triton.jit
def select_tiles_kernel(
    step: Step,
    query: Rows,
    key: Source,
    energies: tl.tensor,
    scratch: Scratch,
    selection: Selection,
    scale: tl.tensor,
    soft_cap: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    """A program takes many tasks in turn, which bounds the scratch."""
    most_tiles, slots = tl.load(step.round + ROUND.most_tiles), tl.load(step.round + ROUND.slots)
    tile_weights = scratch.tile_weights + tl.program_id(0).to(tl.int64) * most_tiles * _SAMPLED_ROWS
    sizes = scratch.sizes + tl.program_id(0).to(tl.int64) * most_tiles
    every_row = tl.full((_SAMPLED_ROWS,), True, tl.int1)
    task = tl.program_id(0).to(tl.int64)
    while task < tl.load(step.round + ROUND.tasks):
        segment = segments.segment_of_task(step, task, KV_HEADS, key.unpacked is not None)
        first_row = (task - segment.first_task).to(tl.int32) * ROWS
        span = segments.span_of(step, segment, first_row, GROUP)
        tiles = span.stop_tile - span.first_tile
        _estimate_tile_weights(
            tile_weights, step, segment, span, first_row, query, key, scale, soft_cap, GROUP, HEAD_SIZE
        )
        _measure_values(sizes, energies, segment, span)
        tl.debug_barrier()
        for product in tl.static_range(2):
            marks = selection.marks + (2 * task + product) * most_tiles
            weights = sizes if product == VALUES else None
            ranking.rank_by_scores(marks, tile_weights, tiles, every_row, _SAMPLED_ROWS, _TILES_RANKED, 4, weights)
            tl.debug_barrier()
            tl.store(marks, _BEST_RANK, tl.load(step.round + ROUND.causal) != 0)  # the queries' own tile
            tl.debug_barrier()
            share = tl.load(step.round + ROUND_FIELDS + 2 * segment.kv_head + product)
            num_selected = tl.cdiv(tiles.to(tl.int64) * share, _SHARE_UNIT).to(tl.int32)
            last_tile = (segment.first_tile + span.stop_tile - 1).to(tl.int32)
            _select(marks, selection.listed + (2 * task + product) * slots, slots, tiles, num_selected, last_tile)
        tl.debug_barrier()
        task += tl.num_programs(0)


@triton.jit
def _estimate_tile_weights(
    tile_weights: tl.tensor,
    step: Step,
    segment: Segment,
    span: Span,
    first_row: tl.tensor,
    query: Rows,
    key: Source,
    scale: tl.tensor,
    soft_cap: tl.tensor | None,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    count, sample = tl.maximum(tl.minimum(segment.query_len * GROUP - first_row, ROWS), 1), tl.arange(0, _SAMPLED_ROWS)
    row = first_row + count - 1 - sample * _ROW_STEP % count
    queries, last_visible = (
        segments.load_queries(query, segment, row[:, None], GROUP, HEAD_SIZE),
        segments.position_of(step, segment, row, GROUP),
    )
    window, tiles = tl.load(step.round + ROUND.window), span.stop_tile - span.first_tile
    column = tl.arange(0, _TILES_SCORED * _SAMPLED_KEYS)[:, None]
    for first in tl.range(0, tiles, _TILES_SCORED, num_stages=1):
        tile = tl.maximum(span.stop_tile - 1 - first - column // _SAMPLED_KEYS, 0)
        position = tile * TOKENS + column % _SAMPLED_KEYS * _KEY_STEP + _KEY_STEP // 2
        scores = softmax.product(segments.load_tokens(key, segment, position, HEAD_SIZE), queries.T, None) * scale
        scores = softmax.cap_scores(scores, soft_cap)
        age = last_visible[None, :] - position
        scores = tl.where(is_visible(age, window), scores, MINUS_INFINITY)
        scores = scores.reshape(_TILES_SCORED, _SAMPLED_KEYS, _SAMPLED_ROWS)
        row_max = tl.maximum(tl.max(scores, 1), NO_SCORE_YET)
        logs = softmax.normalize(tl.sum(tl.exp2(scores - row_max[:, None, :]), 1), row_max)[1]
        back = (first + tl.arange(0, _TILES_SCORED))[:, None]
        tl.store(tile_weights + back * _SAMPLED_ROWS + sample[None, :], logs, back < tiles)


@triton.jit
def _measure_values(sizes: tl.tensor, energies: tl.tensor, segment: Segment, span: Span) -> None:
    """Each tile's size, over the largest. The first pass finds that."""
    tiles, largest = span.stop_tile - span.first_tile, 0.0
    for is_second in tl.static_range(2):
        for first in range(0, tiles, _TILES_RANKED):
            back = first + tl.arange(0, _TILES_RANKED)
            tile = tl.maximum(span.stop_tile - 1 - back, span.first_tile)
            slices = energies + ((segment.first_tile + tile) * SLICES)[:, None] + tl.arange(0, SLICES)[None, :]
            size = tl.sqrt(tl.sum(tl.load(slices), 1) / tl.minimum(segment.length - tile * TOKENS, TOKENS))
            if is_second:
                tl.store(sizes + back, size / largest, back < tiles)
            else:
                largest = tl.maximum(largest, tl.max(size))


@triton.jit
def _select(
    marks: tl.tensor,
    listed: tl.tensor,
    slots: tl.tensor,
    tiles: tl.tensor,
    num_selected: tl.tensor,
    last_tile: tl.tensor,
) -> None:
    """`marks` holds the ranks before."""
    cutoff = ranking.find_cutoff(marks, 0, tiles, num_selected, _TILES_RANKED)
    for first in range(0, tiles, _TILES_RANKED):
        back = first + tl.arange(0, _TILES_RANKED)
        rank = tl.load(marks + back, back < tiles, 0).to(tl.int32)
        chosen, so_far = ranking.select(cutoff, rank, back < tiles)
        cutoff = ranking.advance(cutoff, rank, back < tiles)
        tl.store(marks + back, chosen, back < tiles)
        tl.store(listed + so_far - 1, last_tile - back, chosen)
    for first in range(num_selected, slots, _TILES_RANKED):
        unused = first + tl.arange(0, _TILES_RANKED)
        tl.store(listed + unused, -1, unused < slots)
