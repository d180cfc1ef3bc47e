"""sign_scores.py, tuned for a GPU.

A worker is one warp, with a run of one request's pages and up to 16 rows. One mask makes four sign bits 8-bit integers,
which enter the tensor cores as they are. So the queries meet the signs in 8 bits, and the keys' means in 16.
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
_MEANS_AT_ONCE = gl.constexpr(16)  # the wide side of the MMA
_FLOAT_BITS, _FLOAT = gl.constexpr(0x4B400000), gl.constexpr(1.5 * 2**23)  # adding an integer to one adds it to both
_STAGES = gl.constexpr(3)  # pages that a worker has in flight


class Buffers(NamedTuple):
    """Shared memory, by stage."""

    signs: gl.shared_memory_descriptor
    sizes: gl.shared_memory_descriptor


class SignQueries(NamedTuple):
    operand: gl.tensor  # INT8 [dim in operand order, row]
    half_sums: gl.tensor  # [row]: a sign is twice its bit less 1
    steps: gl.tensor  # [row]: what 1 stands for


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
        gl.allocate_shared_memory(gl.int8, [_STAGES, WORD_ROWS * HEAD_SIZE // 2], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float16, [_STAGES, PAGE], UNSWIZZLED),
    )
    for early in gl.static_range(_STAGES):
        _start_copy(buffers, early, summaries, page_of(page_in_lane, early), start + early < stop)
    QUARTERS: gl.constexpr = quarter_rows(HEAD_SIZE)
    dim = gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, QUARTERS))
    first_row = gl.program_id(2) * WORKER_ROWS
    scoring_row = first_row + gl.arange(0, WORKER_ROWS, gl.SliceLayout(1, QUARTERS))
    rows = load_tile_queries(query, chooser, kv_head, scoring_row[:, None], dim[None, :], GROUP)
    scales = None if smoothing is None else gl.load(smoothing + kv_head * HEAD_SIZE + dim)
    parts, factors = prepare_queries((rows,), () if scales is None else (scales,), scale)
    queries = parts[0]
    for_signs, lane = _quantize(queries), gl.arange(0, _MEANS_AT_ONCE, gl.SliceLayout(1, QUARTERS))
    # What all keys share changes no rank, and would use up the precision of FP16.
    origin = _on_means(summaries, last_page + lane * 0, queries)

    place, row, stage = (
        gl.arange(0, _MEANS_AT_ONCE, BY_TOKEN)[:, None],
        first_row + gl.arange(0, WORKER_ROWS, BY_ROW),
        0,
    )
    scores += (number * gl.num_programs(0) + kv_head).to(gl.int64) * requests.most_pages * ROWS + row[None, :]
    for first in range(start, stop, _MEANS_AT_ONCE):
        if first > start:
            page_in_lane = look_up_pages(pages, first, stop - 1)
        found = _on_means(summaries, gl.gather(page_in_lane, lane, 0), queries) - origin
        for index in range(gl.minimum(stop - first, _MEANS_AT_ONCE)):
            async_copy.wait_group(_STAGES - 1)
            found += gl.where(
                place == index, (_best_on_signs(buffers, stage, for_signs) * for_signs.steps)[None, :], 0.0
            )
            ahead = index + _STAGES
            _start_copy(buffers, stage, summaries, page_of(page_in_lane, ahead), first + ahead < stop)
            stage = gl.where(stage == _STAGES - 1, 0, stage + 1)
        found = clamp_finite(found * factors[None, :], MAX_SCORE).to(gl.float16)
        gl.store(scores + (first + place) * ROWS, found, (first + place < stop) & (row < ROWS)[None, :])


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
        _copy(buffers.signs.index(stage), summary.to(gl.pointer_type(gl.int8)))
        _copy(buffers.sizes.index(stage), sizes_of(summary, buffers.signs.shape[1] * 2 // WORD_ROWS))
    async_copy.commit_group()


@gluon.jit
def _copy(buffer: gl.shared_memory_descriptor, source: gl.tensor) -> None:
    async_copy.async_load(
        buffer, source + gl.arange(0, buffer.shape[0], lane_runs(128 // buffer.dtype.primitive_bitwidth))
    )


@gluon.jit
def _quantize(queries: gl.tensor) -> SignQueries:
    """Of the FP16 operand. A lane keeps its dims."""
    HEAD_SIZE: gl.constexpr = queries.shape[0]
    rows = queries.to(gl.float32)
    steps = gl.maximum(gl.max(gl.abs(rows), 0), 2.0**-20) / 127
    rows = rows / steps[None, :] + _FLOAT - _FLOAT
    # [word, byte of a half, dim of the byte, quarter, half of the word, row]
    operand = rows.reshape(HEAD_SIZE // 32, 2, 2, 4, 2, rows.shape[1]).permute(0, 2, 3, 4, 1, 5).reshape(rows.shape)
    operand = gl.convert_layout(operand, gl.DotOperandLayout(1, MMA, 4), assert_trivial=True).to(gl.int8)
    return SignQueries(operand, gl.convert_layout(gl.sum(rows, 0) / 2, BY_ROW), gl.convert_layout(2 * steps, BY_ROW))


@gluon.jit
def _best_on_signs(buffers: Buffers, stage: gl.tensor, queries: SignQueries) -> gl.tensor:
    """Each row's largest product with what the page's keys have beyond their mean."""
    HEAD_SIZE: gl.constexpr = queries.operand.shape[0]
    SHAPE: gl.constexpr = [WORD_ROWS, queries.operand.shape[1]]
    pairs = buffers.signs.index(stage).load(lane_runs(HEAD_SIZE // 8))
    best = gl.full(SHAPE, -float("inf"), gl.float32, MMA)
    for quarter in gl.static_range(4):
        bits = gl.join(_bit(pairs, quarter), _bit(pairs, 4 + quarter)).reshape(WORD_ROWS, 4, HEAD_SIZE // 32, 4, 2)
        bits = bits.permute(0, 2, 4, 1, 3).reshape(WORD_ROWS, HEAD_SIZE)
        bits = gl.convert_layout(bits, gl.DotOperandLayout(0, MMA, 4), assert_trivial=True)
        on_bits = mma_v2(bits, queries.operand, gl.full(SHAPE, _FLOAT_BITS, gl.int32, MMA)).to(gl.float32, bitcast=True)
        on_signs = on_bits * 0.5**quarter - (queries.half_sums + _FLOAT * 0.5**quarter)[None, :]
        sizes = buffers.sizes.index(stage).slice(quarter * WORD_ROWS, WORD_ROWS).load(BY_TOKEN)
        best = gl.maximum(best, on_signs * sizes.to(gl.float32)[:, None])
    return gl.max(best, 0)


@gluon.jit
def _on_means(summaries: SummaryArgs, page: gl.tensor, queries: gl.tensor) -> gl.tensor:
    """[page, row]"""
    means = mean_of(summary_of(summaries, page, gl.program_id(0)), queries.shape[0])
    means = gl.load(
        means[:, None] + gl.arange(0, queries.shape[0], gl.SliceLayout(0, page.type.layout.parent))[None, :]
    )
    return mma_v2(in_operand_order(means), queries, gl.zeros((page.shape[0], queries.shape[1]), gl.float32, MMA))


@gluon.jit
def _bit(pairs: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """One bit of each byte, moved to its lower half. The assembly takes four bytes at once."""
    return gl.inline_asm_elementwise(_masking(BIT), "=r,r", [pairs], gl.int8, True, 4)


@gluon.constexpr_function
def _masking(bit: int) -> str:
    return f"shr.u32 $0, $1, {bit // 4 * 4}; and.b32 $0, $0, {0x01010101 << bit % 4};"


_launch = Relauncher(tuned_sign_scores_kernel)
