"""Making a step's prefill plan on the GPU, in two launches, so that the host's time does not grow with the tasks."""

import torch

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.device import upload
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.dense.prefill.assignment import assign_prefill_kernel
from fp4_backend.dense.prefill.plan import CutTask, Layout, PrefillPlan, PrefillShape, Split, pages_in
from fp4_backend.dense.prefill.queue import PART, queue_prefill_kernel
from fp4_backend.dense.prefill.scratch import scratch_size

_TASKS_PER_WRITER, _MAX_WRITERS = 1024, 64  # all the writers of a round should run at once
_MAX_SORTERS = 4096

_launch_queue, _launch_assign = Relauncher(queue_prefill_kernel), Relauncher(assign_prefill_kernel)


def make_plan(shape: PrefillShape, layout: Layout, device: torch.device, balance: bool) -> PrefillPlan:
    settings, rounds = shape.settings, layout.rounds
    workers = settings.workers if balance else layout.tasks
    max_cuts = workers if balance and layout.may_cut else 0
    max_splits, lanes = layout.tasks + rounds * max_cuts, 1 << max(settings.workers - 1, 31).bit_length()
    # The grids suit a round of the mean size. Programs loop over a larger one.
    sorters = min(layout.tasks // (rounds * PART.value) + 1, _MAX_SORTERS)
    writers = min(layout.tasks // (rounds * _TASKS_PER_WRITER) + 1, _MAX_WRITERS)
    table = upload(layout.table, device)
    splits = torch.empty(max_splits, len(Split._fields), dtype=torch.int32, device=device)
    offsets = splits.new_empty(rounds, workers + 1)
    scratch = splits.new_empty(scratch_size(max_splits, rounds, writers, lanes))
    cut_tasks = splits.new_empty(rounds, max_cuts, len(CutTask._fields)) if max_cuts else None
    _launch_queue(
        (rounds, sorters),
        device,
        table,
        splits,
        offsets,
        scratch,
        shape.span.requests.start,
        len(shape.span.requests),
        shape.kv_heads,
        shape.group,
        layout.round_pages,
        shape.window,
        int(shape.exact_chunks),
        int(shape.causal),
        settings.rows,
        settings.tile_tokens,
        pages_in(settings.head_group_bytes, shape.head_size) * PAGE_TOKENS * 16 // settings.bits,
        max_cuts,
        max_splits,
        int(balance),
        num_warps=8,
    )
    if balance:
        outputs = splits, offsets, cut_tasks if max_cuts else scratch
        sizes = workers, max_cuts, max_splits
        _launch_assign((rounds, writers), device, *outputs, scratch, *sizes, LANES=lanes, num_warps=lanes // 32)
    return PrefillPlan(shape, layout, table, splits, offsets, cut_tasks)
