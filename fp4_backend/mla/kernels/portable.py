"""A latent decode's pass over the pages, for any GPU and the interpreter."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.softmax import MINUS_INFINITY, WEIGHT_HEADROOM
from fp4_backend.mla.kernels import layout
from fp4_backend.mla.kernels.layout import ROPE_SIZE, LatentArgs, Tile, latent_args
from fp4_backend.mla.kernels.plan import Work, next_task, open_share
from fp4_backend.mla.kernels.workspace import LatentStep, Workspace, latents_by_dim, rope_by_dim, rows_of
from fp4_backend.mla.plan import LatentShares


class Queries(NamedTuple):
    latents: tl.tensor
    rope: tl.tensor
    factors: tl.tensor
    positions: tl.tensor


def attend_to_pages(step: LatentStep) -> None:
    launch_workers(_launch, step, DEPENDENT_LAUNCH=step.gpu.has_dependent_launch, num_stages=1)


def launch_workers(launch: Relauncher, step: LatentStep, *own_arguments: Any, **own_settings: Any) -> None:
    """The Hopper kernel takes the same arguments, after its own."""
    cache, batch, plan, workspace, gpu = step
    shape = plan.shape
    launch(
        (shape.row_sets, shape.workers),
        cache.device,
        *own_arguments,
        latent_args(cache),
        plan.shares,
        batch.query_offsets,
        batch.kv_lens,
        batch.page_table,
        batch.page_table.stride(0),
        batch.num_tokens,
        plan.unread,
        workspace,
        HEADS=shape.heads,
        ROWS=shape.settings.rows,
        PASS_QUERIES=shape.pass_queries,
        STEP_TOKENS=shape.settings.step_tokens,
        RING_DEPTH=cache.ring.depth,
        num_warps=shape.settings.warps,
        maxnreg=shape.settings.registers,
        launch_pdl=gpu.has_dependent_launch,
        **own_settings,
    )


@triton.jit(
    do_not_specialize=["table_stride", "num_tokens", "unread"],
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
    unread: tl.tensor,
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
        task, cursor = next_task(Work(query_offsets, kv_lens, PASS_QUERIES, STEP_TOKENS, unread), cursor)
        if task.start < task.stop:
            rows, row = rows_of(task, num_tokens, HEADS, ROWS), tl.arange(0, ROWS)
            own = task.first_position + tl.minimum(row, rows.number - 1) // HEADS
            queries = load_queries(workspace, rows.first + row, row < rows.number, own, cache.size)
            state = softmax.start(ROWS, cache.size)
            for step in range(task.start, task.stop):
                page = tl.load(page_table + task.request.to(tl.int64) * table_stride + step * STEP_TOKENS // PAGE)
                position = step * STEP_TOKENS + tl.arange(0, STEP_TOKENS)
                tile = _load_step(cache, page, position[:, None], task.kv_len, RING_DEPTH)
                state = add_tile(state, queries, tile, position, task.kv_len)
            store_partial(state, workspace, rows.first_partial + row, row < rows.number)


@triton.jit
def load_queries(
    workspace: Workspace, row: tl.tensor, real: tl.tensor, positions: tl.tensor, SIZE: tl.constexpr
) -> Queries:
    starts = workspace.queries + row[:, None] * (SIZE + ROPE_SIZE)
    latents = tl.load(starts + tl.arange(0, SIZE)[None, :], real[:, None], 0.0)
    rope = tl.load(starts + SIZE + tl.arange(0, ROPE_SIZE)[None, :], real[:, None], 0.0)
    factors = tl.load(workspace.query_factors + row, real, 0.0)
    return Queries(latents_by_dim(latents), rope_by_dim(rope), factors, positions)


@triton.jit
def _load_step(
    cache: LatentArgs, page: tl.tensor, position: tl.tensor, kv_len: tl.tensor, RING_DEPTH: tl.constexpr
) -> Tile:
    token, written = position % PAGE, position < kv_len
    tile = layout.load_tile(cache, page, token, written)
    latents, recent = tile.latents, written & (position >= kv_len - RING_DEPTH)
    if tl.max(position) >= kv_len - RING_DEPTH:
        row, held = layout.find_residuals(cache, page, token, recent, RING_DEPTH)
        ring = layout.ring_block(cache, cache.residuals, row, RING_DEPTH)
        latents += layout.load_plane(cache, ring, token % RING_DEPTH, held, RING_DEPTH)
    return Tile(latents, tile.rope, tile.factors)


@triton.jit
def add_tile(state: tl.tuple, queries: Queries, tile: Tile, position: tl.tensor, kv_len: tl.tensor) -> tl.tuple:
    """The latents are keys and values at once."""
    output, old_max, totals = state
    logs, inverses = softmax.log_and_inverse(tl.where(position < kv_len, tile.factors, 1.0))
    products = tl.dot(queries.rope, tile.rope.T, tl.dot(queries.latents, tile.latents.T))
    scores = products * tile.factors[None, :] * queries.factors[:, None] + logs[None, :]
    scores = tl.where(position[None, :] <= queries.positions[:, None], scores, MINUS_INFINITY)
    row_max = tl.maximum(old_max, tl.max(scores, 1) - WEIGHT_HEADROOM)
    decay, weights = tl.exp2(old_max - row_max), tl.exp2(scores - row_max[:, None])
    output = tl.dot(weights.to(tl.float16), tile.latents, output * decay[:, None])
    return output, row_max, totals * decay + tl.sum(weights * inverses[None, :], 1)


@triton.jit
def store_partial(state: tl.tuple, workspace: Workspace, partial: tl.tensor, real: tl.tensor) -> None:
    output, row_max, totals = state
    SIZE: tl.constexpr = output.shape[1]
    inverses, log_sums = softmax.normalize(totals, row_max)
    targets = workspace.outputs + partial[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
    tl.store(targets, output * inverses[:, None], real[:, None])
    tl.store(workspace.log_sums + partial, log_sums, real)


_launch = Relauncher(portable_latent_kernel)
