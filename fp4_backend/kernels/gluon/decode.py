"""Decode attention that goes from global memory through registers to the tensor cores.

One warp takes up to eight query heads of one KV head over a share of one request's tiles. Whole
tiles stream through a loop with no masks; the last share also takes the edges, where the window
cuts a tile, the sequence ends, or the ring has residuals. Scores are in base-2 units.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fp4_backend.cache import PagedCache
from fp4_backend.device import DeviceInfo
from fp4_backend.kernels.gluon import operands
from fp4_backend.kernels.gluon.operands import BY_HEAD, BY_TOKEN, MMA
from fp4_backend.kernels.triton import layout, softmax
from fp4_backend.kernels.triton.combine import Partials, allocate_partials, combine
from fp4_backend.kernels.triton.layout import PAGE, TILE, CacheArgs, cache_args
from fp4_backend.kernels.triton.rotation import rotate
from fp4_backend.kernels.triton.softmax import LOG2_E, MINUS_INFINITY, NO_SCORE_YET, WEIGHT_HEADROOM
from fp4_backend.kernels.triton.unpack import PLANE_UNIT
from fp4_backend.metadata.scoring import Scoring
from fp4_backend.metadata.varlen import PagedBatch

HEADS = gl.constexpr(8)  # the narrow side of the MMA
RUN_PAGES = gl.constexpr(16)  # pages whose anchors one MMA scores
EDGE_COST = gl.constexpr(3)  # the edges take about as long as this many whole tiles
_MAX_SPLITS = 256
TUNE = dict(warps=16, regs=128, stagger=True, prefetch=0, pdl=True, stages=2)


class Queries(NamedTuple):
    operand: gl.tensor  # FP16 [dim, head], each head divided by its largest value
    factors: gl.tensor  # [head]: that value times the softmax scale


class Running(NamedTuple):
    """The state of the online softmax."""

    output: gl.tensor  # [dim, head]
    totals: gl.tensor  # [8, head]; summed across lanes only at the end
    top: gl.tensor  # [head]


def decode_attention(
    query: torch.Tensor,
    cache: PagedCache,
    batch: PagedBatch,
    scoring: Scoring,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    device: DeviceInfo,
) -> None:
    requests, group = len(batch.decodes.requests), query.shape[1] // cache.kv_heads
    head_sets = cache.kv_heads * triton.cdiv(group, HEADS.value)
    resident_warps = device.multiprocessors * TUNE["warps"]
    pages = triton.cdiv(min(batch.max_kv_len, scoring.window), PAGE.value)
    splits = max(1, min(resident_warps // (requests * head_sets), pages, _MAX_SPLITS))
    partials = allocate_partials(requests, splits, query)
    decode_kernel[head_sets, splits, requests](
        query,
        query.stride(0),
        query.stride(1),
        cache_args(cache),
        batch.kv_lens,
        batch.page_table,
        batch.page_table.stride(0),
        scoring.scale * LOG2_E.value,
        scoring.window,
        scoring.soft_cap * LOG2_E.value if scoring.soft_cap else None,
        partials,
        KV_HEADS=cache.kv_heads,
        GROUP=group,
        HEAD_SIZE=cache.head_size,
        RING_DEPTH=cache.ring.depth,
        DEPENDENT_LAUNCH=device.has_dependent_launch and TUNE["pdl"],
        STAGGER=TUNE["stagger"],
        PREFETCH=TUNE["prefetch"],
        STAGES=TUNE["stages"],
        num_warps=1,
        maxnreg=TUNE["regs"],
        launch_pdl=device.has_dependent_launch and TUNE["pdl"],
    )
    combine(partials, 0, scoring.sinks, out, lse, device)


@gluon.jit(
    do_not_specialize=["table_stride", "window"], do_not_specialize_on_alignment=["kv_lens", "page_table"]
)
def decode_kernel(
    query: gl.tensor,
    query_token_stride: gl.tensor,
    query_head_stride: gl.tensor,
    cache: CacheArgs,
    kv_lens: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    scale: gl.tensor,
    window: gl.tensor,
    soft_cap: gl.tensor | None,
    partials: Partials,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    RING_DEPTH: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
    STAGGER: gl.constexpr,
    PREFETCH: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    SETS: gl.constexpr = (GROUP + HEADS - 1) // HEADS
    kv_head, first_member = gl.program_id(0) // SETS, gl.program_id(0) % SETS * HEADS
    split, num_splits, request = gl.program_id(1), gl.num_programs(1), gl.program_id(2).to(gl.int64)
    first_head, heads = kv_head * GROUP + first_member, GROUP - first_member
    pages = page_table + request * table_stride
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()

    kv_len = gl.load(kv_lens + request)
    queries = _load_queries(
        query + request * query_token_stride, query_head_stride, first_head, heads, scale, HEAD_SIZE
    )
    first_visible = gl.maximum(kv_len - window, 0)
    recent_tile = gl.maximum(kv_len - RING_DEPTH, first_visible) // TILE
    whole_tile = gl.minimum(gl.cdiv(first_visible, TILE), recent_tile)
    share = gl.cdiv(recent_tile - whole_tile + EDGE_COST, num_splits)
    start = whole_tile + split * share
    stop = gl.minimum(start + share, recent_tile)

    on_anchors = gl.allocate_shared_memory(
        gl.float32, [RUN_PAGES * HEADS], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    state = Running(
        gl.zeros((HEAD_SIZE, HEADS), gl.float32, MMA),
        _sum_within_lanes(gl.zeros((TILE, HEADS), gl.float32, MMA)),
        gl.full((HEADS,), NO_SCORE_YET, gl.float32, BY_HEAD),
    )
    if start < stop:
        if STAGES > 0:
            state = _stage_tiles(
                state, queries, cache, pages, kv_head, start, stop, on_anchors, soft_cap, STAGES
            )
        else:
            state = _stream_tiles(
                state, queries, cache, pages, kv_head, start, stop, on_anchors, soft_cap, STAGGER, PREFETCH
            )
    if split == num_splits - 1:
        cut_tiles = whole_tile - first_visible // TILE
        for edge in range(recent_tile - cut_tiles, gl.cdiv(kv_len, TILE)):
            tile = gl.where(edge < recent_tile, whole_tile - 1, edge)
            state = _attend_to_edge(
                state,
                queries,
                cache,
                pages,
                kv_head,
                tile,
                first_visible,
                kv_len,
                on_anchors,
                soft_cap,
                RING_DEPTH,
            )
    _store_partials(state, partials, (request * (KV_HEADS * GROUP) + first_head) * num_splits + split, heads)


@gluon.jit
def _load_queries(
    query: gl.tensor,
    head_stride: gl.tensor,
    first_head: gl.tensor,
    heads: gl.tensor,
    scale: gl.tensor,
    HEAD_SIZE: gl.constexpr,
) -> Queries:
    ROWS: gl.constexpr = operands.quarter_rows(HEAD_SIZE)
    head, dim = gl.broadcast(
        gl.arange(0, HEADS, gl.SliceLayout(1, ROWS))[:, None],
        gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, ROWS))[None, :],
    )
    queries = gl.load(query + (first_head + head).to(gl.int64) * head_stride + dim, head < heads, 0.0)
    queries = gl.convert_layout(rotate(queries.to(gl.float32), dim), ROWS, assert_trivial=True)
    largest = gl.maximum(gl.max(gl.abs(queries), 1), 2.0**-60)
    operand = operands.query_operand(queries * (1 / largest)[:, None])
    return Queries(operand, gl.convert_layout(largest * scale, BY_HEAD))


@gluon.jit
def _score_anchors(
    on_anchors: gl.shared_memory_descriptor,
    queries: Queries,
    cache: CacheArgs,
    pages: gl.tensor,
    kv_head: gl.tensor,
    first_page: gl.tensor,
    last_page: gl.tensor,
) -> None:
    """Leave q . anchor for a run of pages in shared memory, as [page, head]."""
    HEAD_SIZE: gl.constexpr = queries.operand.shape[0]
    ROWS: gl.constexpr = operands.quarter_rows(HEAD_SIZE)
    page = gl.load(
        pages + gl.minimum(first_page + gl.arange(0, RUN_PAGES, gl.SliceLayout(1, ROWS)), last_page)
    )
    anchors = layout.anchor_of(layout.page_block(cache, page, kv_head), HEAD_SIZE)
    anchors = gl.load(anchors[:, None] + gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, ROWS))[None, :])
    products = mma_v2(
        operands.in_operand_order(anchors), queries.operand, gl.zeros((RUN_PAGES, HEADS), gl.float32, MMA)
    )
    on_anchors.store(products.reshape(RUN_PAGES * HEADS))


@gluon.jit
def _tile_pointers(
    block: gl.tensor, tile: gl.tensor, HEAD_SIZE: gl.constexpr, BLOCK_TOKENS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The plane and the row terms of a sequence's tile, within its page or ring row."""
    tile = tile & (BLOCK_TOKENS // TILE - 1)
    return block + layout.plane_start(tile, HEAD_SIZE), block + layout.terms_start(
        tile, HEAD_SIZE, BLOCK_TOKENS
    )


@gluon.jit
def _stream_tiles(
    state: Running,
    queries: Queries,
    cache: CacheArgs,
    pages: gl.tensor,
    kv_head: gl.tensor,
    start: gl.tensor,
    stop: gl.tensor,
    on_anchors: gl.shared_memory_descriptor,
    soft_cap: gl.tensor | None,
    STAGGER: gl.constexpr,
    PREFETCH: gl.constexpr,
) -> Running:
    HEAD_SIZE: gl.constexpr = queries.operand.shape[0]
    lane = gl.arange(0, 32, operands.lane_runs(1))
    last_page = (stop - 1) >> 1
    plane, terms = _tile_pointers(
        layout.page_block(cache, gl.load(pages + (start >> 1)), kv_head), start, HEAD_SIZE, PAGE
    )
    key_codes, key_scales = _lk(plane, HEAD_SIZE)
    key_terms, value_factors = _lt(terms)
    value_codes, value_scales = _lv(plane, HEAD_SIZE)
    for first_page in range(start >> 1, last_page + 1, RUN_PAGES):
        page_in_lane = gl.load(pages + gl.minimum(first_page + lane, last_page))
        _score_anchors(on_anchors, queries, cache, pages, kv_head, first_page, last_page)
        for tile in range(gl.maximum(first_page * 2, start), gl.minimum((first_page + RUN_PAGES) * 2, stop)):
            following = gl.minimum(tile + 1, stop - 1)
            page = gl.sum(gl.where(lane == (following >> 1) - first_page, page_in_lane, 0), 0)
            plane, terms = _tile_pointers(layout.page_block(cache, page, kv_head), following, HEAD_SIZE, PAGE)
            if PREFETCH > 0:
                far = tile + PREFETCH
                far_plane, far_terms = _tile_pointers(
                    layout.page_block(cache, page_in_lane, kv_head), far, HEAD_SIZE, PAGE
                )
                size = gl.where(
                    (lane == (far >> 1) - first_page) & (far < stop), 36 * HEAD_SIZE + (far & 1) * 384, 0
                )
                gl.inline_asm_elementwise(
                    "{.reg .pred p; setp.ne.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.b32 $0, 0;}",
                    "=r,l,r",
                    [far_plane, size],
                    gl.int32,
                    False,
                    1,
                )
            if not STAGGER:
                next_key_codes, next_key_scales = _lk(plane, HEAD_SIZE)
                next_key_terms, next_value_factors = _lt(terms)
                next_value_codes, next_value_scales = _lv(plane, HEAD_SIZE)

            products = _key_products(key_codes, key_scales, queries)
            scores = _scores(products, key_terms, on_anchors, (tile >> 1) - first_page, queries, soft_cap)
            factors = layout.low_bfloat16(value_factors)
            if STAGGER:
                key_codes, key_scales = _lk(plane, HEAD_SIZE)
                key_terms, value_factors = _lt(terms)
            state, weights = _advance_softmax(state, scores, factors)
            state = _add_values(state, operands.value_operand(value_codes, value_scales, False), weights)
            if STAGGER:
                value_codes, value_scales = _lv(plane, HEAD_SIZE)
            else:
                key_codes, key_scales, key_terms, value_factors, value_codes, value_scales = (
                    next_key_codes,
                    next_key_scales,
                    next_key_terms,
                    next_value_factors,
                    next_value_codes,
                    next_value_scales,
                )
    return state


@gluon.jit
def _attend_to_edge(
    state: Running,
    queries: Queries,
    cache: CacheArgs,
    pages: gl.tensor,
    kv_head: gl.tensor,
    tile: gl.tensor,
    first_visible: gl.tensor,
    kv_len: gl.tensor,
    on_anchors: gl.shared_memory_descriptor,
    soft_cap: gl.tensor | None,
    RING_DEPTH: gl.constexpr,
) -> Running:
    HEAD_SIZE: gl.constexpr = queries.operand.shape[0]
    page = gl.load(pages + (tile >> 1))
    row = layout.ring_row_of(cache, page)
    plane, terms = _tile_pointers(layout.page_block(cache, page, kv_head), tile, HEAD_SIZE, PAGE)
    fine_plane, fine_terms = _tile_pointers(
        layout.ring_block(cache, row, kv_head), tile, HEAD_SIZE, RING_DEPTH
    )
    key_terms, value_factors = _lt(terms)
    _score_anchors(on_anchors, queries, cache, pages, kv_head, tile >> 1, tile >> 1)
    key_codes, key_scales = _lk(plane, HEAD_SIZE)
    fine_key_codes, fine_key_scales = _lk(fine_plane, HEAD_SIZE)
    ring_key_terms, ring_value_factors = _lt(fine_terms)

    position = tile * TILE + gl.arange(0, TILE, BY_TOKEN)
    visible = (position >= first_visible) & (position < kv_len)
    held = layout.ring_holds(cache, row, page * PAGE + position % PAGE, RING_DEPTH)
    held &= (
        (position >= kv_len - RING_DEPTH)
        & (ring_key_terms == key_terms)
        & (ring_value_factors == value_factors)
    )

    products = _key_products(key_codes, key_scales, queries)
    value_codes, value_scales = _lv(plane, HEAD_SIZE)
    products += gl.where(held[:, None], _key_products(fine_key_codes, fine_key_scales, queries), 0.0)
    fine_value_codes, fine_value_scales = _lv(fine_plane, HEAD_SIZE)
    factors = gl.where(visible, layout.low_bfloat16(value_factors), 1.0)
    scores = _scores(products, key_terms, on_anchors, 0, queries, soft_cap)
    state, weights = _advance_softmax(state, gl.where(visible[:, None], scores, MINUS_INFINITY), factors)
    state = _add_values(state, operands.value_operand(value_codes, value_scales, True), weights)
    residuals = operands.value_operand(fine_value_codes, fine_value_scales, True)
    return _add_values(state, residuals, gl.where(held[:, None], weights, 0.0))


@gluon.jit
def _key_products(codes: gl.tensor, scales: gl.tensor, queries: Queries) -> gl.tensor:
    return mma_v2(
        operands.key_operand(codes, scales), queries.operand, gl.zeros((TILE, HEADS), gl.float32, MMA)
    )


@gluon.jit
def _scores(
    products: gl.tensor,
    key_terms: gl.tensor,
    on_anchors: gl.shared_memory_descriptor,
    page_in_run: gl.tensor,
    queries: Queries,
    soft_cap: gl.tensor | None,
) -> gl.tensor:
    on_anchor = on_anchors.gather(page_in_run * HEADS + gl.arange(0, HEADS, BY_HEAD), 0)
    scores = products * (layout.high_bfloat16(key_terms) * PLANE_UNIT)[:, None]
    scores = (scores + layout.low_bfloat16(key_terms)[:, None] * on_anchor[None, :]) * queries.factors[
        None, :
    ]
    if soft_cap is not None:
        scores = softmax.cap_scores(scores, soft_cap)
    return scores


@gluon.jit
def _advance_softmax(
    state: Running, scores: gl.tensor, value_factors: gl.tensor
) -> tuple[Running, gl.tensor]:
    factor_logs, factor_inverses = softmax.fold_value_factors(value_factors)
    scores += factor_logs[:, None]
    top = gl.maximum(state.top, gl.max(scores, 0) - WEIGHT_HEADROOM)
    decay, weights = gl.exp2(state.top - top), gl.exp2(scores - top[None, :])
    totals = _sum_within_lanes(weights * factor_inverses[:, None])
    totals += state.totals * gl.convert_layout(decay, gl.SliceLayout(0, totals.type.layout))[None, :]
    return Running(state.output * decay[None, :], totals, top), weights


@gluon.jit
def _add_values(state: Running, values: gl.tensor, weights: gl.tensor) -> Running:
    return Running(mma_v2(values, operands.weight_operand(weights), state.output), state.totals, state.top)


@gluon.jit
def _sum_within_lanes(weights: gl.tensor) -> gl.tensor:
    return gl.sum(weights.reshape(TILE // 8, 8, HEADS), 0)


@gluon.jit
def _store_partials(state: Running, partials: Partials, first_partial: gl.tensor, heads: gl.tensor) -> None:
    HEAD_SIZE: gl.constexpr = state.output.shape[0]
    COALESCED: gl.constexpr = gl.BlockedLayout([1, HEAD_SIZE // 32], [1, 32], [1, 1], [1, 0])
    inverse, log_sums = softmax.normalize(gl.convert_layout(gl.sum(state.totals, 0), BY_HEAD), state.top)
    head = gl.arange(0, HEADS, BY_HEAD)
    gl.store(partials.log_sums + first_partial + head * gl.num_programs(1), log_sums, head < heads)

    output = gl.convert_layout(
        operands.output_rows(state.output * (inverse * PLANE_UNIT)[None, :]), COALESCED
    )
    head = gl.arange(0, HEADS, gl.SliceLayout(1, COALESCED))[:, None]
    dim = gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, COALESCED))[None, :]
    gl.store(
        partials.outputs + (first_partial + head * gl.num_programs(1)) * HEAD_SIZE + dim, output, head < heads
    )


@gluon.jit
def _lk(plane, H: gl.constexpr):
    a, b = operands.key_pointers(plane, H)
    return gl.load(a), gl.load(b)


@gluon.jit
def _lv(plane, H: gl.constexpr):
    a, b = operands.value_pointers(plane, H)
    return gl.load(a), gl.load(b)


@gluon.jit
def _lt(terms):
    a, b = operands.term_pointers(terms)
    return operands.by_token(gl.load(a)), operands.by_token(gl.load(b))


@gluon.jit
def _ptrs(cache, page, kv_head, tile, H: gl.constexpr):
    plane, terms = _tile_pointers(layout.page_block(cache, page, kv_head), tile, H, PAGE)
    a, b = operands.key_pointers(plane, H)
    c, d = operands.value_pointers(plane, H)
    e, f = operands.term_pointers(terms)
    return a, b, c, d, e, f


@gluon.jit
def _fetch(buffers, stage, pointers, wanted):
    if wanted:
        for i in gl.static_range(6):
            async_copy.async_load(
                buffers[i].index(stage), pointers[i], cache_modifier=".cg" if i == 0 or i == 2 else ""
            )
    async_copy.commit_group()


@gluon.jit
def _stage_tiles(
    state, queries, cache, pages, kv_head, start, stop, on_anchors, soft_cap, STAGES: gl.constexpr
):
    HEAD_SIZE: gl.constexpr = queries.operand.shape[0]
    FLAT: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    lane = gl.arange(0, 32, operands.lane_runs(1))
    last_page = (stop - 1) >> 1
    like = _ptrs(cache, start, kv_head, start, HEAD_SIZE)
    buffers = [gl.allocate_shared_memory(p.dtype.element_ty, [STAGES, p.shape[0]], FLAT) for p in like]
    for stage in gl.static_range(STAGES):
        page = gl.load(pages + gl.minimum((start + stage) >> 1, last_page))
        _fetch(buffers, stage, _ptrs(cache, page, kv_head, start + stage, HEAD_SIZE), start + stage < stop)
    current = 0
    for first_page in range(start >> 1, last_page + 1, RUN_PAGES):
        page_in_lane = gl.load(pages + gl.minimum(first_page + lane, last_page))
        _score_anchors(on_anchors, queries, cache, pages, kv_head, first_page, last_page)
        for tile in range(gl.maximum(first_page * 2, start), gl.minimum((first_page + RUN_PAGES) * 2, stop)):
            following = tile + STAGES
            page = gl.sum(gl.where(lane == (following >> 1) - first_page, page_in_lane, 0), 0)
            pointers = _ptrs(cache, page, kv_head, following, HEAD_SIZE)
            async_copy.wait_group(STAGES - 1)
            key_codes = buffers[0].index(current).load(like[0].type.layout)
            key_scales = buffers[1].index(current).load(like[1].type.layout)
            value_codes = buffers[2].index(current).load(like[2].type.layout)
            value_scales = buffers[3].index(current).load(like[3].type.layout)
            key_terms = operands.by_token(buffers[4].index(current).load(like[4].type.layout))
            factors = layout.low_bfloat16(
                operands.by_token(buffers[5].index(current).load(like[5].type.layout))
            )
            _fetch(buffers, current, pointers, following < stop)
            current = gl.where(current == STAGES - 1, 0, current + 1)
            products = _key_products(key_codes, key_scales, queries)
            scores = _scores(products, key_terms, on_anchors, (tile >> 1) - first_page, queries, soft_cap)
            state, weights = _advance_softmax(state, scores, factors)
            state = _add_values(state, operands.value_operand(value_codes, value_scales, False), weights)
    return state
