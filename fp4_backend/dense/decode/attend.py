"""One warp's attention arithmetic for 8 or 16 query rows. Scores are in base-2 units."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fp4_backend.cache.kernels import layout, operands
from fp4_backend.cache.kernels.layout import TILE
from fp4_backend.cache.kernels.operands import BY_ROW, MMA
from fp4_backend.cache.kernels.tiles import Side, Terms
from fp4_backend.cache.kernels.unpack import PLANE_UNIT
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.softmax import NO_SCORE_YET, WEIGHT_HEADROOM
from fp4_backend.dense.decode.queries import Queries

RUN_PAGES = gl.constexpr(16)  # the wide side of the MMA: pages whose anchors are scored together
_LARGEST_LOG_WEIGHT = gl.constexpr(0x41700000)  # the bits of 15.0; FP16 ends just below 2^16


class Running(NamedTuple):
    """The state of the online softmax."""

    output: gl.tensor  # [dim, row]
    totals: gl.tensor  # [8, row]; summed across lanes only at the end
    top: gl.tensor  # [row]


@gluon.jit
def start_softmax(HEAD_SIZE: gl.constexpr, ROWS: gl.constexpr) -> Running:
    return Running(
        gl.zeros((HEAD_SIZE, ROWS), gl.float32, MMA),
        _sum_within_lanes(gl.zeros((TILE, ROWS), gl.float32, MMA)),
        gl.full((ROWS,), NO_SCORE_YET, gl.float32, BY_ROW),
    )


@gluon.jit
def score_anchors(on_anchors: gl.shared_memory_descriptor, anchors: gl.tensor, queries: Queries) -> None:
    """Leave q . anchor for a run of pages in shared memory, as [page, row]."""
    ROWS: gl.constexpr = queries.operand.shape[1]
    products = mma_v2(operands.in_operand_order(anchors), queries.operand, gl.zeros((RUN_PAGES, ROWS), gl.float32, MMA))
    on_anchors.store(products.reshape(RUN_PAGES * ROWS))


@gluon.jit
def key_products(keys: Side, queries: Queries) -> gl.tensor:
    zeros = gl.zeros((TILE, queries.operand.shape[1]), gl.float32, MMA)
    return mma_v2(operands.key_operand(keys.codes, keys.scales), queries.operand, zeros)


@gluon.jit
def to_scores(
    products: gl.tensor,
    terms: Terms,
    on_anchors: gl.shared_memory_descriptor,
    page_in_run: gl.tensor,
    queries: Queries,
    soft_cap: gl.tensor | None,
) -> gl.tensor:
    ROWS: gl.constexpr = products.shape[1]
    on_anchor = on_anchors.gather(page_in_run * ROWS + gl.arange(0, ROWS, BY_ROW), 0)
    key_terms = operands.by_token(terms.of_keys)
    scores = products * (layout.high_bfloat16(key_terms) * PLANE_UNIT)[:, None]
    scores = (scores + layout.low_bfloat16(key_terms)[:, None] * on_anchor[None, :]) * queries.factors[None, :]
    if soft_cap is not None:
        scores = softmax.cap_scores(scores, soft_cap)
    return scores


@gluon.jit
def advance_softmax(
    state: Running, scores: gl.tensor, value_factors: gl.tensor
) -> tuple[Running, gl.tensor, gl.tensor]:
    """The new state, the tile's weights with V's row factors in them, and its share of the totals."""
    factor_logs, factor_inverses = softmax.log_and_inverse(value_factors)
    state, log_weights = _make_room(state, scores + factor_logs[:, None])
    weights = gl.exp2(log_weights)
    sums = _sum_within_lanes(weights * factor_inverses[:, None])
    return Running(state.output, state.totals + sums, state.top), weights, sums


@gluon.jit
def exchange_scores(
    state: Running, old_scores: gl.tensor, new_scores: gl.tensor, value_factors: gl.tensor
) -> tuple[Running, gl.tensor, gl.tensor]:
    """For a state that sums changes. Also how the tile's weights change, and the new weights."""
    factor_logs, factor_inverses = softmax.log_and_inverse(value_factors)
    old_scores, new_scores = old_scores + factor_logs[:, None], new_scores + factor_logs[:, None]
    state, _ = _make_room(state, gl.maximum(old_scores, new_scores))
    weights = gl.exp2(new_scores - state.top[None, :])
    changes = weights - gl.exp2(old_scores - state.top[None, :])
    sums = _sum_within_lanes(changes * factor_inverses[:, None])
    return Running(state.output, state.totals + sums, state.top), changes, weights


@gluon.jit
def row_totals(sums: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(sums, 0), BY_ROW)


@gluon.jit
def _make_room(state: Running, scores: gl.tensor) -> tuple[Running, gl.tensor]:
    """Rescale the state if a weight would not fit FP16, which after the first tile is rare. Also the log-weights."""
    output, totals, top = state.output, state.totals, state.top
    log_weights = scores - top[None, :]
    if operands.any_above(log_weights, _LARGEST_LOG_WEIGHT):
        top = gl.maximum(state.top, gl.max(scores, 0) - WEIGHT_HEADROOM)
        decay, log_weights = gl.exp2(state.top - top), scores - top[None, :]
        output *= decay[None, :]
        totals *= gl.convert_layout(decay, gl.SliceLayout(0, totals.type.layout))[None, :]
    return Running(output, totals, top), log_weights


@gluon.jit
def add_values(state: Running, values: Side, weights: gl.tensor) -> Running:
    operand = operands.value_operand(values.codes, values.scales)
    return Running(mma_v2(operand, operands.weight_operand(weights), state.output), state.totals, state.top)


@gluon.jit
def finish_softmax(state: Running) -> tuple[gl.tensor, gl.tensor]:
    """The normalised output as [row, stored place], and the log-sum-exp."""
    inverses, log_sums = softmax.normalize(row_totals(state.totals), state.top)
    return operands.output_rows(state.output * (inverses * PLANE_UNIT)[None, :]), log_sums


@gluon.jit
def _sum_within_lanes(weights: gl.tensor) -> gl.tensor:
    return gl.sum(weights.reshape(TILE // 8, 8, weights.shape[1]), 0)
