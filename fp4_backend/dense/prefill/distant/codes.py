"""Rounding to the 8-bit types, and reading E4M3."""

import struct

import triton
import triton.language as tl

from fp4_backend.common.kernels import pairs
from fp4_backend.common.kernels.softmax import INTERPRETED
from fp4_backend.dense.prefill.distant import formats

_LEAST_SIZE_BITS = tl.constexpr(struct.unpack("<i", struct.pack("<f", formats.LEAST_SIZE))[0])
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with it is a whole number, in the low bits
_PAIR_ROUNDER = tl.constexpr(0x66006600)  # the same in FP16
INFINITY_BITS, _MANTISSA_BITS = tl.constexpr(0x7F800000), tl.constexpr(0x007FFFFF)
_PAIRS_TO_E4M3 = tl.constexpr(
    "{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f16x2 low, $1; cvt.rn.satfinite.e4m3x2.f16x2 high, $2;"
    "mov.b32 $0, {low, high};}"
)


@triton.jit
def largest_bits(sizes: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Of the largest FP32 size or of a NaN, which a maximum of floats would drop. At least the format's least."""
    return tl.maximum(tl.max(sizes.to(tl.int32, bitcast=True), AXIS), _LEAST_SIZE_BITS)


@triton.jit
def power_above(sizes: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The least power of two that no size exceeds. A NaN counts as infinite."""
    bits = tl.minimum(largest_bits(sizes, AXIS), INFINITY_BITS)
    return (bits + _MANTISSA_BITS & ~_MANTISSA_BITS).to(tl.float32, bitcast=True)


@triton.jit
def to_int8(values: tl.tensor) -> tl.tensor:
    """The nearest, of FP32 values that are in range."""
    return (values + _ROUNDER).to(tl.int32, bitcast=True).to(tl.int8)


@triton.jit
def to_e4m3(values: tl.tensor) -> tl.tensor:
    """The nearest, as bytes, of FP32 values that are in range."""
    if INTERPRETED:  # which would round ties away from zero
        bits = (values * 2.0**-120).to(tl.int32, bitcast=True)
        return ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 & 0x7F | bits >> 24 & 0x80).to(tl.int8)
    return values.to(tl.float8e4nv).to(tl.int8, bitcast=True)


@triton.jit
def pairs_to_int8(numbers: tl.tensor, gain: tl.tensor) -> tl.tensor:
    """The last axis has two pairs, which become one word."""
    first, second = tl.split(numbers)
    rounder = tl.full(first.shape, _PAIR_ROUNDER, tl.int32)
    return pairs.choose_bytes(pairs.fma(first, gain, rounder), pairs.fma(second, gain, rounder), rounder * 0 + 0x6420)


@triton.jit
def pairs_to_e4m3(first: tl.tensor, second: tl.tensor) -> tl.tensor:
    """One word, of numbers that are in range."""
    if INTERPRETED:
        numbers, word = pairs.unpack(first) + pairs.unpack(second), first * 0
        for byte in tl.static_range(4):
            word |= (to_e4m3(numbers[byte]).to(tl.int32) & 0xFF) << 8 * byte
        return word
    return tl.inline_asm_elementwise(_PAIRS_TO_E4M3, "=r,r,r", [first, second], tl.int32, True, 1)


@triton.jit
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Bytes to FP16."""
    return (codes.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256.0
