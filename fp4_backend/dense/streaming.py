"""Portable attention that needs no plan or workspace: the cached prefix from FP4 pages, then the exact chunk.

A program takes one KV head and a tile of one request's query rows, where the rows run over tokens
and, within a token, over the heads of the group.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import CacheArgs, TableArgs, cache_args, table_args, table_row
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import PAGE_TOKENS, Span
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import Partials, allocate_partials, combine, store_lse
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.mask import window_start
from fp4_backend.common.kernels.rows import Rows, as_rows, row_pointers
from fp4_backend.common.kernels.softmax import MINUS_INFINITY
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.dense.prefill.tasks import TABLE
from fp4_backend.dense.streaming_loops import attend_to_chunk, attend_to_pages

_NARROW_ROWS = 16
_MIN_SPLIT_TOKENS = 4 * PAGE_TOKENS
_MAX_SPLITS = 64


@dataclass(frozen=True)
class Tiling:
    rows: int
    cached_tokens: int
    chunk_tokens: int
    programs_per_multiprocessor: int


def choose_tiling(gpu: DeviceInfo, head_size: int, most_rows: int) -> Tiling:
    """Measured on an H200; other GPUs take tiles that fit 99 KB of shared memory."""
    tokens = 32 if head_size > 128 else 64
    if most_rows <= 2 * _NARROW_ROWS:
        return Tiling(_NARROW_ROWS, tokens, chunk_tokens=32, programs_per_multiprocessor=4)
    rows = 2 * tokens if gpu.capability in ((9, 0), None) else tokens
    return Tiling(rows, tokens, chunk_tokens=tokens, programs_per_multiprocessor=2)


def streaming_attention(
    params: AttentionParams,
    span: Span,
    planned: PrefillPlan | None = None,
    head_tables: torch.Tensor | None = None,
    selected_tiles: torch.Tensor | None = None,
) -> None:
    """Given the plan that a prefill kernel just ran, only the requests that have outgrown it are computed.

    `head_tables`, as [request, KV head, page], replaces the batch's page table. `selected_tiles`, as
    [request, KV head, tile], marks the only tiles to repair.
    """
    query, chunk, cache, batch, scoring, out, lse, gpu, _ = params
    group = params.group
    tiling = choose_tiling(gpu, cache.head_size, span.max_query_len * group)
    # One spare tile a request covers the ragged ends, however the tokens are shared out.
    programs = (len(span.tokens) * group // tiling.rows + len(span.requests)) * cache.kv_heads
    splits = min(
        gpu.multiprocessors * tiling.programs_per_multiprocessor // programs,
        min(batch.max_kv_len - span.max_query_len, scoring.window) // _MIN_SPLIT_TOKENS,
        _MAX_SPLITS,
    )
    splits = 1 if planned else max(splits, 1)
    partials = allocate_partials((len(span.tokens) if splits > 1 else 0, query.shape[1], splits), query)
    _launch(
        (programs, splits),
        query.device,
        as_rows(query),
        as_rows(chunk[0]) if chunk else None,
        as_rows(chunk[1]) if chunk else None,
        cache_args(cache),
        batch.query_offsets,
        batch.kv_lens,
        table_args(batch, head_tables),
        selected_tiles,
        None if selected_tiles is None else selected_tiles.shape[2],
        span.requests.start,
        span.requests.stop,
        planned.table if planned else batch.kv_lens.new_empty(0, dtype=torch.int64),
        int(planned is not None),
        scoring.args,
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
        num_warps=4,
        num_stages=2,
    )
    if splits > 1:
        combine(partials, span.tokens.start, scoring.sinks, out, lse, gpu)


@triton.jit(
    do_not_specialize=["table", "most_tiles", "first_request", "request_stop", "only_outgrown", "scoring"],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens", "lse"],
)
def streaming_kernel(
    query: Rows,
    key: Rows | None,
    value: Rows | None,
    cache: CacheArgs,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    table: TableArgs,
    selected_tiles: tl.tensor | None,
    most_tiles: tl.tensor | None,
    first_request: tl.tensor,
    request_stop: tl.tensor,
    planned_table: tl.tensor,
    only_outgrown: tl.tensor,
    scoring: ScoreArgs,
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
) -> None:
    # A request's last tiles cost the most, so they start first.
    kv_head = tl.program_id(0) % KV_HEADS
    tile = (tl.num_programs(0) - 1 - tl.program_id(0)) // KV_HEADS
    split, num_splits = tl.program_id(1), tl.num_programs(1)
    request, first_row = _locate_tile(query_offsets, first_request, request_stop, tile, GROUP, ROWS)
    first_token = tl.load(query_offsets + request)
    query_len = tl.load(query_offsets + request + 1) - first_token
    kv_len = tl.load(kv_lens + request)
    planned = planned_table + request - first_request
    columns = request_stop - first_request + 1
    as_planned = query_len == tl.load(planned + TABLE.query_lens * columns, only_outgrown != 0, -1)
    as_planned &= kv_len <= tl.load(planned + TABLE.kv_lens * columns, only_outgrown != 0, -1)
    if (first_row >= query_len * GROUP) | as_planned:
        return

    # Rows past the request's end repeat its last token, and are not stored.
    row = first_row + tl.arange(0, ROWS)
    stored = row < query_len * GROUP
    in_chunk = tl.minimum(row // GROUP, query_len - 1)
    token, head = first_token + in_chunk, kv_head * GROUP + row % GROUP
    first_query, last_query = first_row // GROUP, tl.minimum((first_row + ROWS - 1) // GROUP, query_len - 1)
    queries = row_pointers(query, token[:, None], head[:, None], HEAD_SIZE)
    row_slopes = None if scoring.slopes is None else softmax.load_slopes(scoring.slopes, head[:, None])

    prefix_len = kv_len - query_len
    cached_stop = prefix_len + last_query + 1
    if key is not None:
        cached_stop = tl.where(query_len > 1, prefix_len, cached_stop)
    cached_start = window_start(prefix_len + first_query, scoring.window) // CACHED_TOKENS * CACHED_TOKENS
    share = tl.cdiv(tl.maximum(cached_stop - cached_start, 0), num_splits * CACHED_TOKENS) * CACHED_TOKENS
    cached_start += split * share
    cached_stop = tl.minimum(cached_start + share, cached_stop)

    output = tl.zeros((ROWS, HEAD_SIZE), tl.float32)
    log_sums = tl.full((ROWS,), MINUS_INFINITY, tl.float32)
    if cached_start < cached_stop:
        output, log_sums = attend_to_pages(
            tl.load(queries),
            prefix_len + in_chunk,
            cache,
            table_row(table, request, kv_head),
            None
            if selected_tiles is None
            else selected_tiles + (request * KV_HEADS + kv_head).to(tl.int64) * most_tiles,
            kv_head,
            cached_start,
            cached_stop,
            kv_len,
            scoring,
            row_slopes,
            RING_DEPTH,
            CACHED_TOKENS,
        )
    if key is not None:  # noqa: SIM102 - this test is made at compile time
        if query_len > 1 and split == num_splits - 1:
            output, log_sums = attend_to_chunk(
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
                scoring,
                row_slopes,
                CHUNK_TOKENS,
            )

    if num_splits > 1:
        in_span = (token - tl.load(query_offsets + first_request)).to(tl.int64)
        partial = (in_span * (KV_HEADS * GROUP) + head) * num_splits + split
        tl.store(partials.outputs + partial[:, None] * HEAD_SIZE + tl.arange(0, HEAD_SIZE), output, stored[:, None])
        tl.store(partials.log_sums + partial, log_sums, stored)
    else:
        if scoring.sinks is not None:
            kept, log_sums = softmax.add_sinks(log_sums, tl.load(scoring.sinks + head))
            output *= kept[:, None]
        tl.store(row_pointers(out, token[:, None], head[:, None], HEAD_SIZE), output, stored[:, None])
        store_lse(lse, token, head, KV_HEADS * GROUP, log_sums, stored)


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


_launch = Relauncher(streaming_kernel)
