"""Finishing the wide kernel's rows: the result over the chunk and those of the splits become the output."""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from fp4_backend.common.kernels.combine import add_splits, start_merge, store_merge
from fp4_backend.common.kernels.rows import Rows, row_starts
from fp4_backend.common.kernels.softmax import MINUS_INFINITY
from fp4_backend.dense.decode.plan import TaskList
from fp4_backend.dense.decode.plan_kernel import MANY_SPLITS, NUM_BLOCKS
from fp4_backend.dense.wide.tasks import Scratch, Work, block_rows, name_rows, read_rows


class Step(NamedTuple):
    """The kernel's arguments, as `_finish` takes them."""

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
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program takes a row or two of a block with many splits, and many rows of any other."""
    FLAT: tl.constexpr = min(2048 // HEAD_SIZE, ROWS)
    DEEP: tl.constexpr = max(FLAT // 8, 1)
    step, rows = Step(tasks, work, scratch, sinks, out, lse), block_rows(work, KV_HEADS, ROWS)
    many, blocks = tl.load(tasks.counts + MANY_SPLITS), tl.load(tasks.counts + NUM_BLOCKS)
    if DEPENDENT_LAUNCH:
        gdc_wait()
    for item in range(tl.program_id(0), many * (rows // DEEP), tl.num_programs(0)):
        block = tl.load(tasks.many_splits + item // (rows // DEEP))
        _finish(step, block, item % (rows // DEEP) * DEEP, KV_HEADS, GROUP, HEAD_SIZE, ROWS, DEEP, 32)
    for item in range(tl.program_id(0), blocks * (rows // FLAT), tl.num_programs(0)):
        block = item // (rows // FLAT)
        if tl.load(tasks.first_partials + block + 1) - tl.load(tasks.first_partials + block) <= few_splits:
            _finish(step, block, item % (rows // FLAT) * FLAT, KV_HEADS, GROUP, HEAD_SIZE, ROWS, FLAT, 4)

    # Later layers compute on a captured step's padding.
    for token in range(tl.load(work.query_offsets + request_stop) + tl.program_id(0), token_stop, tl.num_programs(0)):
        for head in range(KV_HEADS * GROUP):
            tl.store(row_starts(out, tl.cast(token, tl.int64), tl.cast(head, tl.int64)) + tl.arange(0, HEAD_SIZE), 0.0)


@triton.jit
def _finish(
    step: Step,
    block: tl.tensor,
    in_block: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    ROWS_AT_ONCE: tl.constexpr,
    SPLITS_AT_ONCE: tl.constexpr,
) -> None:
    """Tensors are [row, split, dim]."""
    first_partial, stop = tl.load(step.tasks.first_partials + block), tl.load(step.tasks.first_partials + block + 1)
    rows = read_rows(step.tasks, step.work, block, in_block, KV_HEADS, GROUP, ROWS)
    if rows.first < rows.stop:
        row, dim = tl.arange(0, ROWS_AT_ONCE)[:, None, None], tl.arange(0, HEAD_SIZE)[None, None, :]
        in_chunk, head, real = name_rows(rows, row, GROUP)
        token, partials = rows.first_token + in_chunk, step.scratch.partials
        over_chunk = tl.load(row_starts(step.out, token, head) + dim, real, 0.0).to(tl.float32)
        merge = add_splits(start_merge(head, dim), tl.load(step.scratch.chunk_log_sums + rows.index + row), over_chunk)
        for first in range(first_partial, stop, SPLITS_AT_ONCE):
            split = first + tl.arange(0, SPLITS_AT_ONCE)[None, :, None]
            index = split.to(tl.int64) * block_rows(step.work, KV_HEADS, ROWS) + (in_block + row)
            outputs = tl.load(partials.outputs + index * HEAD_SIZE + dim, real & (split < stop), 0.0)
            log_sums = tl.load(partials.log_sums + index, real & (split < stop), MINUS_INFINITY)
            merge = add_splits(merge, log_sums, outputs.to(tl.float32))
        sink = None if step.sinks is None else tl.load(step.sinks + head)
        store_merge(merge, sink, step.out, step.lse, token, head, dim, KV_HEADS * GROUP, real)
