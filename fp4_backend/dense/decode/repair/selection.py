"""From the weights of a decode's tiles to those that it repairs, as reference.py selects them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE_TILES
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels import ranking
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.mask import Mask
from fp4_backend.common.kernels.ranking import FEW_AT_ONCE, MANY_AT_ONCE
from fp4_backend.common.kernels.rows import padded
from fp4_backend.common.selection import SHARE_UNIT, fixed_share
from fp4_backend.dense.decode.mask import Lengths, VisibleRange, old_tiles_stop, visible_range
from fp4_backend.dense.decode.repair import plan
from fp4_backend.dense.decode.repair.plan import repair_bytes
from fp4_backend.options import MAX_SHORT_QUERIES

_PROGRAMS_PER_MULTIPROCESSOR = 2  # beyond which they are crowded
# The tiles that a program takes at once in a short request and in a long one, and its warps.
_ALONE, _CROWDED = (FEW_AT_ONCE.value, MANY_AT_ONCE.value, 8), (64, 512, 2)
_SHARE_UNIT = tl.constexpr(SHARE_UNIT)
_MIN_SELECTED, _QUARTER = tl.constexpr(plan.MIN_SELECTED), tl.constexpr(plan.QUARTER)


class TileWeights(NamedTuple):
    """For a slice of the requests. There is room for the page table's width, since a graph may depend on no length."""

    logs: torch.Tensor  # FP32 [request, KV head, tile, row]: of the sum of the tile's weights, to base 2
    first_request: int
    request_stop: int


class SelectedTiles(NamedTuple):
    """Of a slice."""

    so_far: torch.Tensor  # int32 [request, KV head, tile]: how many are selected up to and including an old tile
    listed: torch.Tensor  # int32 [request, KV head, slot, (tile, page)], in order


