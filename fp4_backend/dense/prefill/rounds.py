"""Running a prefill plan: in each round, unpack the prefixes, attend, and merge the tasks that were cut."""

from functools import cache

import torch

from fp4_backend.cache.ops import widen_heads
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels.combine import Partials, Results, allocate_partials
from fp4_backend.common.kernels.rows import as_rows
from fp4_backend.dense.prefill import portable
from fp4_backend.dense.prefill.distant.packing.kernel import allocate_scales, pack_segments
from fp4_backend.dense.prefill.distant.tiles import EightBitArgs
from fp4_backend.dense.prefill.narrow import narrow_outputs
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.dense.prefill.results import merge_cut_tasks
from fp4_backend.dense.prefill.workspace import allocate_workspace, unpack_prefixes


def prefill_attention(params: AttentionParams, plan: PrefillPlan) -> None:
    """The kernels take keys and values of one size, so for others they work on padded copies, in place."""
    if params.cache.value_size == params.cache.head_size:
        _run_rounds(params, plan)
        return
    key, value = params.chunk or (None, None)
    query = params.query[: params.batch.num_tokens]
    query, key, value = widen_heads(query, key, value, params.cache.value_size, params.kernels)
    chunk = None if key is None or value is None else (key, value)
    _run_rounds(params._replace(query=query, chunk=chunk, out=query), plan)
    narrow_outputs(query, params.out, params.batch, plan)


def _run_rounds(params: AttentionParams, plan: PrefillPlan) -> None:
    query, chunk, cache, batch, scoring, out, lse, gpu, _ = params
    shape, attend = plan.shape, portable.attend
    is_plain = not scoring.soft_cap and scoring.slopes is None and cache.value_size == cache.head_size
    if shape.settings.bits == 8 and not is_plain:
        raise ValueError("a prefill in 8 bits takes no soft_cap, alibi_slopes or smaller values; plan it with bits=16")
    if shape.settings.tuned:
        from fp4_backend.dense.prefill.hopper.kernel import attend

    # Kernels take both, even where they touch neither.
    pages = plan.layout.workspace_pages
    workspace = chunk[0] if chunk and not pages else allocate_workspace(pages, query)
    results = Results(as_rows(out), lse, partials_for(plan, query))
    least_keys = shape.settings.eight_bit_keys
    eight_bit = None if least_keys is None else EightBitArgs(allocate_scales(pages, query), least_keys)
    for number in range(plan.layout.rounds):
        if pages and eight_bit is not None:
            pack_segments(workspace, eight_bit, params, plan, number)
        elif pages:
            unpack_prefixes(workspace, cache, batch, plan, number, gpu)
        attend(query, chunk, workspace, eight_bit, batch, plan, plan.offsets[number], scoring, results)
        if plan.cut_tasks is not None:
            cut_tasks = plan.cut_tasks[number, : plan.layout.tasks]
            merge_cut_tasks(results, scoring.sinks, cut_tasks, batch.query_offsets, shape, gpu)


def partials_for(plan: PrefillPlan, query: torch.Tensor) -> Partials:
    if plan.cut_tasks is None:
        return _no_partials(query.device)
    return allocate_partials((2 * plan.workers, plan.shape.settings.rows), query)


@cache
def _no_partials(device: torch.device) -> Partials:
    nothing = torch.empty(0, dtype=torch.float32, device=device)
    return Partials(nothing, nothing)
