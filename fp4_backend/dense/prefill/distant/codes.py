"""Rounding to the 8-bit types, and reading E4M3."""

import struct

import triton
import triton.language as tl

from fp4_backend.common.kernels.softmax import INTERPRETED
from fp4_backend.dense.prefill.distant import formats

_LEAST_SIZE_BITS = tl.constexpr(struct.unpack("<i", struct.pack("<f", formats.LEAST_SIZE))[0])
_ROUNDER = tl.constexpr(1.5 * 2**23)  # a sum with it is a whole number, in the low bits


@triton.jit
def largest_bits(sizes: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """Of the largest FP32 size or of a NaN, which a maximum of floats would drop. At least the format's least."""
    return tl.maximum(tl.max(sizes.to(tl.int32, bitcast=True), AXIS), _LEAST_SIZE_BITS)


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
def from_e4m3(codes: tl.tensor) -> tl.tensor:
    """Bytes to FP16."""
    return (codes.to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256.0
