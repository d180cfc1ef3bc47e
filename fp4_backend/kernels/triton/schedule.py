"""The steps of metadata/schedule.py for one warp, with a worker in each element of a vector."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.metadata import schedule

BLOCK = tl.constexpr(256)
NO_WORKER = tl.constexpr(1 << 30)  # the load of the elements past the last worker
_SWAP_DEPTH = tl.constexpr(schedule.SWAP_DEPTH)
_SWAPS_PER_WORKER = tl.constexpr(schedule.SWAPS_PER_WORKER)


class Loads(NamedTuple):
    above_lightest: tl.tensor  # differences stay within one task's cost, and so within 32 bits
    lengths: tl.tensor  # of the lists


class Dealt(NamedTuple):
    """int32 arrays, in the order in which tasks were dealt."""

    costs: tl.tensor
    groups: tl.tensor
    workers: tl.tensor
    ranks: tl.tensor  # in the worker's list


@triton.jit
def idle_workers(num_workers: tl.tensor, LANES: tl.constexpr) -> Loads:
    return Loads(tl.where(tl.arange(0, LANES) < num_workers, 0, NO_WORKER), tl.zeros((LANES,), tl.int32))


@triton.jit
def deal(loads: Loads, dealt: Dealt, turn: tl.tensor, cost: tl.tensor, group: tl.tensor) -> tuple[Loads, tl.tensor]:
    """Give a task to the lightest worker. Also returns by how much the least load rose."""
    lanes = tl.arange(0, loads.lengths.shape[0])
    worker = tl.min(tl.where(loads.above_lightest == 0, lanes, NO_WORKER))
    chosen = lanes == worker
    tl.store(dealt.costs + turn, cost)
    tl.store(dealt.groups + turn, group)
    tl.store(dealt.workers + turn, worker)
    tl.store(dealt.ranks + turn, tl.sum(tl.where(chosen, loads.lengths, 0)))
    above = tl.where(chosen, cost, loads.above_lightest)
    rise = tl.min(above)
    return Loads(tl.where(above == NO_WORKER, above, above - rise), loads.lengths + chosen.to(tl.int32)), rise


@triton.jit
def list_by_worker(
    loads: Loads,
    dealt: Dealt,
    first: tl.tensor,
    stop: tl.tensor,
    turns: tl.tensor,
    offsets: tl.tensor,
    num_workers: tl.tensor,
) -> None:
    """Fill `turns[first:stop]` with those turns, a worker at a time, and level the workers by swaps."""
    lanes = tl.arange(0, loads.lengths.shape[0])
    ends = first + tl.cumsum(loads.lengths, 0)
    tl.store(offsets, first)
    tl.store(offsets + 1 + lanes, ends, lanes < num_workers)
    tl.debug_barrier()
    for block in range(first, stop, BLOCK):
        turn = block + tl.arange(0, BLOCK)
        worker, rank = tl.load(dealt.workers + turn, turn < stop, 0), tl.load(dealt.ranks + turn, turn < stop, 0)
        tl.store(turns + tl.load(offsets + worker) + rank, turn, turn < stop)
    tl.debug_barrier()

    above, swaps_left = loads.above_lightest, _SWAPS_PER_WORKER * num_workers
    while swaps_left > 0:
        most, least = tl.max(tl.where(lanes < num_workers, above, -NO_WORKER)), tl.min(above)
        heavy = tl.min(tl.where(above == most, lanes, NO_WORKER))
        light = tl.min(tl.where(above == least, lanes, NO_WORKER))
        moved = _swap(dealt, turns, offsets + heavy, offsets + light, most - least)
        above += tl.where(lanes == light, moved, 0) - tl.where(lanes == heavy, moved, 0)
        swaps_left = tl.where(moved > 0, swaps_left - 1, 0)


@triton.jit
def _swap(dealt: Dealt, turns: tl.tensor, heavy: tl.tensor, light: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """Of two workers, given by their offsets. Returns the cost that moved, which is 0 where no swap helps."""
    pair = tl.arange(0, _SWAP_DEPTH * _SWAP_DEPTH)
    given_at, taken_at = tl.load(heavy + 1) - 1 - pair // _SWAP_DEPTH, tl.load(light + 1) - 1 - pair % _SWAP_DEPTH
    real = (given_at >= tl.load(heavy)) & (taken_at >= tl.load(light))
    given, taken = tl.load(turns + given_at, real, 0), tl.load(turns + taken_at, real, 0)
    moved = tl.load(dealt.costs + given, real, 0) - tl.load(dealt.costs + taken, real, 0)
    same_group = tl.load(dealt.groups + given, real, 0) == tl.load(dealt.groups + taken, real, 0)
    new_gaps = tl.where(same_group, tl.abs(gap - 2 * moved), gap)
    best = pair == tl.min(tl.where((new_gaps == tl.min(new_gaps)) & (new_gaps < gap), pair, NO_WORKER))
    tl.store(turns + given_at, taken, best)
    tl.store(turns + taken_at, given, best)
    tl.debug_barrier()
    return tl.sum(tl.where(best, moved, 0))
