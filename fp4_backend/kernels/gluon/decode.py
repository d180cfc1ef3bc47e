"""Persistent decode attention that unpacks FP4 in registers, straight into the tensor cores.

A worker is one warp. It takes the task of its own number, then draws the longest that is left.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from fp4_backend.cache import PagedCache
from fp4_backend.device import DeviceInfo
from fp4_backend.kernels.gluon import attend, results, stream, tiles
from fp4_backend.kernels.gluon.combine import combine_decodes
from fp4_backend.kernels.gluon.queries import load_queries, prepare_queries
from fp4_backend.kernels.gluon.stream import PAGE_TILES
from fp4_backend.kernels.gluon.tasks import Task, draw, read_part
from fp4_backend.kernels.triton import layout
from fp4_backend.kernels.triton.combine import Partials, allocate_partials
from fp4_backend.kernels.triton.decode_plan import NO_STOP, PARTS
from fp4_backend.kernels.triton.dependent_launch import follow_previous_kernel
from fp4_backend.kernels.triton.launch import Relauncher
from fp4_backend.kernels.triton.layout import TILE, CacheArgs, cache_args, table_args, table_row
from fp4_backend.kernels.triton.rows import Rows, as_rows
from fp4_backend.metadata.scoring import Scoring
from fp4_backend.metadata.task_list import DecodePlan, TaskList
from fp4_backend.metadata.varlen import PagedBatch

_RING_PREFETCH_TILES = gl.constexpr(8)  # ahead of a longer task, the row would leave L2 before its turn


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
    head_tables: torch.Tensor | None = None,
) -> None:
    """`head_tables`, as [request, KV head, page], replaces the batch's page table."""
    shape, settings = plan.shape, plan.shape.settings
    if shape.queries > 1 and out.data_ptr() == query.data_ptr():
        query = query.clone()  # the combine reads it while it writes the output
    partials = allocate_partials((shape.queries, shape.max_parts, query.shape[1]), query)
    _launch(
        (settings.workers,),
        query.device,
        as_rows(query),
        cache_args(cache),
        plan.tasks,
        batch.query_offsets,
        batch.kv_lens,
        *table_args(batch, head_tables),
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
    tokens = len(batch.short.tokens)
    combine_decodes(partials, query, chunk, batch.query_offsets, tokens, plan, scoring, out, lse, device)


@gluon.jit(
    do_not_specialize=[
        "table_stride",
        "table_head_stride",
        "table_width",
        "max_queries",
        "max_parts",
        "exact_chunks",
        "window",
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
    table_head_stride: gl.tensor | None,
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
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    RING_DEPTH: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> None:
    """Until it waits for the kernel before it, a worker reads only what was fixed when the step was planned."""
    number, row_sets = gl.program_id(0), gl.cdiv(max_queries * GROUP, ROWS)
    part = read_part(tasks, number, row_sets, max_parts, KV_HEADS)
    num_tasks = gl.load(tasks.counts + PARTS) * (KV_HEADS * row_sets)
    if DEPENDENT_LAUNCH and table_head_stride is not None:
        gdc_wait()  # each head's table comes from this layer's selection
    while number < num_tasks:
        # The planned first page lets the pages be looked up beside the lengths, and not after them.
        pages = table_row(page_table, table_stride, table_head_stride, part.request, part.kv_head)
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
            ring_row = layout.ring_row_of(cache, stream.page_of(page_in_lane, (stop - 1) // PAGE_TILES - first_page))
            follow_previous_kernel(DEPENDENT_LAUNCH)  # the combine reads queries before it waits
            # Every load starts before the first is used, so that the task waits for memory once.
            rows = load_queries(query, first_token, task, GROUP, HEAD_SIZE, ROWS)
            channel = task.kv_head * HEAD_SIZE + gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, rows.type.layout))
            smoothing = None if cache.smoothing is None else gl.load(cache.smoothing + channel)
            anchors = stream.load_anchors(cache, task, page_in_lane, first_page, HEAD_SIZE)
            buffers = tiles.allocate_buffers(HEAD_SIZE, STAGES)
            for stage in gl.static_range(STAGES):
                stream.start_tile(buffers, stage, cache, task, start + stage, page_in_lane, first_page)
            if (stop * TILE > kv_len - RING_DEPTH) & (stop - start <= _RING_PREFETCH_TILES):
                stream.prefetch_ring(cache, task, ring_row, HEAD_SIZE, RING_DEPTH)
            prepared = prepare_queries(rows, smoothing, scale)
            state = stream.stream_tiles(
                buffers, page_in_lane, anchors, prepared, cache, task, window, soft_cap, GROUP, RING_DEPTH
            )
        else:
            follow_previous_kernel(DEPENDENT_LAUNCH)
            state = attend.start_softmax(HEAD_SIZE, ROWS)

        output, log_sums = attend.finish_softmax(state)
        if (part.start == 0) & (part.stop == NO_STOP) & (max_queries == 1):
            results.store_result(output, log_sums, task, first_token, sinks, out, lse, KV_HEADS, GROUP)
        else:
            results.store_partial(output, log_sums, task, partials, part.partial, max_parts, KV_HEADS, GROUP)
        number = draw(tasks, num_tasks)
        if number < num_tasks:
            part = read_part(tasks, number, row_sets, max_parts, KV_HEADS)


_launch = Relauncher(decode_kernel)
