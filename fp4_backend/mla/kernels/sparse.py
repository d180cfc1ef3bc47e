"""Attention to a list of tokens for each query, for any GPU and the interpreter.

A program takes one query, a set of its heads and a split of its list. A token's page may be any, so every token brings
its page's anchor with it.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import Partials, allocate_partials, combine
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows, as_rows, row_pointers
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.kernels import layout
from fp4_backend.mla.kernels.gather import find_request
from fp4_backend.mla.kernels.layout import ROPE_SIZE, LatentArgs, Tile, latent_args
from fp4_backend.mla.kernels.portable import Queries, add_tile
from fp4_backend.mla.kernels.queries import rotate_into_range
from fp4_backend.mla.plan import latent_settings

_LEAST_STEPS = 2  # of a split; fewer do not repay its queries and its result
_INTERPRETED_TOKENS = 32  # the interpreter's time goes by programs


class Lists(NamedTuple):
    positions: torch.Tensor
    stride: int
    choices: int
    split_choices: int


class Requests(NamedTuple):
    number: int
    query_offsets: torch.Tensor
    kv_lens: torch.Tensor
    page_table: torch.Tensor
    table_stride: int


class Exact(NamedTuple):
    """The step's own rows, as a tile holds them."""

    rows: torch.Tensor  # FP16 [token, latent then RoPE dims]
    factors: torch.Tensor


