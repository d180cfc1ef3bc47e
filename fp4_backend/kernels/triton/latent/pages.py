"""A latent decode's pass over the pages, for any GPU and the interpreter."""

from typing import Any

import triton
import triton.language as tl

from fp4_backend.kernels.triton.dependent_launch import follow_previous_kernel
from fp4_backend.kernels.triton.latent import attend, layout
from fp4_backend.kernels.triton.latent.attend import Queries
from fp4_backend.kernels.triton.latent.layout import LATENT_SIZE, ROPE_SIZE, ROW_SIZE, LatentArgs, latent_args
from fp4_backend.kernels.triton.latent.plan import Work, next_task, open_share
from fp4_backend.kernels.triton.latent.workspace import LatentStep, Workspace, latents_by_dim, rope_by_dim, rows_of
from fp4_backend.kernels.triton.launch import Relauncher
from fp4_backend.kernels.triton.layout import PAGE
from fp4_backend.metadata.latent_plan import LatentShares


def attend_to_pages(step: LatentStep) -> None:
    launch_workers(_launch, step, DEPENDENT_LAUNCH=step.device.has_dependent_launch, num_stages=1)


def launch_workers(launch: Relauncher, step: LatentStep, **own_settings: Any) -> None:
    """The Hopper kernel takes the same arguments."""
    cache, batch, plan, workspace, device = step
    shape = plan.shape
    launch(
        (shape.row_sets, shape.workers),
        cache.device,
        latent_args(cache),
        plan.shares,
        batch.query_offsets,
        batch.kv_lens,
        batch.page_table,
        batch.page_table.stride(0),
        batch.num_tokens,
        workspace,
        HEADS=shape.heads,
        ROWS=shape.settings.rows,
        PASS_QUERIES=shape.pass_queries,
        STEP_TOKENS=shape.settings.step_tokens,
        RING_DEPTH=shape.ring_depth,
        num_warps=shape.settings.warps,
        maxnreg=shape.settings.registers,
        launch_pdl=device.has_dependent_launch,
        **own_settings,
    )


@triton.jit(
    do_not_specialize=["table_stride", "num_tokens"],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens", "page_table"],
)
def portable_latent_kernel(
    cache: LatentArgs,
    shares: LatentShares,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    num_tokens: tl.tensor,
    workspace: Workspace,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    PASS_QUERIES: tl.constexpr,
    STEP_TOKENS: tl.constexpr,
    RING_DEPTH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    follow_previous_kernel(DEPENDENT_LAUNCH)
    cursor = open_share(shares, tl.program_id(1))
    while cursor.left > 0:
        task, cursor = next_task(Work(query_offsets, kv_lens, PASS_QUERIES, STEP_TOKENS, RING_DEPTH), cursor)
        if task.start < task.stop:
            rows, row = rows_of(task, num_tokens, HEADS, ROWS), tl.arange(0, ROWS)
            queries = _load_queries(workspace, rows.first + row, row < rows.number)
            state = attend.start(ROWS)
            for step in range(task.start, task.stop):
                page = tl.load(page_table + task.request.to(tl.int64) * table_stride + step * STEP_TOKENS // PAGE)
                position = step * STEP_TOKENS + tl.arange(0, STEP_TOKENS)
                seen, pages = position < task.old_tokens, tl.full((STEP_TOKENS, 1), page, tl.int32)
                tile = layout.load_tile(cache, pages, (position % PAGE)[:, None], seen[:, None], RING_DEPTH=0)
                state = attend.add_tile(state, queries, tile, seen)
            attend.store_partial(state, workspace, rows.first_partial + row, row < rows.number)


@triton.jit
def _load_queries(workspace: Workspace, row: tl.tensor, real: tl.tensor) -> Queries:
    starts = workspace.queries + row[:, None] * ROW_SIZE
    latents = tl.load(starts + tl.arange(0, LATENT_SIZE)[None, :], real[:, None], 0.0)
    rope = tl.load(starts + LATENT_SIZE + tl.arange(0, ROPE_SIZE)[None, :], real[:, None], 0.0)
    return Queries(latents_by_dim(latents), rope_by_dim(rope), tl.load(workspace.query_factors + row, real, 0.0))


_launch = Relauncher(portable_latent_kernel)
