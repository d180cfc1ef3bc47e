"""Persistent decode attention that unpacks FP4 in registers, straight into the tensor cores.

A worker is one warp. It takes the task of its own number, then draws the longest that is left.

No page is read before the append ends, since another request may write this prefix in the same step.
Prefetching them to L2 meanwhile gains nothing, and nor does a combine that lets the next kernel start early.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from fp4_backend.cache.kernels import layout, tiles
from fp4_backend.cache.kernels.layout import PAGE_TILES, TILE, CacheArgs, TableArgs, cache_args, table_args, table_row
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels.combine import Partials, Results, allocate_partials
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.mask import Mask
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.decode import attend, results, stream
from fp4_backend.dense.decode.combine import combine_decodes
from fp4_backend.dense.decode.mask import Lengths
from fp4_backend.dense.decode.plan import DecodePlan, TaskList
from fp4_backend.dense.decode.plan_kernel import NUM_SPLITS
from fp4_backend.dense.decode.queries import load_queries, prepare_queries
from fp4_backend.dense.decode.repair.kernel import repair_decodes
from fp4_backend.dense.decode.repair.selection import TileWeights, first_tile_of, list_selected, tile_weights_in_slices
from fp4_backend.dense.decode.stream import TileWeightRows
from fp4_backend.dense.decode.tasks import clip_to_visible, draw, has_work, is_whole_result, read_split, worker_settings

_RING_PREFETCH_TILES = gl.constexpr(8)  # ahead of a longer task, the row would leave L2 before it is read


def decode_attention(
    params: AttentionParams, plan: DecodePlan, head_tables: torch.Tensor | None, repair: float
) -> None:
    """`head_tables`, as [request, KV head, page], replaces the batch's page table."""
    shape = plan.shape
    params = params.keeping_query() if shape.queries > 1 else params  # the combine reads it
    query, chunk, cache, batch, scoring, out, lse, gpu, _ = params
    partials = allocate_partials((shape.queries, shape.max_splits, query.shape[1]), out)
    targets = Results(as_rows(out), lse, partials)
    if cache.residual_planes is None:
        _stream(params, plan, targets, head_tables, None)
    else:
        for tile_weights in tile_weights_in_slices(params):
            _stream(params, plan, targets, None, tile_weights)
            repair_decodes(params, plan, targets, tile_weights, list_selected(params, tile_weights, repair))
    tokens = len(batch.short.tokens)
    combine_decodes(partials, query, chunk, batch.query_offsets, tokens, plan, scoring, out, lse, gpu)


def _stream(
    params: AttentionParams,
    plan: DecodePlan,
    targets: Results,
    head_tables: torch.Tensor | None,
    tile_weights: TileWeights | None,
) -> None:
    query, _, cache, batch, scoring, *_ = params
    shape, settings, table = plan.shape, plan.shape.settings, table_args(batch, head_tables)
    _launch(
        (settings.workers,),
        query.device,
        as_rows(query),
        cache_args(cache),
        plan.tasks,
        batch.query_offsets,
        batch.kv_lens,
        table,
        table.pages.shape[-1],
        shape.queries,
        shape.max_splits,
        int(params.exact_chunks),
        scoring.args,
        *targets,
        *(tile_weights or (None, None, None)),  # one by one, so that stores know the buffer's alignment
        **worker_settings(params, plan),
        STAGES=settings.stages,
    )


