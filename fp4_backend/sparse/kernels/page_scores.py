"""Scoring every full page for each scoring row: its best key's score, on the summary's channels, in base 2."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, row_starts
from fp4_backend.sparse import sparsity
from fp4_backend.sparse.kernels.budget import KEPT_PAGES, Chooser, Requests, read_chooser, scoring_rows
from fp4_backend.sparse.kernels.summaries import SummaryArgs, best_products, clamp_finite, load_lows

MAX_SCORE = tl.constexpr(sparsity.MAX_SCORE)
_PROGRAMS_PER_MULTIPROCESSOR = 6
_MIN_RUNS = 4  # so that one long request among many short ones is still shared out
_MIN_RUN_PAGES = 32


class PageScoring(NamedTuple):
    query: Rows
    summaries: SummaryArgs
    scale: float


def score_pages(
    scores: torch.Tensor,
    tiles: torch.Tensor | None,
    first_tile: int,
    requests: Requests,
    page_scoring: PageScoring,
    group: int,
    gpu: DeviceInfo,
) -> None:
    """`scores` is FP16 [tile from the first, KV head, page, row]. Without `tiles`, each is a decode."""
    (count, kv_heads, pages, rows), channels = scores.shape, len(page_scoring.summaries.channels)
    runs = max(gpu.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR // (count * kv_heads), _MIN_RUNS)
    _launch(
        (count, kv_heads, min(runs, -(-pages // _MIN_RUN_PAGES))),
        scores.device,
        scores,
        tiles,
        first_tile,
        requests,
        *page_scoring,
        GROUP=group,
        ROWS=rows,
        CHANNELS=channels,
        PAGES=8 if channels <= 32 else 4,
        num_warps=4,  # each takes whole pages, so they exchange nothing
    )


@triton.jit(do_not_specialize=["first_tile", "requests"], do_not_specialize_on_alignment=["tiles"])
def page_scores_kernel(
    scores: tl.tensor,
    tiles: tl.tensor | None,
    first_tile: tl.tensor,
    requests: Requests,
    query: Rows,
    summaries: SummaryArgs,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    """The grid is (tile, KV head, run of pages)."""
    kv_head, number = tl.program_id(1), first_tile + tl.program_id(0)
    chooser = read_chooser(tiles, number, requests)
    full = chooser.old + KEPT_PAGES
    run = tl.cdiv(full, tl.num_programs(2) * PAGES) * PAGES
    start = tl.program_id(2) * run
    if (chooser.num_selected == chooser.old) | (chooser.tokens == 0) | (start >= full):
        return

    row, dims = tl.arange(0, ROWS), tl.load(summaries.channels + tl.arange(0, CHANNELS))
    queries = load_scoring_queries(query, chooser, kv_head, row[:, None], dims[None, :], scale, GROUP)

    pages = requests.page_table + chooser.request.to(tl.int64) * requests.table_stride
    # What all keys share changes no rank, and would use up the precision of FP16.
    origin = load_lows(summaries, tl.load(pages + full - 1), kv_head, tl.arange(0, CHANNELS))
    queries = tl.broadcast_to(queries[None, :, :], PAGES, ROWS, CHANNELS)
    scores += (tl.program_id(0) * tl.num_programs(1) + kv_head).to(tl.int64) * requests.most_pages * ROWS
    for first in tl.range(start, tl.minimum(start + run, full), PAGES, num_stages=3):
        index = tl.minimum(first + tl.arange(0, PAGES), full - 1)
        best = best_products(summaries, tl.load(pages + index), kv_head, queries, origin)
        tl.store(scores + index[:, None] * ROWS + row[None, :], clamp_finite(best, MAX_SCORE))


@triton.jit
def load_scoring_queries(
    query: Rows,
    chooser: Chooser,
    kv_head: tl.tensor,
    row: tl.tensor,
    dim: tl.tensor,
    scale: tl.tensor,
    GROUP: tl.constexpr,
) -> tl.tensor:
    """Their scaled queries in FP16, for [row, 1] and [1, dim]."""
    token, active = scoring_rows(chooser, row, GROUP)
    queries = tl.load(row_starts(query, token, kv_head * GROUP + row % GROUP) + dim, active, 0.0)
    return clamp_finite(queries.to(tl.float32) * scale, MAX_SCORE).to(tl.float16)


_launch = Relauncher(page_scores_kernel)
