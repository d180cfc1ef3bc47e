"""Scoring every old page for each row of a prefill: its best key's score, less the row's log-sum-exp so far.

A tile's many queries share one selection, for which summaries are too coarse, and a row that does not score may lose
its answer. So all rows meet the keys themselves, in INT8, which takes half the time of attention's first product.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, cache_args
from fp4_backend.cache.kernels.rotation import rotated_operand
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.common.kernels.softmax import LOG2_E, cap_scores
from fp4_backend.sparse.kernels.budget import (
    MAX_SCORE,
    Chooser,
    Requests,
    load_tile_queries,
    read_chooser,
    row_tokens,
)
from fp4_backend.sparse.kernels.summaries import SummaryArgs, clamp_finite, mean_of, summary_args, summary_of
from fp4_backend.sparse.plan import Slice, sparse_settings

_ROWS_AT_ONCE = tl.constexpr(64)
_LARGEST = tl.constexpr(127.0)


class QuantizedRows(NamedTuple):
    """Rotated queries, as [KV head, tile, row]."""

    codes: torch.Tensor  # int8, with a last axis of dims
    steps: torch.Tensor  # times the softmax scale
    on_origin: torch.Tensor  # the score of the key that is subtracted from all
    log_sums: torch.Tensor


def quantized_row_bytes(head_size: int) -> int:
    return head_size + 4 * (len(QuantizedRows._fields) - 1)


def score_by_keys(
    query_slice: Slice, scores: torch.Tensor, first_tile: int, requests: Requests, params: AttentionParams
) -> None:
    """`params.lse` is of the keys that every query reads. They all count as the first page, whose score is then 0."""
    (count, kv_heads, pages, rows), cache, scoring = scores.shape, params.cache, params.scoring.args
    terms = [scores.new_empty(kv_heads, count, rows, dtype=torch.float32) for _ in QuantizedRows._fields[1:]]
    quantized = QuantizedRows(scores.new_empty(kv_heads, count, rows, cache.head_size, dtype=torch.int8), *terms)
    common = quantized, query_slice.tiles, first_tile, requests, summary_args(cache)
    queries = as_rows(params.query), params.lse, cache.smoothing, scoring.scale
    grid = count, kv_heads, rows // _ROWS_AT_ONCE.value
    _quantize(grid, scores.device, *common, *queries, GROUP=params.group, HEAD_SIZE=cache.head_size, num_warps=8)
    at_once = sparse_settings().scored_pages[str(cache.head_size)]
    _score(
        (-(-pages // at_once), kv_heads, query_slice.pieces),
        scores.device,
        *common,
        query_slice.first_tiles,
        count,
        cache_args(cache),
        scoring.soft_cap,
        scores,
        ROWS=rows,
        HEAD_SIZE=cache.head_size,
        PAGES=at_once,
        num_warps=4,
        num_stages=3,
    )


@triton.jit(do_not_specialize=["first_tile", "requests"], do_not_specialize_on_alignment=["tiles", "lse"])
def quantize_rows_kernel(
    quantized: QuantizedRows,
    tiles: tl.tensor,
    first_tile: tl.tensor,
    requests: Requests,
    summaries: SummaryArgs,
    query: Rows,
    lse: tl.tensor,
    smoothing: tl.tensor | None,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    """The grid is (tile, KV head, block of rows)."""
    kv_head, chooser = tl.program_id(1), read_chooser(tiles, first_tile + tl.program_id(0), requests)
    if chooser.num_selected == chooser.old:
        return
    row, dim = tl.program_id(2) * _ROWS_AT_ONCE + tl.arange(0, _ROWS_AT_ONCE), tl.arange(0, HEAD_SIZE)[None, :]
    rows = load_tile_queries(query, chooser, kv_head, row[:, None], dim, GROUP)
    rotated, factors = rotated_operand(rows, smoothing, kv_head, scale)
    rotated, origin = rotated.to(tl.float32), _origin(summaries, requests, chooser, kv_head, HEAD_SIZE)
    token, active = row_tokens(chooser, row, GROUP)
    log_sums = tl.load(lse + (token.to(tl.int64) * tl.num_programs(1) + kv_head) * GROUP + row % GROUP, active, 0.0)

    index = (kv_head * tl.num_programs(0) + tl.program_id(0)) * tl.num_programs(2) * _ROWS_AT_ONCE + row
    tl.store(quantized.codes + index[:, None] * HEAD_SIZE + dim, _round(rotated * _LARGEST))
    tl.store(quantized.steps + index, factors / _LARGEST)
    tl.store(quantized.on_origin + index, tl.sum(rotated * origin, 1) * factors)
    tl.store(quantized.log_sums + index, log_sums * LOG2_E)


@triton.jit(
    do_not_specialize=["first_tile", "requests", "count"], do_not_specialize_on_alignment=["tiles", "first_tiles"]
)
def key_scores_kernel(
    quantized: QuantizedRows,
    tiles: tl.tensor,
    first_tile: tl.tensor,
    requests: Requests,
    summaries: SummaryArgs,
    first_tiles: tl.tensor,
    count: tl.tensor,
    cache: CacheArgs,
    soft_cap: tl.tensor | None,
    scores: tl.tensor,
    ROWS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    """The grid is (run of pages, KV head, piece). A program unpacks its pages once, for all of the piece's tiles."""
    first_page, kv_head = tl.program_id(0) * PAGES, tl.program_id(1)
    start = tl.maximum(tl.load(first_tiles + tl.program_id(2)) - first_tile, 0)
    stop = tl.minimum(tl.load(first_tiles + tl.program_id(2) + 1) - first_tile, count)
    if start >= stop:
        return
    chooser = read_chooser(tiles, first_tile + start, requests)
    if (chooser.num_selected == chooser.old) | (first_page > chooser.old):
        return

    pages = requests.page_table + chooser.request.to(tl.int64) * requests.table_stride
    origin = _origin(summaries, requests, chooser, kv_head, HEAD_SIZE)
    keys, key_steps = _quantize_keys(cache, pages, first_page, chooser.old, kv_head, origin, PAGES)
    row, page = tl.arange(0, _ROWS_AT_ONCE)[:, None], first_page + tl.arange(0, PAGES)[None, :]
    for first in range(start * ROWS, stop * ROWS, _ROWS_AT_ONCE):
        index = kv_head * count * ROWS + first + row
        products = tl.dot(tl.load(quantized.codes + index * HEAD_SIZE + tl.arange(0, HEAD_SIZE)[None, :]), keys.T)
        best = tl.max(products.reshape(_ROWS_AT_ONCE, PAGES, PAGE), 2) * key_steps[None, :]
        best = cap_scores(best * tl.load(quantized.steps + index) + tl.load(quantized.on_origin + index), soft_cap)
        best = tl.where(page == 0, 0.0, clamp_finite(best - tl.load(quantized.log_sums + index), MAX_SCORE))
        tile_scores = scores + (first // ROWS * tl.num_programs(1) + kv_head).to(tl.int64) * requests.most_pages * ROWS
        tl.store(tile_scores + first % ROWS + (page * ROWS + row), best, page <= chooser.old)


@triton.jit
def _origin(
    summaries: SummaryArgs, requests: Requests, chooser: Chooser, kv_head: tl.tensor, HEAD_SIZE: tl.constexpr
) -> tl.tensor:
    """[1, dim]: the mean of the last old page. What all keys share would use up the 8 bits."""
    page = tl.load(requests.page_table + chooser.request.to(tl.int64) * requests.table_stride + chooser.old)
    return tl.load(mean_of(summary_of(summaries, page, kv_head), HEAD_SIZE) + tl.arange(0, HEAD_SIZE))[None, :]


@triton.jit
def _quantize_keys(
    cache: CacheArgs,
    pages: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    kv_head: tl.tensor,
    origin: tl.tensor,
    PAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """[token, dim] of a request's pages from `first` on, and each page's step. The `last` repeats to fill them."""
    HEAD_SIZE: tl.constexpr = origin.shape[1]
    if PAGES == 1:
        page = tl.load(pages + tl.minimum(first, last))
        rotated, factors, _, _ = load_rows(cache, page, kv_head, page * 0, page * 0, PAGE, 0)
        rest = rotated.to(tl.float32) * factors[:, None] - origin
        step = tl.maximum(tl.max(tl.abs(rest)), 2.0**-60) / _LARGEST
        keys, steps = _round(rest * (1 / step)), tl.full((1,), step, tl.float32)
    else:
        early, early_steps = _quantize_keys(cache, pages, first, last, kv_head, origin, PAGES // 2)
        late, late_steps = _quantize_keys(cache, pages, first + PAGES // 2, last, kv_head, origin, PAGES // 2)
        keys = tl.join(early, late).permute(2, 0, 1).reshape(PAGES * PAGE, HEAD_SIZE)
        steps = tl.join(early_steps, late_steps).permute(1, 0).reshape(PAGES)
    return keys, steps


@triton.jit
def _round(numbers: tl.tensor) -> tl.tensor:
    """Adding 1.5 * 2^23 leaves the nearest whole number in the lowest bits."""
    return (numbers + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)


_quantize, _score = Relauncher(quantize_rows_kernel), Relauncher(key_scores_kernel)
