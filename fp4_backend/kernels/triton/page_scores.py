"""Scoring every full page for each voting row: its best key's score, on the summary's channels, in base 2."""

import triton
import triton.language as tl

from fp4_backend.kernels.triton.page_budget import KEPT_PAGES, read_chooser, voters
from fp4_backend.kernels.triton.rows import Rows, row_starts
from fp4_backend.kernels.triton.summaries import SummaryArgs, best_products, clamp_finite, load_lows
from fp4_backend.metadata import sparsity

_MAX_SCORE = tl.constexpr(sparsity.MAX_SCORE)


@triton.jit(
    do_not_specialize=["first_tile", "table_stride", "most_pages", "share_parts", "dense_below"],
    do_not_specialize_on_alignment=["tiles", "query_offsets", "kv_lens", "page_table"],
)
def page_scores_kernel(
    scores: tl.tensor,
    tiles: tl.tensor | None,
    first_tile: tl.tensor,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    most_pages: tl.tensor,
    share_parts: tl.tensor,
    dense_below: tl.tensor,
    query: Rows,
    summaries: SummaryArgs,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    """The grid is (tile, KV head, run of pages), and `scores` is FP16 [tile, KV head, page, row]."""
    kv_head, number = tl.program_id(1), first_tile + tl.program_id(0)
    chooser = read_chooser(tiles, number, query_offsets, kv_lens, most_pages, share_parts, dense_below)
    full = chooser.old + KEPT_PAGES
    run = tl.cdiv(full, tl.num_programs(2) * PAGES) * PAGES
    start = tl.program_id(2) * run
    if (chooser.picks == chooser.old) | (chooser.tokens == 0) | (start >= full):
        return

    row, channel = tl.arange(0, ROWS), tl.arange(0, CHANNELS)
    token, votes = voters(chooser, row[:, None], GROUP)
    queries = row_starts(query, token, kv_head * GROUP + row[:, None] % GROUP)
    queries = tl.load(queries + tl.load(summaries.channels + channel)[None, :], votes, 0.0)
    queries = clamp_finite(queries.to(tl.float32) * scale, _MAX_SCORE).to(tl.float16)

    pages = page_table + chooser.request.to(tl.int64) * table_stride
    # What all keys share changes no vote, and would use up the precision of FP16.
    origin = load_lows(summaries, tl.load(pages + full - 1), kv_head, CHANNELS)
    queries = tl.broadcast_to(queries[None, :, :], PAGES, ROWS, CHANNELS)
    scores += (tl.program_id(0) * tl.num_programs(1) + kv_head).to(tl.int64) * most_pages * ROWS
    for first in tl.range(start, tl.minimum(start + run, full), PAGES, num_stages=3):
        place = tl.minimum(first + tl.arange(0, PAGES), full - 1)
        best = best_products(summaries, tl.load(pages + place), kv_head, queries, origin)
        tl.store(scores + place[:, None] * ROWS + row[None, :], clamp_finite(best, _MAX_SCORE))
