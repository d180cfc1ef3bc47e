"""The arithmetic of cache/reference/quantize.py, operation for operation.

Callers must compile without FMA fusion. Narrow floats are rounded with integer operations, which
need no E4M3 type and behave alike on every GPU and in the interpreter.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache import formats
from fp4_backend.cache.kernels.layout import GROUP_SIZE
from fp4_backend.cache.kernels.rotation import log2
from fp4_backend.common.kernels.softmax import INTERPRETED

ROW_TARGET = tl.constexpr(formats.ROW_TARGET)
MIN_ROW_FACTOR = tl.constexpr(formats.MIN_ROW_FACTOR)
MIN_SCALE, MAX_SCALE = tl.constexpr(formats.MIN_SCALE), tl.constexpr(formats.MAX_SCALE)
FIRST_SCALE_STEP = tl.constexpr(formats.FIRST_SCALE_STEP)
LAST_SCALE_STEP = tl.constexpr(formats.LAST_SCALE_STEP)
EXPONENT_MASK = tl.constexpr(0x7F800000)
E4M3_REBIAS = tl.constexpr((127 - 7) << 3)
INFINITY = tl.constexpr(float("inf"))


class Plane(NamedTuple):
    rounded: tl.tensor  # E2M1 numbers [row, dim], as FP32
    scales: tl.tensor  # E4M3 bits [row, group]
    kept: tl.tensor  # what they stand for, before the row factors


@triton.jit
def pairwise_sum(values: tl.tensor) -> tl.tensor:
    """[row, column] to [row, 1], neighbours first."""
    LEVELS: tl.constexpr = log2(values.shape[1])
    values = values.reshape([values.shape[0]] + [2] * LEVELS)
    for level in tl.static_range(LEVELS):
        values = tl.sum(values, LEVELS - level) if INTERPRETED else tl.reduce(values, LEVELS - level, _add_in_order)
    return values[:, None]


@triton.jit
def _add_in_order(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """LLVM's vectoriser can reorder the sums that it sees, even without fast math."""
    return tl.inline_asm_elementwise("add.rn.f32 $0, $1, $2;", "=f,f,f", [left, right], tl.float32, True, 1)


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
    """Each row's largest size; infinite beside a NaN, whose bits are the larger integer."""
    bits = tl.max(rows.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)
    return tl.minimum(bits, EXPONENT_MASK).to(tl.float32, bitcast=True)


@triton.jit
def row_factors(rows: tl.tensor) -> tl.tensor:
    return round_to_bfloat16(tl.maximum(largest_size(rows) * (1 / ROW_TARGET), MIN_ROW_FACTOR))


@triton.jit
def quarantine_rows(
    keys: tl.tensor, values: tl.tensor, factors: tl.tensor, wanted: tl.tensor, in_values: tl.tensor | None = None
) -> None:
    """cache/reference/pages.py's `quarantine`, given pointers to the rows, and the values' factors.

    `in_values` marks the pointers that lie within a value, if not all do.
    """
    broken = wanted & (factors == INFINITY)
    tl.store(keys, tl.full(keys.shape, float("nan"), tl.float32), broken)
    tl.store(values, tl.zeros(values.shape, tl.float32), broken if in_values is None else broken & in_values)


