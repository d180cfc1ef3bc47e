"""Tiles of 128 rows or 128 columns in the order that `tl.dot_scaled` takes: the even code is a byte's low half."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache import formats
from fp4_backend.cache.kernels import quantize
from fp4_backend.cache.kernels.layout import GROUP_SIZE
from fp4_backend.common.kernels.softmax import INTERPRETED
from fp4_backend.native.plan import TILE_TOKENS

_CONVERT_PAIR = tl.constexpr("{.reg .b8 pair; cvt.rn.satfinite.e2m1x2.f32 pair, $2, $1; cvt.u32.u8 $0, pair;}")


class Packed(NamedTuple):
    """uint8, in memory or in registers. Groups run along the last axis, which is the contracted one."""

    codes: torch.Tensor  # [row, column / 2]
    scales: torch.Tensor  # [row, column / 16], E4M3


class Planes(NamedTuple):
    base: Packed
    residual: Packed


def allocate_planes(tiles: int, like: torch.Tensor, with_residual: bool) -> Planes:
    def plane(count: int) -> Packed:
        values = count * TILE_TOKENS * like.shape[2]
        return Packed(*(like.new_empty(values // ratio, dtype=torch.uint8) for ratio in (2, formats.GROUP_SIZE)))

    return Planes(plane(tiles), plane(tiles if with_residual else 0))


@triton.jit
def load(plane: Packed, first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr) -> Packed:
    """`first` is the 64-bit number of the block's first value, in a plane whose rows have WIDTH values."""
    codes, scales = _pointers(plane, first, ROWS, COLUMNS, WIDTH)
    return Packed(tl.load(codes), tl.load(scales))


@triton.jit
def store(plane: Packed, first: tl.tensor, block: quantize.Plane, WIDTH: tl.constexpr) -> None:
    codes, scales = _pointers(plane, first, block.rounded.shape[0], block.rounded.shape[1], WIDTH)
    tl.store(codes, _pair_up(quantize.e2m1_magnitudes(block.rounded) + tl.where(block.rounded < 0, 8, 0)))
    tl.store(scales, block.scales.to(tl.uint8))


@triton.jit
def decode(block: Packed) -> tl.tensor:
    ROWS: tl.constexpr = block.codes.shape[0]
    pairs = block.codes.to(tl.int32)
    codes = tl.join(pairs & 15, pairs >> 4).reshape(ROWS, block.scales.shape[1], GROUP_SIZE)
    sizes = tl.where((codes & 7) < 2, (codes & 1) * 0.5, (((codes & 7) + 252) << 22).to(tl.float32, bitcast=True))
    values = tl.where(codes > 7, -sizes, sizes) * quantize.scale_value(block.scales.to(tl.int32))[:, :, None]
    return values.reshape(ROWS, 2 * block.codes.shape[1])


@triton.jit
def product(left: Packed, right: Packed, addend: tl.tensor | None) -> tl.tensor:
    """`left` times the transpose of `right`. The interpreter would read the scales as powers of two."""
    if INTERPRETED:
        return tl.dot(decode(left), decode(right).T, addend)
    left_scales = tl.cast(left.scales, tl.float8e4nv, bitcast=True)
    right_scales = tl.cast(right.scales, tl.float8e4nv, bitcast=True)
    return tl.dot_scaled(left.codes, left_scales, "e2m1", right.codes.T, right_scales, "e2m1", addend, fast_math=True)


@triton.jit
def pack_on_chip(
    rows: tl.tensor, UNIT: tl.constexpr, SIGNED: tl.constexpr, FP4_HARDWARE: tl.constexpr
) -> tuple[Packed, tl.tensor]:
    """`rows` times UNIT with no search for scales, and what that loses. An unused result costs nothing."""
    ROWS: tl.constexpr = rows.shape[0]
    COLUMNS: tl.constexpr = rows.shape[1]
    groups = rows.reshape(ROWS, COLUMNS // GROUP_SIZE, GROUP_SIZE)
    scale_bits = quantize.nearest_scale(tl.max(tl.abs(groups) if SIGNED else groups, 2) * UNIT)
    scales = quantize.scale_value(scale_bits)[:, :, None]
    scaled = groups * (quantize.scale_inverse(scales) * UNIT)
    sizes = quantize.round_to_e2m1(tl.minimum(tl.abs(scaled) if SIGNED else scaled, 6.0))
    if FP4_HARDWARE:
        even, odd = tl.split(scaled.reshape(ROWS, COLUMNS // 2, 2))
        codes = tl.inline_asm_elementwise(_CONVERT_PAIR, "=r,f,f", [even, odd], tl.int32, True, 1).to(tl.uint8)
    else:
        codes = quantize.e2m1_magnitudes(sizes)
        codes = _pair_up((tl.where(scaled < 0, codes + 8, codes) if SIGNED else codes).reshape(ROWS, COLUMNS))
    kept = (tl.where(scaled < 0, -sizes, sizes) if SIGNED else sizes) * scales
    return Packed(codes, scale_bits.to(tl.uint8)), (groups * UNIT - kept).reshape(ROWS, COLUMNS)


@triton.jit
def _pair_up(codes: tl.tensor) -> tl.tensor:
    even, odd = tl.split(codes.reshape(codes.shape[0], codes.shape[1] // 2, 2))
    return (even | odd << 4).to(tl.uint8)


@triton.jit
def _pointers(
    plane: Packed, first: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    row = tl.arange(0, ROWS)[:, None]
    codes = plane.codes + tl.multiple_of(first >> 1, COLUMNS // 2)
    scales = plane.scales + tl.multiple_of(first >> 4, COLUMNS // GROUP_SIZE)
    return (
        codes + (row * (WIDTH // 2) + tl.arange(0, COLUMNS // 2)[None, :]),
        scales + (row * (WIDTH // GROUP_SIZE) + tl.arange(0, COLUMNS // GROUP_SIZE)[None, :]),
    )
