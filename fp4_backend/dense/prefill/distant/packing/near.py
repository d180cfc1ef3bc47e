"""The parts of a segment that have 16 bits: its near pages and its header."""

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, high_bfloat16, page_block
from fp4_backend.cache.kernels.rotation import hadamard_columns, rotate
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.dense.prefill.distant import formats
from fp4_backend.dense.prefill.distant.packing.places import Source, Target, page_at, rotation_signs, smoothing_of
from fp4_backend.dense.prefill.distant.tiles import TILE, header_of
from fp4_backend.dense.prefill.workspace import prefetch_page, store_rows, store_side

_SIZE, _CENTRE_PAGE = tl.constexpr(formats.HEAD_SIZE), tl.constexpr(formats.CENTRE_PAGE)
_HEADER_ROWS = tl.constexpr(16)  # stored at once


@triton.jit
def unpack_near_pages(
    workspace: tl.tensor,
    first_page: tl.tensor,
    pages: tl.tuple,
    skipped: tl.tensor,
    cache: CacheArgs,
    source: Source,
    RING_DEPTH: tl.constexpr,
) -> None:
    """A range of a segment's, into 16 bits."""
    signs = rotation_signs(source)
    for page in range(pages[0], pages[1]):
        first = tl.cast(page, tl.int32) * PAGE
        first += tl.where(first < TILE, 0, skipped)
        if first < source.cached:
            prefetch_page(cache, page_block(cache, page_at(source, first + PAGE), source.kv_head))
            rows = load_rows(cache, page_at(source, first), source.kv_head, first, source.kv_len, PAGE, RING_DEPTH)
            store_rows(workspace, (first_page + page) * PAGE, rows, signs, cache, source.kv_head)


@triton.jit
def find_centre(cache: CacheArgs, source: Source) -> tl.tensor:
    first = tl.full((), _CENTRE_PAGE * PAGE, tl.int32)
    keys, factors, _, _ = load_rows(cache, page_at(source, first), source.kv_head, first, first, PAGE, 0)
    return tl.sum(keys.to(tl.float32) * factors[:, None], 0, keep_dims=True) * (1 / PAGE)


@triton.jit
def store_header(target: Target, cache: CacheArgs, source: Source) -> None:
    header = header_of(target.workspace, target.header)
    smoothing = smoothing_of(cache.smoothing, source)
    centre = rotate(target.centre, tl.arange(0, _SIZE)[None, :]) * smoothing
    leading = high_bfloat16(centre.to(tl.int32, bitcast=True))
    terms = tl.where(tl.arange(0, _HEADER_ROWS)[:, None] % 2 == 0, leading, centre - leading)
    for first in range(0, TILE, _HEADER_ROWS):
        signs, rows = hadamard_columns(first + tl.arange(0, _HEADER_ROWS), _SIZE).T, header + first * (2 * _SIZE)
        store_side(rows, signs.to(tl.float32) * smoothing, _SIZE)
        store_side(rows + _SIZE, terms, _SIZE)
