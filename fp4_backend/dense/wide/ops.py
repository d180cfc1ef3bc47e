"""One layer's wide attention in three launches: the queries and their own chunk, the pages, and the merge."""

from typing import Any

import torch

from fp4_backend.cache.formats import padded_size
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

# Programs on each multiprocessor, all resident at once. They loop over what the plan has listed.
_QUERY_PROGRAMS, _MERGE_PROGRAMS = 2, 4
_ROTATED_ROWS = 16  # of a program that has no chunk's keys to share among them

_launch_queries, _launch_merge = Relauncher(wide_queries_kernel), Relauncher(wide_merge_kernel)
_launch_direct, _launch_staged = Relauncher(wide_kernel), Relauncher(staged_wide_kernel)
_launch_portable = Relauncher(portable_wide_kernel)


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
    query, chunk, cache, batch, scoring, out, lse, gpu, _ = params
    shape, tasks, settings, device = plan.shape, plan.tasks, plan.shape.settings, query.device
    tuned, is_hopper, dependent = settings.worker != "portable", gpu.capability == HOPPER, gpu.has_dependent_launch
    scratch, mask = allocate_scratch(shape, query, cache.value_size), (scoring.window, int(params.exact_chunks))
    work = Work(batch.query_offsets, batch.kv_lens, *mask, plan.unread, shape.queries, shape.row_sets * settings.rows)
    common: dict[str, Any] = {"KV_HEADS": cache.kv_heads, "GROUP": shape.group}
    common |= {"DEPENDENT_LAUNCH": dependent, "num_warps": 4, "launch_pdl": dependent}

    _launch_queries(
        (_QUERY_PROGRAMS * gpu.multiprocessors,),
        device,
        as_rows(query),
        *(map(as_rows, chunk) if chunk else (None, None)),
        cache.smoothing,
        tasks,
        work,
        scoring.args,
        as_rows(out),
        scratch,
        HEAD_SIZE=cache.head_size,
        VALUE_SIZE=cache.value_size,
        ROWS_AT_ONCE=min(settings.rows, 8192 // padded_size(cache.head_size), 64) if chunk else _ROTATED_ROWS,
        IN_OPERAND_ORDER=tuned,
        num_stages=2 if is_hopper else 1,
        **common,
    )

    over_pages = cache_args(cache), table_args(batch, head_tables), tasks, work, scoring.args, scratch
    worker = common | {"ROWS": settings.rows, "RING_DEPTH": cache.ring.depth}
    if settings.worker == "staged":
        del worker["DEPENDENT_LAUNCH"]  # Hopper always has it
        _launch_staged((settings.workers,), device, *over_pages, **worker, maxnreg=settings.registers)
    elif tuned:
        own = {"STAGES": settings.stages, "WGMMA": is_hopper, "maxnreg": settings.registers}
        _launch_direct((settings.workers,), device, *over_pages, **worker, **own)
    else:
        selection = selected_tiles, None if selected_tiles is None else selected_tiles.shape[2]
        _launch_portable((settings.workers,), device, *over_pages, *selection, **worker)

    ends, grid = (shape.few_splits, span.requests.stop, span.tokens.stop), (_MERGE_PROGRAMS * gpu.multiprocessors,)
    results = scoring.sinks, as_rows(out), lse
    _launch_merge(grid, device, tasks, work, scratch, *ends, *results, VALUE_SIZE=cache.value_size, **common)


def allocate_scratch(shape: DecodeShape, query: torch.Tensor, value_size: int) -> Scratch:
    def empty(*size: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return query.new_empty(size, dtype=dtype)

    block_rows, head_size = shape.kv_heads * shape.row_sets * shape.settings.rows, query.shape[2]
    rows, partial_rows = shape.requests * block_rows, shape.max_splits * block_rows
    partials = Partials(empty(partial_rows, value_size, dtype=torch.bfloat16), empty(partial_rows))
    queries = empty(rows, head_size, dtype=torch.float16)
    return Scratch(queries, empty(rows), empty(rows), partials, empty(1, dtype=torch.int32))
