"""Packing a tile of the chunk's own keys and values."""

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, CacheArgs
from fp4_backend.common.kernels.rows import Rows, row_pointers, row_starts
from fp4_backend.dense.prefill.distant import formats
from fp4_backend.dense.prefill.distant.codes import INFINITY_BITS, largest_bits, to_e4m3, to_int8
from fp4_backend.dense.prefill.distant.packing.places import Source, Target, smoothing_of
from fp4_backend.dense.prefill.distant.tiles import ROW_BYTES, TILE, column_of, place_of, scales_of
from fp4_backend.dense.prefill.workspace import prefetch_lines

_SIZE, _LEAST_SIZE = tl.constexpr(formats.HEAD_SIZE), tl.constexpr(formats.LEAST_SIZE)
_LARGEST_INT8, _VALUE_HEADROOM = tl.constexpr(formats.LARGEST_INT8), tl.constexpr(formats.VALUE_HEADROOM)


@triton.jit
def pack_given_tile(target: Target, tile: tl.tensor, cache: CacheArgs, source: Source, signs: tl.tensor) -> None:
    first, token, dim = (tile + 1) * TILE, tl.arange(0, PAGE), tl.arange(0, _SIZE)
    place, scales = place_of(target.workspace, target.header, tile), scales_of(target.scales, target.header, tile)
    _prefetch_given(source, source.value, first)
    _prefetch_given(source, source.key, first + TILE)
    low, low_sizes = _normalize(_rotate_given(cache, source, first, signs) - target.centre)
    high, high_sizes = _normalize(_rotate_given(cache, source, first + PAGE, signs) - target.centre)
    largest = largest_bits(tl.maximum(low_sizes, high_sizes, tl.PropagateNan.ALL), None)
    scale = largest.to(tl.float32, bitcast=True) * (1 / _LARGEST_INT8)
    keys = place + column_of(token)[:, None] * ROW_BYTES + dim[None, :]
    tl.store(keys, to_int8(low.to(tl.float32) * (low_sizes * (1 / scale))))
    tl.store(keys + PAGE * ROW_BYTES, to_int8(high.to(tl.float32) * (high_sizes * (1 / scale))))
    tl.store(scales, scale * _SIZE**-0.5)  # which normalises the header's matrix

    largest = tl.zeros((), tl.int32)
    for start in range(0, TILE, PAGE):
        largest = tl.maximum(largest, largest_bits(tl.abs(_load_given(source, source.value, first + start)), None))
    scale = (largest & INFINITY_BITS).to(tl.float32, bitcast=True) * (1 / _VALUE_HEADROOM)
    for start in range(0, TILE, PAGE):  # again, since the registers cannot hold them
        values = _load_given(source, source.value, first + start) * (1 / scale)
        tl.store(place + (2 * _SIZE + start) + dim[None, :] * ROW_BYTES + token[:, None], to_e4m3(values))
    tl.store(scales + 1, scale)


@triton.jit
def _normalize(rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """FP32 rows as FP16, and what each was divided by."""
    sizes = tl.maximum(tl.max(tl.abs(rows), 1, keep_dims=True), _LEAST_SIZE, tl.PropagateNan.ALL)
    return (rows * (1 / sizes)).to(tl.float16), sizes


@triton.jit
def _rotate_given(cache: CacheArgs, source: Source, first: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """A page's worth of keys, in FP32 and the cache's coordinates."""
    keys, sizes = _normalize(_load_given(source, source.key, first) * (1 / smoothing_of(cache.smoothing, source)))
    return tl.dot(keys, signs) * (sizes * _SIZE**-0.5)


@triton.jit
def _load_given(source: Source, rows: Rows, first: tl.tensor) -> tl.tensor:
    """A page's worth."""
    token = (first + source.token_shift + tl.arange(0, PAGE))[:, None]
    return tl.load(row_pointers(rows, token, source.kv_head, _SIZE)).to(tl.float32)


@triton.jit
def _prefetch_given(source: Source, rows: Rows, first: tl.tensor) -> None:
    line = tl.arange(0, 2 * TILE)
    token = tl.minimum(first + line // 2, source.kv_len - 1) + source.token_shift
    prefetch_lines(row_starts(rows, token, source.kv_head) + line % 2 * (_SIZE // 2))
