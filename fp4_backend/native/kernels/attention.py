"""The persistent all-FP4 kernel. A program walks its own list of a prefill plan's splits. Scores are in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache.kernels.quantize import ROW_TARGET
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import Partials, Results
from fp4_backend.common.kernels.mask import Mask, is_visible
from fp4_backend.common.kernels.rows import Rows
from fp4_backend.common.kernels.softmax import MINUS_INFINITY
from fp4_backend.dense.prefill.results import finish_rows, store_output, store_partial
from fp4_backend.dense.prefill.tasks import SPLIT, SPLIT_FIELDS, Work, read_task
from fp4_backend.dense.prefill.units import Unit
from fp4_backend.native import plan
from fp4_backend.native.kernels import nvfp4, segments
from fp4_backend.native.kernels.nvfp4 import Packed, Planes
from fp4_backend.native.kernels.packing import PackedQueries, PackedTiles
from fp4_backend.native.kernels.segments import ROUND, ROWS, TOKENS, Step
from fp4_backend.native.kernels.selection import SCORES, VALUES

_KEYS, _SUBTILES = tl.constexpr(plan.SUBTILE_TOKENS), tl.constexpr(plan.TILE_TOKENS // plan.SUBTILE_TOKENS)
_DEEPEST_LEVEL = tl.constexpr(24.0)  # below the running maximum; it keeps the sums within FP32


class SoftmaxState(NamedTuple):
    """The sums are relative to `level`, the last subtile's own maximum. That is the row factor of its weights."""

    output: tl.tensor
    totals: tl.tensor
    row_max: tl.tensor
    level: tl.tensor


@triton.jit(do_not_specialize_on_alignment=["offsets", "lse", "sinks"])
def native_attention_kernel(
    step: Step,
    queries: PackedQueries,
    tiles: PackedTiles,
    marks: tl.tensor | None,
    splits: tl.tensor,
    offsets: tl.tensor,
    soft_cap: tl.tensor | None,
    sinks: tl.tensor | None,
    out: Rows,
    lse: tl.tensor | None,
    partials: Partials,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    SCORE_TERMS: tl.constexpr,
    VALUE_TERMS: tl.constexpr,
    FP4_HARDWARE: tl.constexpr,
) -> None:
    window, most_tiles = tl.load(step.round + ROUND.window), tl.load(step.round + ROUND.most_tiles)
    work = Work(splits, step.query_offsets, step.kv_lens, Mask(window, 0))  # segments hold the chunk's keys too
    results = Results(out, lse, partials)
    row, column, dim = tl.arange(0, ROWS), tl.arange(0, _KEYS), tl.arange(0, HEAD_SIZE)[None, :]
    # Not a constant, which Triton 3.8 fails to compile as the start of a block-scaled product for sm_100.
    zeros = tl.zeros((ROWS, _KEYS), tl.float32) + most_tiles * 0.0
    for index in range(tl.load(offsets + tl.program_id(0)), tl.load(offsets + tl.program_id(0) + 1)):
        task, split = read_task(work, index, GROUP, ROWS, TOKENS), splits + index * SPLIT_FIELDS
        unit = Unit(tl.load(split + SPLIT.request) - tl.load(step.round + ROUND.first_request), task.kv_head)
        segment = segments.segment_of(step, unit, KV_HEADS, HAS_CACHE=False)
        span, number = (
            segments.span_of(step, segment, task.first_row, GROUP),
            segment.first_task + task.first_row // ROWS,
        )
        first_query = number * (ROWS * HEAD_SIZE)
        held = nvfp4.load(queries.planes.base, first_query, ROWS, HEAD_SIZE, HEAD_SIZE)
        query_factors = tl.load(queries.factors + number * ROWS + row)
        shifts = tl.load(queries.shifts + number * ROWS + row)
        output, row_max, totals = softmax.start(ROWS, HEAD_SIZE)
        state = SoftmaxState(output, totals, row_max, row_max)

        stop = tl.minimum(tl.load(split + SPLIT.stop_tile), span.stop_tile - span.first_tile)
        for subtile in range(task.first_tile * _SUBTILES, stop * _SUBTILES):
            start, back = span.stop_tile * TOKENS - (subtile + 1) * _KEYS, subtile // _SUBTILES
            first_token = segment.first_tile * TOKENS + start
            first_key = first_token * HEAD_SIZE
            query = held if FP4_HARDWARE else _load_again(queries, first_query, subtile, HEAD_SIZE)
            keys = nvfp4.load(tiles.of_keys.base, first_key, _KEYS, HEAD_SIZE, HEAD_SIZE)
            products = nvfp4.product(query, keys, zeros)
            if SCORE_TERMS > 1:  # noqa: SIM102 - this test is made at compile time
                if tl.load(marks + (2 * number + SCORES) * most_tiles + back) != 0:
                    lost = nvfp4.load(queries.planes.residual, first_query, ROWS, HEAD_SIZE, HEAD_SIZE)
                    products = _repair(products, query, lost, keys, tiles.of_keys, first_key, HEAD_SIZE, SCORE_TERMS)
            scores = products * tl.load(tiles.key_factors + first_token + column)[None, :] * query_factors[:, None]
            if start == 0:
                first_scores = tl.load(queries.first_scores + number * ROWS + row)
                scores = tl.where(column[None, :] == 0, first_scores[:, None], scores)
            if soft_cap is not None:
                scores = softmax.cap_scores(scores + shifts[:, None], soft_cap)
            factor_logs, factor_inverses = softmax.log_and_inverse(tl.load(tiles.value_factors + first_token + column))
            scores += factor_logs[None, :]
            if (start + _KEYS > span.first_query + 1) | (start <= span.last_query - window):
                age = (
                    segments.position_of(step, segment, task.first_row + row, GROUP)[:, None]
                    - (start + column)[None, :]
                )
                scores = tl.where(is_visible(age, window), scores, MINUS_INFINITY)
            state, weights = _advance(state, scores, factor_inverses)

            first_value = first_key - (start & (TOKENS - 1)) * (HEAD_SIZE - 1)  # a tile's rows are its dims
            values = nvfp4.load(tiles.of_values.base, first_value, HEAD_SIZE, _KEYS, TOKENS)
            packed, output = nvfp4.pack_on_chip(weights, ROW_TARGET, False, FP4_HARDWARE)[0], state.output
            if VALUE_TERMS > 1:  # noqa: SIM102 - this test is made at compile time
                if tl.load(marks + (2 * number + VALUES) * most_tiles + back) != 0:
                    rest = nvfp4.pack_on_chip(weights, ROW_TARGET, False, FP4_HARDWARE)[1]
                    missed = nvfp4.pack_on_chip(rest, 1.0, True, FP4_HARDWARE)[0]
                    output = _repair(output, packed, missed, values, tiles.of_values, first_value, TOKENS, VALUE_TERMS)
            state = SoftmaxState(nvfp4.product(packed, values, output), state.totals, state.row_max, state.level)

        level = state.level + shifts if soft_cap is None else state.level
        share = finish_rows(results, sinks, task, row, state.totals, level, KV_HEADS, GROUP, ROWS)
        output = state.output * (share * (1 / ROW_TARGET))[:, None]
        if task.partial >= 0:
            store_partial(results, task, row[:, None], dim, output, GROUP, ROWS)
        else:
            store_output(results, task, row[:, None], dim, output, GROUP)


