"""Storing what a prefill task found, and merging the splits of the tasks that were cut."""

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import Partials, Results, add_split, start_merge, store_lse, store_merge
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, row_starts
from fp4_backend.common.kernels.softmax import MINUS_INFINITY
from fp4_backend.dense.prefill.plan import PrefillShape
from fp4_backend.dense.prefill.tasks import CUT, CUT_FIELDS, Task, name_rows

_MERGED_ROWS, _SPLITS_AT_ONCE = tl.constexpr(16), tl.constexpr(4)


@triton.jit
def finish_rows(
    results: Results,
    sinks: tl.tensor | None,
    task: Task,
    row: tl.tensor,
    totals: tl.tensor,
    row_max: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    """Store the rows' log-sums, and return what normalises their outputs: NaN, if the plan was too small."""
    share, log_sums = softmax.normalize(totals, row_max)
    log_sums = tl.where(task.outgrown, float("nan"), log_sums)
    in_chunk, head, real = name_rows(task, row, GROUP)
    if task.partial >= 0:
        tl.store(results.partials.log_sums + task.partial * ROWS + row, log_sums)
    else:
        if sinks is not None:
            kept, log_sums = softmax.add_sinks(log_sums, tl.load(sinks + head))
            share *= kept
        store_lse(results.lse, task.first_token + in_chunk, head, KV_HEADS * GROUP, log_sums, real)
    return tl.where(task.outgrown, float("nan"), share)


@triton.jit
def store_partial(
    results: Results,
    task: Task,
    row: tl.tensor,
    dim: tl.tensor,
    output: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`row` is [row, 1] and `dim` is [1, dim], here and below."""
    real = name_rows(task, row, GROUP)[2]
    tl.store(results.partials.outputs + (task.partial * ROWS + row) * dim.shape[1] + dim, output, real)


@triton.jit
def store_output(
    results: Results, task: Task, row: tl.tensor, dim: tl.tensor, output: tl.tensor, GROUP: tl.constexpr
) -> None:
    in_chunk, head, real = name_rows(task, row, GROUP)
    tl.store(row_starts(results.out, task.first_token + in_chunk, head) + dim, output, real)


def merge_cut_tasks(
    results: Results,
    sinks: torch.Tensor | None,
    cut_tasks: torch.Tensor,
    query_offsets: torch.Tensor,
    shape: PrefillShape,
    gpu: DeviceInfo,
) -> None:
    rows = min(shape.settings.rows, shape.span.max_query_len * shape.group)
    _launch(
        (-(-rows // _MERGED_ROWS.value), len(cut_tasks)),
        cut_tasks.device,
        *results,
        sinks,
        cut_tasks,
        query_offsets,
        KV_HEADS=shape.kv_heads,
        GROUP=shape.group,
        HEAD_SIZE=results.partials.outputs.shape[-1],
        ROWS=shape.settings.rows,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=4,
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit(do_not_specialize_on_alignment=["lse", "sinks", "cut_tasks", "query_offsets"])
def prefill_combine_kernel(
    out: Rows,
    lse: tl.tensor | None,
    partials: Partials,
    sinks: tl.tensor | None,
    cut_tasks: tl.tensor,
    query_offsets: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The grid is (run of rows, cut task)."""
    if DEPENDENT_LAUNCH:
        gdc_wait()
    cut_task = cut_tasks + tl.program_id(1) * CUT_FIELDS
    num_splits = tl.load(cut_task + CUT.num_splits)
    if num_splits == 0:
        return

    request = tl.load(cut_task + CUT.request)
    row, dim = (tl.program_id(0) * _MERGED_ROWS + tl.arange(0, _MERGED_ROWS))[:, None], tl.arange(0, HEAD_SIZE)[None, :]
    in_unit, first_index = tl.load(cut_task + CUT.first_row) + row, tl.load(cut_task + CUT.first_partial) * ROWS + row
    token = tl.load(query_offsets + request) + in_unit // GROUP
    head = tl.load(cut_task + CUT.kv_head) * GROUP + in_unit % GROUP
    real = token < tl.load(query_offsets + request + 1)
    merge = start_merge(head, dim)
    for first_split in range(0, num_splits, _SPLITS_AT_ONCE):
        for split in tl.static_range(_SPLITS_AT_ONCE):  # unrolled, so that their loads overlap
            index, exists = first_index + (first_split + split) * ROWS, real & (first_split + split < num_splits)
            log_sums = tl.load(partials.log_sums + index, exists, MINUS_INFINITY)
            merge = add_split(merge, log_sums, tl.load(partials.outputs + index * HEAD_SIZE + dim, exists, 0.0))
    sink = None if sinks is None else tl.load(sinks + head)
    store_merge(merge, sink, out, lse, token, head, dim, KV_HEADS * GROUP, real)


_launch = Relauncher(prefill_combine_kernel)