@triton.jit
def count_broken(broken_rows: tl.tensor, factors: tl.tensor, counted: tl.tensor) -> None:
    """`counted` is [row, lane], and only a row's first lane counts."""
    broken = counted & (factors == INFINITY) & (tl.arange(0, counted.shape[1]) == 0)
    tl.atomic_add(tl.broadcast_to(broken_rows, broken.shape), 1, broken, sem="relaxed")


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
    scales = scale_value(nearest_scale(tl.max(tl.abs(groups), 1, keep_dims=True)))
    if FIRST_STEP < LAST_STEP:
        scales = _best_scales(tl.abs(groups), scales, FIRST_STEP, LAST_STEP)
    rounded = round_to_e2m1(tl.clamp(groups * scale_inverse(scales), -6.0, 6.0))
    scale_bits = (scales.to(tl.int32, bitcast=True) >> 20) - E4M3_REBIAS
    scale_bits = scale_bits.reshape(rows.shape[0], rows.shape[1] // GROUP_SIZE)
    return Plane(rounded.reshape(rows.shape), scale_bits, (rounded * scales).reshape(rows.shape))


@triton.jit
def _best_scales(sizes: tl.tensor, nearest: tl.tensor, FIRST_STEP: tl.constexpr, LAST_STEP: tl.constexpr) -> tl.tensor:
    """Of the scales that lie so many E4M3 steps from the [group, 1] `nearest`.

    Three neighbours share the numbers that round to E2M1: near where its spacing doubles, both spacings round alike.
    """
    tl.static_assert((LAST_STEP - FIRST_STEP + 1) % 3 == 0, "candidates come in threes")
    best, least = nearest, INFINITY
    for middle in tl.static_range(FIRST_STEP + 1, LAST_STEP, 3):
        rounders = tl.maximum(sizes * (_rough_inverse(_stepped(nearest, middle)) * 2.0**22), 2.0**22)
        rounders = (rounders.to(tl.int32, bitcast=True) & EXPONENT_MASK).to(tl.float32, bitcast=True)
        for step in tl.static_range(middle - 1, middle + 2):
            scales = _stepped(nearest, step)
            # Only a tie can round otherwise than in the reference, and it misses by as much either way.
            rounded = tl.fma(sizes, _rough_inverse(scales), rounders) - rounders
            if step < 0:  # from the nearest scale up, nothing reaches 7, which would round to 8
                rounded = tl.minimum(rounded, 6.0)
            misses = tl.fma(rounded, scales, -sizes)  # the product is exact, so fusing changes nothing
            error = pairwise_sum(misses * misses)
            best, least = tl.where(error < least, scales, best), tl.minimum(error, least)
    return best


@triton.jit
def _stepped(scales: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    scales = (scales.to(tl.int32, bitcast=True) + (STEPS << 20)).to(tl.float32, bitcast=True)
    return tl.maximum(scales, MIN_SCALE) if STEPS < 0 else tl.minimum(scales, MAX_SCALE)


@triton.jit
def pack_quads(rounded: tl.tensor) -> tl.tensor:
    """The codes of [row, dim] E2M1 numbers, four to a half word, as in formats.py's `pack_codes`."""
    dim = tl.arange(0, rounded.shape[1])[None, :]
    byte, first = dim // 2 % 2 * 8, dim % 2 == 0
    magnitudes = _magnitude_bits(rounded) >> (22 - byte - tl.where(first, 1, 4))
    signs = (rounded.to(tl.uint32, bitcast=True) >> 31).to(tl.int32) << (byte + tl.where(first, 7, 0))
    return tl.sum((magnitudes + signs).reshape(rounded.shape[0], rounded.shape[1] // 4, 4), 2).to(tl.int16)


@triton.jit
def nearest_scale(largest: tl.tensor) -> tl.tensor:
    """The E4M3 bits that bring a group's largest size nearest to 6."""
    bits = tl.minimum(tl.maximum(largest * (1 / 6), MIN_SCALE), MAX_SCALE).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - E4M3_REBIAS


@triton.jit
def e2m1_magnitudes(rounded: tl.tensor) -> tl.tensor:
    return _magnitude_bits(rounded) >> 22


@triton.jit
def _magnitude_bits(rounded: tl.tensor) -> tl.tensor:
    """Scaled so that 0.5 is subnormal, as in E2M1, a size has its code at bits 24 to 22 and no other bit."""
    return (tl.abs(rounded) * 2.0**-126).to(tl.int32, bitcast=True)


@triton.jit
def scale_value(bits: tl.tensor) -> tl.tensor:
    return ((bits + E4M3_REBIAS) << 20).to(tl.float32, bitcast=True)


@triton.jit
def scale_inverse(scales: tl.tensor) -> tl.tensor:
    """Correctly rounded by one Newton step, far from FP32's limits. A division would branch to deal with those."""
    if INTERPRETED:
        return reciprocal(scales)
    rough = _rough_inverse(scales)
    return tl.fma(rough, -tl.fma(scales, rough, -1.0), rough)


@triton.jit
def _rough_inverse(scales: tl.tensor) -> tl.tensor:
    """Within the last bit."""
    if INTERPRETED:
        return reciprocal(scales)
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [scales], tl.float32, True, 1)


@triton.jit
def round_to_e2m1(values: tl.tensor) -> tl.tensor:
    """Adding a number whose last bit is worth the spacing of E2M1 rounds to it, ties to even. No zero is negative."""
    power = (tl.maximum(tl.abs(values), 1.0).to(tl.int32, bitcast=True) & EXPONENT_MASK).to(tl.float32, bitcast=True)
    return tl.fma(power, -1.5 * 2**22, tl.fma(power, 1.5 * 2**22, values))
