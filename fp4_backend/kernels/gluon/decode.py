"""Persistent decode attention that unpacks FP4 in registers, straight into the tensor cores.

A worker is one warp. It takes the task of its own number, then draws the longest that is left,
and leaves a partial result for each.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from fp4_backend.cache import PagedCache
from fp4_backend.device import DeviceInfo
from fp4_backend.kernels.gluon import attend, operands, stream, tiles
from fp4_backend.kernels.gluon.combine import combine_decodes, divide
from fp4_backend.kernels.gluon.operands import BY_ROW
from fp4_backend.kernels.gluon.queries import prepare_queries
from fp4_backend.kernels.gluon.stream import PAGE_TILES, Task
from fp4_backend.kernels.triton import layout, softmax
from fp4_backend.kernels.triton.combine import Partials, allocate_partials
from fp4_backend.kernels.triton.decode_plan import DRAWN, NO_STOP, PART_FIELDS, PARTS
from fp4_backend.kernels.triton.layout import TILE, CacheArgs, cache_args
from fp4_backend.kernels.triton.rows import Rows, as_rows, row_starts
from fp4_backend.kernels.triton.softmax import LOG2_E, MINUS_INFINITY
from fp4_backend.metadata.scoring import Scoring
from fp4_backend.metadata.task_list import DecodePlan, TaskList
from fp4_backend.metadata.varlen import PagedBatch

TUNE = dict(stride=5, pf=1, combine=True)


_RING_PREFETCH_TILES = gl.constexpr(8)  # ahead of a longer task, the row would leave L2 before its turn


class Part(NamedTuple):
    """A row of TaskList.parts, and which of its tasks is meant."""

    request: gl.tensor
    start: gl.tensor
    stop: gl.tensor
    partial: gl.tensor
    first_page: gl.tensor
    kv_head: gl.tensor
    row_set: gl.tensor


def decode_attention(
    query: torch.Tensor,
    chunk: tuple[torch.Tensor, torch.Tensor] | None,
    cache: PagedCache,
    batch: PagedBatch,
    plan: DecodePlan,
    scoring: Scoring,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    device: DeviceInfo,
) -> None:
    shape, settings = plan.shape, plan.shape.settings
    partials = allocate_partials((shape.queries, shape.max_parts, query.shape[1]), query)
    decode_kernel[(settings.workers,)](
        as_rows(query),
        cache_args(cache),
        plan.tasks,
        batch.query_offsets,
        batch.kv_lens,
        batch.page_table,
        batch.page_table.stride(0),
        batch.page_table.shape[1],
        shape.queries,
        shape.max_parts,
        int(chunk is not None),
        scoring.base_2_scale,
        scoring.window,
        scoring.base_2_soft_cap,
        scoring.sinks,
        as_rows(out),
        lse,
        partials,
        device.multiprocessors,
        TUNE["stride"],
        TUNE["pf"],
        KV_HEADS=cache.kv_heads,
        GROUP=shape.group,
        HEAD_SIZE=cache.head_size,
        RING_DEPTH=cache.ring.depth,
        ROWS=settings.rows,
        STAGES=settings.stages,
        DEPENDENT_LAUNCH=device.has_dependent_launch,
        num_warps=1,
        maxnreg=settings.registers,
        launch_pdl=device.has_dependent_launch,
    )
    if TUNE["combine"]:
        combine_decodes(
            partials, query, chunk, batch.query_offsets, len(batch.short.tokens), plan, scoring, out, lse, device
        )


@gluon.jit(
    do_not_specialize=[
        "table_stride",
        "table_width",
        "max_queries",
        "max_parts",
        "exact_chunks",
        "window",
        "multiprocessors",
        "stride",
        "pf",
    ],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens", "page_table", "sinks", "lse"],
)
def decode_kernel(
    query: Rows,
    cache: CacheArgs,
    tasks: TaskList,
    query_offsets: gl.tensor,
    kv_lens: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    table_width: gl.tensor,
    max_queries: gl.tensor,
    max_parts: gl.tensor,
    exact_chunks: gl.tensor,
    scale: gl.tensor,
    window: gl.tensor,
    soft_cap: gl.tensor | None,
    sinks: gl.tensor | None,
    out: Rows,
    lse: gl.tensor | None,
    partials: Partials,
    multiprocessors: gl.tensor,
    stride: gl.tensor,
    pf: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    RING_DEPTH: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> None:
    """Until it waits for the kernel before it, a worker reads only what was fixed when the step was planned."""
    number, row_sets = _first_task(multiprocessors, stride), gl.cdiv(max_queries * GROUP, ROWS)
    part = _read_part(tasks, number, row_sets, max_parts, KV_HEADS)
    num_tasks = gl.load(tasks.counts + PARTS) * (KV_HEADS * row_sets)
    while number < num_tasks:
        # The planned first page lets the pages be looked up beside the lengths, and not after them.
        pages = page_table + part.request.to(gl.int64) * table_stride
        page_in_lane = stream.look_up_pages(pages, part.first_page, table_width - 1)
        first_token, kv_len = gl.load(query_offsets + part.request), gl.load(kv_lens + part.request)
        queries = gl.load(query_offsets + part.request + 1) - first_token
        first_query = kv_len - queries
        cached_stop = gl.where((exact_chunks != 0) & (queries > 1), first_query, kv_len)
        start = gl.maximum(part.start, gl.maximum(first_query - window + 1, 0) // TILE)
        stop = gl.minimum(part.stop, gl.cdiv(cached_stop, TILE))
        task = Task(pages, part.kv_head, part.row_set * ROWS, start, stop, kv_len, first_query, cached_stop)
        if (start < stop) & (task.first_row < queries * GROUP):
            first_page = start // PAGE_TILES
            if first_page != part.first_page:
                page_in_lane = stream.look_up_pages(pages, first_page, table_width - 1)
            last_lane = (stop - 1) // PAGE_TILES - first_page
            ring_row = layout.ring_row_of(cache, stream.page_of(page_in_lane, last_lane))
            if number < gl.num_programs(0) * pf:  # keeps the memory busy while the append runs
                tiles.prefetch_tile(
                    layout.page_block(cache, stream.page_of(page_in_lane, 0), task.kv_head), start, HEAD_SIZE
                )
            _follow_previous_kernel(DEPENDENT_LAUNCH)
            rows = _load_queries(query, first_token, task, GROUP, HEAD_SIZE, ROWS)
            dim = task.kv_head * HEAD_SIZE + gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, rows.type.layout))
            smoothing = None if cache.smoothing is None else gl.load(cache.smoothing + dim)
            anchors = stream.load_anchors(cache, task, page_in_lane, first_page, HEAD_SIZE)
            buffers = tiles.allocate_buffers(HEAD_SIZE, STAGES)
            for stage in gl.static_range(STAGES):
                stream.start_tile(buffers, stage, cache, task, start + stage, page_in_lane, first_page)
            if (stop * TILE > kv_len - RING_DEPTH) & (stop - start <= _RING_PREFETCH_TILES):
                _prefetch_ring(cache, task, ring_row, HEAD_SIZE, RING_DEPTH)
            prepared = prepare_queries(rows, smoothing, scale)
            state = stream.stream_tiles(
                buffers, page_in_lane, anchors, prepared, cache, task, window, soft_cap, GROUP, RING_DEPTH
            )
            output, log_sums = attend.finish_softmax(state)
            if (part.start == 0) & (part.stop == NO_STOP) & (max_queries == 1):
                _store_result(output, log_sums, task, first_token, sinks, out, lse, KV_HEADS, GROUP)
            else:
                _store_partial(output, task, partials.outputs, part.partial, max_parts, KV_HEADS, GROUP)
        else:
            _follow_previous_kernel(DEPENDENT_LAUNCH)
            log_sums = gl.full((ROWS,), MINUS_INFINITY, gl.float32, BY_ROW)
        in_chunk, head, real = _name_rows(task, gl.arange(0, ROWS, BY_ROW), GROUP)
        rows_before = (in_chunk * (KV_HEADS * GROUP) + head).to(gl.int64)
        gl.store(partials.log_sums + rows_before * max_parts + part.partial, log_sums, real)
        number = _draw(tasks, num_tasks)
        if number < num_tasks:
            part = _read_part(tasks, number, row_sets, max_parts, KV_HEADS)


@gluon.jit
def _first_task(multiprocessors: gl.tensor, stride: gl.tensor) -> gl.tensor:
    """Shuffles whole rounds of workers, one a multiprocessor.

    Behind an append, the GPU fills the first multiprocessors that come free before it starts on the
    others. Without this, a step with few tasks would run on those alone.
    """
    turn = gl.program_id(0) // multiprocessors
    return gl.program_id(0) + (turn * stride % (gl.num_programs(0) // multiprocessors) - turn) * multiprocessors


@gluon.jit
def _read_part(
    tasks: TaskList, number: gl.tensor, row_sets: gl.tensor, max_parts: gl.tensor, KV_HEADS: gl.constexpr
) -> Part:
    """Neighbouring tasks read the same bytes for other rows, or the next head's bytes of the same pages."""
    head_number, row_set = divide(number, row_sets)
    fields = tasks.parts + gl.minimum(head_number // KV_HEADS, max_parts - 1) * PART_FIELDS
    request, start, stop, partial, first_page = [gl.load(fields + field) for field in (0, 1, 2, 3, 4)]
    return Part(request, start, stop, partial, first_page, head_number % KV_HEADS, row_set)


@gluon.jit
def _follow_previous_kernel(DEPENDENT_LAUNCH: gl.constexpr) -> None:
    """The combine reads queries before it waits, so it may start only once they are written."""
    if DEPENDENT_LAUNCH:
        gdc_wait()
        gdc_launch_dependents()


@gluon.jit
def _prefetch_ring(
    cache: CacheArgs, task: Task, ring_row: gl.tensor, HEAD_SIZE: gl.constexpr, RING_DEPTH: gl.constexpr
) -> None:
    """No copy fetches the ring's row ahead."""
    ROW_BYTES: gl.constexpr = RING_DEPTH // TILE * (layout.PLANE_SIZE * HEAD_SIZE + layout.TERMS_BYTES)
    tiles.prefetch(layout.ring_block(cache, ring_row, task.kv_head), ROW_BYTES)
    tiles.prefetch(cache.entry_slots + ring_row * RING_DEPTH, 4 * RING_DEPTH)


@gluon.jit
def _load_queries(
    query: Rows,
    first_token: gl.tensor,
    task: Task,
    GROUP: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    ROWS: gl.constexpr,
) -> gl.tensor:
    QUARTERS: gl.constexpr = operands.quarter_rows(HEAD_SIZE)
    in_chunk, head, real = _name_rows(task, gl.arange(0, ROWS, gl.SliceLayout(1, QUARTERS))[:, None], GROUP)
    dim = gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, QUARTERS))
    return gl.load(row_starts(query, first_token + in_chunk, head) + dim[None, :], real, 0.0)


