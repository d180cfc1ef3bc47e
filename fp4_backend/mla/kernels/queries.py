"""A latent decode's first kernel: it smooths and rotates the queries, and brings each row into FP16's range."""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.quantize import MIN_ROW_FACTOR, largest_size
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows, as_rows, row_pointers
from fp4_backend.mla.kernels.layout import LATENT_SIZE, ROPE_SIZE, ROW_SIZE, rotate_quickly
from fp4_backend.mla.kernels.workspace import LatentStep, Workspace, latents_in_operand_order, rope_in_operand_order

_QUERY_SIZE = tl.constexpr(256.0)  # rotating makes a row's largest value at most eight times this


def prepare(step: LatentStep, latent_query: torch.Tensor, rope_query: torch.Tensor, scale: float) -> None:
    """`scale` makes base-2 scores."""
    cache, batch, plan, workspace, gpu = step
    rows = 2 if gpu.is_gpu else triton.next_power_of_2(plan.shape.heads)  # the interpreter's time goes by programs
    _launch(
        (batch.num_tokens, -(-plan.shape.heads // rows)),
        cache.device,
        as_rows(latent_query),
        as_rows(rope_query),
        cache.smoothing,
        scale,
        workspace,
        HEADS=plan.shape.heads,
        ROWS=rows,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=1,
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit
def latent_queries_kernel(
    latent_query: Rows,
    rope_query: Rows,
    smoothing: tl.tensor | None,
    scale: tl.tensor,
    workspace: Workspace,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The grid is (token, set of heads)."""
    follow_previous_kernel(DEPENDENT_LAUNCH)
    token, head = tl.program_id(0), (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    row, real, dim = token.to(tl.int64) * HEADS + head, head < HEADS, tl.arange(0, LATENT_SIZE)[None, :]
    latents = tl.load(row_pointers(latent_query, token, head, LATENT_SIZE), real, 0.0).to(tl.float32)
    rope = tl.load(row_pointers(rope_query, token, head, ROPE_SIZE), real, 0.0).to(tl.float32)
    if smoothing is not None:
        latents *= tl.load(smoothing + dim)
    units = tl.maximum(tl.maximum(largest_size(latents), largest_size(rope)), MIN_ROW_FACTOR) * (1 / _QUERY_SIZE)
    latents, rope = rotate_quickly(latents * (1 / units)), rotate_quickly(rope * (1 / units))

    targets = workspace.queries + row * ROW_SIZE
    tl.store(targets + dim, latents_in_operand_order(latents.to(tl.float16)), real)
    tl.store(targets + LATENT_SIZE + tl.arange(0, ROPE_SIZE)[None, :], rope_in_operand_order(rope.to(tl.float16)), real)
    tl.store(workspace.query_factors + row, units * scale, real)


_launch = Relauncher(latent_queries_kernel)
