"""The steps of common/schedule.py for one program, with a worker in each element of a vector."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.common import schedule

BLOCK = tl.constexpr(1024)
_KEYS_AT_ONCE = tl.constexpr(256 if triton.knobs.runtime.interpret else 8)  # the interpreter's time goes by steps
NO_WORKER = tl.constexpr(1 << 30)  # the load of the elements past the last worker
_SWAP_DEPTH = tl.constexpr(schedule.SWAP_DEPTH)
_SWAPS_PER_WORKER = tl.constexpr(schedule.SWAPS_PER_WORKER)


class Loads(NamedTuple):
    above_lightest: tl.tensor  # differences stay within one task's cost, and so within 32 bits
    lengths: tl.tensor  # of the lists


class Assignments(NamedTuple):
    """int32 arrays, in the order in which tasks were assigned."""

    costs: tl.tensor
    groups: tl.tensor
    workers: tl.tensor
    ranks: tl.tensor  # in the worker's list


@triton.jit
def idle_workers(num_workers: tl.tensor, LANES: tl.constexpr) -> Loads:
    return Loads(tl.where(tl.arange(0, LANES) < num_workers, 0, NO_WORKER), tl.zeros((LANES,), tl.int32))


@triton.jit
def queue_up(loads: Loads, num_workers: tl.tensor, scratch: tl.tensor) -> tl.tensor:
    """Each worker's index when sorted by load, lightest first."""
    return ranks(loads.above_lightest, num_workers, scratch)


@triton.jit
def ranks(keys: tl.tensor, count: tl.tensor, scratch: tl.tensor) -> tl.tensor:
    """Where a stable sort would put each of the first `count` keys, which are at most NO_WORKER."""
    index = tl.arange(0, keys.shape[0])
    tl.debug_barrier()
    tl.store(scratch + index, keys)
    tl.debug_barrier()
    ahead = tl.zeros((_KEYS_AT_ONCE, keys.shape[0]), tl.int32)
    for first in range(0, count, _KEYS_AT_ONCE):
        other = first + tl.arange(0, _KEYS_AT_ONCE)[:, None]
        theirs = tl.load(scratch + other, other < count, NO_WORKER)
        ahead += (theirs < keys[None, :] + (other < index[None, :])).to(tl.int32)
    return tl.sum(ahead, 0)


@triton.jit
def next_assignable(loads: Loads, costs: tl.tensor, offered: tl.tensor) -> tl.tensor:
    """Of sorted workers, each offered the next task: those that LPT serves before it serves any of them twice."""
    order = tl.arange(0, loads.lengths.shape[0]).to(tl.int64) + (loads.above_lightest.to(tl.int64) << 16)
    return offered & (order < tl.min(tl.where(offered, order + (costs.to(tl.int64) << 16), 1 << 62)))


@triton.jit
def lightest(loads: Loads) -> tl.tensor:
    lanes = tl.arange(0, loads.lengths.shape[0])
    return lanes == tl.min(tl.where(loads.above_lightest == 0, lanes, NO_WORKER))


@triton.jit
def assign(
    loads: Loads, assigned: Assignments, chosen: tl.tensor, entries: tl.tensor, costs: tl.tensor, groups: tl.tensor
) -> tuple[Loads, tl.tensor]:
    """Give each chosen worker a task. Also returns by how much the least load rose."""
    tl.store(assigned.costs + entries, costs, chosen)
    tl.store(assigned.groups + entries, groups, chosen)
    tl.store(assigned.workers + entries, tl.arange(0, chosen.shape[0]), chosen)
    tl.store(assigned.ranks + entries, loads.lengths, chosen)
    above = loads.above_lightest + tl.where(chosen, costs, 0)
    rise = tl.min(above)
    return Loads(tl.where(above == NO_WORKER, above, above - rise), loads.lengths + chosen.to(tl.int32)), rise


@triton.jit
def list_by_worker(
    loads: Loads,
    assigned: Assignments,
    first: tl.tensor,
    stop: tl.tensor,
    entries: tl.tensor,
    offsets: tl.tensor,
    num_workers: tl.tensor,
) -> None:
    """Fill `entries[first:stop]` with those indices into `assigned`, by worker, and level the workers by swaps."""
    lanes = tl.arange(0, loads.lengths.shape[0])
    ends = first + tl.cumsum(loads.lengths, 0)
    tl.store(offsets, first)
    tl.store(offsets + 1 + lanes, ends, lanes < num_workers)
    tl.debug_barrier()
    for block in range(first, stop, BLOCK):
        entry = block + tl.arange(0, BLOCK)
        worker, rank = (
            tl.load(assigned.workers + entry, entry < stop, 0),
            tl.load(assigned.ranks + entry, entry < stop, 0),
        )
        tl.store(entries + tl.load(offsets + worker) + rank, entry, entry < stop)
    tl.debug_barrier()

    above, swaps_left = loads.above_lightest, _SWAPS_PER_WORKER * num_workers
    while swaps_left > 0:
        most, least = tl.max(tl.where(lanes < num_workers, above, -NO_WORKER)), tl.min(above)
        heavy = tl.min(tl.where(above == most, lanes, NO_WORKER))
        light = tl.min(tl.where(above == least, lanes, NO_WORKER))
        moved = _swap(assigned, entries, offsets + heavy, offsets + light, most - least)
        above += tl.where(lanes == light, moved, 0) - tl.where(lanes == heavy, moved, 0)
        swaps_left = tl.where(moved > 0, swaps_left - 1, 0)


@triton.jit
def _swap(assigned: Assignments, entries: tl.tensor, heavy: tl.tensor, light: tl.tensor, gap: tl.tensor) -> tl.tensor:
    """Of two workers, given by their offsets. Returns the cost that moved, which is 0 where no swap helps."""
    pair = tl.arange(0, _SWAP_DEPTH * _SWAP_DEPTH)
    given_at, taken_at = tl.load(heavy + 1) - 1 - pair // _SWAP_DEPTH, tl.load(light + 1) - 1 - pair % _SWAP_DEPTH
    real = (given_at >= tl.load(heavy)) & (taken_at >= tl.load(light))
    given, taken = tl.load(entries + given_at, real, 0), tl.load(entries + taken_at, real, 0)
    moved = tl.load(assigned.costs + given, real, 0) - tl.load(assigned.costs + taken, real, 0)
    same_group = tl.load(assigned.groups + given, real, 0) == tl.load(assigned.groups + taken, real, 0)
    new_gaps = tl.where(same_group, tl.abs(gap - 2 * moved), gap)
    best = pair == tl.min(tl.where((new_gaps == tl.min(new_gaps)) & (new_gaps < gap), pair, NO_WORKER))
    tl.store(entries + given_at, taken, best)
    tl.store(entries + taken_at, given, best)
    tl.debug_barrier()
    return tl.sum(tl.where(best, moved, 0))