@triton.jit
def _load_again(queries: PackedQueries, first: tl.tensor, subtile: tl.tensor, HEAD_SIZE: tl.constexpr) -> Packed:
    """From an address that seems to change: on Hopper, ptxas overwrites a `wgmma` operand held over the loop."""
    return nvfp4.load(queries.planes.base, first + (subtile >> 30) * HEAD_SIZE, ROWS, HEAD_SIZE, HEAD_SIZE)


@triton.jit
def _advance(state: SoftmaxState, scores: tl.tensor, factor_inverses: tl.tensor) -> tuple[SoftmaxState, tl.tensor]:
    """Online softmax on scores that include the logarithms of the values' factors. Also the weights, of at most 1."""
    subtile_max = tl.max(scores, 1)
    row_max = tl.maximum(state.row_max, subtile_max)
    level = tl.maximum(subtile_max, row_max - _DEEPEST_LEVEL)
    change, weights = tl.exp2(state.level - level), tl.exp2(scores - level[:, None])
    totals = state.totals * change + tl.sum(weights * factor_inverses[None, :], 1)
    return SoftmaxState(state.output * change[:, None], totals, row_max, level), weights


@triton.jit
def _repair(
    products: tl.tensor,
    left: Packed,
    left_residual: Packed,
    right: Packed,
    right_planes: Planes,
    first: tl.tensor,
    WIDTH: tl.constexpr,
    TERMS: tl.constexpr,
) -> tl.tensor:
    """Add the terms after the first. The right operand's residual is read from its plane, if any needs it."""
    products = nvfp4.product(left_residual, right, products)
    if TERMS > 2:
        right_residual = nvfp4.load(right_planes.residual, first, right.codes.shape[0], 2 * right.codes.shape[1], WIDTH)
        products = nvfp4.product(left, right_residual, products)
        if TERMS > 3:
            products = nvfp4.product(left_residual, right_residual, products)
    return products
