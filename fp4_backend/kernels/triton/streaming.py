"""Portable attention for any ragged batch: the cached prefix from FP4 pages, then the exact chunk.

A program takes one KV head and a tile of one request's query rows, where the rows run over tokens
and, within a token, over the heads of the group. Scores are in base-2 units.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache import PagedCache
from fp4_backend.device import DeviceInfo
from fp4_backend.formats import PAGE_TOKENS
from fp4_backend.kernels.triton import softmax
from fp4_backend.kernels.triton.combine import Partials, allocate_partials, combine
from fp4_backend.kernels.triton.layout import PAGE, CacheArgs, cache_args
from fp4_backend.kernels.triton.rotation import rotate
from fp4_backend.kernels.triton.softmax import (
    INTERPRETED,
    LOG2_E,
    MINUS_INFINITY,
    NO_SCORE_YET,
    WEIGHT_HEADROOM,
)
from fp4_backend.kernels.triton.unpack import load_rows
from fp4_backend.metadata.scoring import Scoring
from fp4_backend.metadata.varlen import PagedBatch, Span

NARROW_ROWS = 16
_MIN_SPLIT_TOKENS = 4 * PAGE_TOKENS
_MAX_SPLITS = 64
_LARGE_SHARED_MEMORY = 200 << 10


@dataclass(frozen=True)
class Tiling:
    rows: int
    cached_tokens: int
    chunk_tokens: int
    warps: int
    stages: int
    programs_per_multiprocessor: int
    page_stages: int = 1


class Rows(NamedTuple):
    """A [token, head, dim] tensor whose dims are contiguous."""

    data: torch.Tensor
    token_stride: int
    head_stride: int


class KeyTiles(NamedTuple):
    """A range of key tiles. Every row sees all of a plain tile; edges need a mask, or the ring."""

    first: tl.tensor
    first_plain: tl.tensor
    plain: tl.tensor
    edges: tl.tensor


def as_rows(tensor: torch.Tensor) -> Rows:
    return Rows(tensor, tensor.stride(0), tensor.stride(1))


def choose_tiling(device: DeviceInfo, head_size: int, most_rows: int) -> Tiling:
    tokens = 32 if head_size > 128 else 64
    if most_rows <= 2 * NARROW_ROWS:
        return Tiling(NARROW_ROWS, tokens, 32, warps=4, stages=2, programs_per_multiprocessor=4)
    if device.is_gpu and device.shared_memory_bytes < _LARGE_SHARED_MEMORY:
        return Tiling(tokens, tokens, tokens, warps=4, stages=2, programs_per_multiprocessor=2)
    if head_size > 128:
        return Tiling(64, tokens, 64, warps=4, stages=2, programs_per_multiprocessor=1)
    return Tiling(128, tokens, 128, warps=8, stages=2, programs_per_multiprocessor=1)


def streaming_attention(
    query: torch.Tensor,
    chunk: tuple[torch.Tensor, torch.Tensor] | None,
    cache: PagedCache,
    batch: PagedBatch,
    span: Span,
    scoring: Scoring,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    device: DeviceInfo,
) -> None:
    group = query.shape[1] // cache.kv_heads
    tiling = choose_tiling(device, cache.head_size, span.max_query_len * group)
    # One spare tile a request covers the ragged ends, however the tokens are shared out.
    programs = (len(span.tokens) * group // tiling.rows + len(span.requests)) * cache.kv_heads
    splits = min(
        device.multiprocessors * tiling.programs_per_multiprocessor // programs,
        min(batch.max_kv_len - span.max_query_len, scoring.window) // _MIN_SPLIT_TOKENS,
        _MAX_SPLITS,
    )
    splits = max(splits, 1)
    partials = allocate_partials(len(span.tokens) if splits > 1 else 0, splits, query)
    streaming_kernel[programs, splits](
        as_rows(query),
        as_rows(chunk[0]) if chunk else None,
        as_rows(chunk[1]) if chunk else None,
        cache_args(cache),
        batch.query_offsets,
        batch.kv_lens,
        batch.page_table,
        batch.page_table.stride(0),
        span.requests.start,
        span.requests.stop,
        scoring.scale * LOG2_E.value,
        scoring.window,
        scoring.soft_cap * LOG2_E.value if scoring.soft_cap else None,
        scoring.sinks,
        as_rows(out),
        lse,
        partials,
        KV_HEADS=cache.kv_heads,
        GROUP=group,
        HEAD_SIZE=cache.head_size,
        RING_DEPTH=cache.ring.depth,
        ROWS=tiling.rows,
        CACHED_TOKENS=tiling.cached_tokens,
        CHUNK_TOKENS=tiling.chunk_tokens,
        PAGE_STAGES=tiling.page_stages,
        num_warps=tiling.warps,
        num_stages=tiling.stages,
    )
    if splits > 1:
        combine(partials, span.tokens.start, scoring.sinks, out, lse, device)


@triton.jit(
    do_not_specialize=["table_stride", "first_request", "request_stop", "window"],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens", "page_table", "sinks", "lse"],
)
def streaming_kernel(
    query: Rows,
    key: Rows | None,
    value: Rows | None,
    cache: CacheArgs,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    first_request: tl.tensor,
    request_stop: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    soft_cap: tl.tensor | None,
    sinks: tl.tensor | None,
    out: Rows,
    lse: tl.tensor | None,
    partials: Partials,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    RING_DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    CACHED_TOKENS: tl.constexpr,
    CHUNK_TOKENS: tl.constexpr,
    PAGE_STAGES: tl.constexpr,
) -> None:
    # A request's last tiles cost the most, so they start first.
    kv_head = tl.program_id(0) % KV_HEADS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    request, first_row = _locate_tile(query_offsets, first_request, request_stop, tile, GROUP, ROWS)
    first_token = tl.load(query_offsets + request)
    query_len = tl.load(query_offsets + request + 1) - first_token
    if first_row >= query_len * GROUP:
        return

    # Rows past the request's end repeat its last token, and are not stored.
    row = first_row + tl.arange(0, ROWS)
    stored = row < query_len * GROUP
    in_chunk = tl.minimum(row // GROUP, query_len - 1)
    token, head = first_token + in_chunk, kv_head * GROUP + row % GROUP
    first_query, last_query = first_row // GROUP, tl.minimum((first_row + ROWS - 1) // GROUP, query_len - 1)
    queries = _pointers(query, token[:, None], head[:, None], HEAD_SIZE)

    kv_len = tl.load(kv_lens + request)
    prefix_len = kv_len - query_len
    cached_stop = prefix_len + last_query + 1
    if key is not None:
        cached_stop = tl.where(query_len > 1, prefix_len, cached_stop)
    cached_start = tl.maximum(prefix_len + first_query - window + 1, 0) // CACHED_TOKENS * CACHED_TOKENS
    share = tl.cdiv(tl.maximum(cached_stop - cached_start, 0), num_splits * CACHED_TOKENS) * CACHED_TOKENS
    cached_start += split * share
    cached_stop = tl.minimum(cached_start + share, cached_stop)

    output = tl.zeros((ROWS, HEAD_SIZE), tl.float32)
    log_sums = tl.full((ROWS,), MINUS_INFINITY, tl.float32)
    if cached_start < cached_stop:
        output, log_sums = _attend_to_pages(
            tl.load(queries),
            prefix_len + in_chunk,
            cache,
            page_table + request.to(tl.int64) * table_stride,
            kv_head,
            cached_start,
            cached_stop,
            kv_len,
            scale,
            window,
            soft_cap,
            RING_DEPTH,
            CACHED_TOKENS,
            PAGE_STAGES,
        )
    if key is not None:  # noqa: SIM102 - this test is made at compile time
        if query_len > 1 and split == num_splits - 1:
            output, log_sums = _attend_to_chunk(
                output,
                log_sums,
                tl.load(queries),
                in_chunk,
                key,
                value,
                first_token,
                kv_head,
                first_query,
                last_query,
                scale,
                window,
                soft_cap,
                CHUNK_TOKENS,
            )

    if num_splits > 1:
        in_span = (token - tl.load(query_offsets + first_request)).to(tl.int64)
        partial = (in_span * (KV_HEADS * GROUP) + head) * num_splits + split
        tl.store(
            partials.outputs + partial[:, None] * HEAD_SIZE + tl.arange(0, HEAD_SIZE), output, stored[:, None]
        )
        tl.store(partials.log_sums + partial, log_sums, stored)
    else:
        if sinks is not None:
            kept, log_sums = softmax.add_sinks(log_sums, tl.load(sinks + head))
            output *= kept[:, None]
        tl.store(_pointers(out, token[:, None], head[:, None], HEAD_SIZE), output, stored[:, None])
        if lse is not None:
            tl.store(lse + token.to(tl.int64) * (KV_HEADS * GROUP) + head, log_sums / LOG2_E, stored)


@triton.jit
def _pointers(rows: Rows, token: tl.tensor, head: tl.tensor, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    starts = rows.data + token.to(tl.int64) * rows.token_stride + head.to(tl.int64) * rows.head_stride
    return starts + tl.arange(0, HEAD_SIZE)[None, :]


@triton.jit
def _locate_tile(
    query_offsets: tl.tensor,
    first_request: tl.tensor,
    request_stop: tl.tensor,
    tile: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The request that owns a tile, by binary search, and the tile's first row in that request."""
    first_token = tl.load(query_offsets + first_request)
    low, high, first_tile = first_request, request_stop, 0
    while high - low > 1:
        middle = (low + high) // 2
        start = (tl.load(query_offsets + middle) - first_token) * GROUP // ROWS + middle - first_request
        if start <= tile:
            low, first_tile = middle, start
        else:
            high = middle
    return low, (tile - first_tile) * ROWS


