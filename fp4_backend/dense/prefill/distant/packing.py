"""Filling a round's segments in one pass over the cached pages and the chunk, in place of the 16-bit unpacking."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, cache_args, page_block
from fp4_backend.cache.kernels.rotation import hadamard_columns, rotate, unsmooth
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows, as_rows, row_pointers, row_starts
from fp4_backend.common.tuning import registers_for
from fp4_backend.dense.prefill.distant import formats, recoding
from fp4_backend.dense.prefill.distant.codes import INFINITY_BITS, largest_bits, to_e4m3, to_int8
from fp4_backend.dense.prefill.distant.tiles import (
    ROW_BYTES,
    TILE,
    TILE_PAGES,
    EightBitArgs,
    column_of,
    describe_segment,
    pair_row,
    scales_of,
)
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.dense.prefill.units import Units, segment_at, share_of_round
from fp4_backend.dense.prefill.workspace import prefetch_lines, prefetch_page, store_rows, store_side

_SIZE, _CENTRE_PAGE = tl.constexpr(formats.HEAD_SIZE), tl.constexpr(formats.CENTRE_PAGE)
_LARGEST_INT8, _VALUE_HEADROOM = tl.constexpr(formats.LARGEST_INT8), tl.constexpr(formats.VALUE_HEADROOM)
_LEAST_SIZE = tl.constexpr(formats.LEAST_SIZE)
_HEADER_ROWS = tl.constexpr(16)  # stored at once
_BFLOAT16_BITS = tl.constexpr(-0x10000)
_WARPS, _PROGRAMS = recoding.THREADS.value // 32, 3  # on a multiprocessor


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


def allocate_scales(pages: int, query: torch.Tensor) -> torch.Tensor:
    return query.new_empty(pages, 2, dtype=torch.float32)


def pack_segments(
    workspace: torch.Tensor, eight_bit: EightBitArgs, params: AttentionParams, plan: PrefillPlan, this_round: int
) -> None:
    assert params.chunk is not None
    cache, batch, gpu, requests = params.cache, params.batch, params.gpu, plan.shape.span.requests
    _launch(
        (min(plan.layout.workspace_pages, _PROGRAMS * gpu.multiprocessors),),
        workspace.device,
        workspace,
        eight_bit,
        cache_args(cache),
        *map(as_rows, params.chunk),
        plan.table,
        requests.start,
        len(requests),
        cache.kv_heads,
        plan.layout.round_pages,
        this_round,
        batch.query_offsets,
        batch.kv_lens,
        batch.page_table,
        batch.page_table.stride(0),
        RING_DEPTH=cache.ring.depth,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=_WARPS,
        maxnreg=registers_for(_PROGRAMS * _WARPS),
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit(
    do_not_specialize=["first_request", "num_requests", "kv_heads", "round_pages", "this_round", "table_stride"],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens", "page_table"],
)
def pack_segments_kernel(
    workspace: tl.tensor,
    eight_bit: EightBitArgs,
    cache: CacheArgs,
    key: Rows,
    value: Rows,
    table: tl.tensor,
    first_request: tl.tensor,
    num_requests: tl.tensor,
    kv_heads: tl.tensor,
    round_pages: tl.tensor,
    this_round: tl.tensor,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    RING_DEPTH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program takes neighbouring pages of the workspace, and a distant tile is as large as one."""
    follow_previous_kernel(DEPENDENT_LAUNCH)
    units = Units(table, num_requests, kv_heads, round_pages)
    round_start, index, last_index = share_of_round(units, this_round)
    while index < last_index:
        unit, first_page, planned_pages = segment_at(units, round_start, index)
        next_index = tl.minimum(first_page + planned_pages, last_index)
        request = first_request + unit.request
        first_token, kv_len = tl.load(query_offsets + request), tl.load(kv_lens + request)
        query_len = tl.load(query_offsets + request + 1) - first_token
        segment = describe_segment(query_len, kv_len, eight_bit.least_keys)
        pages = page_table + request.to(tl.int64) * table_stride
        source = Source(pages, unit.kv_head, segment.cached, kv_len, key, value, first_token + query_len - kv_len)
        header = first_page + segment.near_pages
        stop = tl.where(segment.pages > planned_pages, index, next_index)

        if index < tl.minimum(stop, header):
            near = index - first_page, tl.minimum(stop, header) - first_page
            _unpack_near_pages(workspace, first_page, near, segment.skipped, cache, source, RING_DEPTH)
        if (segment.tiles > 0) & (stop > tl.maximum(header, index)):
            target, first_tile = (
                Target(workspace, eight_bit.scales, header, _centre(cache, source)),
                header + TILE_PAGES,
            )
            if index <= header:
                _store_header(target, cache, source)
            tile, stop_tile = tl.maximum(index - first_tile, 0), tl.minimum(stop - first_tile, segment.tiles)
            tile = _recode_tiles(target, tile, tl.minimum(stop_tile, (segment.cached - 1) // TILE), cache, source)
            if tile < stop_tile:
                signs = _signs(source)
                while tile < stop_tile:
                    _pack_given_tile(target, tile, cache, source, signs)
                    tile += 1
        index = next_index


@triton.jit
def _unpack_near_pages(
    workspace: tl.tensor,
    first_page: tl.tensor,
    pages: tl.tuple,
    skipped: tl.tensor,
    cache: CacheArgs,
    source: Source,
    RING_DEPTH: tl.constexpr,
) -> None:
    """A range of a segment's, into 16 bits."""
    signs = _signs(source)
    for page in range(pages[0], pages[1]):
        first = tl.cast(page, tl.int32) * PAGE
        first += tl.where(first < TILE, 0, skipped)
        if first < source.cached:
            prefetch_page(cache, page_block(cache, _page_at(source, first + PAGE), source.kv_head))
            rows = load_rows(cache, _page_at(source, first), source.kv_head, first, source.kv_len, PAGE, RING_DEPTH)
            store_rows(workspace, (first_page + page) * PAGE, rows, signs, cache, source.kv_head)


@triton.jit
def _signs(source: Source) -> tl.tensor:
    """With a zero that the compiler cannot foresee, or all programs would build them, which takes as long as a tile."""
    return hadamard_columns(tl.arange(0, _SIZE) + (source.kv_head >> 30), _SIZE)


@triton.jit
def _centre(cache: CacheArgs, source: Source) -> tl.tensor:
    first = tl.full((), _CENTRE_PAGE * PAGE, tl.int32)
    keys, factors, _, _ = load_rows(cache, _page_at(source, first), source.kv_head, first, first, PAGE, 0)
    return tl.sum(keys.to(tl.float32) * factors[:, None], 0, keep_dims=True) * (1 / PAGE)


@triton.jit
def _store_header(target: Target, cache: CacheArgs, source: Source) -> None:
    header, smoothing = (
        target.workspace + target.header.to(tl.int64) * (PAGE * 2 * _SIZE),
        _scales(cache.smoothing, source),
    )
    centre = rotate(target.centre, tl.arange(0, _SIZE)[None, :]) * smoothing
    leading = (centre.to(tl.int32, bitcast=True) & _BFLOAT16_BITS).to(tl.float32, bitcast=True)
    terms = tl.where(tl.arange(0, _HEADER_ROWS)[:, None] % 2 == 0, leading, centre - leading)
    for first in range(0, TILE, _HEADER_ROWS):
        signs, rows = hadamard_columns(first + tl.arange(0, _HEADER_ROWS), _SIZE).T, header + first * (2 * _SIZE)
        store_side(rows, signs.to(tl.float32) * smoothing, _SIZE)
        store_side(rows + _SIZE, terms, _SIZE)


@triton.jit
def _recode_tiles(target: Target, tile: tl.tensor, stop: tl.tensor, cache: CacheArgs, source: Source) -> tl.tensor:
    """Those before `stop` start in the cache, and are read from it whole. Returns the next."""
    if tile < stop:
        centre = recoding.share_centre(target.centre)
        smoothing = recoding.share_smoothing(_scales(cache.value_smoothing, source))
        blocks = _blocks_of(cache, source, tile)
        while tile < stop:
            next_blocks = _blocks_of(cache, source, tile + 1)
            for page in tl.static_range(TILE_PAGES):
                prefetch_page(cache, next_blocks[page])
            place, scales = _place_of(target, tile), scales_of(target.scales, target.header, tile)
            tl.store(scales, recoding.recode_keys(blocks, cache, centre, place) * _SIZE**-0.5)
            tl.store(scales + 1, recoding.recode_values(blocks, cache, smoothing, place + 2 * _SIZE))
            tile, blocks = tile + 1, next_blocks
    return tile


@triton.jit
def _blocks_of(cache: CacheArgs, source: Source, tile: tl.tensor) -> tl.tuple:
    low, high = _page_at(source, (tile + 1) * TILE), _page_at(source, (tile + 1) * TILE + PAGE)
    return page_block(cache, low, source.kv_head), page_block(cache, high, source.kv_head)


@triton.jit
def _place_of(target: Target, tile: tl.tensor) -> tl.tensor:
    pair = target.workspace.to(tl.pointer_type(tl.int8)) + pair_row(target.header, tile // 2).to(tl.int64) * ROW_BYTES
    return pair + tile % 2 * _SIZE


@triton.jit
def _pack_given_tile(target: Target, tile: tl.tensor, cache: CacheArgs, source: Source, signs: tl.tensor) -> None:
    first, token, dim = (tile + 1) * TILE, tl.arange(0, PAGE), tl.arange(0, _SIZE)
    place, scales = _place_of(target, tile), scales_of(target.scales, target.header, tile)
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
    keys, sizes = _normalize(_load_given(source, source.key, first) * (1 / _scales(cache.smoothing, source)))
    return tl.dot(keys, signs) * (sizes * _SIZE**-0.5)


@triton.jit
def _page_at(source: Source, position: tl.tensor) -> tl.tensor:
    return tl.load(source.pages + tl.minimum(position, source.kv_len - 1) // PAGE)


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


@triton.jit
def _scales(smoothing: tl.tensor | None, source: Source) -> tl.tensor:
    return unsmooth(tl.full((1, _SIZE), 1.0, tl.float32), smoothing, source.kv_head)


_launch = Relauncher(pack_segments_kernel)
