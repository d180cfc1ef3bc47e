"""Scoring every old page for each scoring row of a prefill: its best key's score, less the row's log-sum-exp so far.

A tile's many queries share one selection, for which summaries are too coarse. The products cost the same with the keys
themselves, and a program unpacks its pages once for all the tiles of a request.
"""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, cache_args
from fp4_backend.cache.kernels.rotation import hadamard_signs, unrotate_keys
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.common.kernels.softmax import LOG2_E
from fp4_backend.dense.prefill.workspace import narrow
from fp4_backend.sparse.kernels.budget import (
    MAX_SCORE,
    Chooser,
    Requests,
    load_scoring_queries,
    read_chooser,
    read_tile,
    scoring_rows,
)
from fp4_backend.sparse.kernels.summaries import clamp_finite
from fp4_backend.sparse.plan import Slice, sparse_settings
from fp4_backend.sparse.sparsity import tile_rows


def score_by_keys(
    query_slice: Slice, scores: torch.Tensor, first_tile: int, requests: Requests, params: AttentionParams
) -> None:
    """`params.lse` is of the keys that every query reads. They all count as the first page, whose score is then 0."""
    (count, kv_heads, pages, rows), cache, scoring = scores.shape, params.cache, params.scoring.args
    at_once = sparse_settings().scored_pages[str(cache.head_size)]
    _launch(
        (-(-pages // at_once), kv_heads, query_slice.pieces),
        scores.device,
        scores,
        query_slice.tiles,
        query_slice.first_tiles,
        first_tile,
        count,
        requests,
        as_rows(params.query),
        params.lse,
        cache_args(cache),
        scoring.scale,
        scoring.soft_cap,
        GROUP=params.group,
        TILE_TOKENS=tile_rows(cache.head_size) // params.group,
        ROWS=rows,
        HEAD_SIZE=cache.head_size,
        PAGES=at_once,
        num_warps=4,
        num_stages=2,
    )


@triton.jit(
    do_not_specialize=["first_tile", "count", "requests"],
    do_not_specialize_on_alignment=["tiles", "first_tiles", "lse"],
)
def key_scores_kernel(
    scores: tl.tensor,
    tiles: tl.tensor,
    first_tiles: tl.tensor,
    first_tile: tl.tensor,
    count: tl.tensor,
    requests: Requests,
    query: Rows,
    lse: tl.tensor,
    cache: CacheArgs,
    scale: tl.tensor,
    soft_cap: tl.tensor | None,
    GROUP: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    """The grid is (run of pages, KV head, piece). It scores for `count` of the slice's tiles, from `first_tile` on."""
    first_page, kv_head, kv_heads = tl.program_id(0) * PAGES, tl.program_id(1), tl.num_programs(1)
    start = tl.maximum(tl.load(first_tiles + tl.program_id(2)), first_tile)
    stop = tl.minimum(tl.load(first_tiles + tl.program_id(2) + 1), first_tile + count)
    if start >= stop:
        return
    first, last = read_chooser(tiles, start, requests), read_tile(tiles, stop - 1)
    if (first.num_selected == first.old) | (first_page > first.old):
        return

    pages = requests.page_table + first.request.to(tl.int64) * requests.table_stride
    signs = hadamard_signs(min(HEAD_SIZE, 128))
    keys = _load_keys(
        cache, pages, first_page, first.old, kv_head, signs, query.data.dtype.element_ty, HEAD_SIZE, PAGES
    )
    row, dim, page = (
        tl.arange(0, ROWS)[:, None],
        tl.arange(0, HEAD_SIZE)[None, :],
        first_page + tl.arange(0, PAGES)[None, :],
    )
    for number in range(start, stop):
        first_token = first.first_token + (number - start) * TILE_TOKENS
        tokens = tl.minimum(last.first_token + last.tokens - first_token, TILE_TOKENS)
        chooser = Chooser(first.request, first_token, tokens, first.old, first.num_selected)
        token, active = scoring_rows(chooser, row, GROUP)
        so_far = tl.load(lse + (token.to(tl.int64) * kv_heads + kv_head) * GROUP + row % GROUP, active, 0.0) * LOG2_E
        products = softmax.product(load_scoring_queries(query, chooser, kv_head, row, dim, GROUP), keys.T, None)
        best = softmax.cap_scores(tl.max(products.reshape(ROWS, PAGES, PAGE), 2) * scale, soft_cap)
        best = tl.where(page == 0, 0.0, clamp_finite(best - so_far, MAX_SCORE))
        tile_scores = scores + ((number - first_tile) * kv_heads + kv_head).to(tl.int64) * requests.most_pages * ROWS
        tl.store(tile_scores + page * ROWS + row, best, page <= first.old)


@triton.jit
def _load_keys(
    cache: CacheArgs,
    pages: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    kv_head: tl.tensor,
    signs: tl.tensor,
    dtype: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGES: tl.constexpr,
) -> tl.tensor:
    """[token, dim] of a request's pages from `first` on, as the model made them. The `last` repeats to fill them."""
    if PAGES == 1:
        page = tl.load(pages + tl.minimum(first, last))
        rotated, factors, _, _ = load_rows(cache, page, kv_head, page * 0, page * 0, HEAD_SIZE, PAGE, 0)
        keys = narrow(
            unrotate_keys(rotated, signs, cache.smoothing, kv_head) * (factors * HEAD_SIZE**-0.5)[:, None], dtype
        )
    else:
        early = _load_keys(cache, pages, first, last, kv_head, signs, dtype, HEAD_SIZE, PAGES // 2)
        late = _load_keys(cache, pages, first + PAGES // 2, last, kv_head, signs, dtype, HEAD_SIZE, PAGES // 2)
        keys = tl.join(early, late).permute(2, 0, 1).reshape(PAGES * PAGE, HEAD_SIZE)
    return keys


_launch = Relauncher(key_scores_kernel)
