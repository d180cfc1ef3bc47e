"""Arithmetic on two FP16 numbers in each 32-bit word, which takes half the instructions that Triton would choose."""

import triton
import triton.language as tl

from fp4_backend.common.kernels.softmax import INTERPRETED


@triton.jit
def pack(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    """The nearest, of FP32 numbers."""
    if INTERPRETED:
        return _bits(low) | _bits(high) << 16
    return tl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [low, high], tl.int32, True, 1)


@triton.jit
def unpack(pairs: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """To FP32."""
    low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return low.to(tl.float16, bitcast=True).to(tl.float32), high.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def multiply(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        return fma(left, right, left * 0)
    return tl.inline_asm_elementwise("mul.rn.f16x2 $0, $1, $2;", "=r,r,r", [left, right], tl.int32, True, 1)


@triton.jit
def fma(left: tl.tensor, right: tl.tensor, addend: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        lefts, rights, addends = unpack(left), unpack(right), unpack(addend)
        return pack(lefts[0] * rights[0] + addends[0], lefts[1] * rights[1] + addends[1])
    CODE: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;"
    return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [left, right, addend], tl.int32, True, 1)


@triton.jit
def larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """In size, and of either sign."""
    if INTERPRETED:
        return tl.maximum(left & 0x7FFF, right & 0x7FFF) | tl.maximum(left & 0x7FFF0000, right & 0x7FFF0000)
    CODE: tl.constexpr = "max.NaN.xorsign.abs.f16x2 $0, $1, $2;"
    return tl.inline_asm_elementwise(CODE, "=r,r,r", [left, right], tl.int32, True, 1)


@triton.jit
def choose_bytes(low: tl.tensor, high: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Each of the selector's four hex digits picks one of the eight bytes."""
    if INTERPRETED:
        both, chosen = high.to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64), low * 0
        for byte in tl.static_range(4):
            chosen |= (both >> (selector >> 4 * byte & 7) * 8 & 0xFF).to(tl.int32) << 8 * byte
        return chosen
    return tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", [low, high, selector], tl.int32, True, 1)


@triton.jit
def _bits(number: tl.tensor) -> tl.tensor:
    return number.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32) & 0xFFFF
