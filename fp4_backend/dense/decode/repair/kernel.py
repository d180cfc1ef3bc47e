"""The decode's second pass: each task reads its selected tiles again, with their residuals, and corrects its result.

A task sums only what changes, as a softmax of its own: the repaired weights less those that the
first pass used.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4_backend.cache.kernels import layout, operands, tiles
from fp4_backend.cache.kernels.layout import TILE, CacheArgs, cache_args
from fp4_backend.cache.kernels.tiles import Buffers, PlaneBuffers
from fp4_backend.cache.kernels.unpack import PLANE_UNIT
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import Partials, Results
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.mask import Mask, window_start
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.common.kernels.softmax import SoftmaxState
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.decode import attend, results, stream
from fp4_backend.dense.decode.attend import RUN_PAGES
from fp4_backend.dense.decode.mask import Lengths, old_tiles_stop
from fp4_backend.dense.decode.plan import DecodePlan, TaskList
from fp4_backend.dense.decode.plan_kernel import NUM_SPLITS
from fp4_backend.dense.decode.queries import Queries, load_queries, prepare_queries
from fp4_backend.dense.decode.repair.selection import SelectedTiles, TileWeights, first_tile_of
from fp4_backend.dense.decode.tasks import (
    Task,
    clip_to_visible,
    draw,
    has_work,
    is_whole_result,
    read_split,
    worker_settings,
)

_STAGES = gl.constexpr(2)
# The first pass rounded its weights to FP16. Of a split that loses more than this, only that rounding would be left.
_LEAST_KEPT = gl.constexpr(1 / 64)


class Run(NamedTuple):
    """A selected tile in each lane: those whose anchors are scored together, and more for the copies that go ahead."""

    tiles: gl.tensor
    pages: gl.tensor
    count: gl.tensor  # that the task has from the run's first on


def repair_decodes(
    params: AttentionParams, plan: DecodePlan, targets: Results, tile_weights: TileWeights, selected: SelectedTiles
) -> None:
    query, _, cache, batch, scoring, *_ = params
    shape, settings = plan.shape, plan.shape.settings
    _launch(
        (settings.workers,),
        query.device,
        as_rows(query),
        cache_args(cache),
        plan.tasks,
        selected,
        selected.listed.shape[2],
        tile_weights.first_request,
        tile_weights.request_stop,
        batch.query_offsets,
        batch.kv_lens,
        batch.page_table.shape[1],
        shape.queries,
        shape.max_splits,
        int(params.exact_chunks),
        scoring.args,
        *targets,
        **worker_settings(params, plan),
    )


@gluon.jit(
    do_not_specialize=[
        *("slots", "first_request", "request_stop", "table_width"),
        *("max_queries", "max_splits", "exact_chunks", "scoring"),
    ],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens", "lse"],
)
def repair_kernel(
    query: Rows,
    cache: CacheArgs,
    tasks: TaskList,
    selected: SelectedTiles,
    slots: gl.tensor,
    first_request: gl.tensor,
    request_stop: gl.tensor,
    query_offsets: gl.tensor,
    kv_lens: gl.tensor,
    table_width: gl.tensor,
    max_queries: gl.tensor,
    max_splits: gl.tensor,
    exact_chunks: gl.tensor,
    scoring: ScoreArgs,
    out: Rows,
    lse: gl.tensor | None,
    partials: Partials,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    RING_DEPTH: gl.constexpr,
    ROWS: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> None:
    """Workers take the first pass's tasks."""
    lengths = Lengths(query_offsets, kv_lens, Mask(scoring.window, exact_chunks))
    number, row_sets = gl.program_id(0), gl.cdiv(max_queries * GROUP, ROWS)
    num_tasks = gl.load(tasks.counts + NUM_SPLITS) * (KV_HEADS * row_sets)
    while number < num_tasks:
        split = read_split(tasks, number, row_sets, max_splits, KV_HEADS)
        task, first_token = clip_to_visible(split, 0, lengths, ROWS)
        rows, smoothing = load_queries(query, first_token, task, cache, GROUP, ROWS)
        follow_previous_kernel(DEPENDENT_LAUNCH)

        if (split.request >= first_request) & (split.request < request_stop):
            in_slice = split.request - first_request
            so_far = selected.so_far + first_tile_of(in_slice, task.kv_head, table_width, KV_HEADS)
            first, count = _selected_within(task, so_far, scoring.window, GROUP, RING_DEPTH)
            state = attend.start_softmax(cache.value_size, ROWS)
            if count > 0:
                listed = selected.listed + ((in_slice * KV_HEADS + task.kv_head).to(gl.int64) * slots + first) * 2
                run = _look_up(listed, count)
                anchors = stream.anchors_in_lanes(cache, task.kv_head, run.pages, count - 1)
                base = tiles.allocate_buffers(cache, _STAGES)
                residuals = tiles.allocate_plane(
                    cache.head_size, (cache.residual_sides - 1) * cache.value_size, _STAGES
                )
                for stage in gl.static_range(_STAGES):
                    _start_tile(base, residuals, stage, cache, task, run, stage)
                queries = prepare_queries(rows, smoothing, scoring.scale)
                state = _sum_changes(
                    base, residuals, listed, run, anchors, queries, cache, task, scoring, GROUP, RING_DEPTH
                )

            if (count > 0) | is_whole_result(split, max_queries):
                changes = results.unsmooth(operands.output_rows(state.output), cache.value_smoothing, task.kv_head)
                pointers = results.partial_pointers(changes, task, partials, split.partial, max_splits, KV_HEADS, GROUP)
                output, log_sums = results.load_partial(pointers)
                output, log_sums = _apply(output, log_sums, changes, attend.row_totals(state.totals), state.row_max)
                if is_whole_result(split, max_queries):
                    results.store_result(output, log_sums, task, first_token, scoring.sinks, out, lse, KV_HEADS, GROUP)
                else:
                    results.store_partial(pointers, output, log_sums)
        number = draw(tasks, num_tasks)


