"""What a decode reads from the cache. The passes of a repair must agree on it."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import TILE
from fp4_backend.common.kernels.mask import Mask, cached_range


class Lengths(NamedTuple):
    query_offsets: tl.tensor
    kv_lens: tl.tensor
    mask: Mask


class VisibleRange(NamedTuple):
    first_token: tl.tensor
    kv_len: tl.tensor
    first_query: tl.tensor  # its position
    cached_stop: tl.tensor  # positions from here on are not read from the cache
    first_tile: tl.tensor
    stop_tile: tl.tensor


@triton.jit
def visible_range(lengths: Lengths, request: tl.tensor) -> VisibleRange:
    first_token, kv_len = tl.load(lengths.query_offsets + request), tl.load(lengths.kv_lens + request)
    queries = tl.load(lengths.query_offsets + request + 1) - first_token
    start, stop = cached_range(queries, kv_len, lengths.mask)
    return VisibleRange(first_token, kv_len, kv_len - queries, stop, start // TILE, (stop + (TILE - 1)) // TILE)


@triton.jit
def old_tiles_stop(kv_len: tl.tensor, RING_DEPTH: tl.constexpr) -> tl.tensor:
    """From this tile on, all tokens are the ring's."""
    return (tl.maximum(kv_len - RING_DEPTH, 0) + (TILE - 1)) // TILE
