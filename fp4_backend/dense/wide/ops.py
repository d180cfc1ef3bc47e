"""One layer's wide attention in three launches: the queries and their own chunk, the pages, and the merge."""

from typing import Any

import torch

from fp4_backend.cache.kernels.layout import cache_args, table_args
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import Span
from fp4_backend.common.device import HOPPER
from fp4_backend.common.kernels.combine import Partials
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import as_rows
from fp4_backend.dense.decode.plan import DecodePlan, DecodeShape
from fp4_backend.dense.wide.merge import wide_merge_kernel
from fp4_backend.dense.wide.portable import portable_wide_kernel
from fp4_backend.dense.wide.queries import wide_queries_kernel
from fp4_backend.dense.wide.tasks import Scratch, Work
from fp4_backend.dense.wide.tuned.direct import wide_kernel
from fp4_backend.dense.wide.tuned.staged import staged_wide_kernel

_PROGRAMS_PER_MULTIPROCESSOR = 4  # of the first launch and the last, which loop over what the plan has listed
_PREPARED_VALUES = 8192  # by a program at once

_launch_queries, _launch_merge = Relauncher(wide_queries_kernel), Relauncher(wide_merge_kernel)
_launch_tuned, _launch_portable = Relauncher(wide_kernel), Relauncher(portable_wide_kernel)
_launch_staged = Relauncher(staged_wide_kernel)


def wide_attention(
    params: AttentionParams,
    plan: DecodePlan,
    span: Span,
    head_tables: torch.Tensor | None = None,
    selected_tiles: torch.Tensor | None = None,
) -> None:
    """For the requests of `span` that the plan lists. Rows after the span's last request are cleared.

    `head_tables`, as [request, KV head, page], replaces the batch's page table. The portable kernel can also take
    `selected_tiles`; otherwise every residual plane is read.
    """
    query, chunk, cache, batch, scoring, out, lse, gpu, kernels = params
    (shape, tasks), tuned = (plan.shape, plan.tasks), kernels.decode == "gluon"
    settings, device, dependent = shape.settings, query.device, gpu.has_dependent_launch
    scratch, table = allocate_scratch(shape, query), table_args(batch, head_tables)
    lengths = batch.query_offsets, batch.kv_lens, scoring.window, int(params.exact_chunks)
    work = Work(*lengths, shape.queries, shape.row_sets)
    layer = {"KV_HEADS": cache.kv_heads, "GROUP": shape.group, "HEAD_SIZE": cache.head_size, "ROWS": settings.rows}
    launch: dict[str, Any] = {"DEPENDENT_LAUNCH": dependent, "num_warps": 4, "launch_pdl": dependent}
    grid = (gpu.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR,)

    given = as_rows(query), *(map(as_rows, chunk) if chunk else (None, None)), cache.smoothing
    prepared = {"ROWS_AT_ONCE": min(settings.rows, 64, _PREPARED_VALUES // cache.head_size), "IN_OPERAND_ORDER": tuned}
    arguments = tasks, work, scoring.args, as_rows(out), scratch
    _launch_queries((2 * gpu.multiprocessors,), device, *given, *arguments, **layer, **prepared, **launch, num_stages=2)

    over_pages = (settings.workers,), device, cache_args(cache), table, tasks, work, scoring.args, scratch
    if settings.producers:
        own = {"PRODUCERS": settings.producers, "maxnreg": settings.registers, "num_warps": 4, "launch_pdl": True}
        _launch_staged(*over_pages, **layer, RING_DEPTH=cache.ring.depth, **own)
    elif tuned:
        own = {"STAGES": settings.stages, "WGMMA": gpu.capability == HOPPER, "maxnreg": settings.registers}
        _launch_tuned(*over_pages, **layer, RING_DEPTH=cache.ring.depth, **own, **launch)
    else:
        selection = selected_tiles, None if selected_tiles is None else selected_tiles.shape[2]
        _launch_portable(*over_pages, *selection, **layer, RING_DEPTH=cache.ring.depth, **launch)

    ends = shape.few_splits, span.requests.stop, span.tokens.stop
    _launch_merge(grid, device, tasks, work, scratch, *ends, scoring.sinks, as_rows(out), lse, **layer, **launch)


def allocate_scratch(shape: DecodeShape, query: torch.Tensor) -> Scratch:
    rows, head_size = shape.kv_heads * shape.row_sets * shape.settings.rows, query.shape[2]
    prepared, partial = shape.requests * rows, shape.max_splits * rows
    return Scratch(
        query.new_empty(prepared, head_size, dtype=torch.float16),
        query.new_empty(prepared, dtype=torch.float32),
        query.new_empty(prepared, dtype=torch.float32),
        Partials(
            query.new_empty(partial, head_size, dtype=torch.bfloat16), query.new_empty(partial, dtype=torch.float32)
        ),
        query.new_empty(1, dtype=torch.int32),
    )