@gluon.jit(
    do_not_specialize=[
        *("table", "table_width", "max_queries", "max_splits"),
        *("exact_chunks", "scoring", "first_request", "request_stop"),
    ],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens", "lse"],
)
def decode_kernel(
    query: Rows,
    cache: CacheArgs,
    tasks: TaskList,
    query_offsets: gl.tensor,
    kv_lens: gl.tensor,
    table: TableArgs,
    table_width: gl.tensor,
    max_queries: gl.tensor,
    max_splits: gl.tensor,
    exact_chunks: gl.tensor,
    scoring: ScoreArgs,
    out: Rows,
    lse: gl.tensor | None,
    partials: Partials,
    tile_weights: gl.tensor | None,
    first_request: gl.tensor | None,
    request_stop: gl.tensor | None,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    RING_DEPTH: gl.constexpr,
    ROWS: gl.constexpr,
    STAGES: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> None:
    """Until it waits for the kernel before it, a worker reads only what was fixed when the step was planned.

    With `tile_weights`, it serves only the requests that they have room for, and leaves every result to the repair.
    """
    lengths = Lengths(query_offsets, kv_lens, Mask(scoring.window, exact_chunks))
    number, row_sets = gl.program_id(0), gl.cdiv(max_queries * GROUP, ROWS)
    split = read_split(tasks, number, row_sets, max_splits, KV_HEADS)
    num_tasks = gl.load(tasks.counts + NUM_SPLITS) * (KV_HEADS * row_sets)
    if DEPENDENT_LAUNCH and table.head_stride is not None:
        gdc_wait()  # each head's table comes from this layer's selection
    while number < num_tasks:
        # The planned first page lets the pages be looked up beside the lengths, and not after them.
        pages = table_row(table, split.request, split.kv_head)
        page_in_lane = stream.look_up_pages(pages, split.first_page, table_width - 1)
        task, first_token = clip_to_visible(split, pages, lengths, ROWS)
        start, stop = task.start, task.stop
        in_slice = True if tile_weights is None else (split.request >= first_request) & (split.request < request_stop)

        if has_work(task, GROUP) & in_slice:
            first_page = start // PAGE_TILES
            if first_page != split.first_page:
                page_in_lane = stream.look_up_pages(pages, first_page, table_width - 1)
            ring_row = layout.ring_row_of(cache, stream.page_of(page_in_lane, (stop - 1) // PAGE_TILES - first_page))
            follow_previous_kernel(DEPENDENT_LAUNCH)  # the combine reads queries before it waits
            # Every load starts before the first is used, so that the task waits for memory once.
            rows, smoothing = load_queries(query, first_token, task, cache, GROUP, ROWS)
            if cache.value_smoothing is not None:  # the loop has no registers to hold them until the task's end
                tiles.prefetch(cache.value_smoothing + task.kv_head * cache.value_size, 4 * cache.value_size, "L1")
            anchors = stream.load_anchors(cache, task, page_in_lane, first_page)
            buffers = tiles.allocate_buffers(cache, STAGES)
            for stage in gl.static_range(STAGES):
                stream.start_tile(buffers, stage, cache, task, start + stage, page_in_lane, first_page)
            if (stop * TILE > task.kv_len - RING_DEPTH) & (stop - start <= _RING_PREFETCH_TILES):
                stream.prefetch_ring(cache, task, ring_row, RING_DEPTH)
            prepared = prepare_queries(rows, smoothing, scoring.scale)
            weight_rows = None
            if tile_weights is not None:
                first_tile = first_tile_of(split.request - first_request, split.kv_head, table_width, KV_HEADS)
                weight_rows = TileWeightRows(tile_weights + first_tile * (max_queries * GROUP), max_queries * GROUP)
            state = stream.stream_tiles(
                buffers, page_in_lane, anchors, prepared, cache, task, scoring, weight_rows, GROUP, RING_DEPTH
            )
        else:
            follow_previous_kernel(DEPENDENT_LAUNCH)
            state = attend.start_softmax(cache.value_size, ROWS)

        output, log_sums = attend.finish_softmax(state)
        output = results.unsmooth(output, cache.value_smoothing, task.kv_head)
        if tile_weights is None and is_whole_result(split, max_queries):
            results.store_result(output, log_sums, task, first_token, scoring.sinks, out, lse, KV_HEADS, GROUP)
        elif in_slice:
            pointers = results.partial_pointers(output, task, partials, split.partial, max_splits, KV_HEADS, GROUP)
            results.store_partial(pointers, output, log_sums)
        number = draw(tasks, num_tasks)
        if number < num_tasks:
            split = read_split(tasks, number, row_sets, max_splits, KV_HEADS)


_launch = Relauncher(decode_kernel)
