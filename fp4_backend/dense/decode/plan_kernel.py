"""Cutting a step's decodes into parts and ordering them longest first, on the device.

A share is what each worker would take if the work were even. A request gets a long part for each
share that fits in it, and the rest of it becomes short parts, which level the workers at the end.
Sizes are in tiles.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, TILE
from fp4_backend.common.batch import PagedBatch
from fp4_backend.dense.decode import plan as decode_plan
from fp4_backend.dense.decode.plan import DecodePlan, TaskList

PARTS, MANY_PARTS, DRAWN = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)  # places in TaskList.counts
PART_FIELDS = tl.constexpr(decode_plan.PART_FIELDS)
NO_STOP = tl.constexpr(1 << 30)
_PARTS_PER_SHARE = tl.constexpr(decode_plan.PARTS_PER_SHARE)
_BLOCK = tl.constexpr(256)
_RING_COST = tl.constexpr(1)
_MIN_REFINED_TILES = tl.constexpr(8)


class Lengths(NamedTuple):
    query_offsets: tl.tensor
    kv_lens: tl.tensor
    window: tl.tensor


class Sizes(NamedTuple):
    share: tl.tensor
    long: tl.tensor
    short: tl.tensor


class Run(NamedTuple):
    """Neighbouring parts that divide some tiles evenly."""

    parts: tl.tensor
    tiles: tl.tensor


def plan_decode(plan: DecodePlan, batch: PagedBatch, window: int) -> None:
    shape = plan.shape
    plan_decode_kernel[(shape.requests,)](
        plan.tasks,
        batch.query_offsets,
        batch.kv_lens,
        window,
        shape.parts_at_once,
        shape.few_parts,
        shape.queries,
        shape.group,
        shape.settings.rows,
        shape.settings.min_tiles,
        shape.settings.short_tiles,
        num_warps=4,
    )


@triton.jit(
    do_not_specialize=[
        "window",
        "parts_at_once",
        "few_parts",
        "max_queries",
        "group",
        "rows",
        "min_tiles",
        "short_tiles",
    ],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens"],
)
def plan_decode_kernel(
    tasks: TaskList,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    window: tl.tensor,
    parts_at_once: tl.tensor,
    few_parts: tl.tensor,
    max_queries: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    min_tiles: tl.tensor,
    short_tiles: tl.tensor,
) -> None:
    """A program a request. Each cuts every request, and so finds its own parts' places with no sort."""
    request, requests = tl.program_id(0), tl.num_programs(0)
    lengths = Lengths(query_offsets, kv_lens, window)
    sizes = _choose_sizes(lengths, parts_at_once, max_queries, group, rows, min_tiles, short_tiles)

    # A thin last wave would leave most workers idle, so the last requests' short parts are cut finer.
    all_parts, shorts_left, shorts_from_here = 0, 0, 0
    for first in range(0, requests, _BLOCK):
        other = first + tl.arange(0, _BLOCK)
        their_long, their_short = _cut(lengths, other, sizes)
        all_parts += tl.sum(their_long.parts + their_short.parts)
        shorts_left += tl.sum(their_short.parts)
        shorts_from_here += tl.sum(tl.where(other >= request, their_short.parts, 0))
    last_wave = tl.where(all_parts > parts_at_once, all_parts % parts_at_once, 0)
    finer = tl.minimum(parts_at_once // tl.maximum(last_wave, 1), _PARTS_PER_SHARE)
    long, short = _cut(lengths, request, sizes)
    short = _refine(short, shorts_from_here <= last_wave, finer)

    long_place, short_place, first_partial, many_before = 0, 0, 0, 0
    for first in range(0, requests, _BLOCK):
        other = first + tl.arange(0, _BLOCK)
        their_long, coarse = _cut(lengths, other, sizes)
        their_short = _refine(coarse, shorts_left - tl.cumsum(coarse.parts, 0) + coarse.parts <= last_wave, finer)
        shorts_left -= tl.sum(coarse.parts)
        earlier, their_parts = other < request, their_long.parts + their_short.parts
        long_place += tl.sum(_parts_ahead(their_long, long, earlier) + _parts_ahead(their_short, long, False))
        short_place += tl.sum(_parts_ahead(their_long, short, True) + _parts_ahead(their_short, short, earlier))
        first_partial += tl.sum(tl.where(earlier, their_parts, 0))
        many_before += tl.sum((earlier & (their_parts > few_parts)).to(tl.int32))

    first_tile, parts = _visible_tiles(lengths, request)[0], long.parts + short.parts
    for first in range(0, parts, _BLOCK):
        part = first + tl.arange(0, _BLOCK)
        place = tl.where(part < long.parts, long_place + part, short_place + part - long.parts)
        start = first_tile + _tiles_before(part, long, short)
        stop = tl.where(part == parts - 1, NO_STOP, first_tile + _tiles_before(part + 1, long, short))
        fields = request, tl.where(part == 0, 0, start), stop, first_partial + part, start // (PAGE // TILE)
        for field in tl.static_range(PART_FIELDS):
            tl.store(tasks.parts + place * PART_FIELDS + field, fields[field], part < parts)
    tl.store(tasks.first_partials + request, first_partial)
    tl.store(tasks.many_parts + many_before, request, parts > few_parts)
    if request == requests - 1:
        tl.store(tasks.first_partials + requests, first_partial + parts)
        tl.store(tasks.counts + PARTS, first_partial + parts)
        tl.store(tasks.counts + MANY_PARTS, many_before + (parts > few_parts))
        tl.store(tasks.counts + DRAWN, 0)
    # A dependent launch reads the list before it waits, so the stores must not be left in flight.
    tl.debug_barrier()
    tl.atomic_add(tasks.counts + DRAWN, 0, sem="release")


@triton.jit
def _query_count(lengths: Lengths, request: tl.tensor) -> tl.tensor:
    real, offsets = request < tl.num_programs(0), lengths.query_offsets + request
    return tl.load(offsets + 1, real, 0) - tl.load(offsets, real, 0)


@triton.jit
def _visible_tiles(lengths: Lengths, request: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A request's first tile, and its cost in tiles."""
    queries = _query_count(lengths, request)
    kv_len = tl.load(lengths.kv_lens + request, request < tl.num_programs(0), 0)
    first_tile = tl.maximum(kv_len - queries - lengths.window + 1, 0) // TILE
    return first_tile, tl.where(queries > 0, tl.cdiv(kv_len, TILE) - first_tile + _RING_COST, 0)


@triton.jit
def _choose_sizes(
    lengths: Lengths,
    parts_at_once: tl.tensor,
    max_queries: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    min_tiles: tl.tensor,
    short_tiles: tl.tensor,
) -> Sizes:
    tiles, work = tl.zeros((_BLOCK,), tl.int64), tl.zeros((_BLOCK,), tl.int64)
    for first in range(0, tl.num_programs(0), _BLOCK):
        request = first + tl.arange(0, _BLOCK)
        cost = _visible_tiles(lengths, request)[1].to(tl.int64)
        tiles += cost
        work += cost * tl.cdiv(_query_count(lengths, request) * group, rows)  # sets past its queries cost nothing
    total, workers = tl.sum(work), parts_at_once * tl.cdiv(max_queries * group, rows)
    smallest = tl.maximum(tl.cdiv(tl.sum(tiles), parts_at_once * _PARTS_PER_SHARE), 1)  # that the list has room for
    # Below min_tiles, a part is worth its overhead only while three workers in four are idle.
    share = tl.maximum(tl.cdiv(total, workers), tl.minimum(tl.cdiv(4 * total, workers), min_tiles))
    share = tl.minimum(tl.maximum(share, smallest), NO_STOP).to(tl.int32)
    short = tl.minimum(tl.maximum(smallest, short_tiles), share).to(tl.int32)
    # Workers drift apart over a large share, so its last quarter goes to whoever is free.
    return Sizes(share, tl.where(share >= 3 * short, share - share // 4, share), short)


@triton.jit
def _cut(lengths: Lengths, request: tl.tensor, sizes: Sizes) -> tuple[Run, Run]:
    """A request's long parts and its short ones. Even padding gets a part."""
    tiles = _visible_tiles(lengths, request)[1]
    count = tiles // sizes.share
    rest = tiles - count * sizes.long
    rest = tl.where(rest <= tiles // 8, 0, rest)  # long parts absorb a rest that would not pay for its own
    least = (count == 0) & (request < tl.num_programs(0))
    return Run(count, tiles - rest), Run(tl.maximum(tl.cdiv(rest, sizes.short), least), rest)


@triton.jit
def _refine(run: Run, chosen: tl.tensor, finer: tl.tensor) -> Run:
    parts = tl.maximum(tl.minimum(run.parts * finer, run.tiles // _MIN_REFINED_TILES), run.parts)
    return Run(tl.where(chosen, parts, run.parts), run.tiles)


@triton.jit
def _parts_ahead(theirs: Run, ours: Run, wins_ties: tl.tensor) -> tl.tensor:
    their_size, our_size = theirs.tiles // tl.maximum(theirs.parts, 1), ours.tiles // tl.maximum(ours.parts, 1)
    return tl.where(their_size + wins_ties > our_size, theirs.parts, 0)


@triton.jit
def _tiles_before(part: tl.tensor, long: Run, short: Run) -> tl.tensor:
    in_long = tl.minimum(part, long.parts)
    return _even_start(in_long, long) + _even_start(part - in_long, short)


@triton.jit
def _even_start(part: tl.tensor, run: Run) -> tl.tensor:
    parts = tl.maximum(run.parts, 1)
    return run.tiles // parts * part + tl.minimum(part, run.tiles % parts)
