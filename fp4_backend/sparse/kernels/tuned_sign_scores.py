"""sign_scores.py, tuned for a GPU.

A worker is one warp, with a run of one request's pages and up to 16 rows. A mask alone makes each sign bit a subnormal
FP16 number, which enters the tensor cores as it is.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.kernels.operands import BY_ROW, BY_TOKEN, MMA, in_operand_order, quarter_rows
from fp4_backend.cache.kernels.tiles import UNSWIZZLED, lane_runs
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.common.tuning import registers_for
from fp4_backend.dense.decode.queries import prepare_queries
from fp4_backend.dense.decode.stream import look_up_pages, page_of
from fp4_backend.sparse.kernels.budget import KEPT_PAGES, MAX_SCORE, Requests, load_tile_queries, read_chooser
from fp4_backend.sparse.kernels.summaries import (
    WORD_ROWS,
    SummaryArgs,
    clamp_finite,
    mean_of,
    sizes_of,
    summary_args,
    summary_of,
)

_MIN_ROWS, _MAX_ROWS = 8, 16  # of a worker: one or two MMAs wide
_MIN_RUN_PAGES = gl.constexpr(4)
_LANES = gl.constexpr(32)
_BIT_UNIT = gl.constexpr(2.0**24)  # an FP16 number whose bits are n is worth n over this
_STAGES = gl.constexpr(3)  # pages that a worker has in flight


class Buffers(NamedTuple):
    """Shared memory as [stage, 16 bits]."""

    words: gl.shared_memory_descriptor
    mean: gl.shared_memory_descriptor
    sizes: gl.shared_memory_descriptor


def score_by_signs(scores: torch.Tensor, first_request: int, requests: Requests, params: AttentionParams) -> None:
    (count, kv_heads, _, rows), cache, gpu = scores.shape, params.cache, params.gpu
    worker_rows = min(max(rows, _MIN_ROWS), _MAX_ROWS)
    row_blocks = -(-params.batch.short.max_query_len * params.group // worker_rows)
    warps = 16 if cache.head_size * worker_rows <= 2048 else 8  # all resident, and with no spills
    _launch(
        (kv_heads, max(warps * gpu.multiprocessors // (kv_heads * row_blocks), 2 * count), row_blocks),
        scores.device,
        scores,
        first_request,
        count,
        requests,
        as_rows(params.query),
        summary_args(cache),
        cache.smoothing,
        params.scoring.args.scale,
        GROUP=params.group,
        ROWS=rows,
        WORKER_ROWS=worker_rows,
        HEAD_SIZE=cache.head_size,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=1,
        maxnreg=registers_for(warps),
        launch_pdl=gpu.has_dependent_launch,
    )


@gluon.jit(do_not_specialize=["first_request", "count", "requests"])
def tuned_sign_scores_kernel(
    scores: gl.tensor,
    first_request: gl.tensor,
    count: gl.tensor,
    requests: Requests,
    query: Rows,
    summaries: SummaryArgs,
    smoothing: gl.tensor | None,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    ROWS: gl.constexpr,
    WORKER_ROWS: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> None:
    """The grid is (KV head, worker, block of rows)."""
    kv_head, (number, start, run) = gl.program_id(0), _find_run(requests, first_request, count)
    if number == count:
        follow_previous_kernel(DEPENDENT_LAUNCH)  # the next kernel waits for this one alone
        return
    chooser = read_chooser(None, first_request + number, requests)
    pages, full = requests.page_table + chooser.request.to(gl.int64) * requests.table_stride, chooser.old + KEPT_PAGES
    stop, last_page = gl.minimum(start + run, full), gl.load(pages + full - 1)
    page_in_lane = look_up_pages(pages, start, stop - 1)
    follow_previous_kernel(DEPENDENT_LAUNCH)

    buffers = Buffers(
        gl.allocate_shared_memory(gl.float16, [_STAGES, WORD_ROWS * HEAD_SIZE // 4], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float16, [_STAGES, HEAD_SIZE], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float16, [_STAGES, PAGE], UNSWIZZLED),
    )
    for ahead in gl.static_range(_STAGES):
        _start_copy(buffers, ahead, summaries, page_of(page_in_lane, ahead), start + ahead < stop)
    QUARTERS: gl.constexpr = quarter_rows(HEAD_SIZE)
    dim = gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, QUARTERS))
    first_row = gl.program_id(2) * WORKER_ROWS
    scoring_row = first_row + gl.arange(0, WORKER_ROWS, gl.SliceLayout(1, QUARTERS))
    rows = load_tile_queries(query, chooser, kv_head, scoring_row[:, None], dim[None, :], GROUP)
    scales = None if smoothing is None else gl.load(smoothing + kv_head * HEAD_SIZE + dim)
    queries, factors = prepare_queries(rows, scales, scale)
    sums = _products(gl.full((HEAD_SIZE,), 1, gl.float16, dim.type.layout), queries)
    # What all keys share changes no rank, and would use up the precision of FP16.
    origin = _products(gl.load(mean_of(summary_of(summaries, last_page, kv_head), HEAD_SIZE) + dim), queries)

    row, stage = first_row + gl.arange(0, WORKER_ROWS, BY_ROW), 0
    scores += (number * gl.num_programs(0) + kv_head).to(gl.int64) * requests.most_pages * ROWS + row
    for first in range(start, stop, _LANES):
        page_in_lane = look_up_pages(pages, first + _STAGES, stop - 1)
        for index in range(first, gl.minimum(first + _LANES, stop)):
            async_copy.wait_group(_STAGES - 1)
            best = _best_products(buffers, stage, queries, sums, origin) * factors
            gl.store(scores + index * ROWS, clamp_finite(best, MAX_SCORE).to(gl.float16), row < ROWS)
            _start_copy(buffers, stage, summaries, page_of(page_in_lane, index - first), index + _STAGES < stop)
            stage = gl.where(stage == _STAGES - 1, 0, stage + 1)


@gluon.jit
def _find_run(requests: Requests, first_request: gl.tensor, count: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """This worker's request, or `count` if it has none; its first page; and the length that all runs have."""
    total = 0
    for first in range(0, count, _LANES):
        total += gl.sum(_pages_to_score(requests, first_request + first, count - first), 0)
    run = gl.maximum(gl.cdiv(total, gl.num_programs(1) - count), _MIN_RUN_PAGES)  # a request's last run may be short

    worker, number, first_worker, workers_before = gl.program_id(1), 0, 0, 0
    for first in range(0, count, _LANES):
        workers = gl.cdiv(_pages_to_score(requests, first_request + first, count - first), run)
        earlier = workers_before + gl.associative_scan(workers, 0, _add) <= worker
        number += gl.sum(earlier.to(gl.int32), 0)
        first_worker += gl.sum(gl.where(earlier, workers, 0), 0)
        workers_before += gl.sum(workers, 0)
    return gl.minimum(number, count), (worker - first_worker) * run, run


