"""Finishing the wide kernel's rows: the result over the chunk and those of the splits become the output."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.common.kernels.combine import add_split, start_merge, store_merge
from fp4_backend.common.kernels.launch import follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows, row_starts
from fp4_backend.common.kernels.softmax import MINUS_INFINITY, SoftmaxState
from fp4_backend.dense.decode.plan import TaskList
from fp4_backend.dense.decode.plan_kernel import MANY_SPLITS, NUM_BLOCKS
from fp4_backend.dense.wide.tasks import QueryRows, Scratch, Work, name_rows, read_rows

_SPLITS_AT_ONCE = tl.constexpr(4)  # by each thread, unrolled so that their loads overlap


class Step(NamedTuple):
    """The kernel's arguments, as its functions take them."""

    tasks: TaskList
    work: Work
    scratch: Scratch
    sinks: tl.tensor | None
    out: Rows
    lse: tl.tensor | None


@triton.jit(
    do_not_specialize=["work", "few_splits", "request_stop", "token_stop"],
    do_not_specialize_on_alignment=["sinks", "lse"],
)
def wide_merge_kernel(
    tasks: TaskList,
    work: Work,
    scratch: Scratch,
    few_splits: tl.tensor,
    request_stop: tl.tensor,
    token_stop: tl.tensor,
    sinks: tl.tensor | None,
    out: Rows,
    lse: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program takes one row of a block with many splits, and several rows of any other."""
    LINES: tl.constexpr = min(2048 // VALUE_SIZE, 16)
    step, size = Step(tasks, work, scratch, sinks, out, lse), KV_HEADS * work.head_rows
    line, dim = tl.arange(0, LINES)[:, None], tl.arange(0, VALUE_SIZE)[None, :]
    many, blocks = tl.load(tasks.counts + MANY_SPLITS), tl.load(tasks.counts + NUM_BLOCKS)
    for item in range(tl.program_id(0), many * size, tl.num_programs(0)):
        block = tl.load(tasks.many_splits + item // size)
        first, stop = tl.load(tasks.first_partials + block), tl.load(tasks.first_partials + block + 1)
        rows = read_rows(tasks, work, block, item % size, KV_HEADS, GROUP)
        follow_previous_kernel(DEPENDENT_LAUNCH)  # the plan is older than that kernel
        if rows.first < rows.stop:  # each line takes splits of its own
            lines = _add_partials(step, rows.in_block + 0 * line, dim, first, stop, line, LINES, size)
            row_max = tl.max(lines.row_max, 0, keep_dims=True)
            decay = tl.exp2(lines.row_max - row_max)
            output, totals = tl.sum(lines.output * decay, 0, keep_dims=True), tl.sum(lines.totals * decay, 0)[None, :]
            _finish(step, SoftmaxState(output, totals, row_max), rows, dim, KV_HEADS, GROUP)
    for item in range(tl.program_id(0), blocks * (size // LINES), tl.num_programs(0)):
        block = item // (size // LINES)
        first, stop = tl.load(tasks.first_partials + block), tl.load(tasks.first_partials + block + 1)
        rows = read_rows(tasks, work, block, item % (size // LINES) * LINES, KV_HEADS, GROUP)
        follow_previous_kernel(DEPENDENT_LAUNCH)
        if (rows.first < rows.stop) & (stop - first <= few_splits):
            merge = _add_partials(step, rows.in_block + line, dim, first, stop, 0 * line, 1, size)
            _finish(step, merge, rows, dim, KV_HEADS, GROUP)

    follow_previous_kernel(DEPENDENT_LAUNCH)
    # Later layers compute on a captured step's padding.
    for token in range(tl.load(work.query_offsets + request_stop) + tl.program_id(0), token_stop, tl.num_programs(0)):
        for head in range(KV_HEADS * GROUP):
            tl.store(row_starts(out, tl.cast(token, tl.int64), tl.cast(head, tl.int64)) + tl.arange(0, VALUE_SIZE), 0.0)


@triton.jit
def _add_partials(
    step: Step,
    in_block: tl.tensor,
    dim: tl.tensor,
    first: tl.tensor,
    stop: tl.tensor,
    offset: tl.tensor,
    STRIDE: tl.constexpr,
    block_size: tl.tensor,
) -> SoftmaxState:
    """For each line, those of its row from `first + offset` on."""
    merge, partials = start_merge(in_block, dim), step.scratch.partials
    for start in range(first, stop, STRIDE * _SPLITS_AT_ONCE):
        for number in tl.static_range(_SPLITS_AT_ONCE):
            split = offset + start + number * STRIDE
            index = split.to(tl.int64) * block_size + in_block
            outputs = tl.load(partials.outputs + index * dim.shape[1] + dim, split < stop, 0.0)
            merge = add_split(merge, tl.load(partials.log_sums + index, split < stop, MINUS_INFINITY), outputs)
    return merge


@triton.jit
def _finish(
    step: Step, merge: SoftmaxState, rows: QueryRows, dim: tl.tensor, KV_HEADS: tl.constexpr, GROUP: tl.constexpr
) -> None:
    row = tl.arange(0, merge.output.shape[0])[:, None]
    in_chunk, head, real = name_rows(rows, row, GROUP)
    token, log_sums = rows.first_token + in_chunk, tl.load(step.scratch.chunk_log_sums + rows.index + row)
    over_chunk = tl.load(row_starts(step.out, token, head) + dim, real, 0.0)
    merge = add_split(merge, log_sums, tl.where(log_sums == MINUS_INFINITY, 0.0, over_chunk))
    sink = None if step.sinks is None else tl.load(step.sinks + head)
    store_merge(merge, sink, step.out, step.lse, token, head, dim, KV_HEADS * GROUP, real)
