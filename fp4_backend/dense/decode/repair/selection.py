"""From the weights of a decode's tiles to those that it repairs, as reference.py picks them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE_TILES
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels import ranking
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.ranking import FEW_AT_ONCE, MANY_AT_ONCE
from fp4_backend.common.selection import SHARE_UNIT, share_parts
from fp4_backend.dense.decode.mask import Lengths, Seen, old_tiles_stop, seen_by
from fp4_backend.dense.decode.repair import plan
from fp4_backend.dense.decode.repair.plan import repair_bytes
from fp4_backend.options import MAX_SHORT_QUERIES

_PROGRAMS_PER_MULTIPROCESSOR = 2  # beyond which they are crowded
# The tiles that a program takes at once in a short request and in a long one, and its warps.
_ALONE, _CROWDED = (FEW_AT_ONCE.value, MANY_AT_ONCE.value, 8), (64, 512, 2)
_SHARE_UNIT = tl.constexpr(SHARE_UNIT)
_FEWEST_PICKS, _QUARTER = tl.constexpr(plan.FEWEST_PICKS), tl.constexpr(plan.QUARTER)


class Masses(NamedTuple):
    """For a slice of the requests. There is room for the page table's width, since a graph may depend on no length."""

    logs: torch.Tensor  # FP32 [request, KV head, tile, row]: of the sum of the tile's weights, to base 2
    first_request: int
    request_stop: int


class Picks(NamedTuple):
    """Of a slice."""

    so_far: torch.Tensor  # int32 [request, KV head, tile]: how many are picked up to and including an old tile
    listed: torch.Tensor  # int32 [request, KV head, pick, (tile, page)], in order


