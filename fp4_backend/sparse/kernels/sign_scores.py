"""Scoring every full page for each row of a decode: its best key's score, as the page's summary gives it."""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.kernels.rotation import rotated_operand
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.sparse.kernels.budget import KEPT_PAGES, MAX_SCORE, Requests, load_tile_queries, read_chooser
from fp4_backend.sparse.kernels.summaries import (
    SummaryArgs,
    clamp_finite,
    load_signs,
    mean_of,
    sizes_of,
    summary_args,
    summary_of,
)

_PROGRAMS_PER_MULTIPROCESSOR = 6
_MIN_RUNS = 4  # so that one long request among many short ones is still shared out
_MIN_RUN_PAGES = 32
_MAX_ROWS = tl.constexpr(64)  # of a program


def score_by_signs(scores: torch.Tensor, first_request: int, requests: Requests, params: AttentionParams) -> None:
    (count, kv_heads, pages, rows), cache = scores.shape, params.cache
    runs = max(params.gpu.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR // (count * kv_heads), _MIN_RUNS)
    _launch(
        (count * -(-rows // _MAX_ROWS.value), kv_heads, min(runs, -(-pages // _MIN_RUN_PAGES))),
        scores.device,
        scores,
        first_request,
        requests,
        as_rows(params.query),
        summary_args(cache),
        cache.smoothing,
        params.scoring.args.scale,
        GROUP=params.group,
        ROWS=rows,
        HEAD_SIZE=cache.head_size,
        num_warps=4,
    )


@triton.jit(do_not_specialize=["first_request", "requests"])
def sign_scores_kernel(
    scores: tl.tensor,
    first_request: tl.tensor,
    requests: Requests,
    query: Rows,
    summaries: SummaryArgs,
    smoothing: tl.tensor | None,
    scale: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
) -> None:
    """The grid is (request and block of rows, KV head, run of pages)."""
    BLOCK: tl.constexpr = min(ROWS, _MAX_ROWS)
    number, first_row = tl.program_id(0) // (ROWS // BLOCK), tl.program_id(0) % (ROWS // BLOCK) * BLOCK
    kv_head, chooser = tl.program_id(1), read_chooser(None, first_request + number, requests)
    full = chooser.old + KEPT_PAGES
    run = tl.cdiv(full, tl.num_programs(2))
    start = tl.program_id(2) * run
    if (chooser.num_selected == chooser.old) | (chooser.tokens * GROUP <= first_row) | (start >= full):
        return

    row, dim = first_row + tl.arange(0, BLOCK), tl.arange(0, HEAD_SIZE)
    rows = load_tile_queries(query, chooser, kv_head, row[:, None], dim[None, :], GROUP)
    queries, factors = rotated_operand(rows, smoothing, kv_head, scale)
    pages = requests.page_table + chooser.request.to(tl.int64) * requests.table_stride
    # What all keys share changes no rank, and would use up the precision of FP16.
    origin = tl.load(mean_of(summary_of(summaries, tl.load(pages + full - 1), kv_head), HEAD_SIZE) + dim)
    scores += (number * tl.num_programs(1) + kv_head).to(tl.int64) * requests.most_pages * ROWS
    for index in tl.range(start, tl.minimum(start + run, full), num_stages=3):
        summary = summary_of(summaries, tl.load(pages + index), kv_head)
        mean = tl.load(mean_of(summary, HEAD_SIZE) + dim) - origin
        sizes = tl.load(sizes_of(summary, HEAD_SIZE) + tl.arange(0, PAGE))
        keys = load_signs(summary, HEAD_SIZE) * sizes[:, None] + mean[None, :]
        best = tl.max(tl.dot(queries, keys.T), 1) * factors
        tl.store(scores + index * ROWS + row, clamp_finite(best, MAX_SCORE))


_launch = Relauncher(sign_scores_kernel)