@triton.jit
def _attend_to_pages(
    queries: tl.tensor,
    query_positions: tl.tensor,
    cache: CacheArgs,
    pages: tl.tensor,
    kv_head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    kv_len: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    soft_cap: tl.tensor | None,
    RING_DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    PAGE_STAGES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised output and log-sum-exp over positions `start:stop`."""
    ROWS: tl.constexpr = queries.shape[0]
    HEAD_SIZE: tl.constexpr = queries.shape[1]
    queries = rotate(
        queries.to(tl.float32), tl.broadcast_to(tl.arange(0, HEAD_SIZE)[None, :], ROWS, HEAD_SIZE)
    )
    query_factors = tl.maximum(tl.max(tl.abs(queries), 1), 2.0**-60)
    queries = (queries * (1 / query_factors)[:, None]).to(tl.float16)
    query_factors *= scale

    output = tl.zeros((ROWS, HEAD_SIZE), tl.float32)
    top = tl.full((ROWS,), NO_SCORE_YET, tl.float32)
    totals = tl.zeros((ROWS,), tl.float32)
    plain_start = tl.maximum(tl.max(query_positions) - window + 1, start)
    plain_stop = tl.minimum(tl.minimum(tl.min(query_positions) + 1, stop), kv_len - RING_DEPTH)
    tiles = _split_tiles(start, stop, plain_start, plain_stop, TOKENS)
    for at_edge in tl.static_range(2):
        for step in tl.range(
            tiles.edges if at_edge else tiles.plain, num_stages=1 if at_edge else PAGE_STAGES
        ):
            first = _nth_tile(tiles, step, at_edge) * TOKENS
            page = tl.load(pages + first // PAGE)
            keys, key_factors, values, value_factors = load_rows(
                cache, page, kv_head, first, kv_len, HEAD_SIZE, TOKENS, at_edge * RING_DEPTH
            )
            scores = tl.dot(queries, keys.T) * key_factors[None, :] * query_factors[:, None]
            if soft_cap is not None:
                scores = softmax.cap_scores(scores, soft_cap)
            position = first + tl.arange(0, TOKENS)
            if at_edge:
                value_factors = tl.where(position < stop, value_factors, 1.0)
            factor_logs, factor_inverses = softmax.fold_value_factors(value_factors)
            scores += factor_logs[None, :]
            if at_edge:
                scores = _mask(scores, query_positions, tl.where(position < stop, position, kv_len), window)
            new_top = tl.maximum(top, tl.max(scores, 1) - WEIGHT_HEADROOM)
            decay, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
            totals = totals * decay + tl.sum(weights * factor_inverses[None, :], 1)
            output = tl.dot(weights.to(tl.float16), values, output * decay[:, None])
            top = new_top
    inverse, log_sums = softmax.normalize(totals, top)
    return output * inverse[:, None], log_sums


@triton.jit
def _attend_to_chunk(
    output: tl.tensor,
    log_sums: tl.tensor,
    queries: tl.tensor,
    query_positions: tl.tensor,
    key: Rows,
    value: Rows,
    first_token: tl.tensor,
    kv_head: tl.tensor,
    first_query: tl.tensor,
    last_query: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    soft_cap: tl.tensor | None,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Continue a normalised output over the request's own keys. Positions count from the chunk's start."""
    HEAD_SIZE: tl.constexpr = queries.shape[1]
    # The maximum is subtracted before scaling: a fused scale-and-subtract overflows on huge scores.
    unit = scale if soft_cap is None else 1.0
    top = tl.maximum(log_sums / unit, NO_SCORE_YET)
    totals = tl.where(log_sums == MINUS_INFINITY, 0.0, 1.0)

    start = tl.maximum(first_query - window + 1, 0)
    tiles = _split_tiles(
        start, last_query + 1, tl.maximum(last_query - window + 1, 0), first_query + 1, TOKENS
    )
    for at_edge in tl.static_range(2):
        for step in range(tiles.edges if at_edge else tiles.plain):
            position = _nth_tile(tiles, step, at_edge) * TOKENS + tl.arange(0, TOKENS)
            token = first_token + (tl.minimum(position, last_query) if at_edge else position)
            scores = _product(queries, tl.load(_pointers(key, token[:, None], kv_head, HEAD_SIZE)).T, None)
            if soft_cap is not None:
                scores = softmax.cap_scores(scores * scale, soft_cap)
            if at_edge:
                scores = _mask(scores, query_positions, position, window)
            new_top = tl.maximum(top, tl.max(scores, 1))
            decay, weights = tl.exp2((top - new_top) * unit), tl.exp2((scores - new_top[:, None]) * unit)
            totals = totals * decay + tl.sum(weights, 1)
            values = tl.load(_pointers(value, token[:, None], kv_head, HEAD_SIZE))
            output = _product(weights, values, output * decay[:, None])
            top = new_top
    inverse, log_sums = softmax.normalize(totals, top * unit)
    return output * inverse[:, None], log_sums


@triton.jit
def _split_tiles(
    start: tl.tensor, stop: tl.tensor, plain_start: tl.tensor, plain_stop: tl.tensor, TOKENS: tl.constexpr
) -> KeyTiles:
    """The tiles that cover positions `start:stop`; those within `plain_start:plain_stop` are plain."""
    first, first_plain = start // TOKENS, tl.cdiv(plain_start, TOKENS)
    plain = tl.maximum(plain_stop // TOKENS - first_plain, 0)
    return KeyTiles(first, first_plain, plain, tl.cdiv(stop, TOKENS) - first - plain)


@triton.jit
def _nth_tile(tiles: KeyTiles, step: tl.tensor, AT_EDGE: tl.constexpr) -> tl.tensor:
    tile = (tiles.first if AT_EDGE else tiles.first_plain) + step
    if AT_EDGE:
        tile += tl.where(tile >= tiles.first_plain, tiles.plain, 0)
    return tile


@triton.jit
def _mask(
    scores: tl.tensor, query_positions: tl.tensor, key_positions: tl.tensor, window: tl.tensor
) -> tl.tensor:
    age = query_positions[:, None] - key_positions[None, :]
    return tl.where((age >= 0) & (age < window), scores, MINUS_INFINITY)


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, addend: tl.tensor | None) -> tl.tensor:
    """A matrix product in the type of `right`, except in the interpreter, which cannot multiply BF16."""
    if INTERPRETED:
        right = right.to(tl.float32)
    return tl.dot(left.to(right.dtype), right, addend)
