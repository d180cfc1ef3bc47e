"""Assigning each round's queue of tasks to the workers, and writing out their lists.

One program would take longer to write a long plan than to make it, and programs cannot wait for each other. So all of a
round's programs make the same schedule, and each writes only the entries that it owns.
"""

import triton
import triton.language as tl

from fp4_backend.common.kernels import schedule
from fp4_backend.common.kernels.schedule import NO_LIMIT, SWAP_DEPTH, Lists, Queue
from fp4_backend.dense.prefill.cuts import Cuts, cut_run, longest_whole
from fp4_backend.dense.prefill.scratch import divide_scratch
from fp4_backend.dense.prefill.tasks import CUT, CUT_FIELDS, SPLIT_FIELDS

_SUMMED_AT_ONCE = tl.constexpr(4096)
_COLUMNS = tl.constexpr(triton.next_power_of_2(SPLIT_FIELDS.value))
_TOLERANCE = tl.constexpr(256)  # a worker within one part in this many of an even share needs no swap


@triton.jit(do_not_specialize=range(7))  # all of its arguments
def assign_prefill_kernel(
    splits: tl.tensor,
    offsets: tl.tensor,
    cut_tasks: tl.tensor,
    memory: tl.tensor,
    num_workers: tl.tensor,
    max_cuts: tl.tensor,
    max_splits: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    """The grid is (round, program)."""
    this_round, program, programs = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    scratch, lane = divide_scratch(memory, max_splits), tl.arange(0, LANES)
    first_task, stop_task = tl.load(scratch.task_range), tl.load(scratch.task_range + 1)
    first_entry = first_task + this_round * max_cuts
    queue = Queue(scratch.costs + first_entry, scratch.groups + first_entry, stop_task - first_task)
    entries = scratch.entries + first_entry * SPLIT_FIELDS
    offsets += this_round * (num_workers + 1)
    cut_tasks += this_round * max_cuts * CUT_FIELDS
    owned = tl.cdiv(queue.length + max_cuts, programs)
    private = scratch.private + (this_round * programs + program) * (SWAP_DEPTH + 1) * LANES
    lists = Lists(scratch.places + first_entry, program * owned, (program + 1) * owned, private + LANES, private)

    lengths, cuts = _assign(queue, num_workers, max_cuts, lists, entries, cut_tasks, LANES)
    starts = first_entry + tl.cumsum(lengths, 0) - lengths
    if program == 0:
        tl.store(offsets, first_entry)
        tl.store(offsets + 1 + lane, starts + lengths, lane < num_workers)
        tl.store(cut_tasks + lane * CUT_FIELDS + CUT.num_splits, 0, (lane >= cuts.tasks) & (lane < max_cuts))
    _write_splits(splits, entries, queue.length + cuts.count, lists, starts)


@triton.jit
def _assign(
    queue: Queue,
    num_workers: tl.tensor,
    max_cuts: tl.tensor,
    lists: Lists,
    entries: tl.tensor,
    cut_tasks: tl.tensor,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, Cuts]:
    """Returns the lengths of the lists, and the cuts. All that it stores is behind a barrier."""
    task, unassigned = num_workers * 0, _total_cost(queue)
    workers, cuts = (
        schedule.idle_workers(num_workers, unassigned, LANES),
        Cuts(tl.arange(0, LANES) < num_workers, task, task),
    )
    tolerance = workers.to_share // _TOLERANCE
    while task < queue.length:
        count, cost, next_cost = task * 0, unassigned * 0, tl.load(queue.costs + task, cuts.count < max_cuts, 0)
        if next_cost > longest_whole(workers, 0):
            workers, cuts, count, cost = cut_run(
                queue, task, unassigned, workers, num_workers, cuts, lists, entries, cut_tasks
            )
        if count == 0:
            # Stop before the next task to cut, unless this one has just shown that there is no room for its splits.
            can_cut = (cuts.count < max_cuts) & (next_cost <= longest_whole(workers, 0))
            longest = tl.where(can_cut, longest_whole(workers, workers.loads), NO_LIMIT)
            workers, count, cost = schedule.deal(queue, task, unassigned, workers, num_workers, longest, lists)
        task, unassigned = task + count, unassigned - cost
        tl.debug_barrier()  # other threads overwrite or read what this step stored
    schedule.level(queue, workers, num_workers, tolerance, lists)
    return workers.lengths, cuts


@triton.jit
def _total_cost(queue: Queue) -> tl.tensor:
    sums = tl.zeros((_SUMMED_AT_ONCE,), tl.int64)
    for first in range(0, queue.length, _SUMMED_AT_ONCE):
        task = first + tl.arange(0, _SUMMED_AT_ONCE)
        sums += tl.load(queue.costs + task, task < queue.length, 0)
    return tl.sum(sums)


@triton.jit
def _write_splits(
    splits: tl.tensor, entries: tl.tensor, num_entries: tl.tensor, lists: Lists, starts: tl.tensor
) -> None:
    LANES: tl.constexpr = starts.shape[0]
    stop, column = tl.minimum(lists.stop_owned, num_entries), tl.arange(0, _COLUMNS)[None, :]
    for first in range(lists.first_owned, stop, LANES):
        entry = first + tl.arange(0, LANES)
        real = (entry < stop)[:, None] & (column < SPLIT_FIELDS)
        rows = tl.load(entries + entry[:, None] * SPLIT_FIELDS + column, real)
        place = tl.load(lists.places + entry, entry < stop, 0)
        index = tl.gather(starts, place % LANES, 0) + place // LANES
        tl.store(splits + index[:, None] * SPLIT_FIELDS + column, rows, real)