def tile_weights_in_slices(params: AttentionParams) -> Iterator[TileWeights]:
    """Every slice has the same buffer."""
    short, kv_heads = params.batch.short, params.cache.kv_heads
    requests, rows = len(short.requests), short.max_query_len * params.group
    tiles = params.batch.page_table.shape[1] * PAGE_TILES.value
    together = min(max(repair_bytes() // (kv_heads * tiles * plan.bytes_for_each_tile(rows)), 1), requests)
    logs = params.query.new_empty(together, kv_heads, tiles, rows, dtype=torch.float32)
    return (TileWeights(logs, first, min(first + together, requests)) for first in range(0, requests, together))


def list_selected(params: AttentionParams, weights: TileWeights, share: float) -> SelectedTiles:
    logs = weights.logs
    slots = max(plan.budget(logs.shape[2], share), 1)
    selected = SelectedTiles(
        *(logs.new_empty(shape, dtype=torch.int32) for shape in (logs.shape[:3], (*logs.shape[:2], slots, 2)))
    )
    select_tiles(params, weights, share, logs.new_empty(logs.shape[:3], dtype=torch.uint8), selected)
    return selected


def select_tiles(
    params: AttentionParams,
    weights: TileWeights,
    share: float,
    marks: torch.Tensor,
    selected: SelectedTiles | None,
) -> None:
    """Without `selected`, the uint8 [request, KV head, tile] `marks` say which old tiles are selected."""
    batch, queries, gpu = params.batch, params.batch.short.max_query_len, params.gpu
    requests = weights.request_stop - weights.first_request
    # Many programs are bound by their instructions, and few by their latency.
    crowded = requests * params.cache.kv_heads > _PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors
    few, many, warps = _CROWDED if crowded else _ALONE
    _launch(
        (requests, params.cache.kv_heads),
        marks.device,
        weights.logs,
        marks,
        *(selected or (None, None)),
        selected.listed.shape[2] if selected else 0,
        weights.first_request,
        batch.query_offsets,
        batch.kv_lens,
        batch.page_table,
        batch.page_table.stride(0),
        batch.page_table.shape[1],
        queries,
        int(params.exact_chunks),
        params.scoring.window,
        fixed_share(share),
        KV_HEADS=params.cache.kv_heads,
        GROUP=params.group,
        MOST_QUERIES=1 if queries == 1 else MAX_SHORT_QUERIES,
        RING_DEPTH=params.cache.ring.depth,
        FEW_TILES=few,
        MANY_TILES=many,
        WARPS=warps,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=warps,
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit
def first_tile_of(in_slice: tl.tensor, kv_head: tl.tensor, table_width: tl.tensor, KV_HEADS: tl.constexpr) -> tl.tensor:
    """In an array that is [request, KV head, tile]."""
    return (in_slice * KV_HEADS + kv_head).to(tl.int64) * (table_width * PAGE_TILES)


@triton.jit(
    do_not_specialize=[
        *("slots", "first_request", "table_stride", "table_width"),
        *("max_queries", "exact_chunks", "window", "fixed_share"),
    ],
    do_not_specialize_on_alignment=["marks", "query_offsets", "kv_lens", "page_table"],
)
def top_tiles_kernel(
    weights: tl.tensor,
    marks: tl.tensor,
    so_far: tl.tensor | None,
    listed: tl.tensor | None,
    slots: tl.tensor,
    first_request: tl.tensor,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    table_width: tl.tensor,
    max_queries: tl.tensor,
    exact_chunks: tl.tensor,
    window: tl.tensor,
    fixed_share: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    MOST_QUERIES: tl.constexpr,
    RING_DEPTH: tl.constexpr,
    FEW_TILES: tl.constexpr,
    MANY_TILES: tl.constexpr,
    WARPS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The grid is (request of the slice, KV head). `marks` holds the ranks meanwhile."""
    request, kv_head = first_request + tl.program_id(0), tl.program_id(1)
    visible = visible_range(Lengths(query_offsets, kv_lens, Mask(window, exact_chunks)), request)
    old = old_tiles_stop(visible.kv_len, RING_DEPTH) - visible.first_tile
    follow_previous_kernel(DEPENDENT_LAUNCH)
    if (old <= 0) | (visible.first_query == visible.kv_len):
        return

    first = first_tile_of(tl.program_id(0), kv_head, table_width, KV_HEADS) + visible.first_tile
    rows = GROUP if MOST_QUERIES == 1 else max_queries * GROUP
    active = tl.arange(0, padded(MOST_QUERIES * GROUP)) < (visible.kv_len - visible.first_query) * GROUP
    budget = tl.maximum(
        (old.to(tl.int64) * fixed_share // _SHARE_UNIT).to(tl.int32), tl.minimum(old // _QUARTER, _MIN_SELECTED)
    )
    pages, found = page_table + request.to(tl.int64) * table_stride, None
    if listed is not None:
        found = SelectedTiles(so_far + first, listed + (tl.program_id(0) * KV_HEADS + kv_head).to(tl.int64) * slots * 2)
    if visible.stop_tile - visible.first_tile <= FEW_TILES:
        _select(
            weights + first * rows, rows, active, marks + first, found, pages, visible, old, budget, FEW_TILES, WARPS
        )
    else:
        _select(
            weights + first * rows, rows, active, marks + first, found, pages, visible, old, budget, MANY_TILES, WARPS
        )


@triton.jit
def _select(
    weights: tl.tensor,
    rows: tl.tensor,
    active: tl.tensor,
    marks: tl.tensor,
    selected: SelectedTiles | None,
    pages: tl.tensor,
    visible: VisibleRange,
    old: tl.tensor,
    budget: tl.tensor,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Arrays by tile start at the first that is seen."""
    ranking.rank_by_scores(marks, weights, visible.stop_tile - visible.first_tile, active, rows, TILES, WARPS)
    tl.debug_barrier()
    cutoff = ranking.find_cutoff(marks, 0, old, budget, TILES)
    for first in range(0, old, TILES):
        index = first + tl.arange(0, TILES)
        tile, is_old = visible.first_tile + index, index < old
        page, rank = tl.load(pages + tile // PAGE_TILES, is_old), tl.load(marks + index, is_old, 0).to(tl.int32)
        chosen, so_far = ranking.select(cutoff, rank, is_old)
        if selected is None:
            tl.store(marks + index, chosen, is_old)
        else:
            tl.store(selected.so_far + index, so_far, is_old)
            tl.store(selected.listed + 2 * so_far - 2, tile, chosen)
            tl.store(selected.listed + 2 * so_far - 1, page, chosen)
        if first + TILES < old:
            cutoff = ranking.advance(cutoff, rank, is_old)


_launch = Relauncher(top_tiles_kernel)