def masses_in_slices(params: AttentionParams) -> Iterator[Masses]:
    """Every slice has the same buffer."""
    short, kv_heads = params.batch.short, params.cache.kv_heads
    requests, rows = len(short.requests), short.max_query_len * params.group
    tiles = params.batch.page_table.shape[1] * PAGE_TILES.value
    together = min(max(repair_bytes() // (kv_heads * tiles * plan.bytes_for_each_tile(rows)), 1), requests)
    logs = params.query.new_empty(together, kv_heads, tiles, rows, dtype=torch.float32)
    return (Masses(logs, first, min(first + together, requests)) for first in range(0, requests, together))


def list_picks(params: AttentionParams, masses: Masses, share: float) -> Picks:
    logs = masses.logs
    slots = max(plan.budget(logs.shape[2], share), 1)
    picks = Picks(
        *(logs.new_empty(shape, dtype=torch.int32) for shape in (logs.shape[:3], (*logs.shape[:2], slots, 2)))
    )
    pick_tiles(params, masses, share, logs.new_empty(logs.shape[:3], dtype=torch.uint8), picks)
    return picks


def pick_tiles(params: AttentionParams, masses: Masses, share: float, marks: torch.Tensor, picks: Picks | None) -> None:
    """Without `picks`, the uint8 [request, KV head, tile] `marks` say which old tiles are picked."""
    batch, queries, device = params.batch, params.batch.short.max_query_len, params.device
    requests = masses.request_stop - masses.first_request
    # Many programs are bound by their instructions, and few by their latency.
    crowded = requests * params.cache.kv_heads > _PROGRAMS_PER_MULTIPROCESSOR * device.multiprocessors
    few, many, warps = _CROWDED if crowded else _ALONE
    _launch(
        (requests, params.cache.kv_heads),
        marks.device,
        masses.logs,
        marks,
        *(picks or (None, None)),
        picks.listed.shape[2] if picks else 0,
        masses.first_request,
        batch.query_offsets,
        batch.kv_lens,
        batch.page_table,
        batch.page_table.stride(0),
        batch.page_table.shape[1],
        queries,
        int(params.exact_chunks),
        params.scoring.window,
        share_parts(share),
        KV_HEADS=params.cache.kv_heads,
        GROUP=params.group,
        MOST_QUERIES=1 if queries == 1 else MAX_SHORT_QUERIES,
        RING_DEPTH=params.cache.ring.depth,
        FEW_TILES=few,
        MANY_TILES=many,
        WARPS=warps,
        DEPENDENT_LAUNCH=device.has_dependent_launch,
        num_warps=warps,
        launch_pdl=device.has_dependent_launch,
    )


@triton.jit
def first_tile_of(in_slice: tl.tensor, kv_head: tl.tensor, table_width: tl.tensor, KV_HEADS: tl.constexpr) -> tl.tensor:
    """In an array that is [request, KV head, tile]."""
    return (in_slice * KV_HEADS + kv_head).to(tl.int64) * (table_width * PAGE_TILES)


@triton.jit(
    do_not_specialize=[
        *("slots", "first_request", "table_stride", "table_width"),
        *("max_queries", "exact_chunks", "window", "share_parts"),
    ],
    do_not_specialize_on_alignment=["marks", "query_offsets", "kv_lens", "page_table"],
)
def tile_picks_kernel(
    masses: tl.tensor,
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
    share_parts: tl.tensor,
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
    seen = seen_by(Lengths(query_offsets, kv_lens, exact_chunks, window), request)
    old = old_tiles_stop(seen.kv_len, RING_DEPTH) - seen.first_tile
    follow_previous_kernel(DEPENDENT_LAUNCH)
    if (old <= 0) | (seen.first_query == seen.kv_len):
        return

    first = first_tile_of(tl.program_id(0), kv_head, table_width, KV_HEADS) + seen.first_tile
    rows = GROUP if MOST_QUERIES == 1 else max_queries * GROUP
    votes = tl.arange(0, triton.next_power_of_2(MOST_QUERIES * GROUP)) < (seen.kv_len - seen.first_query) * GROUP
    budget = tl.maximum(
        (old.to(tl.int64) * share_parts // _SHARE_UNIT).to(tl.int32), tl.minimum(old // _QUARTER, _FEWEST_PICKS)
    )
    pages, picks = page_table + request.to(tl.int64) * table_stride, None
    if listed is not None:
        picks = Picks(so_far + first, listed + (tl.program_id(0) * KV_HEADS + kv_head).to(tl.int64) * slots * 2)
    if seen.stop_tile - seen.first_tile <= FEW_TILES:
        _pick(masses + first * rows, rows, votes, marks + first, picks, pages, seen, old, budget, FEW_TILES, WARPS)
    else:
        _pick(masses + first * rows, rows, votes, marks + first, picks, pages, seen, old, budget, MANY_TILES, WARPS)


@triton.jit
def _pick(
    masses: tl.tensor,
    rows: tl.tensor,
    votes: tl.tensor,
    marks: tl.tensor,
    picks: Picks | None,
    pages: tl.tensor,
    seen: Seen,
    old: tl.tensor,
    budget: tl.tensor,
    TILES: tl.constexpr,
    WARPS: tl.constexpr,
) -> None:
    """Arrays by tile start at the first that is seen."""
    ranking.rank_by_votes(marks, masses, seen.stop_tile - seen.first_tile, votes, rows, TILES, WARPS)
    tl.debug_barrier()
    cutoff = ranking.find_cutoff(marks, 0, old, budget, TILES)
    for first in range(0, old, TILES):
        place = first + tl.arange(0, TILES)
        tile, is_old = seen.first_tile + place, place < old
        page, rank = tl.load(pages + tile // PAGE_TILES, is_old), tl.load(marks + place, is_old, 0).to(tl.int32)
        chosen, so_far = ranking.pick(cutoff, rank, is_old)
        if picks is None:
            tl.store(marks + place, chosen, is_old)
        else:
            tl.store(picks.so_far + place, so_far, is_old)
            tl.store(picks.listed + 2 * so_far - 2, tile, chosen)
            tl.store(picks.listed + 2 * so_far - 1, page, chosen)
        if first + TILES < old:
            cutoff = ranking.advance(cutoff, rank, is_old)


_launch = Relauncher(tile_picks_kernel)
