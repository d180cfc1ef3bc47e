"""Decode attention that unpacks FP4 in registers, straight into the tensor cores.

One warp takes up to eight query heads of one KV head over a share of one request's tiles. Whole
tiles stream through a loop with no masks; the last share also takes the edges, where the window
cuts a tile, the sequence ends, or the ring has residuals.
"""

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fp4_backend import formats
from fp4_backend.cache import PagedCache
from fp4_backend.device import DeviceInfo
from fp4_backend.kernels.gluon import attend, operands, tiles
from fp4_backend.kernels.gluon.attend import HEADS, RUN_PAGES, Queries, Running
from fp4_backend.kernels.triton import layout
from fp4_backend.kernels.triton.combine import Partials, allocate_partials, combine
from fp4_backend.kernels.triton.layout import PAGE, TILE, CacheArgs, cache_args
from fp4_backend.kernels.triton.rows import Rows, as_rows
from fp4_backend.kernels.triton.softmax import LOG2_E, MINUS_INFINITY
from fp4_backend.metadata.scoring import Scoring
from fp4_backend.metadata.varlen import PagedBatch

PAGE_TILES = gl.constexpr(formats.PAGE_TOKENS // formats.TILE_TOKENS)
EDGE_COST = gl.constexpr(3)  # the edges count as this many whole tiles
_REGISTERS = 128
_REGISTER_FILE = 64 << 10
_SHARED_BYTES_BESIDE_TILE = 2 << 10  # the anchors' scores, and what CUDA reserves for a block
_MAX_SPLITS = 256


def count_splits(device: DeviceInfo, head_size: int, warps_per_split: int, max_tokens: int) -> int:
    """As many as can all be resident at once, since a second wave would leave most of the GPU idle."""
    shared_bytes = formats.tiles_bytes(head_size, formats.TILE_TOKENS) + _SHARED_BYTES_BESIDE_TILE
    resident = min(_REGISTER_FILE // (32 * _REGISTERS), device.shared_memory_bytes // shared_bytes)
    fitting = device.multiprocessors * resident // warps_per_split
    return max(1, min(fitting, triton.cdiv(max_tokens, formats.PAGE_TOKENS), _MAX_SPLITS))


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
    splits = count_splits(device, cache.head_size, requests * head_sets, min(batch.max_kv_len, scoring.window))
    partials = allocate_partials(requests, splits, query)
    decode_kernel[head_sets, splits, requests](
        as_rows(query),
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
        DEPENDENT_LAUNCH=device.has_dependent_launch,
        num_warps=1,
        maxnreg=_REGISTERS,
        launch_pdl=device.has_dependent_launch,
    )
    combine(partials, 0, scoring.sinks, out, lse, device)


@gluon.jit(do_not_specialize=["table_stride", "window"], do_not_specialize_on_alignment=["kv_lens", "page_table"])
def decode_kernel(
    query: Rows,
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
    queries = attend.load_queries(query, request, first_head, heads, cache.smoothing, kv_head, scale, HEAD_SIZE)
    first_visible = gl.maximum(kv_len - window, 0)
    recent_tile = gl.maximum(kv_len - RING_DEPTH, first_visible) // TILE
    whole_tile = gl.minimum(gl.cdiv(first_visible, TILE), recent_tile)
    share = gl.cdiv(recent_tile - whole_tile + EDGE_COST, num_splits)
    start = whole_tile + split * share
    stop = gl.minimum(start + share, recent_tile)

    on_anchors = gl.allocate_shared_memory(gl.float32, [RUN_PAGES * HEADS], tiles.UNSWIZZLED)
    state = attend.start_softmax(HEAD_SIZE)
    if start < stop:
        state = _stream_tiles(state, queries, cache, pages, kv_head, start, stop, on_anchors, soft_cap)
    if split == num_splits - 1:
        cut_tiles = whole_tile - first_visible // TILE
        for edge in range(recent_tile - cut_tiles, gl.cdiv(kv_len, TILE)):
            tile = gl.where(edge < recent_tile, whole_tile - 1, edge)
            state = _attend_to_edge(
                state, queries, cache, pages, kv_head, tile, first_visible, kv_len, on_anchors, soft_cap, RING_DEPTH
            )
    first_partial = (request * (KV_HEADS * GROUP) + first_head) * num_splits + split
    attend.store_partials(state, partials, first_partial, num_splits, heads)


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
) -> Running:
    """While one tile is computed from registers, the next is on its way to shared memory."""
    HEAD_SIZE: gl.constexpr = queries.operand.shape[0]
    lane = gl.arange(0, 32, tiles.lane_runs(1))
    first_page, last_page = start // PAGE_TILES, (stop - 1) // PAGE_TILES
    pointers = tiles.locate(layout.page_block(cache, gl.load(pages + first_page), kv_head), start, HEAD_SIZE, PAGE)
    buffers = tiles.allocate_buffers(pointers)
    tiles.start_copy(buffers, pointers)
    for run in range(first_page, last_page + 1, RUN_PAGES):
        page_in_lane = gl.load(pages + gl.minimum(run + lane, last_page))
        attend.score_anchors(on_anchors, queries, cache, pages, kv_head, run, last_page)
        for index in range(gl.maximum(run * PAGE_TILES, start), gl.minimum((run + RUN_PAGES) * PAGE_TILES, stop)):
            next_page = gl.sum(gl.where(lane == (index + 1) // PAGE_TILES - run, page_in_lane, 0), 0)
            following = tiles.locate(layout.page_block(cache, next_page, kv_head), index + 1, HEAD_SIZE, PAGE)
            tile = tiles.finish_copy(buffers, following)
            if index + 1 < stop:
                tiles.start_copy(buffers, following)

            products = attend.key_products(tile.key_codes, tile.key_scales, queries)
            key_terms = operands.by_token(tile.key_terms)
            scores = attend.to_scores(products, key_terms, on_anchors, index // PAGE_TILES - run, queries, soft_cap)
            factors = layout.low_bfloat16(operands.by_token(tile.value_factors))
            state, weights = attend.advance_softmax(state, scores, factors)
            values = operands.value_operand(tile.value_codes, tile.value_scales, MAY_BE_UNWRITTEN=False)
            state = attend.add_values(state, values, weights)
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
    page = gl.load(pages + tile // PAGE_TILES)
    row = layout.ring_row_of(cache, page)
    base = tiles.locate(layout.page_block(cache, page, kv_head), tile, HEAD_SIZE, PAGE)
    fine = tiles.locate(layout.ring_block(cache, row, kv_head), tile, HEAD_SIZE, RING_DEPTH)
    key_terms, value_factors = gl.load(base.key_terms), gl.load(base.value_factors)
    attend.score_anchors(on_anchors, queries, cache, pages, kv_head, tile // PAGE_TILES, tile // PAGE_TILES)
    key_codes, key_scales = gl.load(base.key_codes), gl.load(base.key_scales)
    fine_key_codes, fine_key_scales = gl.load(fine.key_codes), gl.load(fine.key_scales)
    same_terms = (gl.load(fine.key_terms) == key_terms) & (gl.load(fine.value_factors) == value_factors)

    position = tile * TILE + gl.arange(0, TILE, operands.BY_TOKEN)
    visible = (position >= first_visible) & (position < kv_len)
    held = layout.ring_holds(cache, row, page * PAGE + position % PAGE, RING_DEPTH)
    held = (held & (position >= kv_len - RING_DEPTH) & operands.by_token(same_terms))[:, None]

    # Values are loaded as the keys' registers come free.
    products = attend.key_products(key_codes, key_scales, queries)
    value_codes, value_scales = gl.load(base.value_codes), gl.load(base.value_scales)
    products += gl.where(held, attend.key_products(fine_key_codes, fine_key_scales, queries), 0.0)
    fine_value_codes, fine_value_scales = gl.load(fine.value_codes), gl.load(fine.value_scales)
    scores = attend.to_scores(products, operands.by_token(key_terms), on_anchors, 0, queries, soft_cap)
    factors = gl.where(visible, layout.low_bfloat16(operands.by_token(value_factors)), 1.0)
    state, weights = attend.advance_softmax(state, gl.where(visible[:, None], scores, MINUS_INFINITY), factors)
    values = operands.value_operand(value_codes, value_scales, MAY_BE_UNWRITTEN=True)
    residuals = operands.value_operand(fine_value_codes, fine_value_scales, MAY_BE_UNWRITTEN=True)
    return attend.add_values(attend.add_values(state, values, weights), residuals, gl.where(held, weights, 0.0))
