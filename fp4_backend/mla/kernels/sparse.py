"""Sparse MLA's launches, and its pass over the lists for any GPU and the interpreter."""

import math
from typing import Any

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.batch import PagedBatch, Span
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.kernels import combine, layout, queries
from fp4_backend.mla.kernels import lists as token_lists
from fp4_backend.mla.kernels.layout import LatentArgs, Tile, latent_args
from fp4_backend.mla.kernels.lists import Choices, Division, List, Lists
from fp4_backend.mla.kernels.portable import add_tile, load_queries, store_partial
from fp4_backend.mla.kernels.residuals import quantize_residuals
from fp4_backend.mla.kernels.workspace import LatentStep, Workspace, rows_of
from fp4_backend.mla.plan import LatentPlan, LatentShape, LatentShares

_ROUND_QUERIES = 4  # for each worker. On an H200 that bounds the workspace at about 100 MB


def attend(
    query: tuple[torch.Tensor, torch.Tensor],
    positions: torch.Tensor,
    cache: LatentCache,
    batch: PagedBatch,
    scale: float,
    latent: torch.Tensor | None,
    out: torch.Tensor,
    shape: LatentShape,
    gpu: DeviceInfo,
) -> None:
    at_once, choices = min(batch.num_tokens, _ROUND_QUERIES * shape.workers), positions.shape[1]
    own_residuals = None if latent is None else quantize_residuals(latent, cache, batch, gpu)
    empty = positions.new_empty
    slots, addresses = empty(at_once, choices), empty(at_once, choices, dtype=torch.int64)
    addressed = cache.residuals if own_residuals is None else own_residuals
    lists = Lists(slots, addresses, empty(at_once), empty(at_once), addressed)
    plan = LatentPlan(shape, LatentShares.allocate(at_once, device=cache.device))
    workspace, offsets = Workspace.allocate(at_once, shape, cache.device), empty(at_once)
    list_steps = -(-choices // shape.settings.step_tokens)
    for first in range(0, batch.num_tokens, at_once):
        number = min(at_once, batch.num_tokens - first)
        spans = Span(range(number), range(number), 1), Span(range(number, number), range(number, number), 0)
        as_requests = PagedBatch(offsets, lists.lengths, lists.slots, batch.slots, *spans, choices)
        step = LatentStep(cache, as_requests, plan, workspace, gpu)
        division = Division(number, choices, list_steps, -(-number * list_steps // shape.workers))
        token_lists.make_lists(step, Choices.of(positions, first, batch), own_residuals, lists, division)
        queries.prepare(step, query[0][first:], query[1][first:], scale * math.log2(math.e), None)
        if shape.settings.tuned:
            from fp4_backend.mla.hopper.sparse import launch

            _launch_workers(launch, step, lists, division)
        else:
            _launch_workers(_launch, step, lists, division, DEPENDENT_LAUNCH=gpu.has_dependent_launch, num_stages=1)
        combine.combine(step, out[first:], None)


def _launch_workers(launch: Relauncher, step: LatentStep, lists: Lists, division: Division, **own: Any) -> None:
    cache, _, plan, workspace, gpu = step
    shape = plan.shape
    launch(
        (shape.row_sets, -(-division.queries * division.list_steps // division.share)),
        cache.device,
        latent_args(cache),
        lists,
        division,
        workspace,
        HEADS=shape.heads,
        ROWS=shape.settings.rows,
        STEP_TOKENS=shape.settings.step_tokens,
        num_warps=shape.settings.warps,
        maxnreg=shape.settings.registers,
        launch_pdl=gpu.has_dependent_launch,
        **own,
    )


@triton.jit(do_not_specialize=["division"])
def portable_sparse_latent_kernel(
    cache: LatentArgs,
    lists: Lists,
    division: Division,
    workspace: Workspace,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP_TOKENS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    follow_previous_kernel(DEPENDENT_LAUNCH)
    cursor, end = token_lists.open_share(division)
    while cursor < end:
        task, cursor = token_lists.next_task(lists, division, cursor, end, STEP_TOKENS)
        if task.start < task.stop:
            rows, row = rows_of(task, division.queries, HEADS, ROWS), tl.arange(0, ROWS)
            last = task.first_position + tl.zeros_like(row)
            own = load_queries(workspace, rows.first + row, row < rows.number, last, cache.size)
            state, tokens = softmax.start(ROWS, cache.size), token_lists.list_of(lists, division, task)
            for step in range(task.start, task.stop):
                index = step * STEP_TOKENS + tl.arange(0, STEP_TOKENS)
                state = add_tile(state, own, _load_step(cache, tokens, index[:, None]), index, task.kv_len)
            store_partial(state, workspace, rows.first_partial + row, row < rows.number)


@triton.jit
def _load_step(cache: LatentArgs, tokens: List, index: tl.tensor) -> Tile:
    slot = token_lists.slots_at(tokens, index)
    tile = layout.load_tile(cache, slot // PAGE, slot % PAGE, index < tokens.length)
    latents = tile.latents
    if tl.max(index) >= tokens.plain:
        rows, held = token_lists.residuals_at(tokens, index)
        latents += layout.load_plane(cache, rows, 0, held, 0)
    return Tile(latents, tile.rope, tile.factors)


_launch = Relauncher(portable_sparse_latent_kernel)
