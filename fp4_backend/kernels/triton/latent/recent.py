"""A latent decode's first kernel: it prepares the queries, and attends to the tokens that the ring can hold.

A request's own queries are among those, so the kernel over the pages needs neither the ring nor a causal mask.
"""

import torch
import triton
import triton.language as tl

from fp4_backend.kernels.triton.dependent_launch import follow_previous_kernel
from fp4_backend.kernels.triton.latent import attend, layout
from fp4_backend.kernels.triton.latent.attend import Queries
from fp4_backend.kernels.triton.latent.layout import (
    LATENT_SIZE,
    ROPE_SIZE,
    ROTATED_BLOCK,
    ROW_SIZE,
    LatentArgs,
    latent_args,
)
from fp4_backend.kernels.triton.latent.plan import TOKEN_FIELDS
from fp4_backend.kernels.triton.latent.workspace import (
    LatentStep,
    Workspace,
    latents_in_operand_order,
    rope_in_operand_order,
)
from fp4_backend.kernels.triton.launch import Relauncher
from fp4_backend.kernels.triton.layout import PAGE, TILE
from fp4_backend.kernels.triton.quantize import MIN_ROW_FACTOR, largest_size
from fp4_backend.kernels.triton.rotation import hadamard_signs
from fp4_backend.kernels.triton.rows import Rows, as_rows, row_pointers
from fp4_backend.metadata.latent_plan import LatentShares

_QUERY_SIZE = tl.constexpr(256.0)  # rotating makes a row's largest value at most eight times this
TUNE = {"rows": 16, "warps": 8}


def attend_to_recent(step: LatentStep, latent_query: torch.Tensor, rope_query: torch.Tensor, scale: float) -> None:
    """`scale` makes base-2 scores."""
    cache, batch, plan, workspace, device = step
    rows = TUNE["rows"]
    _launch(
        (batch.num_tokens, -(-plan.shape.heads // rows)),
        cache.device,
        as_rows(latent_query),
        as_rows(rope_query),
        latent_args(cache),
        plan.shares,
        batch.query_offsets,
        batch.kv_lens,
        batch.page_table,
        batch.page_table.stride(0),
        scale,
        workspace,
        HEADS=plan.shape.heads,
        ROWS=rows,
        RING_DEPTH=cache.ring.depth,
        DEPENDENT_LAUNCH=device.has_dependent_launch,
        num_warps=TUNE["warps"],
        num_stages=1,
        launch_pdl=device.has_dependent_launch,
    )


@triton.jit(
    do_not_specialize=["table_stride"], do_not_specialize_on_alignment=["query_offsets", "kv_lens", "page_table"]
)
def latent_recent_kernel(
    latent_query: Rows,
    rope_query: Rows,
    cache: LatentArgs,
    shares: LatentShares,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    workspace: Workspace,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    RING_DEPTH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The grid is (token, set of heads)."""
    follow_previous_kernel(DEPENDENT_LAUNCH)
    token, head = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    if token >= tl.load(shares.num_tokens):
        return
    request = tl.load(shares.tokens + token * TOKEN_FIELDS)
    kv_len = tl.load(kv_lens + request)
    own = kv_len - (tl.load(query_offsets + request + 1) - token)
    row, real = token.to(tl.int64) * HEADS + head, head < HEADS

    queries = _prepare(latent_query, rope_query, token, head[:, None], real[:, None], cache.smoothing, scale)
    targets = workspace.queries + row[:, None] * ROW_SIZE
    tl.store(targets + tl.arange(0, LATENT_SIZE)[None, :], latents_in_operand_order(queries.latents), real[:, None])
    tl.store(
        targets + LATENT_SIZE + tl.arange(0, ROPE_SIZE)[None, :], rope_in_operand_order(queries.rope), real[:, None]
    )
    tl.store(workspace.query_factors + row, queries.factors, real)

    state = attend.start(ROWS)
    for first in range(0, RING_DEPTH, TILE):
        position = kv_len - RING_DEPTH + first + tl.arange(0, TILE)
        seen = (position >= 0) & (position <= own)
        page = tl.load(page_table + request.to(tl.int64) * table_stride + position // PAGE, seen, 0)
        tile = layout.load_tile(cache, page[:, None], (position & (PAGE - 1))[:, None], seen[:, None], RING_DEPTH)
        state = attend.add_tile(state, queries, tile, seen)
    attend.store_partial(state, workspace, row, real)


@triton.jit
def _prepare(
    latent_query: Rows,
    rope_query: Rows,
    token: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    smoothing: tl.tensor | None,
    scale: tl.tensor,
) -> Queries:
    latents = tl.load(row_pointers(latent_query, token, head, LATENT_SIZE), real, 0.0).to(tl.float32)
    rope = tl.load(row_pointers(rope_query, token, head, ROPE_SIZE), real, 0.0).to(tl.float32)
    if smoothing is not None:
        latents *= tl.load(smoothing + tl.arange(0, LATENT_SIZE))[None, :]
    units = tl.maximum(tl.maximum(largest_size(latents), largest_size(rope)), MIN_ROW_FACTOR) * (1 / _QUERY_SIZE)
    signs, inverses = hadamard_signs(ROTATED_BLOCK), 1 / units
    return Queries(
        layout.rotate_operand((latents * inverses).to(tl.float16), signs).to(tl.float16),
        layout.rotate_operand((rope * inverses).to(tl.float16), signs).to(tl.float16),
        units.reshape(head.shape[0]) * scale,
    )


_launch = Relauncher(latent_recent_kernel)
