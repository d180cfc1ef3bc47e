"""The arithmetic of cache/reference/quantize.py, operation for operation.

Callers must compile without FMA fusion. Narrow floats are rounded with integer operations, which
need no E4M3 type and behave alike on every GPU and in the interpreter.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache import formats
from fp4_backend.cache.kernels.layout import GROUP_SIZE, MAX_SCALE_BITS, MIN_SCALE_BITS
from fp4_backend.cache.kernels.rotation import log2
from fp4_backend.common.kernels.softmax import INTERPRETED

ROW_TARGET = tl.constexpr(formats.ROW_TARGET)
MIN_ROW_FACTOR = tl.constexpr(formats.MIN_ROW_FACTOR)
FIRST_SCALE_STEP = tl.constexpr(formats.FIRST_SCALE_STEP)
LAST_SCALE_STEP = tl.constexpr(formats.LAST_SCALE_STEP)
EXPONENT_MASK = tl.constexpr(0x7F800000)
E4M3_REBIAS = tl.constexpr((127 - 7) << 3)
INFINITY = tl.constexpr(float("inf"))


class Plane(NamedTuple):
    codes: tl.tensor  # E2M1 [row, dim]
    scales: tl.tensor  # E4M3 bits [row, group]
    kept: tl.tensor  # what they stand for, before the row factors


@triton.jit
def pairwise_sum(values: tl.tensor) -> tl.tensor:
    """[row, column] to [row, 1], neighbours first."""
    for _ in tl.static_range(log2(values.shape[1])):
        values = tl.sum(values.reshape(values.shape[0], values.shape[1] // 2, 2), 2)
    return values


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    return tl.div_rn(tl.full(values.shape, 1.0, tl.float32), values)


@triton.jit
def round_to_bfloat16(values: tl.tensor) -> tl.tensor:
    """The nearest BF16, as FP32."""
    bits = values.to(tl.int32, bitcast=True)
    rounded = (bits + 0x7FFF + (bits >> 16 & 1)) & -0x10000
    return tl.where(values == values, rounded, 0x7FC00000).to(tl.float32, bitcast=True)


@triton.jit
def make_anchor(rotated_keys: tl.tensor) -> tl.tensor:
    largest = tl.max(tl.abs(rotated_keys), 1, keep_dims=True)
    largest = tl.minimum(tl.maximum(largest, MIN_ROW_FACTOR), 2.0**126)
    inverse_power = (254 << 23) - (largest.to(tl.int32, bitcast=True) & EXPONENT_MASK)
    return (rotated_keys * inverse_power.to(tl.float32, bitcast=True)).to(tl.float16)


@triton.jit
def split_off_anchor(rotated_keys: tl.tensor, anchors: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    anchors = anchors.to(tl.float32)
    norms = pairwise_sum(anchors * anchors)
    weights = tl.div_rn(pairwise_sum(rotated_keys * anchors), tl.where(norms == 0, 1.0, norms))
    weights = round_to_bfloat16(tl.where(norms == 0, 0.0, weights))
    return weights, rotated_keys - weights * anchors


@triton.jit
def largest_size(rows: tl.tensor) -> tl.tensor:
    """Each row's largest size; infinite beside a NaN."""
    return tl.max(tl.where(rows == rows, tl.abs(rows), INFINITY), 1, keep_dims=True)


@triton.jit
def row_factors(rows: tl.tensor) -> tl.tensor:
    return round_to_bfloat16(tl.maximum(largest_size(rows) * (1 / ROW_TARGET), MIN_ROW_FACTOR))


@triton.jit
def quarantine_rows(keys: tl.tensor, values: tl.tensor, factors: tl.tensor, wanted: tl.tensor) -> None:
    """cache/reference/pages.py's `quarantine`, given pointers to the rows, and the values' factors."""
    broken = wanted & (factors == INFINITY)
    tl.store(keys, tl.full(keys.shape, float("nan"), tl.float32), broken)
    tl.store(values, tl.zeros(values.shape, tl.float32), broken)


@triton.jit
def refit_factors(factors: tl.tensor, scaled: tl.tensor, kept: tl.tensor) -> tl.tensor:
    """The factors under which `kept`, the base plane of `scaled`, has no error along its row."""
    overlap = pairwise_sum(kept * scaled)
    gains = tl.div_rn(pairwise_sum(scaled * scaled), tl.where(overlap > 0, overlap, 1.0))
    return round_to_bfloat16(tl.maximum(factors * tl.where(overlap > 0, gains, 1.0), MIN_ROW_FACTOR))


