"""What the three kernels of a latent decode hand to each other. A row is one head of one query."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.device import DeviceInfo
from fp4_backend.mla import formats
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.kernels.layout import ROPE_SIZE
from fp4_backend.mla.kernels.plan import Task
from fp4_backend.mla.plan import LatentPlan, LatentShape


class Workspace(NamedTuple):
    """Partial results lie in two runs: one for each row, and one for each worker that may start within a pass."""

    queries: torch.Tensor  # FP16 [row, latent then RoPE dims], rotated and in operand order
    query_factors: torch.Tensor  # FP32 [row], which make the products base-2 scores
    outputs: torch.Tensor  # BF16 [partial, dim], rotated and normalised
    log_sums: torch.Tensor  # FP32 [partial], base 2

    @classmethod
    def allocate(cls, tokens: int, shape: LatentShape, device: torch.device) -> "Workspace":
        rows = tokens * shape.heads
        partials = rows + shape.workers * shape.pass_queries * shape.heads
        return cls(
            torch.empty(rows, shape.latent_size + formats.ROPE_SIZE, dtype=torch.float16, device=device),
            torch.empty(rows, dtype=torch.float32, device=device),
            torch.empty(partials, shape.latent_size, dtype=torch.bfloat16, device=device),
            torch.empty(partials, dtype=torch.float32, device=device),
        )


class LatentStep(NamedTuple):
    cache: LatentCache
    batch: PagedBatch
    plan: LatentPlan
    workspace: Workspace
    gpu: DeviceInfo


class TaskRows(NamedTuple):
    first: tl.tensor
    number: tl.tensor
    first_partial: tl.tensor


@triton.jit
def rows_of(task: Task, num_tokens: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr) -> TaskRows:
    """On a grid of (row set, worker)."""
    PASS_ROWS: tl.constexpr = HEADS if HEADS > ROWS else ROWS // HEADS * HEADS
    in_pass = tl.program_id(0) * ROWS
    first = task.first_token.to(tl.int64) * HEADS + in_pass
    own = num_tokens.to(tl.int64) * HEADS + (tl.program_id(1) * PASS_ROWS + in_pass)
    partial = tl.where(task.start == 0, first, own)
    return TaskRows(first, tl.minimum(task.queries * HEADS - in_pass, ROWS), partial)


@triton.jit
def latents_in_operand_order(rows: tl.tensor) -> tl.tensor:
    """The order in which the Hopper kernel unpacks a key's dims."""
    # [row, group / 8, group % 8, dim / 8 % 2, dim / 4 % 2, dim % 4]
    return rows.reshape(rows.shape[0], rows.shape[1] // 128, 8, 2, 2, 4).permute(0, 1, 3, 5, 4, 2).reshape(rows.shape)


@triton.jit
def latents_by_dim(rows: tl.tensor) -> tl.tensor:
    return rows.reshape(rows.shape[0], rows.shape[1] // 128, 2, 4, 2, 8).permute(0, 1, 5, 2, 4, 3).reshape(rows.shape)


@triton.jit
def rope_in_operand_order(rows: tl.tensor) -> tl.tensor:
    """Even dims, then odd ones."""
    return rows.reshape(rows.shape[0], ROPE_SIZE // 2, 2).permute(0, 2, 1).reshape(rows.shape[0], ROPE_SIZE)


@triton.jit
def rope_by_dim(rows: tl.tensor) -> tl.tensor:
    return rows.reshape(rows.shape[0], 2, ROPE_SIZE // 2).permute(0, 2, 1).reshape(rows.shape[0], ROPE_SIZE)