@gluon.jit
def _name_rows(task: Task, row: gl.tensor, GROUP: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each row's query within the request, its head, and whether the request has that query."""
    in_chunk, member = (task.first_row + row) // GROUP, (task.first_row + row) % GROUP
    return in_chunk, task.kv_head * GROUP + member, in_chunk < task.kv_len - task.first_query


@gluon.jit
def _store_partial(
    output: gl.tensor,
    task: Task,
    outputs: gl.tensor,
    partial: gl.tensor,
    max_parts: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = output.type.layout
    in_chunk, head, real = _name_rows(task, gl.arange(0, output.shape[0], gl.SliceLayout(1, LAYOUT))[:, None], GROUP)
    row = (in_chunk * max_parts + partial).to(gl.int64) * (KV_HEADS * GROUP) + head
    place = gl.arange(0, output.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gl.store(outputs + row * output.shape[1] + place, output, real)


@gluon.jit
def _store_result(
    output: gl.tensor,
    log_sums: gl.tensor,
    task: Task,
    token: gl.tensor,
    sinks: gl.tensor | None,
    out: Rows,
    lse: gl.tensor | None,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """Of a single query in a single part, which leaves nothing to combine."""
    LAYOUT: gl.constexpr = output.type.layout
    _, head, real = _name_rows(task, gl.arange(0, output.shape[0], gl.SliceLayout(1, LAYOUT)), GROUP)
    log_sums = gl.convert_layout(log_sums, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    if sinks is not None:
        kept, log_sums = softmax.add_sinks(log_sums, gl.load(sinks + head, real, 0.0))
        output *= kept[:, None]
    dim = operands.dim_at(gl.arange(0, output.shape[1], gl.SliceLayout(0, LAYOUT))[None, :], output.shape[1])
    gl.store(row_starts(out, token, head)[:, None] + dim, output, real[:, None])
    if lse is not None:
        gl.store(lse + token.to(gl.int64) * (KV_HEADS * GROUP) + head, log_sums / LOG2_E, real)


@gluon.jit
def _draw(tasks: TaskList, num_tasks: gl.tensor) -> gl.tensor:
    """Every task is followed by one draw, so the last draw knows to reset the count for the next layer."""
    number = num_tasks
    if num_tasks > gl.num_programs(0):
        drawn = gl.atomic_add(tasks.counts + DRAWN, 1, sem="relaxed")
        if drawn == num_tasks - 1:
            gl.store(tasks.counts + DRAWN, 0)
        number = gl.num_programs(0) + drawn
    return number
