"""Where a unit's keys and values come from, and where its tiles go."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.kernels.rotation import hadamard_columns, unsmooth
from fp4_backend.common.kernels.rows import Rows
from fp4_backend.dense.prefill.distant import formats

_SIZE = tl.constexpr(formats.HEAD_SIZE)


class Source(NamedTuple):
    """Where one unit's keys and values are."""

    pages: tl.tensor  # its row of the page table
    kv_head: tl.tensor
    cached: tl.tensor
    kv_len: tl.tensor
    key: Rows
    value: Rows
    token_shift: tl.tensor  # from a position to its token of the chunk


class Target(NamedTuple):
    workspace: tl.tensor
    scales: tl.tensor
    header: tl.tensor
    centre: tl.tensor  # [1, dim], in the cache's coordinates


@triton.jit
def page_at(source: Source, position: tl.tensor) -> tl.tensor:
    return tl.load(source.pages + tl.minimum(position, source.kv_len - 1) // PAGE)


@triton.jit
def smoothing_of(smoothing: tl.tensor | None, source: Source) -> tl.tensor:
    return unsmooth(tl.full((1, _SIZE), 1.0, tl.float32), smoothing, source.kv_head)


@triton.jit
def rotation_signs(source: Source) -> tl.tensor:
    """With a zero that the compiler cannot foresee, or all programs would build them, which takes as long as a tile."""
    return hadamard_columns(tl.arange(0, _SIZE) + (source.kv_head >> 30), _SIZE)