@triton.jit
def quantize_rows(rows: tl.tensor) -> tuple[tl.tensor, Plane]:
    """Row factors, and the base plane."""
    factors = row_factors(rows)
    return factors, quantize_plane(rows * reciprocal(factors), FIRST_SCALE_STEP, LAST_SCALE_STEP)


@triton.jit
def quantize_plane(rows: tl.tensor, FIRST_STEP: tl.constexpr, LAST_STEP: tl.constexpr) -> Plane:
    groups = rows.reshape(rows.numel // GROUP_SIZE, GROUP_SIZE)
    sizes = tl.abs(groups)
    nearest = nearest_scale(tl.max(sizes, 1, keep_dims=True))

    best = _clamp_scale(nearest + FIRST_STEP)
    if FIRST_STEP < LAST_STEP:
        least = _squared_error(sizes, best, FIRST_STEP)
        for step in tl.static_range(FIRST_STEP + 1, LAST_STEP + 1):
            candidate = _clamp_scale(nearest + step)
            error = _squared_error(sizes, candidate, step)
            best = tl.where(error < least, candidate, best)
            least = tl.minimum(error, least)

    scales = scale_value(best)
    rounded = round_to_e2m1(tl.minimum(sizes * scale_inverse(scales), 6.0))
    magnitudes = e2m1_magnitudes(rounded)
    codes = (magnitudes & 7) + tl.where((groups < 0) & (magnitudes > 0), 8, 0)
    values = tl.where(groups < 0, -rounded, rounded) * scales
    scale_bits = best.reshape(rows.shape[0], rows.shape[1] // GROUP_SIZE)
    return Plane(codes.reshape(rows.shape), scale_bits, values.reshape(rows.shape))


@triton.jit
def pack_quads(codes: tl.tensor) -> tl.tensor:
    """[row, dim] codes, four to a half word."""
    dim = tl.arange(0, codes.shape[1])[None, :]
    in_byte = tl.where(dim % 2 == 0, (codes & 8) << 4 | (codes & 7) << 1, (codes & 7) << 4 | codes >> 3)
    return tl.sum((in_byte << (dim // 2 % 2 * 8)).reshape(codes.shape[0], codes.shape[1] // 4, 4), 2).to(tl.int16)


@triton.jit
def nearest_scale(largest: tl.tensor) -> tl.tensor:
    """The E4M3 bits that bring a group's largest size nearest to 6."""
    bits = tl.minimum(tl.maximum(largest * (1 / 6), 2.0**-6), 240.0).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - E4M3_REBIAS


@triton.jit
def e2m1_magnitudes(rounded: tl.tensor) -> tl.tensor:
    """From 1 up, a code is the float's exponent and first mantissa bit."""
    return tl.where(rounded < 1, (rounded * 2).to(tl.int32), (rounded.to(tl.int32, bitcast=True) >> 22) - 252)


@triton.jit
def _clamp_scale(bits: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(bits, MIN_SCALE_BITS), MAX_SCALE_BITS)


@triton.jit
def scale_value(bits: tl.tensor) -> tl.tensor:
    return ((bits + E4M3_REBIAS) << 20).to(tl.float32, bitcast=True)


@triton.jit
def scale_inverse(scales: tl.tensor) -> tl.tensor:
    """Correctly rounded, by one Newton step. A division would branch, and keep candidates from overlapping."""
    if INTERPRETED:
        return reciprocal(scales)
    rough = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [scales], tl.float32, True, 1)
    return tl.fma(rough, tl.fma(-scales, rough, 1.0), rough)


@triton.jit
def _squared_error(sizes: tl.tensor, scale_bits: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    scales = scale_value(scale_bits)
    scaled = sizes * scale_inverse(scales)
    if STEP < 0:  # from the nearest scale up, nothing reaches 7, which would round to 8
        scaled = tl.minimum(scaled, 6.0)
    misses = tl.fma(round_to_e2m1(scaled), scales, -sizes)  # the product is exact, so fusing changes nothing
    return pairwise_sum(misses * misses)


@triton.jit
def round_to_e2m1(sizes: tl.tensor) -> tl.tensor:
    """Adding a number whose last bit is worth the spacing of E2M1 rounds to it, ties to even."""
    power = (tl.maximum(sizes, 1.0).to(tl.int32, bitcast=True) & EXPONENT_MASK).to(tl.float32, bitcast=True)
    return tl.fma(power, -(2.0**22), tl.fma(power, 2.0**22, sizes))
