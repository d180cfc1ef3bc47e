"""The portable decode's selection for repair: a pass over the keys alone finds each tile's weight."""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE_TILES, TILE, CacheArgs, TableArgs, cache_args, table_args, table_row
from fp4_backend.cache.kernels.rotation import rotated_operand
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.mask import Mask, is_visible
from fp4_backend.common.kernels.rows import Rows, as_rows, row_pointers
from fp4_backend.common.kernels.softmax import MINUS_INFINITY, NO_SCORE_YET
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.decode.mask import Lengths, visible_range
from fp4_backend.dense.decode.repair.selection import first_tile_of, select_tiles, tile_weights_in_slices

_ROWS = tl.constexpr(16)
_PROGRAMS_PER_MULTIPROCESSOR = 8


def mark_selected(params: AttentionParams, share: float) -> torch.Tensor:
    """uint8 [request, KV head, tile]. Only a request's old tiles are written."""
    query, _, cache, batch, scoring, _, _, gpu, _ = params
    width, rows = batch.page_table.shape[1], batch.short.max_query_len * params.group
    marks = query.new_empty(len(batch.short.requests), cache.kv_heads, width * PAGE_TILES.value, dtype=torch.uint8)
    for weights in tile_weights_in_slices(params):
        units, row_sets = (weights.request_stop - weights.first_request) * cache.kv_heads, -(-rows // _ROWS.value)
        splits = max(gpu.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR // (units * row_sets), 1)
        _launch(
            (units, row_sets, min(splits, width)),
            query.device,
            weights.logs,
            as_rows(query),
            cache_args(cache),
            weights.first_request,
            batch.query_offsets,
            batch.kv_lens,
            table_args(batch, None),
            width,
            rows,
            int(params.exact_chunks),
            scoring.args,
            KV_HEADS=cache.kv_heads,
            GROUP=params.group,
            HEAD_SIZE=cache.head_size,
            RING_DEPTH=cache.ring.depth,
        )
        select_tiles(params, weights, share, marks[weights.first_request :], None)
    return marks


@triton.jit(
    do_not_specialize=["first_request", "table", "table_width", "rows", "exact_chunks", "scoring"],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens"],
)
def tile_weights_kernel(
    weights: tl.tensor,
    query: Rows,
    cache: CacheArgs,
    first_request: tl.tensor,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    table: TableArgs,
    table_width: tl.tensor,
    rows: tl.tensor,
    exact_chunks: tl.tensor,
    scoring: ScoreArgs,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    RING_DEPTH: tl.constexpr,
) -> None:
    """The grid is (request of the slice and KV head, set of rows, share of the tiles)."""
    in_slice, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    request, row = first_request + in_slice, tl.program_id(1) * _ROWS + tl.arange(0, _ROWS)
    visible = visible_range(Lengths(query_offsets, kv_lens, Mask(scoring.window, exact_chunks)), request)
    real = row < (visible.kv_len - visible.first_query) * GROUP
    token, head = visible.first_token + row // GROUP, kv_head * GROUP + row % GROUP
    queries = tl.load(row_pointers(query, token[:, None], head[:, None], HEAD_SIZE), real[:, None], 0.0)
    queries, query_factors = rotated_operand(queries, cache.smoothing, kv_head, scoring.scale)
    weights += first_tile_of(in_slice, kv_head, table_width, KV_HEADS) * rows
    pages, unrepaired = table_row(table, request, kv_head), tl.full((TILE,), False, tl.int1)

    for tile in tl.range(visible.first_tile + tl.program_id(2), visible.stop_tile, tl.num_programs(2), num_stages=1):
        page, position = tl.load(pages + tile // PAGE_TILES), tl.arange(0, TILE) + tile * TILE
        keys, key_factors, _, _ = load_rows(
            cache, page, kv_head, tile * TILE, visible.kv_len, TILE, RING_DEPTH, unrepaired
        )
        scores = tl.dot(queries, keys.T) * key_factors[None, :] * query_factors[:, None]
        scores = softmax.cap_scores(scores, scoring.soft_cap)
        age = (visible.first_query + row // GROUP)[:, None] - position[None, :]
        wanted = is_visible(age, scoring.window) & (position < visible.cached_stop)[None, :]
        scores = tl.where(wanted, scores, MINUS_INFINITY)
        row_max = tl.maximum(tl.max(scores, 1), NO_SCORE_YET)
        logs = softmax.normalize(tl.sum(tl.exp2(scores - row_max[:, None]), 1), row_max)[1]
        tl.store(weights + (tile * rows + row), logs, real)


_launch = Relauncher(tile_weights_kernel)
