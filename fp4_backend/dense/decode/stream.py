"""One task's pass over its tiles. While one is computed, the next are on their way to shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4_backend.cache.kernels import layout, operands, tiles
from fp4_backend.cache.kernels.layout import PAGE, PAGE_TILES, TILE, CacheArgs
from fp4_backend.cache.kernels.tiles import Buffers, Terms
from fp4_backend.common.kernels.softmax import MINUS_INFINITY, SoftmaxState, load_slopes, log_and_inverse
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.decode import attend
from fp4_backend.dense.decode.attend import RUN_PAGES
from fp4_backend.dense.decode.queries import Queries
from fp4_backend.dense.decode.tasks import Task, name_rows


class TileWeightRows(NamedTuple):
    """One KV head of one request, as [tile, row]."""

    first: gl.tensor
    rows: gl.tensor


@gluon.jit
def look_up_pages(pages: gl.tensor, first_page: gl.tensor, last_page: gl.tensor) -> gl.tensor:
    """A page in each lane: a run's, and enough of the next for the copies that go ahead."""
    return gl.load(pages + gl.minimum(first_page + gl.arange(0, 32, tiles.lane_runs(1)), last_page))


@gluon.jit
def load_anchors(cache: CacheArgs, task: Task, page_in_lane: gl.tensor, first_page: gl.tensor) -> gl.tuple:
    return anchors_in_lanes(cache, task.kv_head, page_in_lane, (task.stop - 1) // PAGE_TILES - first_page)


@gluon.jit
def anchors_in_lanes(cache: CacheArgs, kv_head: gl.tensor, page_in_lane: gl.tensor, last_lane: gl.tensor) -> gl.tuple:
    """A run's, for each part as [page, dim] in quarter rows."""
    PART: gl.constexpr = layout.part_size(cache.head_size)
    QUARTERS: gl.constexpr = operands.quarter_rows(PART)
    lane = gl.minimum(gl.arange(0, RUN_PAGES, gl.SliceLayout(1, QUARTERS)), last_lane)
    pages = layout.page_block(cache, gl.gather(page_in_lane, lane, 0), kv_head)
    anchors = layout.anchor_of(pages, cache.head_size + cache.value_size)
    parts: gl.tuple = ()
    for first in gl.static_range(0, cache.head_size, PART):
        parts += (gl.load(anchors[:, None] + (first + gl.arange(0, PART, gl.SliceLayout(0, QUARTERS)))[None, :]),)
    return parts


@gluon.jit
def page_of(page_in_lane: gl.tensor, lane: gl.tensor) -> gl.tensor:
    return gl.sum(gl.where(gl.arange(0, 32, tiles.lane_runs(1)) == lane, page_in_lane, 0), 0)


@gluon.jit
def start_tile(
    buffers: Buffers,
    stage: gl.tensor,
    cache: CacheArgs,
    task: Task,
    tile: gl.tensor,
    page_in_lane: gl.tensor,
    first_page: gl.tensor,
) -> None:
    if tile < task.stop:
        page = page_of(page_in_lane, tile // PAGE_TILES - first_page)
        tiles.start_copy(buffers, stage, cache, layout.page_block(cache, page, task.kv_head), tile)
    async_copy.commit_group()


@gluon.jit
def prefetch_ring(cache: CacheArgs, task: Task, ring_row: gl.tensor, RING_DEPTH: gl.constexpr) -> None:
    """No copy fetches the ring's row ahead."""
    DIMS: gl.constexpr = cache.head_size + cache.value_size
    ROW_BYTES: gl.constexpr = RING_DEPTH // TILE * (layout.PLANE_BYTES * DIMS + layout.TERMS_BYTES)
    tiles.prefetch(layout.ring_block(cache, ring_row, task.kv_head), ROW_BYTES)
    tiles.prefetch(cache.entry_slots + ring_row * RING_DEPTH, 4 * RING_DEPTH)


@gluon.jit
def stream_tiles(
    buffers: Buffers,
    page_in_lane: gl.tensor,
    anchors: gl.tuple,
    queries: Queries,
    cache: CacheArgs,
    task: Task,
    scoring: ScoreArgs,
    tile_weights: TileWeightRows | None,
    GROUP: gl.constexpr,
    RING_DEPTH: gl.constexpr,
) -> SoftmaxState:
    """Given the first run's pages and anchors, and with a copy started into every stage.

    `tile_weights` receives the logarithm of each tile's weight in each row.
    """
    STAGES: gl.constexpr = buffers.terms.shape[0]
    ROWS: gl.constexpr = queries.factors.shape[0]
    on_anchors = gl.allocate_shared_memory(gl.float32, [RUN_PAGES * ROWS], tiles.UNSWIZZLED)
    attend.score_anchors(on_anchors, anchors, queries)
    state, stage = attend.start_softmax(cache.value_size, ROWS), 0
    if scoring.slopes is not None:
        row_slopes = load_slopes(scoring.slopes, name_rows(task, gl.arange(0, ROWS, operands.BY_ROW), GROUP)[1])
    for run in range(task.start // PAGE_TILES, gl.cdiv(task.stop, PAGE_TILES), RUN_PAGES):
        if run > task.start // PAGE_TILES:
            page_in_lane = look_up_pages(task.pages, run, (task.stop - 1) // PAGE_TILES)
            attend.score_anchors(on_anchors, load_anchors(cache, task, page_in_lane, run), queries)
        first, stop = gl.maximum(run * PAGE_TILES, task.start), gl.minimum((run + RUN_PAGES) * PAGE_TILES, task.stop)
        for tile in range(first, stop):
            async_copy.wait_group(STAGES - 1)
            recent = (tile + 1) * TILE > task.kv_len - RING_DEPTH

            products = attend.key_products(tiles.copied_keys(buffers.plane, stage, cache), queries)
            terms = tiles.copied_terms(buffers, stage)
            ring_row, held = 0, gl.full((TILE,), False, gl.int1, operands.BY_TOKEN)
            if recent:
                page = page_of(page_in_lane, tile // PAGE_TILES - run)
                ring_row = layout.ring_row_of(cache, page)
                ring = layout.ring_block(cache, ring_row, task.kv_head)
                residuals = tiles.load_keys(cache, ring, tile, RING_DEPTH)
                held = _held_in_ring(cache, task, tile, page, ring_row, terms, RING_DEPTH)
                products += gl.where(held[:, None], attend.key_products(residuals, queries), 0.0)

            scores = attend.to_scores(products, terms, on_anchors, tile // PAGE_TILES - run, queries, scoring.soft_cap)
            if scoring.slopes is not None:
                scores -= row_slopes[None, :] * _ages(task, tile, ROWS, GROUP)
            factors = layout.low_bfloat16(operands.value_factors(terms.of_values))
            if recent or tile * TILE < task.kv_len - scoring.window:
                scores, factors = mask(scores, factors, task, tile, task.cached_stop, scoring.window, GROUP)
            state, weights, sums = attend.advance_softmax(state, scores, factors)
            if tile_weights is not None:
                _store_tile_weights(tile_weights, task, tile, attend.row_totals(sums), state.row_max)

            state = attend.add_values(state, tiles.copied_values(buffers.plane, stage, cache), weights)
            if recent:
                ring = layout.ring_block(cache, ring_row, task.kv_head)
                lost = tiles.load_values(cache, ring, tile, RING_DEPTH)
                state = attend.add_values(state, lost, gl.where(held[:, None], weights, 0.0))
            start_tile(buffers, stage, cache, task, tile + STAGES, page_in_lane, run)
            stage = gl.where(stage == STAGES - 1, 0, stage + 1)
    return state


@gluon.jit
def _held_in_ring(
    cache: CacheArgs,
    task: Task,
    tile: gl.tensor,
    page: gl.tensor,
    ring_row: gl.tensor,
    terms: Terms,
    RING_DEPTH: gl.constexpr,
) -> gl.tensor:
    position = tile * TILE + gl.arange(0, TILE, operands.BY_TOKEN)
    copies = tiles.load_terms(cache, layout.ring_block(cache, ring_row, task.kv_head), tile, RING_DEPTH)
    tagged = layout.ring_holds(cache, ring_row, page * PAGE + (position & (PAGE - 1)), RING_DEPTH)
    same_keys = operands.by_token(copies.of_keys ^ terms.of_keys) == 0
    same_values = operands.value_factors(copies.of_values ^ terms.of_values) == 0
    return tagged & same_keys & same_values & (position >= task.kv_len - RING_DEPTH)


@gluon.jit
def _store_tile_weights(
    tile_weights: TileWeightRows, task: Task, tile: gl.tensor, totals: gl.tensor, row_max: gl.tensor
) -> None:
    row = task.first_row + gl.arange(0, totals.shape[0], operands.BY_ROW)
    gl.store(
        tile_weights.first + (tile * tile_weights.rows + row),
        row_max + log_and_inverse(totals)[0],
        row < tile_weights.rows,
    )


@gluon.jit
def mask(
    scores: gl.tensor,
    value_factors: gl.tensor,
    task: Task,
    tile: gl.tensor,
    stop: gl.tensor,
    window: gl.tensor,
    GROUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """To positions before `stop`. Factors too, since bytes that no query sees may never have been written."""
    position = tile * TILE + gl.arange(0, TILE, operands.BY_TOKEN)
    read = (position < stop) & (position > task.first_query - window)
    age = _ages(task, tile, scores.shape[1], GROUP)
    visible = read[:, None] & (age >= 0) & (age < window)
    return gl.where(visible, scores, MINUS_INFINITY), gl.where(read, value_factors, 1.0)


@gluon.jit
def _ages(task: Task, tile: gl.tensor, ROWS: gl.constexpr, GROUP: gl.constexpr) -> gl.tensor:
    """[token, row]: how far each token lies behind each row's query."""
    position = tile * TILE + gl.arange(0, TILE, operands.BY_TOKEN)
    query_position = task.first_query + (task.first_row + gl.arange(0, ROWS, operands.BY_ROW)) // GROUP
    return query_position[None, :] - position[:, None]