def attend(
    query: tuple[torch.Tensor, torch.Tensor],
    positions: torch.Tensor,
    cache: LatentCache,
    batch: PagedBatch,
    scale: float,
    exact: tuple[torch.Tensor, torch.Tensor] | None,
    out: torch.Tensor,
    gpu: DeviceInfo,
) -> None:
    """`scale` makes base-2 scores."""
    tokens, heads, choices = batch.num_tokens, out.shape[1], positions.shape[1]
    settings = latent_settings(gpu, heads, False)
    head_sets, steps = -(-heads // settings.rows), -(-choices // settings.step_tokens)
    split_steps = max(_LEAST_STEPS, -(-steps // max(1, settings.programs // (tokens * head_sets))))
    splits = -(-steps // split_steps)
    partials = allocate_partials((tokens, heads, splits), out) if splits > 1 else None
    table = batch.page_table
    _launch(
        (tokens * head_sets, splits),
        out.device,
        as_rows(query[0]),
        as_rows(query[1]),
        scale,
        Lists(positions, positions.stride(0), choices, split_steps * settings.step_tokens),
        Requests(batch.num_requests, batch.query_offsets, batch.kv_lens, table, table.stride(0)),
        latent_args(cache),
        cache.mean,
        None if exact is None else _rotate_exact(*exact, cache, tokens, gpu),
        as_rows(out),
        partials,
        HEADS=heads,
        ROWS=settings.rows,
        STEP_TOKENS=settings.step_tokens,
        RING_DEPTH=cache.ring.depth,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=settings.warps,
        num_stages=1,
        maxnreg=settings.registers,
        launch_pdl=gpu.has_dependent_launch,
    )
    if partials is not None:
        combine(partials, 0, None, out, None, gpu)


def _rotate_exact(
    latent: torch.Tensor, rope_key: torch.Tensor, cache: LatentCache, tokens: int, gpu: DeviceInfo
) -> Exact:
    size, at_once = cache.format.size, 2 if gpu.is_gpu else _INTERPRETED_TOKENS
    exact = Exact(
        latent.new_empty((tokens, size + ROPE_SIZE), dtype=torch.float16), latent.new_empty(tokens, dtype=torch.float32)
    )
    given = latent, latent.stride(0), rope_key, rope_key.stride(0), tokens, cache.smoothing, cache.mean
    _launch_exact((-(-tokens // at_once),), latent.device, *given, exact, SIZE=size, TOKENS=at_once, num_warps=1)
    return exact


@triton.jit(do_not_specialize=["num_tokens"])
def latent_exact_kernel(
    latent: tl.tensor,
    latent_stride: tl.tensor,
    rope_key: tl.tensor,
    rope_stride: tl.tensor,
    num_tokens: tl.tensor,
    smoothing: tl.tensor | None,
    mean: tl.tensor | None,
    exact: Exact,
    SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    real, dim, rope_dim = token < num_tokens, tl.arange(0, SIZE)[None, :], tl.arange(0, ROPE_SIZE)[None, :]
    latents = tl.load(latent + token * latent_stride + dim, real, 0.0).to(tl.float32)
    rope = tl.load(rope_key + token * rope_stride + rope_dim, real, 0.0).to(tl.float32)
    if mean is not None:
        latents -= tl.load(mean + dim)
    if smoothing is not None:
        latents /= tl.load(smoothing + dim)
    latents, rope, units = rotate_into_range(latents, rope)
    targets = exact.rows + token * (SIZE + ROPE_SIZE)
    tl.store(targets + dim, latents, real)
    tl.store(targets + SIZE + rope_dim, rope, real)
    tl.store(exact.factors + token, units, real)


@triton.jit(do_not_specialize=["lists", "requests"])
def sparse_latent_kernel(
    latent_query: Rows,
    rope_query: Rows,
    scale: tl.tensor,
    lists: Lists,
    requests: Requests,
    cache: LatentArgs,
    mean: tl.tensor | None,
    exact: Exact | None,
    out: Rows,
    partials: Partials | None,
    HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    STEP_TOKENS: tl.constexpr,
    RING_DEPTH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The grid is (token and set of heads, split). A graph's padding gets zeros."""
    follow_previous_kernel(DEPENDENT_LAUNCH)
    HEAD_SETS: tl.constexpr = (HEADS + ROWS - 1) // ROWS
    token, head = tl.program_id(0) // HEAD_SETS, (tl.program_id(0) % HEAD_SETS * ROWS + tl.arange(0, ROWS))[:, None]
    request = find_request(requests.query_offsets, requests.number, token)
    start, stop = tl.load(requests.query_offsets + request), tl.load(requests.query_offsets + request + 1)
    kv_len, pages = (
        tl.load(requests.kv_lens + request),
        requests.page_table + request.to(tl.int64) * requests.table_stride,
    )
    own = tl.where(token < stop, kv_len - stop + token, -1)
    queries = _load_queries(latent_query, rope_query, token, head, head < HEADS, cache, scale, own)

    state, first = softmax.start(ROWS, cache.size), tl.program_id(1) * lists.split_choices
    for step in range(first, tl.minimum(first + lists.split_choices, lists.choices), STEP_TOKENS):
        choice = step + tl.arange(0, STEP_TOKENS)
        position = tl.load(lists.positions + token.to(tl.int64) * lists.stride + choice, choice < lists.choices, -1)
        wanted = (position >= 0) & (position <= own)
        if tl.max(wanted.to(tl.int32)) > 0:
            if exact is None:
                tile = _load_cached(cache, pages, position[:, None], wanted[:, None], kv_len, RING_DEPTH)
            else:
                row = (position + (stop - kv_len))[:, None]
                tile = _load_cached(
                    cache, pages, position[:, None], wanted[:, None] & (row < start), kv_len, RING_DEPTH
                )
                tile = _with_exact(tile, exact, row, wanted[:, None] & (row >= start))
            state = add_tile(state, queries, tile, tl.where(wanted, position, kv_len), kv_len)

    output, row_max, totals = state
    inverses, log_sums = softmax.normalize(totals, row_max)
    output, dim = layout.rotate_quickly(output * inverses[:, None]), tl.arange(0, cache.size)[None, :]
    if cache.smoothing is not None:
        output *= tl.load(cache.smoothing + dim)
    if mean is not None:
        output += tl.where(totals[:, None] == 0, 0.0, tl.load(mean + dim))
    if partials is None:
        tl.store(row_pointers(out, token, head, cache.size), output, head < HEADS)
    else:
        partial = (token.to(tl.int64) * HEADS + head) * tl.num_programs(1) + tl.program_id(1)
        tl.store(partials.outputs + partial * cache.size + dim, output, head < HEADS)
        tl.store(partials.log_sums + partial, log_sums[:, None], head < HEADS)


@triton.jit
def _load_queries(
    latent_query: Rows,
    rope_query: Rows,
    token: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    cache: LatentArgs,
    scale: tl.tensor,
    own: tl.tensor,
) -> Queries:
    latents = tl.load(row_pointers(latent_query, token, head, cache.size), real, 0.0).to(tl.float32)
    rope = tl.load(row_pointers(rope_query, token, head, ROPE_SIZE), real, 0.0).to(tl.float32)
    if cache.smoothing is not None:
        latents *= tl.load(cache.smoothing + tl.arange(0, cache.size)[None, :])
    latents, rope, units = rotate_into_range(latents, rope)
    factors = units.reshape(head.shape[0]) * scale
    return Queries(latents.to(tl.float16), rope.to(tl.float16), factors, own + tl.zeros(factors.shape, tl.int32))


@triton.jit
def _load_cached(
    cache: LatentArgs,
    pages: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    kv_len: tl.tensor,
    RING_DEPTH: tl.constexpr,
) -> Tile:
    """Unwanted rows take the request's first page, since another request's anchor may not be finite."""
    position = tl.where(wanted, position, 0)
    page, token = tl.load(pages + position // PAGE), position % PAGE
    tile = layout.load_tile(cache, page, token, wanted)
    latents, recent = tile.latents, wanted & (position >= kv_len - RING_DEPTH)
    if tl.max(recent.to(tl.int32)) > 0:
        ring, held = layout.find_residuals(cache, page, token, recent, cache.size, RING_DEPTH)
        latents += layout.load_plane(ring, token % RING_DEPTH, held, cache.size, RING_DEPTH)
    return Tile(latents, tile.rope, tile.factors)


@triton.jit
def _with_exact(tile: Tile, exact: Exact, row: tl.tensor, wanted: tl.tensor) -> Tile:
    SIZE: tl.constexpr = tile.latents.shape[1]
    starts = exact.rows + row.to(tl.int64) * (SIZE + ROPE_SIZE)
    return Tile(
        tl.load(starts + tl.arange(0, SIZE)[None, :], wanted, tile.latents),
        tl.load(starts + SIZE + tl.arange(0, ROPE_SIZE)[None, :], wanted, tile.rope),
        tile.factors + tl.load(exact.factors + row, wanted, 0.0).reshape(row.shape[0]),
    )


_launch, _launch_exact = Relauncher(sparse_latent_kernel), Relauncher(latent_exact_kernel)
