"""The streaming kernel's two passes over keys: FP4 pages, then the exact chunk. Scores are in base 2."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, TILE, CacheArgs
from fp4_backend.cache.kernels.rotation import rotate_queries, unsmooth
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.mask import is_visible, window_start
from fp4_backend.common.kernels.rows import Rows, row_pointers
from fp4_backend.common.kernels.softmax import MINUS_INFINITY, NO_SCORE_YET
from fp4_backend.common.scoring import ScoreArgs


class KeyTiles(NamedTuple):
    """A range of key tiles. Every row sees all of a plain tile; edges need a mask, or the ring."""

    first: tl.tensor
    first_plain: tl.tensor
    plain: tl.tensor
    edges: tl.tensor


@triton.jit
def attend_to_pages(
    queries: tl.tensor,
    query_positions: tl.tensor,
    cache: CacheArgs,
    pages: tl.tensor,
    selected_tiles: tl.tensor | None,
    kv_head: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    kv_len: tl.tensor,
    scoring: ScoreArgs,
    row_slopes: tl.tensor | None,
    RING_DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The normalised output and log-sum-exp over positions `start:stop`.

    `selected_tiles` has a byte for each tile, which says whether it is repaired. Without it, all are that can be.
    """
    ROWS: tl.constexpr = queries.shape[0]
    HEAD_SIZE: tl.constexpr = queries.shape[1]
    queries, query_factors = rotated_operand(queries, cache.smoothing, kv_head, scoring.scale)

    output, row_max, totals = softmax.start(ROWS, HEAD_SIZE)
    plain_start = tl.maximum(tl.max(query_positions) - scoring.window + 1, start)
    plain_stop = tl.minimum(tl.minimum(tl.min(query_positions) + 1, stop), kv_len - RING_DEPTH)
    first_visible_key = window_start(tl.min(query_positions), scoring.window)
    tiles = _split_tiles(start, stop, plain_start, plain_stop, TOKENS)
    for at_edge in tl.static_range(2):
        for step in tl.range(tiles.edges if at_edge else tiles.plain, num_stages=1):
            first = _nth_tile(tiles, step, at_edge) * TOKENS
            page = tl.load(pages + first // PAGE)
            position, repaired = first + tl.arange(0, TOKENS), None
            if selected_tiles is not None:
                is_old = (position < kv_len - RING_DEPTH) & (position >= first_visible_key // TILE * TILE)
                repaired = tl.load(selected_tiles + position // TILE, is_old, 0) != 0
            keys, key_factors, values, value_factors = load_rows(
                cache, page, kv_head, first, kv_len, HEAD_SIZE, TOKENS, at_edge * RING_DEPTH, repaired
            )
            scores = tl.dot(queries, keys.T) * key_factors[None, :] * query_factors[:, None]
            scores = softmax.cap_scores(scores, scoring.soft_cap)
            if row_slopes is not None:
                scores -= row_slopes * (query_positions[:, None] - position[None, :])
            if at_edge:
                value_factors = tl.where(position < stop, value_factors, 1.0)
            factor_logs, inverses = softmax.log_and_inverse(value_factors)
            scores += factor_logs[None, :]
            if at_edge:
                scores = _mask(scores, query_positions, tl.where(position < stop, position, kv_len), scoring.window)
            output, row_max, totals = softmax.add_cached_values(output, row_max, totals, scores, values, inverses)
    inverse, log_sums = softmax.normalize(totals, row_max)
    return unsmooth(output * inverse[:, None], cache.value_smoothing, kv_head), log_sums


@triton.jit
def rotated_operand(
    queries: tl.tensor, smoothing: tl.tensor | None, kv_head: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """FP16 queries in the cache's coordinates, and the factor that turns each one's products into scores."""
    dims = tl.broadcast_to(tl.arange(0, queries.shape[1])[None, :], queries.shape[0], queries.shape[1])
    queries = rotate_queries(queries, dims, smoothing, kv_head)
    factors = tl.maximum(tl.max(tl.abs(queries), 1), 2.0**-60)
    return (queries * (1 / factors)[:, None]).to(tl.float16), factors * scale


@triton.jit
def attend_to_chunk(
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
    scoring: ScoreArgs,
    row_slopes: tl.tensor | None,
    TOKENS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Continue a normalised output over the request's own keys. Positions count from the chunk's start."""
    HEAD_SIZE: tl.constexpr = queries.shape[1]
    unit = scoring.scale if scoring.soft_cap is None else 1.0
    row_max = tl.maximum(log_sums / unit, NO_SCORE_YET)
    totals = tl.where(log_sums == MINUS_INFINITY, 0.0, 1.0)

    start = window_start(first_query, scoring.window)
    tiles = _split_tiles(start, last_query + 1, window_start(last_query, scoring.window), first_query + 1, TOKENS)
    for at_edge in tl.static_range(2):
        for step in range(tiles.edges if at_edge else tiles.plain):
            position = _nth_tile(tiles, step, at_edge) * TOKENS + tl.arange(0, TOKENS)
            token = first_token + (tl.minimum(position, last_query) if at_edge else position)
            scores = softmax.product(queries, tl.load(row_pointers(key, token[:, None], kv_head, HEAD_SIZE)).T, None)
            if scoring.soft_cap is not None:
                scores = softmax.cap_scores(scores * scoring.scale, scoring.soft_cap)
            if row_slopes is not None:
                scores -= row_slopes / unit * (query_positions[:, None] - position[None, :])
            if at_edge:
                scores = _mask(scores, query_positions, position, scoring.window)
            values = tl.load(row_pointers(value, token[:, None], kv_head, HEAD_SIZE))
            output, row_max, totals = softmax.add_values(output, row_max, totals, scores, values, unit)
    inverse, log_sums = softmax.normalize(totals, row_max * unit)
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
def _mask(scores: tl.tensor, query_positions: tl.tensor, key_positions: tl.tensor, window: tl.tensor) -> tl.tensor:
    age = query_positions[:, None] - key_positions[None, :]
    return tl.where(is_visible(age, window), scores, MINUS_INFINITY)
