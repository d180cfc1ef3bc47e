"""One warp's attention arithmetic for up to eight query heads. Scores are in base-2 units."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fp4_backend.kernels.gluon import operands
from fp4_backend.kernels.gluon.operands import BY_HEAD, MMA
from fp4_backend.kernels.triton import layout, softmax
from fp4_backend.kernels.triton.combine import Partials
from fp4_backend.kernels.triton.layout import TILE, CacheArgs
from fp4_backend.kernels.triton.rotation import rotate_queries
from fp4_backend.kernels.triton.rows import Rows
from fp4_backend.kernels.triton.softmax import NO_SCORE_YET, WEIGHT_HEADROOM
from fp4_backend.kernels.triton.unpack import PLANE_UNIT

HEADS = gl.constexpr(8)  # the narrow side of the MMA
RUN_PAGES = gl.constexpr(16)  # the wide side: pages whose anchors are scored together


class Queries(NamedTuple):
    operand: gl.tensor  # rotated FP16 [dim, head], each head divided by its largest value
    factors: gl.tensor  # [head]: that value times the softmax scale


class Running(NamedTuple):
    """The state of the online softmax."""

    output: gl.tensor  # [dim, head]
    totals: gl.tensor  # [8, head]; summed across lanes only at the end
    top: gl.tensor  # [head]


@gluon.jit
def load_queries(
    query: Rows,
    token: gl.tensor,
    first_head: gl.tensor,
    heads: gl.tensor,
    smoothing: gl.tensor | None,
    kv_head: gl.tensor,
    scale: gl.tensor,
    HEAD_SIZE: gl.constexpr,
) -> Queries:
    ROWS: gl.constexpr = operands.quarter_rows(HEAD_SIZE)
    head, dim = gl.broadcast(
        gl.arange(0, HEADS, gl.SliceLayout(1, ROWS))[:, None], gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, ROWS))[None, :]
    )
    rows = query.data + token * query.token_stride + (first_head + head).to(gl.int64) * query.head_stride
    queries = gl.load(rows + dim, head < heads, 0.0)
    queries = gl.convert_layout(rotate_queries(queries, dim, smoothing, kv_head), ROWS, assert_trivial=True)
    largest = gl.maximum(gl.max(gl.abs(queries), 1), 2.0**-60)
    operand = operands.query_operand(queries * (1 / largest)[:, None])
    return Queries(operand, gl.convert_layout(largest * scale, BY_HEAD))


@gluon.jit
def start_softmax(HEAD_SIZE: gl.constexpr) -> Running:
    return Running(
        gl.zeros((HEAD_SIZE, HEADS), gl.float32, MMA),
        _sum_within_lanes(gl.zeros((TILE, HEADS), gl.float32, MMA)),
        gl.full((HEADS,), NO_SCORE_YET, gl.float32, BY_HEAD),
    )


@gluon.jit
def score_anchors(
    on_anchors: gl.shared_memory_descriptor,
    queries: Queries,
    cache: CacheArgs,
    pages: gl.tensor,
    kv_head: gl.tensor,
    first_page: gl.tensor,
    last_page: gl.tensor,
) -> None:
    """Leave q . anchor for a run of a request's pages in shared memory, as [page, head]."""
    HEAD_SIZE: gl.constexpr = queries.operand.shape[0]
    ROWS: gl.constexpr = operands.quarter_rows(HEAD_SIZE)
    page = gl.load(pages + gl.minimum(first_page + gl.arange(0, RUN_PAGES, gl.SliceLayout(1, ROWS)), last_page))
    anchors = layout.anchor_of(layout.page_block(cache, page, kv_head), HEAD_SIZE)
    anchors = gl.load(anchors[:, None] + gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, ROWS))[None, :])
    products = mma_v2(
        operands.in_operand_order(anchors), queries.operand, gl.zeros((RUN_PAGES, HEADS), gl.float32, MMA)
    )
    on_anchors.store(products.reshape(RUN_PAGES * HEADS))


@gluon.jit
def key_products(codes: gl.tensor, scales: gl.tensor, queries: Queries) -> gl.tensor:
    return mma_v2(operands.key_operand(codes, scales), queries.operand, gl.zeros((TILE, HEADS), gl.float32, MMA))


@gluon.jit
def to_scores(
    products: gl.tensor,
    key_terms: gl.tensor,
    on_anchors: gl.shared_memory_descriptor,
    page_in_run: gl.tensor,
    queries: Queries,
    soft_cap: gl.tensor | None,
) -> gl.tensor:
    on_anchor = on_anchors.gather(page_in_run * HEADS + gl.arange(0, HEADS, BY_HEAD), 0)
    scores = products * (layout.high_bfloat16(key_terms) * PLANE_UNIT)[:, None]
    scores = (scores + layout.low_bfloat16(key_terms)[:, None] * on_anchor[None, :]) * queries.factors[None, :]
    if soft_cap is not None:
        scores = softmax.cap_scores(scores, soft_cap)
    return scores


@gluon.jit
def advance_softmax(state: Running, scores: gl.tensor, value_factors: gl.tensor) -> tuple[Running, gl.tensor]:
    """The new state, and the tile's weights with V's row factors in them."""
    factor_logs, factor_inverses = softmax.fold_value_factors(value_factors)
    scores += factor_logs[:, None]
    top = gl.maximum(state.top, gl.max(scores, 0) - WEIGHT_HEADROOM)
    decay, weights = gl.exp2(state.top - top), gl.exp2(scores - top[None, :])
    totals = _sum_within_lanes(weights * factor_inverses[:, None])
    totals += state.totals * gl.convert_layout(decay, gl.SliceLayout(0, totals.type.layout))[None, :]
    return Running(state.output * decay[None, :], totals, top), weights


@gluon.jit
def add_values(state: Running, values: gl.tensor, weights: gl.tensor) -> Running:
    return Running(mma_v2(values, operands.weight_operand(weights), state.output), state.totals, state.top)


@gluon.jit
def store_partials(
    state: Running, partials: Partials, first_partial: gl.tensor, num_splits: gl.tensor, heads: gl.tensor
) -> None:
    HEAD_SIZE: gl.constexpr = state.output.shape[0]
    COALESCED: gl.constexpr = gl.BlockedLayout([1, HEAD_SIZE // 32], [1, 32], [1, 1], [1, 0])
    inverse, log_sums = softmax.normalize(gl.convert_layout(gl.sum(state.totals, 0), BY_HEAD), state.top)
    head = gl.arange(0, HEADS, BY_HEAD)
    gl.store(partials.log_sums + first_partial + head * num_splits, log_sums, head < heads)

    output = gl.convert_layout(operands.output_rows(state.output * (inverse * PLANE_UNIT)[None, :]), COALESCED)
    head = gl.arange(0, HEADS, gl.SliceLayout(1, COALESCED))[:, None]
    dim = gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, COALESCED))[None, :]
    gl.store(partials.outputs + (first_partial + head * num_splits) * HEAD_SIZE + dim, output, head < heads)


@gluon.jit
def _sum_within_lanes(weights: gl.tensor) -> gl.tensor:
    return gl.sum(weights.reshape(TILE // 8, 8, HEADS), 0)
