"""Sharing a queue of tasks among workers in one program, with a worker in each lane of a vector.

The rule is that of common/schedule.py: each task to the least loaded worker, and then swaps. A step of a program takes
microseconds however little it does, so each one deals many waves of tasks, or swaps in all pairs of workers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

NO_WORKER = tl.constexpr(1 << 30)  # the load of the lanes past the last worker
NO_LIMIT = tl.constexpr(1 << 30)
FAR = tl.constexpr((1 << 20) - 1)  # loads further above the lightest count as equal, so that a lane fits beside them
SWAP_DEPTH = tl.constexpr(8)  # swaps look at the end of each list, where the short tasks are
_FIXED = tl.constexpr(-1)  # in place of an entry that cannot be swapped
_SWAP_PASSES = tl.constexpr(3)
_WAVES = tl.constexpr(16)
_STEP_COST = tl.constexpr(2048)  # dealt any further without a new ranking, workers drift into different groups


class Queue(NamedTuple):
    """int32 arrays, by group and then longest first. Nothing writes to them."""

    costs: tl.tensor
    groups: tl.tensor
    length: tl.tensor


class Workers(NamedTuple):
    loads: tl.tensor  # above the lightest, which keeps them within 32 bits
    lengths: tl.tensor  # of their lists
    to_share: tl.tensor  # how far the lightest is from an even share, in int64


class Lists(NamedTuple):
    """Where the entries of the workers' lists go. A task's entry has its number in the queue.

    Several programs may make the same schedule, so as to write it out together. Each records only the entries that it
    owns, and has its own `ends` and `by_rank`, so none reads what another writes.
    """

    places: tl.tensor  # [entry]: its position in a list times the lanes, plus the worker
    first_owned: tl.tensor
    stop_owned: tl.tensor
    ends: tl.tensor  # [position % SWAP_DEPTH, lane]: the last entries of each list
    by_rank: tl.tensor  # [lane]


@triton.jit
def idle_workers(num_workers: tl.tensor, total_cost: tl.tensor, LANES: tl.constexpr) -> Workers:
    loads = tl.where(tl.arange(0, LANES) < num_workers, 0, NO_WORKER)
    return Workers(loads, tl.zeros((LANES,), tl.int32), (total_cost + num_workers - 1) // num_workers)


@triton.jit
def add_work(workers: Workers, costs: tl.tensor, entries: tl.tensor) -> Workers:
    loads = workers.loads + costs
    rise = tl.min(loads)
    return Workers(
        tl.where(loads == NO_WORKER, loads, loads - rise), workers.lengths + entries, workers.to_share - rise
    )


@triton.jit
def count_below(values: tl.tensor, keys: tl.tensor, num_keys: tl.tensor, AT_ONCE: tl.constexpr = 32) -> tl.tensor:
    """How many keys are less than each value. None past the first `num_keys` may be, and nothing may be negative."""
    below = tl.zeros(values.shape, tl.int32)
    for first in range(0, num_keys, AT_ONCE):
        some = tl.gather(keys, first + tl.arange(0, AT_ONCE), 0)
        signs = (some[:, None] - values[None, :]).to(tl.uint32) >> 31  # half the instructions of a comparison
        below += tl.sum(signs, 0).to(tl.int32)
    return below


@triton.jit
def owns(lists: Lists, entry: tl.tensor) -> tl.tensor:
    return (entry >= lists.first_owned) & (entry < lists.stop_owned)


@triton.jit
def append_fixed(lists: Lists, entry: tl.tensor, position: tl.tensor, chosen: tl.tensor) -> None:
    """Give each chosen worker an entry that no swap will move."""
    LANES: tl.constexpr = entry.shape[0]
    lane = tl.arange(0, LANES)
    tl.store(lists.places + entry, position * LANES + lane, chosen & owns(lists, entry))
    tl.store(lists.ends + position % SWAP_DEPTH * LANES + lane, _FIXED, chosen)


@triton.jit
def deal(
    queue: Queue,
    first: tl.tensor,
    unassigned: tl.tensor,
    workers: Workers,
    num_workers: tl.tensor,
    longest: tl.tensor,
    lists: Lists,
) -> tuple[Workers, tl.tensor, tl.tensor]:
    """Assign tasks from `first` on, at least one. Also returns how many, and their cost.

    Waves run from the lightest worker to the heaviest and back in turn, and a worker sits out as many as it is ahead.
    Dealing stops at a task of the first wave that costs more than its worker's `longest`. Later waves only guess who is
    lightest, so they stop short of an even share, which leaves tasks to make up for them.
    """
    LANES: tl.constexpr = workers.loads.shape[0]
    lane, wave, left = tl.arange(0, LANES)[None, :], tl.arange(0, _WAVES)[:, None], queue.length - first
    mean_cost = tl.maximum(unassigned // left, 1).to(tl.int32)
    sits_out = tl.where(workers.loads == NO_WORKER, _WAVES, tl.minimum(workers.loads, FAR) // mean_cost)
    first_wave, rank = sits_out[None, :], _rank(workers.loads, num_workers)[None, :]
    turn = tl.sum(tl.maximum(wave + wave % 2 - first_wave, 0), 1)[:, None]  # an even wave's start, an odd one's stop
    index = tl.where(wave >= first_wave, turn + tl.where(wave % 2 == 0, rank, -1 - rank), NO_LIMIT)
    costs = tl.load(queue.costs + first + index, index < left, 0)

    room = tl.minimum(workers.to_share * 3 // 4 - mean_cost, _STEP_COST).to(tl.int32) - workers.loads
    refused = tl.cumsum(costs, 0) > tl.where(wave == 0, longest[None, :], room[None, :])
    offered = tl.sum(tl.maximum(-sits_out + _WAVES, 0))
    count = tl.min(tl.min(tl.where(refused, index, NO_LIMIT), 0))
    count = tl.minimum(tl.maximum(count, 1), tl.minimum(offered, left))
    taken, entry = index < count, first + index
    added_costs, added = tl.sum(tl.where(taken, costs, 0), 0), tl.sum(taken.to(tl.int32), 0)

    position = workers.lengths[None, :] + wave - first_wave
    tl.store(lists.places + entry, position * LANES + lane, taken & owns(lists, entry))
    at_end = taken & (wave >= first_wave + added[None, :] - SWAP_DEPTH)
    tl.store(lists.ends + (position & (SWAP_DEPTH - 1)) * LANES + lane, entry, at_end)
    return add_work(workers, added_costs, added), count, tl.sum(added_costs.to(tl.int64))


@triton.jit
def level(queue: Queue, workers: Workers, num_workers: tl.tensor, tolerance: tl.tensor, lists: Lists) -> None:
    """Swap tasks while some worker is more than `tolerance` above an even share. Needs a barrier before it."""
    loads, enough, passes = workers.loads, workers.to_share + tolerance, num_workers * 0
    while (passes < _SWAP_PASSES) & (tl.max(tl.where(loads == NO_WORKER, 0, loads)) > enough):
        gained = _swap_in_pairs(queue, loads, workers.lengths, num_workers, lists)
        loads += gained
        passes = tl.where(tl.max(gained) > 0, passes + 1, _SWAP_PASSES)


@triton.jit
def _rank(loads: tl.tensor, num_workers: tl.tensor) -> tl.tensor:
    """Each worker's index when sorted by load, lightest first."""
    keys = tl.minimum(loads, FAR) * loads.shape[0] + tl.arange(0, loads.shape[0])
    return count_below(keys, keys, num_workers)


