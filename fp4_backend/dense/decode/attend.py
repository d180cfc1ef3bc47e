"""One warp's attention arithmetic for 8 or 16 query rows. Scores are in base-2 units."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fp4_backend.cache.kernels import layout, operands
from fp4_backend.cache.kernels.layout import TILE
from fp4_backend.cache.kernels.operands import BY_ROW, MMA
from fp4_backend.cache.kernels.tiles import Side, Terms
from fp4_backend.cache.kernels.unpack import PLANE_UNIT
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.softmax import NO_SCORE_YET, WEIGHT_HEADROOM, SoftmaxState
from fp4_backend.dense.decode.queries import Queries

RUN_PAGES = gl.constexpr(16)  # the wide side of the MMA: pages whose anchors are scored together
_LARGEST_LOG_WEIGHT = gl.constexpr(0x41700000)  # the bits of 15.0; FP16 ends just below 2^16


@gluon.jit
def start_softmax(VALUE_SIZE: gl.constexpr, ROWS: gl.constexpr) -> SoftmaxState:
    """The output is [dim, row]. Totals are [8, row], and are summed across lanes only at the end."""
    return SoftmaxState(
        gl.zeros((VALUE_SIZE, ROWS), gl.float32, MMA),
        _sum_within_lanes(gl.zeros((TILE, ROWS), gl.float32, MMA)),
        gl.full((ROWS,), NO_SCORE_YET, gl.float32, BY_ROW),
    )


@gluon.jit
def score_anchors(on_anchors: gl.shared_memory_descriptor, anchors: gl.tuple, queries: Queries) -> None:
    """Leave q . anchor for a run of pages in shared memory, as [page, row], in the unit of `key_products`."""
    ROWS: gl.constexpr = queries.factors.shape[0]
    products = gl.zeros((RUN_PAGES, ROWS), gl.float32, MMA)
    for part in gl.static_range(len(anchors)):
        products = mma_v2(operands.in_operand_order(anchors[part]), queries.operands[part], products)
    on_anchors.store((products * (1 / PLANE_UNIT)).reshape(RUN_PAGES * ROWS))


@gluon.jit
def key_products(keys: gl.tuple, queries: Queries) -> gl.tensor:
    products = gl.zeros((TILE, queries.factors.shape[0]), gl.float32, MMA)
    for part in gl.static_range(len(keys)):
        products = mma_v2(operands.key_operand(keys[part].codes, keys[part].scales), queries.operands[part], products)
    return products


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
    scores = products * layout.high_bfloat16(key_terms)[:, None]
    scores += layout.low_bfloat16(key_terms)[:, None] * on_anchor[None, :]
    return softmax.cap_scores(scores * (queries.factors * PLANE_UNIT)[None, :], soft_cap)


@gluon.jit
def advance_softmax(
    state: SoftmaxState, scores: gl.tensor, value_factors: gl.tensor
) -> tuple[SoftmaxState, gl.tensor, gl.tensor]:
    """The new state, the tile's weights with V's row factors in them, and its share of the totals."""
    factor_logs, factor_inverses = softmax.log_and_inverse(value_factors)
    state, log_weights = _rescale(state, scores + factor_logs[:, None])
    weights = gl.exp2(log_weights)
    sums = _sum_within_lanes(weights * factor_inverses[:, None])
    return SoftmaxState(state.output, state.totals + sums, state.row_max), weights, sums


@gluon.jit
def exchange_scores(
    state: SoftmaxState, old_scores: gl.tensor, new_scores: gl.tensor, value_factors: gl.tensor
) -> tuple[SoftmaxState, gl.tensor, gl.tensor]:
    """For a state that sums changes. Also how the tile's weights change, and the new weights."""
    factor_logs, factor_inverses = softmax.log_and_inverse(value_factors)
    old_scores, new_scores = old_scores + factor_logs[:, None], new_scores + factor_logs[:, None]
    state, _ = _rescale(state, gl.maximum(old_scores, new_scores))
    weights = gl.exp2(new_scores - state.row_max[None, :])
    changes = weights - gl.exp2(old_scores - state.row_max[None, :])
    sums = _sum_within_lanes(changes * factor_inverses[:, None])
    return SoftmaxState(state.output, state.totals + sums, state.row_max), changes, weights


@gluon.jit
def row_totals(sums: gl.tensor) -> gl.tensor:
    return gl.convert_layout(gl.sum(sums, 0), BY_ROW)


@gluon.jit
def _rescale(state: SoftmaxState, scores: gl.tensor) -> tuple[SoftmaxState, gl.tensor]:
    """Rescale the state if a weight would not fit FP16, which after the first tile is rare. Also the log-weights."""
    output, totals, row_max = state.output, state.totals, state.row_max
    log_weights = scores - row_max[None, :]
    if operands.any_above(log_weights, _LARGEST_LOG_WEIGHT):
        row_max = gl.maximum(state.row_max, gl.max(scores, 0) - WEIGHT_HEADROOM)
        decay, log_weights = gl.exp2(state.row_max - row_max), scores - row_max[None, :]
        output *= decay[None, :]
        totals *= gl.convert_layout(decay, gl.SliceLayout(0, totals.type.layout))[None, :]
    return SoftmaxState(output, totals, row_max), log_weights


@gluon.jit
def add_values(state: SoftmaxState, values: Side, weights: gl.tensor) -> SoftmaxState:
    operand = operands.value_operand(values.codes, values.scales)
    return SoftmaxState(mma_v2(operand, operands.weight_operand(weights), state.output), state.totals, state.row_max)


@gluon.jit
def finish_softmax(state: SoftmaxState) -> tuple[gl.tensor, gl.tensor]:
    """The normalised output as [row, stored index], and the log-sum-exp."""
    inverses, log_sums = softmax.normalize(row_totals(state.totals), state.row_max)
    return operands.output_rows(state.output * (inverses * PLANE_UNIT)[None, :]), log_sums


@gluon.jit
def _sum_within_lanes(weights: gl.tensor) -> gl.tensor:
    return gl.sum(weights.reshape(TILE // 8, 8, weights.shape[1]), 0)
