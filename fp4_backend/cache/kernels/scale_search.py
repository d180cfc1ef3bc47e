"""The search for a group's scale, as in cache/reference/quantize.py. It is in FP16, two numbers to an instruction."""

import triton
import triton.language as tl

from fp4_backend.cache import formats
from fp4_backend.common.kernels.softmax import INTERPRETED

MIN_SCALE, MAX_SCALE = tl.constexpr(formats.MIN_SCALE), tl.constexpr(formats.MAX_SCALE)


@triton.jit
def best_scales(groups: tl.tensor, nearest: tl.tensor, FIRST_STEP: tl.constexpr, LAST_STEP: tl.constexpr) -> tl.tensor:
    """For [group, 16] values, of the scales that lie so many E4M3 steps from the [group, 1] `nearest`."""
    tl.static_assert((LAST_STEP - FIRST_STEP + 1) % 3 == 0, "candidates come in threes")
    sizes = tl.abs(groups.to(tl.float16))
    best, least = nearest, float("inf")
    for middle in tl.static_range(FIRST_STEP + 1, LAST_STEP, 3):
        rounders = rounders_near(sizes, stepped(nearest, middle))
        for step in tl.static_range(middle - 1, middle + 2):
            scales = stepped(nearest, step)
            # From the nearest scale up, nothing reaches 7, which would round to 8.
            error = squared_error(sizes, scales, rounders, CLAMP=step < 0)
            best = tl.where(error < least, scales, best)
            least = tl.minimum(error, least)
    return best


@triton.jit
def stepped(scales: tl.tensor, STEPS: tl.constexpr) -> tl.tensor:
    scales = (scales.to(tl.int32, bitcast=True) + (STEPS << 20)).to(tl.float32, bitcast=True)
    return tl.maximum(scales, MIN_SCALE) if STEPS < 0 else tl.minimum(scales, MAX_SCALE)


@triton.jit
def rounders_near(sizes: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Numbers whose last bit is worth the spacing of E2M1 at `sizes / scales`, so that adding one rounds to it.

    They serve the scales one step either way too: close to where the spacing doubles, both spacings round alike.
    By way of 2^14 they become multiples of 16, from which no sum carries into the exponent.
    """
    coarse = _fma(sizes, rough_inverse(scales).to(tl.float16) * 512, tl.full(sizes.shape, 2**14, tl.float16))
    return tl.maximum(coarse, tl.full(sizes.shape, 2**14 + 512, tl.float16)) - 2**14


@triton.jit
def squared_error(sizes: tl.tensor, scales: tl.tensor, rounders: tl.tensor, CLAMP: tl.constexpr) -> tl.tensor:
    inverses = rough_inverse(scales).to(tl.float16)
    minus_rounded = rounders - _fma(sizes, inverses, rounders)
    if CLAMP:
        minus_rounded = tl.maximum(minus_rounded, tl.full(sizes.shape, -6, tl.float16))
    misses = _fma(sizes, inverses, minus_rounded)
    squares = (misses * misses).reshape(sizes.shape[0], 2, 2, 2, 2)
    even_and_odd = tl.sum(tl.sum(tl.sum(squares, 3), 2), 1)
    return tl.sum(even_and_odd, 1, keep_dims=True).to(tl.float32) * (scales * scales)


@triton.jit
def rough_inverse(scales: tl.tensor) -> tl.tensor:
    """Within FP32's last bit, which for an E4M3 scale is too little to change the nearest FP16."""
    if INTERPRETED:
        return 1 / scales
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [scales], tl.float32, True, 1)


@triton.jit
def _fma(left: tl.tensor, right: tl.tensor, addend: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # where tl.fma rounds twice
        return (left.to(tl.float64) * right.to(tl.float64) + addend.to(tl.float64)).to(tl.float16)
    return tl.fma(left, right, addend)
