"""page_scores.py for decodes with few scoring rows, where the time goes on reading the summaries.

A worker is one warp, with a run of one request's pages. The codes enter the tensor cores as they are,
as subnormal FP16 numbers, and each page's steps are multiplied into the queries instead.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from fp4_backend.cache.kernels.operands import BY_ROW, LEFT, MMA, RIGHT, quarter_rows
from fp4_backend.cache.kernels.tiles import UNSWIZZLED, lane_runs
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows
from fp4_backend.common.tuning import registers_for
from fp4_backend.dense.decode.stream import look_up_pages, page_of
from fp4_backend.sparse.kernels.budget import KEPT_PAGES, Requests, read_chooser
from fp4_backend.sparse.kernels.page_scores import MAX_SCORE, PageScoring, load_scoring_queries
from fp4_backend.sparse.kernels.summaries import WORD_ROWS, SummaryArgs, clamp_finite, load_lows, summary_of

_MIN_ROWS = gl.constexpr(8)  # the narrow side of the MMA
_MIN_RUN_PAGES = gl.constexpr(4)
_LANES = gl.constexpr(32)
_CODE_UNIT = gl.constexpr(2.0**24)  # an FP16 number whose bits are n is worth n over this
_STAGES = gl.constexpr(3)  # pages that a worker has in flight


class Buffers(NamedTuple):
    """Shared memory as [stage, 16 bits]."""

    words: gl.shared_memory_descriptor
    terms: gl.shared_memory_descriptor


def score_decodes(
    scores: torch.Tensor,
    first_request: int,
    requests: Requests,
    page_scoring: PageScoring,
    group: int,
    gpu: DeviceInfo,
) -> None:
    """`scores` is FP16 [request from the first, KV head, page, row]."""
    count, kv_heads, _, rows = scores.shape
    channels = len(page_scoring.summaries.channels)
    warps = 32 if channels <= 32 and rows <= _MIN_ROWS.value else 16  # all resident, and with no spills
    _launch(
        (kv_heads, max(warps * gpu.multiprocessors // kv_heads, 2 * count)),
        scores.device,
        scores,
        first_request,
        count,
        requests,
        *page_scoring,
        GROUP=group,
        ROWS=rows,
        CHANNELS=channels,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=1,
        maxnreg=registers_for(warps),
        launch_pdl=gpu.has_dependent_launch,
    )


@gluon.jit(do_not_specialize=["first_request", "count", "requests"])
def decode_scores_kernel(
    scores: gl.tensor,
    first_request: gl.tensor,
    count: gl.tensor,
    requests: Requests,
    query: Rows,
    summaries: SummaryArgs,
    scale: gl.tensor,
    GROUP: gl.constexpr,
    ROWS: gl.constexpr,
    CHANNELS: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> None:
    """The grid is (KV head, worker)."""
    kv_head, (number, start, run) = gl.program_id(0), _find_run(requests, first_request, count)
    if number == count:
        follow_previous_kernel(DEPENDENT_LAUNCH)  # the next kernel waits for this one alone
        return
    chooser = read_chooser(None, first_request + number, requests)
    pages, full = requests.page_table + chooser.request.to(gl.int64) * requests.table_stride, chooser.old + KEPT_PAGES
    stop, last_page = gl.minimum(start + run, full), gl.load(pages + full - 1)
    page_in_lane = look_up_pages(pages, start, stop - 1)
    QUARTERS: gl.constexpr = quarter_rows(CHANNELS)
    channel = gl.arange(0, CHANNELS, gl.SliceLayout(0, QUARTERS))
    dims = gl.load(summaries.channels + channel)
    follow_previous_kernel(DEPENDENT_LAUNCH)

    buffers = Buffers(
        gl.allocate_shared_memory(gl.float16, [_STAGES, WORD_ROWS * CHANNELS], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float16, [_STAGES, 2 * CHANNELS], UNSWIZZLED),
    )
    for ahead in gl.static_range(_STAGES):
        _start_copy(buffers, ahead, summaries, page_of(page_in_lane, ahead), start + ahead < stop)
    origin = load_lows(summaries, last_page, kv_head, channel)
    scoring_row = gl.arange(0, max(ROWS, _MIN_ROWS), gl.SliceLayout(1, QUARTERS))
    queries = load_scoring_queries(query, chooser, kv_head, scoring_row[:, None], dims[None, :], scale, GROUP)

    row, stage = gl.arange(0, queries.shape[0], BY_ROW), 0
    scores += (number * gl.num_programs(0) + kv_head).to(gl.int64) * requests.most_pages * ROWS + row
    for first in range(start, stop, _LANES):
        page_in_lane = look_up_pages(pages, first + _STAGES, stop - 1)
        for index in range(first, gl.minimum(first + _LANES, stop)):
            async_copy.wait_group(_STAGES - 1)
            best = _best_products(buffers, stage, queries, origin)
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
        summary = summary_of(summaries, page, gl.program_id(0)).to(gl.pointer_type(gl.float16))
        WORDS: gl.constexpr = buffers.words.shape[1]
        async_copy.async_load(buffers.words.index(stage), summary + gl.arange(0, WORDS, lane_runs(8)))
        terms = summary + WORDS + gl.arange(0, buffers.terms.shape[1], lane_runs(8))
        async_copy.async_load(buffers.terms.index(stage), terms)
    async_copy.commit_group()


@gluon.jit
def _best_products(buffers: Buffers, stage: gl.tensor, queries: gl.tensor, origin: gl.tensor) -> gl.tensor:
    """For each row, as `best_products` of the portable kernel."""
    CHANNELS: gl.constexpr = queries.shape[1]
    terms = buffers.terms.index(stage)
    lows = terms.slice(0, CHANNELS).load(origin.type.layout) - origin
    steps = terms.slice(CHANNELS, CHANNELS).load(origin.type.layout)
    words = _reordered(buffers.words.index(stage).load(lane_runs(CHANNELS // 4)).reshape(WORD_ROWS, CHANNELS))
    words = gl.convert_layout(words, LEFT, assert_trivial=True)

    zeros, scaled = gl.zeros((WORD_ROWS, queries.shape[0]), gl.float32, MMA), _as_right(queries * steps[None, :])
    even = gl.maximum(mma_v2(_codes(words, 0), scaled, zeros), mma_v2(_codes(words, 2), scaled, zeros))
    odd = gl.maximum(mma_v2(_codes(words, 1), scaled, zeros), mma_v2(_codes(words, 3), scaled, zeros))
    every_token = gl.broadcast(lows[None, :], gl.zeros((WORD_ROWS, CHANNELS), gl.float16, queries.type.layout))[0]
    on_lows = mma_v2(gl.convert_layout(_reordered(every_token), LEFT, assert_trivial=True), _as_right(queries), zeros)
    return gl.max(gl.maximum(even, odd / 16) * _CODE_UNIT + on_lows, 0)


@gluon.jit
def _codes(words: gl.tensor, CODE: gl.constexpr) -> gl.tensor:
    """One code of each word, at the bottom of the mantissa. An odd one is left 16 times as large."""
    return gl.inline_asm_elementwise(_masking(CODE), "=r,r", [words], gl.float16, True, 2)


@gluon.constexpr_function
def _masking(code: int) -> str:
    return f"shr.u32 $0, $1, {code // 2 * 8}; and.b32 $0, $0, {0x000F000F << code % 2 * 4};"


@gluon.jit
def _reordered(rows: gl.tensor) -> gl.tensor:
    """[row, channel] in quarter rows, with the channels where an operand's lanes hold them."""
    return rows.reshape(rows.shape[0], 4, rows.shape[1] // 8, 2).permute(0, 2, 1, 3).reshape(rows.shape)


@gluon.jit
def _as_right(rows: gl.tensor) -> gl.tensor:
    return gl.convert_layout(_reordered(rows).permute(1, 0), RIGHT, assert_trivial=True)


_launch = Relauncher(decode_scores_kernel)
