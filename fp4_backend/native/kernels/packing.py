"""Quantising a round's queries, keys and values, as native/reference.py does. Compile without FMA fusion."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels import quantize
from fp4_backend.cache.kernels.quantize import FIRST_SCALE_STEP, LAST_SCALE_STEP, pairwise_sum
from fp4_backend.cache.kernels.rotation import rotate
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.rows import Rows
from fp4_backend.dense.prefill.units import Unit
from fp4_backend.native import plan
from fp4_backend.native.kernels import nvfp4, segments
from fp4_backend.native.kernels.nvfp4 import Planes
from fp4_backend.native.kernels.segments import ROUND, ROWS, TOKENS, Segment, Source, Step

# The rows that a program packs. The interpreter's time goes by programs, not by elements.
SLICE = tl.constexpr(plan.TILE_TOKENS if softmax.INTERPRETED else 32)
SLICES = tl.constexpr(plan.TILE_TOKENS // SLICE.value)
_SAMPLES = tl.constexpr(plan.SMOOTHING_SAMPLES)
_DEPTH, _MAX_LEVEL = tl.constexpr(plan.SMOOTHING_DEPTH), tl.constexpr(plan.MAX_SMOOTHING_LEVEL)


class Smoothing(NamedTuple):
    """FP32 [unit, dim]."""

    centres: torch.Tensor
    scales: torch.Tensor
    first_keys: torch.Tensor  # less the centre


class PackedQueries(NamedTuple):
    """Beside the planes, FP32 [task, row], in base-2 scores."""

    planes: Planes
    factors: torch.Tensor
    shifts: torch.Tensor  # the score of the keys' centre, which the others lack
    first_scores: torch.Tensor  # of the segment's first key, exactly


class PackedTiles(NamedTuple):
    of_keys: Planes  # [tile, token, dim]
    of_values: Planes  # [tile, dim, token]
    key_factors: torch.Tensor  # FP32 [tile, token]
    value_factors: torch.Tensor
    energies: torch.Tensor  # FP32 [tile, slice]: sums of the values' squares


@triton.jit
def native_smoothing_kernel(
    step: Step,
    query: Rows,
    key: Source,
    smoothing: Smoothing,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    """A program a unit."""
    number = tl.load(step.round + ROUND.first_unit) + tl.program_id(0)
    segment = segments.segment_of(step, Unit(number // KV_HEADS, number % KV_HEADS), KV_HEADS, key.unpacked is not None)
    sample = tl.arange(0, _SAMPLES).to(tl.int64)[:, None]
    keys = (
        segments.load_tokens(key, segment, (2 * sample + 1) * segment.length // (2 * _SAMPLES), HEAD_SIZE)
        .to(tl.float32)
        .T
    )
    row = sample * segment.query_len // _SAMPLES * GROUP + sample % GROUP
    queries = segments.load_queries(query, segment, row, GROUP, HEAD_SIZE).to(tl.float32).T
    keys, queries = _finite(keys), _finite(queries)
    centre = pairwise_sum(keys) * (1 / _SAMPLES)
    ratios = _exponents(keys - centre) - _exponents(queries)
    above_mean = ratios * HEAD_SIZE - tl.sum(ratios)
    levels = tl.minimum(tl.abs(above_mean) // (4 * HEAD_SIZE), _MAX_LEVEL) * tl.where(above_mean < 0, -1, 1)

    wanted = tl.load(step.round + ROUND.smooth_keys) != 0
    centre, levels = tl.where(wanted, centre, 0.0), tl.where(wanted, levels, 0)
    index = tl.program_id(0).to(tl.int64) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[:, None]
    tl.store(smoothing.centres + index, centre)
    tl.store(smoothing.scales + index, ((127 + levels) << 23).to(tl.float32, bitcast=True))
    first_key = segments.load_tokens(key, segment, tl.zeros((1, 1), tl.int32), HEAD_SIZE).to(tl.float32).T
    tl.store(smoothing.first_keys + index, first_key - centre)


@triton.jit
def pack_queries_kernel(
    step: Step,
    query: Rows,
    smoothing: Smoothing,
    packed: PackedQueries,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    RESIDUAL: tl.constexpr,
) -> None:
    """A program a slice of a task."""
    segment = segments.segment_of_task(step, tl.program_id(0) // SLICES, KV_HEADS, HAS_CACHE=False)
    first_row = tl.program_id(0).to(tl.int64) * SLICE
    row = first_row + tl.arange(0, SLICE)[:, None]
    rows = segments.load_queries(query, segment, row - segment.first_task * ROWS, GROUP, HEAD_SIZE).to(tl.float32)
    centre, first_key = (
        _of_unit(smoothing.centres, segment, HEAD_SIZE),
        _of_unit(smoothing.first_keys, segment, HEAD_SIZE),
    )
    tl.store(packed.shifts + row, tl.sum(rows * centre, 1, keep_dims=True) * scale)
    tl.store(packed.first_scores + row, tl.sum(rows * first_key, 1, keep_dims=True) * scale)

    rows = _rotated(rows * _of_unit(smoothing.scales, segment, HEAD_SIZE))
    factors, base = quantize.quantize_rows(rows)
    tl.store(packed.factors + row, factors * scale)
    nvfp4.store(packed.planes.base, first_row * HEAD_SIZE, base, HEAD_SIZE)
    if RESIDUAL:
        residual = quantize.quantize_plane(rows * quantize.reciprocal(factors) - base.kept, 0, 0)
        nvfp4.store(packed.planes.residual, first_row * HEAD_SIZE, residual, HEAD_SIZE)


@triton.jit
def pack_tiles_kernel(
    step: Step,
    source: Source,
    smoothing: Smoothing,
    packed: PackedTiles,
    csr_offsets: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """A program a slice of a tile. It packs the base plane; or, given a block CSR, the residual of a selected tile.

    The CSR has two rows for each tile: the tasks that repair its keys, and those that repair its values.
    """
    tile, in_tile = tl.program_id(0) // SLICES, tl.program_id(0) % SLICES * SLICE
    if csr_offsets is not None:  # noqa: SIM102 - this test is made at compile time
        if tl.load(csr_offsets + 2 * tile + VALUES) == tl.load(csr_offsets + 2 * tile + VALUES + 1):
            return
    segment = segments.segment_of_tile(step, tile, KV_HEADS, source.unpacked is not None)
    first_token = tl.program_id(0).to(tl.int64) * SLICE
    token = first_token + tl.arange(0, SLICE)[:, None]
    rows = segments.load_tokens(source, segment, token - segment.first_tile * TOKENS, HEAD_SIZE, VALUES).to(tl.float32)
    if VALUES:
        planes, all_factors, first = (
            packed.of_values,
            packed.value_factors,
            (first_token - in_tile) * HEAD_SIZE + in_tile,
        )
    else:
        planes, all_factors, first = packed.of_keys, packed.key_factors, first_token * HEAD_SIZE
        scales = _of_unit(smoothing.scales, segment, HEAD_SIZE)
        rows = _rotated((rows - _of_unit(smoothing.centres, segment, HEAD_SIZE)) * quantize.reciprocal(scales))
    factors = quantize.row_factors(rows)
    scaled = rows * quantize.reciprocal(factors)
    if VALUES:
        scaled = scaled.T

    WIDTH: tl.constexpr = TOKENS if VALUES else HEAD_SIZE
    if csr_offsets is None:
        # An infinite factor could make a score of minus infinity, which hides the broken token.
        tl.store(all_factors + token, tl.where(factors < quantize.INFINITY, factors, float("nan")))
        nvfp4.store(planes.base, first, quantize.quantize_plane(scaled, FIRST_SCALE_STEP, LAST_SCALE_STEP), WIDTH)
        if VALUES:
            tl.store(packed.energies + tl.program_id(0), tl.sum(rows * rows))
    else:
        kept = nvfp4.decode(nvfp4.load(planes.base, first, scaled.shape[0], scaled.shape[1], WIDTH))
        nvfp4.store(planes.residual, first, quantize.quantize_plane(scaled - kept, 0, 0), WIDTH)


@triton.jit
def _finite(samples: tl.tensor) -> tl.tensor:
    """One broken sample would reach every row, through the centre."""
    return tl.where(tl.abs(samples) < quantize.INFINITY, samples, 0.0)


@triton.jit
def _exponents(samples: tl.tensor) -> tl.tensor:
    """Of each channel's power. A dead channel counts as merely small."""
    bits = pairwise_sum(samples * samples).to(tl.int32, bitcast=True) >> 23 & 0xFF
    return tl.maximum(bits, tl.max(bits) - _DEPTH)


@triton.jit
def _of_unit(channels: tl.tensor, segment: Segment, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    return tl.load(channels + segment.number.to(tl.int64) * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :])


@triton.jit
def _rotated(rows: tl.tensor) -> tl.tensor:
    return rotate(rows, tl.broadcast_to(tl.arange(0, rows.shape[1])[None, :], rows.shape[0], rows.shape[1]))
