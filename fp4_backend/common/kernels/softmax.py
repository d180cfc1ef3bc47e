"""The pieces of online softmax that every attention kernel shares. Logarithms are to base 2."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(math.log2(math.e))
MINUS_INFINITY = tl.constexpr(-math.inf)
NO_SCORE_YET = tl.constexpr(-1e30)  # finite, so that a tile with every score masked changes nothing
# Weights reach 2^7, which keeps more of the small ones normal in FP16. A larger headroom could
# round up to 16 beside a huge score, and overflow.
WEIGHT_HEADROOM = tl.constexpr(7.0)


class SoftmaxState(NamedTuple):
    """Sums over the keys so far, with weights relative to `row_max`. Each kernel chooses its own shapes."""

    output: tl.tensor
    totals: tl.tensor
    row_max: tl.tensor


@triton.jit
def cap_scores(scores: tl.tensor, cap: tl.tensor | None) -> tl.tensor:
    """cap * tanh(scores / cap)"""
    if cap is not None:
        scores = cap - 2 * cap / (tl.exp2(scores * (2 * LOG2_E / cap)) + 1)
    return scores


@triton.jit
def load_slopes(slopes: tl.tensor, head: tl.tensor) -> tl.tensor:
    """ALiBi's, for scores in base 2."""
    return tl.load(slopes + head) * LOG2_E


@triton.jit
def log_and_inverse(factors: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of numbers that are never subnormal: one instruction each, where tl.log2 is a polynomial.

    A value's row factor is added to its score as a logarithm, so the running maximum keeps their
    product within FP16 whatever V's size. The inverse takes it out of the softmax's denominator.
    """
    if INTERPRETED:
        logs, inverses = tl.log2(factors), 1 / factors
    else:
        logs = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [factors], tl.float32, True, 1)
        inverses = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [factors], tl.float32, True, 1)
    return logs, inverses


@triton.jit
def normalize(totals: tl.tensor, row_max: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """What normalises an accumulator, and the log-sum-exp: minus infinity where nothing was seen."""
    empty = totals == 0
    totals = tl.where(empty, 1.0, totals)
    logs, inverses = log_and_inverse(totals)
    return inverses, tl.where(empty, MINUS_INFINITY, row_max + logs)


@triton.jit
def add_sinks(log_sums: tl.tensor, sinks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The share of the weight that the tokens keep beside sink logits, and the new log-sum-exp."""
    sinks = sinks.to(tl.float32) * LOG2_E
    row_max = tl.maximum(tl.maximum(log_sums, sinks), NO_SCORE_YET)
    tokens = tl.exp2(log_sums - row_max)
    inverse, log_sums = normalize(tokens + tl.exp2(sinks - row_max), row_max)
    return tokens * inverse, log_sums


@triton.jit
def start(ROWS: tl.constexpr, HEAD_SIZE: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The output, maximum and totals of rows that have seen no key."""
    output = tl.zeros((ROWS, HEAD_SIZE), tl.float32)
    return output, tl.full((ROWS,), NO_SCORE_YET, tl.float32), tl.zeros((ROWS,), tl.float32)


@triton.jit
def add_values(
    output: tl.tensor, row_max: tl.tensor, totals: tl.tensor, scores: tl.tensor, values: tl.tensor, unit: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of online softmax, on scores and a maximum that are still to be multiplied by `unit`.

    The maximum is subtracted before scaling: a fused scale-and-subtract overflows on huge scores.
    """
    new_max = tl.maximum(row_max, tl.max(scores, 1))
    decay, weights = tl.exp2((row_max - new_max) * unit), tl.exp2((scores - new_max[:, None]) * unit)
    totals = totals * decay + tl.sum(weights, 1)
    return product(weights, values, output * decay[:, None]), new_max, totals


@triton.jit
def add_cached_values(
    output: tl.tensor,
    row_max: tl.tensor,
    totals: tl.tensor,
    scores: tl.tensor,
    values: tl.tensor,
    factor_inverses: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One step of online softmax, on scores that include the logarithms of the values' factors."""
    new_max = tl.maximum(row_max, tl.max(scores, 1) - WEIGHT_HEADROOM)
    decay, weights = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
    totals = totals * decay + tl.sum(weights * factor_inverses[None, :], 1)
    return tl.dot(weights.to(tl.float16), values, output * decay[:, None]), new_max, totals


@triton.jit
def product(left: tl.tensor, right: tl.tensor, addend: tl.tensor | None) -> tl.tensor:
    """A matrix product in the type of `right`, except in the interpreter, which cannot multiply BF16."""
    if INTERPRETED:
        right = right.to(tl.float32)
    return tl.dot(left.to(right.dtype), right, addend)
