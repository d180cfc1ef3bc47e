"""The int32 memory that the two kernels of a prefill plan work in.

An entry is a split before it has its place. A round's entries are its tasks, in the order of the queue, and then the
splits that are cut off them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.common.kernels.schedule import SWAP_DEPTH
from fp4_backend.dense.prefill.tasks import SPLIT_FIELDS


class Scratch(NamedTuple):
    costs: tl.tensor  # [entry], as are the next two
    groups: tl.tensor
    places: tl.tensor
    entries: tl.tensor  # [entry, Split]
    task_range: tl.tensor  # the first task of this program's round, and the one after its last
    private: tl.tensor  # [round, program, SWAP_DEPTH + 1, lane]


def scratch_size(max_splits: int, rounds: int, programs: int, lanes: int) -> int:
    return (3 + SPLIT_FIELDS.value) * max_splits + rounds * (2 + programs * (SWAP_DEPTH.value + 1) * lanes)


@triton.jit
def divide_scratch(memory: tl.tensor, max_splits: tl.tensor) -> Scratch:
    """For a grid whose first axis is the round."""
    entries = memory + 3 * max_splits
    task_ranges = entries + SPLIT_FIELDS * max_splits
    task_range, private = task_ranges + 2 * tl.program_id(0), task_ranges + 2 * tl.num_programs(0)
    return Scratch(memory, memory + max_splits, memory + 2 * max_splits, entries, task_range, private)