@triton.jit
def _swap_in_pairs(
    queue: Queue, loads: tl.tensor, lengths: tl.tensor, num_workers: tl.tensor, lists: Lists
) -> tl.tensor:
    """The nth heaviest and nth lightest exchange the two tasks of one group that bring them closest, if any do.

    Returns the cost that each worker gained.
    """
    LANES: tl.constexpr = loads.shape[0]
    PAIRS: tl.constexpr = SWAP_DEPTH * SWAP_DEPTH
    lane, slot, rank = tl.arange(0, LANES), tl.arange(0, SWAP_DEPTH), _rank(loads, num_workers)
    tl.store(lists.by_rank + rank, lane, lane < num_workers)
    tl.debug_barrier()
    partner = tl.load(lists.by_rank + num_workers - 1 - rank, lane < num_workers, 0)
    gap = tl.where(lane < num_workers, tl.minimum(loads - tl.gather(loads, partner, 0), FAR), 0)
    gives = (gap > 0) & (2 * rank >= num_workers)
    their_lengths = tl.gather(lengths, partner, 0)

    my_costs, my_groups, mine = _read_ends(queue, lists, lane, tl.where(gives, lengths, 0))
    their_costs, their_groups, theirs = _read_ends(queue, lists, partner, tl.where(gives, their_lengths, 0))
    allowed = (mine != _FIXED)[:, None, :] & (theirs != _FIXED)[None, :, :]
    allowed &= my_groups[:, None, :] == their_groups[None, :, :]
    new_gaps = tl.abs((gap[None, :] - 2 * my_costs)[:, None, :] + 2 * their_costs[None, :, :])
    pair = slot[:, None, None] * SWAP_DEPTH + slot[None, :, None]
    best = tl.min(tl.min(tl.where(allowed, new_gaps * PAIRS + pair, NO_LIMIT), 0), 0)
    swaps, my_slot, their_slot = best // PAIRS < gap, best % PAIRS // SWAP_DEPTH, best % SWAP_DEPTH

    given, taken = _pick(mine, my_slot), _pick(theirs, their_slot)
    tl.debug_barrier()  # all have read what is now overwritten
    _replace(lists, taken, lane, my_slot, lengths, swaps)
    _replace(lists, given, partner, their_slot, their_lengths, swaps)
    tl.debug_barrier()
    moved = tl.where(swaps, _pick(my_costs, my_slot) - _pick(their_costs, their_slot), 0)
    return tl.where(lane < num_workers, tl.gather(moved, partner, 0) - moved, 0)


@triton.jit
def _read_ends(
    queue: Queue, lists: Lists, worker: tl.tensor, lengths: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Costs, groups and entries, as [slot, lane]."""
    slot = tl.arange(0, SWAP_DEPTH)[:, None]
    entry = tl.load(lists.ends + slot * worker.shape[0] + worker[None, :], slot < lengths[None, :], _FIXED)
    return tl.load(queue.costs + entry, entry != _FIXED, 0), tl.load(queue.groups + entry, entry != _FIXED, 0), entry


@triton.jit
def _pick(by_slot: tl.tensor, slot: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, SWAP_DEPTH)[:, None] == slot[None, :], by_slot, 0), 0)


@triton.jit
def _replace(
    lists: Lists, entry: tl.tensor, worker: tl.tensor, slot: tl.tensor, lengths: tl.tensor, chosen: tl.tensor
) -> None:
    LANES: tl.constexpr = worker.shape[0]
    position = lengths - 1 - (lengths - 1 - slot) % SWAP_DEPTH
    tl.store(lists.places + entry, position * LANES + worker, chosen & owns(lists, entry))
    tl.store(lists.ends + slot * LANES + worker, entry, chosen)