@gluon.jit
def _pages_to_score(requests: Requests, first_request: gl.tensor, count: gl.tensor) -> gl.tensor:
    lane = gl.arange(0, _LANES, lane_runs(1))
    choosers = read_chooser(None, first_request + gl.minimum(lane, count - 1), requests)
    chooses = (lane < count) & (choosers.num_selected < choosers.old) & (choosers.tokens > 0)
    return gl.where(chooses, choosers.old + KEPT_PAGES, 0)


@gluon.jit
def _add(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return left + right


@gluon.jit
def _start_copy(buffers: Buffers, stage: gl.tensor, summaries: SummaryArgs, page: gl.tensor, wanted: gl.tensor) -> None:
    if wanted:
        summary = summary_of(summaries, page, gl.program_id(0))
        _copy(buffers.words.index(stage), summary)
        _copy(buffers.mean.index(stage), mean_of(summary, buffers.mean.shape[1]))
        _copy(buffers.sizes.index(stage), sizes_of(summary, buffers.mean.shape[1]))
    async_copy.commit_group()


@gluon.jit
def _copy(buffer: gl.shared_memory_descriptor, source: gl.tensor) -> None:
    async_copy.async_load(buffer, source + gl.arange(0, buffer.shape[0], lane_runs(8)))


@gluon.jit
def _best_products(
    buffers: Buffers, stage: gl.tensor, queries: gl.tensor, sums: gl.tensor, origin: gl.tensor
) -> gl.tensor:
    """Each row's largest with the page's keys, less `origin`. A sign is twice its bit less 1, hence `sums`."""
    HEAD_SIZE: gl.constexpr = queries.shape[0]
    words = buffers.words.index(stage).load(lane_runs(HEAD_SIZE // 16)).reshape(WORD_ROWS, HEAD_SIZE // 4)
    best = gl.full(sums.shape, -float("inf"), gl.float32, MMA)
    for quarter in gl.static_range(4):
        even = gl.join(_bit(words, quarter), _bit(words, 8 + quarter))
        odd = gl.join(_bit(words, 4 + quarter), _bit(words, 12 + quarter))
        bits = in_operand_order(gl.join(even, odd).reshape(WORD_ROWS, HEAD_SIZE))
        on_signs = mma_v2(bits, queries, gl.zeros_like(sums)) * (2 * _BIT_UNIT / (1 << quarter)) - sums
        sizes = buffers.sizes.index(stage).slice(quarter * WORD_ROWS, WORD_ROWS).load(BY_TOKEN)
        best = gl.maximum(best, on_signs * sizes.to(gl.float32)[:, None])
    mean = buffers.mean.index(stage).load(gl.SliceLayout(0, quarter_rows(HEAD_SIZE)))
    return gl.max(best + (_products(mean, queries) - origin), 0)


@gluon.jit
def _products(key: gl.tensor, queries: gl.tensor) -> gl.tensor:
    """Of one [dim] key, as [token, row] with every token alike."""
    keys = gl.broadcast(key[None, :], gl.zeros((WORD_ROWS, key.shape[0]), gl.float16, key.type.layout.parent))[0]
    return mma_v2(in_operand_order(keys), queries, gl.zeros((WORD_ROWS, queries.shape[1]), gl.float32, MMA))


@gluon.jit
def _bit(words: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """One bit of each word, moved to the lowest four of the mantissa. The assembly takes two words at once."""
    return gl.inline_asm_elementwise(_masking(BIT), "=r,r", [words], gl.float16, True, 2)


@gluon.constexpr_function
def _masking(bit: int) -> str:
    return f"shr.u32 $0, $1, {bit // 4 * 4}; and.b32 $0, $0, {0x00010001 << bit % 4};"


_launch = Relauncher(tuned_sign_scores_kernel)
