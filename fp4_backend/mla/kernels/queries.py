"""A latent decode's first kernel: it smooths and rotates the queries, and brings each row into FP16's range."""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.quantize import MIN_ROW_FACTOR, largest_size
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows, as_rows, row_pointers
from fp4_backend.mla.kernels.layout import ROPE_SIZE, rotate_quickly
from fp4_backend.mla.kernels.workspace import LatentStep, Workspace, latents_in_operand_order, rope_in_operand_order

_ROW_TARGET = tl.constexpr(256.0)  # rotating makes a row's largest value at most eight times this


def prepare(
    step: LatentStep, latent_query: torch.Tensor, rope_query: torch.Tensor, scale: float, lse: torch.Tensor | None
) -> None:
    """`scale` makes base-2 scores. `lse` gets the mean's part of them, which is the same for every key."""
    cache, batch, plan, workspace, gpu = step
    rows = 2 if gpu.is_gpu else triton.next_power_of_2(plan.shape.heads)  # the interpreter's time goes by programs
    _launch(
        (batch.num_tokens, -(-plan.shape.heads // rows)),
        cache.device,
        as_rows(latent_query),
        as_rows(rope_query),
        cache.smoothing,
        None if lse is None else cache.mean,
        scale,
        workspace,
        lse,
        SIZE=cache.format.size,
        HEADS=plan.shape.heads,
        ROWS=rows,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=1,
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit(do_not_specialize_on_alignment=["lse"])
def latent_queries_kernel(
    latent_query: Rows,
    rope_query: Rows,
    smoothing: tl.tensor | None,
    mean: tl.tensor | None,
    scale: tl.tensor,
    workspace: Workspace,
    lse: tl.tensor | None,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The grid is (token, set of heads)."""
    follow_previous_kernel(DEPENDENT_LAUNCH)
    token, head = tl.program_id(0), (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    row, real, dim = token.to(tl.int64) * HEADS + head, head < HEADS, tl.arange(0, SIZE)[None, :]
    latents = tl.load(row_pointers(latent_query, token, head, SIZE), real, 0.0).to(tl.float32)
    rope = tl.load(row_pointers(rope_query, token, head, ROPE_SIZE), real, 0.0).to(tl.float32)
    if lse is not None:
        tl.store(
            lse + row, 0.0 if mean is None else tl.sum(latents * tl.load(mean + dim), 1, keep_dims=True) * scale, real
        )
    if smoothing is not None:
        latents *= tl.load(smoothing + dim)
    latents, rope, units = _rotate_into_range(latents, rope)

    targets = workspace.queries + row * (SIZE + ROPE_SIZE)
    tl.store(targets + dim, latents_in_operand_order(latents.to(tl.float16)), real)
    tl.store(targets + SIZE + tl.arange(0, ROPE_SIZE)[None, :], rope_in_operand_order(rope.to(tl.float16)), real)
    tl.store(workspace.query_factors + row, units * scale, real)


@triton.jit
def _rotate_into_range(latents: tl.tensor, rope: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Rotated rows that FP16 can hold, and the [row, 1] units that they are in."""
    units = tl.maximum(tl.maximum(largest_size(latents), largest_size(rope)), MIN_ROW_FACTOR) * (1 / _ROW_TARGET)
    return rotate_quickly(latents * (1 / units)), rotate_quickly(rope * (1 / units)), units


_launch = Relauncher(latent_queries_kernel)
