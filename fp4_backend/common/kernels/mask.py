"""Which keys a query sees. Positions count from a request's first token, and a key's age is how far behind it lies."""

from typing import NamedTuple

import triton
import triton.language as tl


class Mask(NamedTuple):
    window: tl.tensor
    exact_chunks: tl.tensor  # whether a chunk's own keys come from the model, and not from the cache


@triton.jit
def window_start(position: tl.tensor, window: tl.tensor) -> tl.tensor:
    """The first key that a query at this position sees."""
    return tl.maximum(position - window + 1, 0)


@triton.jit
def is_visible(age: tl.tensor, window: tl.tensor) -> tl.tensor:
    return (age >= 0) & (age < window)


@triton.jit
def cached_range(query_len: tl.tensor, kv_len: tl.tensor, mask: Mask) -> tuple[tl.tensor, tl.tensor]:
    """The positions that some query of a request reads from the cache. A lone query reads even its own there."""
    prefix_len = kv_len - query_len
    stop = tl.where((mask.exact_chunks != 0) & (query_len > 1), prefix_len, kv_len)
    return window_start(prefix_len, mask.window), stop
