"""Cutting a step's decodes into splits and ordering them longest first, on the device.

A share is what each worker would take if the work were even. A request gets a long split for each
share that fits in it, and the rest of it becomes short splits, which level the workers at the end.
Sizes are in tiles.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, TILE
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.mask import window_start
from fp4_backend.dense.decode import plan as decode_plan
from fp4_backend.dense.decode.plan import DecodePlan, TaskList

NUM_SPLITS, MANY_SPLITS, DRAWN, NUM_BLOCKS = map(tl.constexpr, range(4))  # indices into TaskList.counts
SPLIT_FIELDS, BLOCK_FIELDS = tl.constexpr(decode_plan.SPLIT_FIELDS), tl.constexpr(decode_plan.BLOCK_FIELDS)
NO_STOP = tl.constexpr(1 << 30)
_SPLITS_PER_SHARE = tl.constexpr(decode_plan.SPLITS_PER_SHARE)
_BLOCK = tl.constexpr(256)
_RING_COST = tl.constexpr(1)
_MIN_REFINED_TILES = tl.constexpr(8)


class Lengths(NamedTuple):
    query_offsets: tl.tensor
    kv_lens: tl.tensor
    window: tl.tensor
    blocks: tl.tensor | None  # which then stand for the requests
    block_queries: tl.tensor
    count: tl.tensor


class Sizes(NamedTuple):
    share: tl.tensor
    long: tl.tensor
    short: tl.tensor


class Run(NamedTuple):
    """Neighbouring splits that divide some tiles evenly."""

    num_splits: tl.tensor
    tiles: tl.tensor


def plan_decode(plan: DecodePlan, batch: PagedBatch, window: int, requests: int | None = None) -> None:
    """Only so many leading `requests` get tasks. Those after them must stay padding."""
    shape = plan.shape
    _launch(
        (requests or shape.requests,),
        batch.kv_lens.device,
        plan.tasks,
        batch.query_offsets,
        batch.kv_lens,
        window,
        shape.splits_at_once,
        shape.few_splits,
        shape.queries,
        shape.group,
        shape.settings.rows,
        shape.settings.min_tiles,
        shape.settings.short_tiles,
        shape.settings.combine_tiles if shape.queries == 1 else 0,
        OF_BLOCKS=shape.settings.wide,
        num_warps=4,
    )


@triton.jit(
    do_not_specialize=[
        "window",
        "splits_at_once",
        "few_splits",
        "max_queries",
        "group",
        "rows",
        "min_tiles",
        "short_tiles",
        "combine_tiles",
    ],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens"],
)
def plan_decode_kernel(
    tasks: TaskList,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    window: tl.tensor,
    splits_at_once: tl.tensor,
    few_splits: tl.tensor,
    max_queries: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    min_tiles: tl.tensor,
    short_tiles: tl.tensor,
    combine_tiles: tl.tensor,
    OF_BLOCKS: tl.constexpr,
) -> None:
    """A program a request. Each cuts every request, and so finds its own splits' indices with no sort."""
    request, requests = tl.program_id(0), tl.load(tasks.counts + NUM_BLOCKS) if OF_BLOCKS else tl.num_programs(0)
    if request >= tl.maximum(requests, 1):  # one program is needed to say that there is nothing to do
        return
    lengths = Lengths(query_offsets, kv_lens, window, tasks.blocks if OF_BLOCKS else None, max_queries, requests)
    sizes = _choose_sizes(lengths, splits_at_once, max_queries, group, rows, min_tiles, short_tiles, combine_tiles)

    # A thin last wave would leave most workers idle, so the last requests' short splits are cut finer.
    all_splits, shorts_left, shorts_from_here = 0, 0, 0
    for first in range(0, requests, _BLOCK):
        other = first + tl.arange(0, _BLOCK)
        their_long, their_short = _cut(lengths, other, sizes)
        all_splits += tl.sum(their_long.num_splits + their_short.num_splits)
        shorts_left += tl.sum(their_short.num_splits)
        shorts_from_here += tl.sum(tl.where(other >= request, their_short.num_splits, 0))
    last_wave = tl.where(all_splits > splits_at_once, all_splits % splits_at_once, 0)
    finer = tl.minimum(splits_at_once // tl.maximum(last_wave, 1), _SPLITS_PER_SHARE)
    long, short = _cut(lengths, request, sizes)
    short = _refine(short, shorts_from_here <= last_wave, finer)

    long_index, short_index, first_partial, many_before = 0, 0, 0, 0
    for first in range(0, requests, _BLOCK):
        other = first + tl.arange(0, _BLOCK)
        their_long, coarse = _cut(lengths, other, sizes)
        their_short = _refine(
            coarse, shorts_left - tl.cumsum(coarse.num_splits, 0) + coarse.num_splits <= last_wave, finer
        )
        shorts_left -= tl.sum(coarse.num_splits)
        earlier, their_splits = other < request, their_long.num_splits + their_short.num_splits
        long_index += tl.sum(_splits_ahead(their_long, long, earlier) + _splits_ahead(their_short, long, False))
        short_index += tl.sum(_splits_ahead(their_long, short, True) + _splits_ahead(their_short, short, earlier))
        first_partial += tl.sum(tl.where(earlier, their_splits, 0))
        many_before += tl.sum((earlier & (their_splits > few_splits)).to(tl.int32))

    first_tile, num_splits = _visible_tiles(lengths, request)[0], long.num_splits + short.num_splits
    for first in range(0, num_splits, _BLOCK):
        split = first + tl.arange(0, _BLOCK)
        index = tl.where(split < long.num_splits, long_index + split, short_index + split - long.num_splits)
        start = first_tile + _tiles_before(split, long, short)
        stop = tl.where(split == num_splits - 1, NO_STOP, first_tile + _tiles_before(split + 1, long, short))
        fields = request, tl.where(split == 0, 0, start), stop, first_partial + split, start // (PAGE // TILE)
        for field in tl.static_range(SPLIT_FIELDS):
            tl.store(tasks.splits + index * SPLIT_FIELDS + field, fields[field], split < num_splits)
    tl.store(tasks.first_partials + request, first_partial)
    tl.store(tasks.many_splits + many_before, request, num_splits > few_splits)
    if request >= requests - 1:
        tl.store(tasks.first_partials + requests, first_partial + num_splits)
        tl.store(tasks.counts + NUM_SPLITS, first_partial + num_splits)
        tl.store(tasks.counts + MANY_SPLITS, many_before + (num_splits > few_splits))
        tl.store(tasks.counts + DRAWN, 0)
    # A dependent launch reads the list before it waits, so the stores must not be left in flight.
    tl.debug_barrier()
    tl.atomic_add(tasks.counts + DRAWN, 0, sem="release")


@triton.jit
def _query_count(lengths: Lengths, request: tl.tensor) -> tl.tensor:
    real, offsets = request < lengths.count, lengths.query_offsets + request
    if lengths.blocks is None:
        queries = tl.load(offsets + 1, real, 0) - tl.load(offsets, real, 0)
    else:
        queries = tl.where(real, lengths.block_queries, 0)
    return queries


@triton.jit
def _visible_tiles(lengths: Lengths, request: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A request's first tile, and its cost in tiles."""
    real = request < lengths.count
    if lengths.blocks is None:
        queries, kv_len = _query_count(lengths, request), tl.load(lengths.kv_lens + request, real, 0)
        first_tile = window_start(kv_len - queries, lengths.window) // TILE
        cost = tl.where(queries > 0, tl.cdiv(kv_len, TILE) - first_tile + _RING_COST, 0)
    else:
        fields = lengths.blocks + request * BLOCK_FIELDS
        first_tile, cost = tl.load(fields + 2, real, 0), tl.load(fields + 3, real, 0)
    return first_tile, cost


@triton.jit
def _choose_sizes(
    lengths: Lengths,
    splits_at_once: tl.tensor,
    max_queries: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    min_tiles: tl.tensor,
    short_tiles: tl.tensor,
    combine_tiles: tl.tensor,
) -> Sizes:
    zeros = tl.zeros((_BLOCK,), tl.int64)
    tiles, work, longest = zeros, zeros, zeros
    for first in range(0, lengths.count, _BLOCK):
        request = first + tl.arange(0, _BLOCK)
        cost = _visible_tiles(lengths, request)[1].to(tl.int64)
        tiles, longest = tiles + cost, tl.maximum(longest, cost)
        work += cost * tl.cdiv(_query_count(lengths, request) * group, rows)  # sets past its queries cost nothing
    total, workers = tl.sum(work), splits_at_once * tl.cdiv(max_queries * group, rows)
    smallest = tl.maximum(tl.cdiv(tl.sum(tiles), splits_at_once * _SPLITS_PER_SHARE), 1)  # that the list has room for
    # Below min_tiles, a split is worth its overhead only while three workers in four are idle.
    share = tl.maximum(tl.cdiv(total, workers), tl.minimum(tl.cdiv(4 * total, workers), min_tiles))
    # Whole requests leave nothing to combine, which is worth a few tiles unless most workers would be idle.
    whole = (share >= min_tiles) & (tl.max(longest) <= share + combine_tiles)
    share = tl.where(whole, tl.maximum(share, tl.max(longest)), share)
    share = tl.minimum(tl.maximum(share, smallest), NO_STOP).to(tl.int32)
    short = tl.minimum(tl.maximum(smallest, short_tiles), share).to(tl.int32)
    # Workers drift apart over a large share, so its last quarter goes to whoever is free.
    return Sizes(share, tl.where(share >= 3 * short, share - share // 4, share), short)


@triton.jit
def _cut(lengths: Lengths, request: tl.tensor, sizes: Sizes) -> tuple[Run, Run]:
    """A request's long splits and its short ones. Even padding gets a split."""
    tiles = _visible_tiles(lengths, request)[1]
    count = tiles // sizes.share
    rest = tiles - count * sizes.long
    rest = tl.where(rest <= tiles // 8, 0, rest)  # long splits absorb a rest that would not pay for its own
    least = (count == 0) & (request < lengths.count)
    return Run(count, tiles - rest), Run(tl.maximum(tl.cdiv(rest, sizes.short), least), rest)


@triton.jit
def _refine(run: Run, chosen: tl.tensor, finer: tl.tensor) -> Run:
    num_splits = tl.maximum(tl.minimum(run.num_splits * finer, run.tiles // _MIN_REFINED_TILES), run.num_splits)
    return Run(tl.where(chosen, num_splits, run.num_splits), run.tiles)


@triton.jit
def _splits_ahead(theirs: Run, ours: Run, wins_ties: tl.tensor) -> tl.tensor:
    their_size, our_size = (
        theirs.tiles // tl.maximum(theirs.num_splits, 1),
        ours.tiles // tl.maximum(ours.num_splits, 1),
    )
    return tl.where(their_size + wins_ties > our_size, theirs.num_splits, 0)


@triton.jit
def _tiles_before(split: tl.tensor, long: Run, short: Run) -> tl.tensor:
    in_long = tl.minimum(split, long.num_splits)
    return _even_start(in_long, long) + _even_start(split - in_long, short)


@triton.jit
def _even_start(split: tl.tensor, run: Run) -> tl.tensor:
    num_splits = tl.maximum(run.num_splits, 1)
    return run.tiles // num_splits * split + tl.minimum(split, run.tiles % num_splits)


_launch = Relauncher(plan_decode_kernel)