@gluon.jit
def _selected_within(
    task: Task, so_far: gl.tensor, window: gl.tensor, GROUP: gl.constexpr, RING_DEPTH: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The first that lies within the task, and how many do."""
    stop = gl.minimum(task.stop, old_tiles_stop(task.kv_len, RING_DEPTH))
    has_old = has_work(task, GROUP) & (task.start < stop)
    follows_visible = task.start * TILE > window_start(task.first_query, window)
    first = gl.load(so_far + task.start - 1, has_old & follows_visible, 0)
    return first, gl.load(so_far + stop - 1, has_old, 0) - first


@gluon.jit
def _look_up(listed: gl.tensor, count: gl.tensor) -> Run:
    entries = listed + 2 * gl.minimum(gl.arange(0, 32, tiles.lane_runs(1)), count - 1)
    return Run(gl.load(entries), gl.load(entries + 1), count)


@gluon.jit
def _start_tile(
    base: Buffers, residuals: PlaneBuffers, stage: gl.tensor, cache: CacheArgs, task: Task, run: Run, lane: gl.tensor
) -> None:
    if lane < run.count:
        page = layout.page_block(cache, stream.page_of(run.pages, lane), task.kv_head)
        tile = stream.page_of(run.tiles, lane)
        tiles.start_copy(base, stage, cache, page, tile)
        tiles.start_residual_copy(residuals, stage, cache, page, tile)
    async_copy.commit_group()


@gluon.jit
def _sum_changes(
    base: Buffers,
    residuals: PlaneBuffers,
    listed: gl.tensor,
    run: Run,
    anchors: gl.tuple,
    queries: Queries,
    cache: CacheArgs,
    task: Task,
    scoring: ScoreArgs,
    GROUP: gl.constexpr,
    RING_DEPTH: gl.constexpr,
) -> SoftmaxState:
    """Given the first run and its anchors, and with a copy started into every stage."""
    ROWS: gl.constexpr = queries.factors.shape[0]
    on_anchors = gl.allocate_shared_memory(gl.float32, [RUN_PAGES * ROWS], tiles.UNSWIZZLED)
    attend.score_anchors(on_anchors, anchors, queries)
    state, count, old_stop = attend.start_softmax(cache.value_size, ROWS), run.count, task.kv_len - RING_DEPTH
    for first in range(0, count, RUN_PAGES):
        if first > 0:
            run = _look_up(listed + 2 * first, count - first)
            anchors = stream.anchors_in_lanes(cache, task.kv_head, run.pages, run.count - 1)
            attend.score_anchors(on_anchors, anchors, queries)
        for lane in range(0, gl.minimum(run.count, RUN_PAGES)):
            async_copy.wait_group(_STAGES - 1)
            tile, stage = stream.page_of(run.tiles, lane), lane % _STAGES

            products = attend.key_products(tiles.copied_keys(base.plane, stage, cache), queries)
            lost = attend.key_products(tiles.copied_keys(residuals, stage, cache), queries)
            terms = tiles.copied_terms(base, stage)
            old = attend.to_scores(products, terms, on_anchors, lane, queries, scoring.soft_cap)
            new = attend.to_scores(products + lost, terms, on_anchors, lane, queries, scoring.soft_cap)
            factors = layout.low_bfloat16(operands.value_factors(terms.of_values))
            if (tile + 1) * TILE > old_stop or tile * TILE < task.kv_len - scoring.window:
                old, _ = stream.mask(old, factors, task, tile, old_stop, scoring.window, GROUP)
                new, factors = stream.mask(new, factors, task, tile, old_stop, scoring.window, GROUP)
            state, changes, weights = attend.exchange_scores(state, old, new, factors)

            state = attend.add_values(state, tiles.copied_values(base.plane, stage, cache), changes)
            if cache.residual_sides > 1:
                state = attend.add_values(state, tiles.copied_values(residuals, stage, cache), weights)
            _start_tile(base, residuals, stage, cache, task, run, lane + _STAGES)
    return state


@gluon.jit
def _apply(
    output: gl.tensor, log_sums: gl.tensor, changes: gl.tensor, total_change: gl.tensor, row_max: gl.tensor
) -> tuple[gl.tensor, gl.tensor]:
    """The first pass's normalised output and log-sum-exp, with the changes that were summed against `row_max`."""
    BY_OUTPUT_ROW: gl.constexpr = gl.SliceLayout(1, output.type.layout)
    joint_max = gl.maximum(log_sums, row_max)
    before, unit = gl.exp2(log_sums - joint_max), gl.exp2(row_max - joint_max)
    total = before + unit * total_change
    sound = total > before * _LEAST_KEPT
    inverse, log_sums = softmax.normalize(gl.where(sound, total, before * _LEAST_KEPT), joint_max)
    kept = gl.convert_layout(gl.where(sound, before * inverse, 1.0), BY_OUTPUT_ROW, assert_trivial=True)
    added = gl.convert_layout(gl.where(sound, unit * inverse * PLANE_UNIT, 0.0), BY_OUTPUT_ROW, assert_trivial=True)
    return output * kept[:, None] + changes * added[:, None], log_sums


_launch = Relauncher(repair_kernel)
