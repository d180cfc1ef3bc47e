"""A latent decode's last kernel: it merges each row's partial results, and undoes what the append did to latents."""

import torch
import triton
import triton.language as tl

from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import add_split
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows, as_rows, row_starts
from fp4_backend.common.kernels.softmax import LOG2_E, MINUS_INFINITY, NO_SCORE_YET, SoftmaxState
from fp4_backend.mla.kernels.layout import ROTATED_BLOCK, rotate_quickly
from fp4_backend.mla.kernels.plan import TOKEN_FIELDS
from fp4_backend.mla.kernels.workspace import LatentStep, Workspace
from fp4_backend.mla.plan import LatentShares

_FEW_SPLITS = 12  # of a token, on average
_IN_FLIGHT = tl.constexpr(4)  # splits that a lane loads at once


def combine(step: LatentStep, out: torch.Tensor, lse: torch.Tensor | None) -> None:
    cache, batch, plan, workspace, gpu = step
    shape, size = plan.shape, cache.format.size
    if not gpu.is_gpu:  # the interpreter's time goes by programs
        heads, lanes, dims = triton.next_power_of_2(shape.heads), 1, size
    elif shape.workers > _FEW_SPLITS * batch.num_requests:
        heads, lanes, dims = 1, 16, ROTATED_BLOCK.value
    else:
        heads, lanes, dims = 2, 1, size
    _launch(
        (batch.num_tokens, -(-shape.heads // heads), size // dims),
        out.device,
        workspace,
        plan.shares,
        batch.query_offsets,
        cache.smoothing,
        cache.mean,
        as_rows(out),
        lse,
        SIZE=size,
        HEADS=shape.heads,
        PASS_QUERIES=shape.pass_queries,
        OWN_HEADS=heads,
        LANES=lanes,
        DIMS=dims,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=4,
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit(do_not_specialize_on_alignment=["query_offsets", "lse"])
def latent_combine_kernel(
    workspace: Workspace,
    shares: LatentShares,
    query_offsets: tl.tensor,
    smoothing: tl.tensor | None,
    mean: tl.tensor | None,
    out: Rows,
    lse: tl.tensor | None,
    SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    PASS_QUERIES: tl.constexpr,
    OWN_HEADS: tl.constexpr,
    LANES: tl.constexpr,
    DIMS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The grid is (token, set of heads, run of dims). LANES rows share each head's splits. Padding gets zeros."""
    ROWS: tl.constexpr = OWN_HEADS * LANES
    token, num_rows = tl.program_id(0), tl.num_programs(0).to(tl.int64) * HEADS
    row, dim = tl.arange(0, ROWS)[:, None], tl.program_id(2) * DIMS + tl.arange(0, DIMS)[None, :]
    head = tl.program_id(1) * OWN_HEADS + row // LANES
    real, fields = token < tl.load(shares.num_tokens), shares.tokens + token * TOKEN_FIELDS
    request, first_worker = tl.load(fields, real, 0), tl.load(fields + 1, real, 0)
    num_splits = tl.load(fields + 2, real, 0)
    in_pass = (token - tl.load(query_offsets + request)) % PASS_QUERIES * HEADS + head
    follow_previous_kernel(DEPENDENT_LAUNCH)

    row_max, totals = tl.full((ROWS, 1), NO_SCORE_YET, tl.float32), tl.zeros((ROWS, 1), tl.float32)
    state = SoftmaxState(tl.zeros((ROWS, DIMS), tl.float32), totals, row_max)
    for first in range(0, num_splits, _IN_FLIGHT * LANES):
        for load in tl.static_range(_IN_FLIGHT):
            split = first + load * LANES + row % LANES
            of_worker = num_rows + (first_worker + split) * (PASS_QUERIES * HEADS) + in_pass
            partial = tl.where(split == 0, token.to(tl.int64) * HEADS + head, of_worker)
            written = (split < num_splits) & (head < HEADS)
            log_sums = tl.load(workspace.log_sums + partial, written, MINUS_INFINITY)
            outputs = tl.load(workspace.outputs + partial * SIZE + dim, written, 0.0).to(tl.float32)
            state = add_split(state, log_sums, outputs)
    output, totals, row_max = state
    if LANES > 1:
        decay = tl.exp2(row_max - tl.max(row_max))
        output, totals = tl.sum(output * decay, 0, keep_dims=True), tl.sum(totals * decay, 0, keep_dims=True)
        row_max = tl.max(row_max, 0, keep_dims=True)
    output = rotate_quickly(output / tl.where(totals == 0, 1.0, totals))
    head = tl.program_id(1) * OWN_HEADS + tl.arange(0, OWN_HEADS)[:, None]
    if smoothing is not None:
        output *= tl.load(smoothing + dim)
    if mean is not None:
        output += tl.where(totals == 0, 0.0, tl.load(mean + dim))
    tl.store(row_starts(out, token, head) + dim, output, head < HEADS)
    if lse is not None:  # it holds the mean's part of the scores
        targets, own = lse + token.to(tl.int64) * HEADS + head, (head < HEADS) & (tl.program_id(2) == 0)
        tl.store(targets, (tl.load(targets, own) + softmax.normalize(totals, row_max)[1]) / LOG2_E, own)


_launch = Relauncher(latent_combine_kernel)
