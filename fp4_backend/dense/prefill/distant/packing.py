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
    Segment,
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
_COSTS = tl.constexpr((4, 4, 1, 6))  # of each kind of work in a share
_BFLOAT16_BITS = tl.constexpr(-0x10000)
_WARPS, _PROGRAMS = recoding.THREADS.value // 32, 2  # on a multiprocessor


class Source(NamedTuple):
    """Where one unit's keys and values are."""

    pages: tl.tensor  # its row of the page table
    kv_head: tl.tensor
    cached: tl.tensor
    kv_len: tl.tensor
    key: Rows
    value: Rows
    token_shift: tl.tensor  # from a position to its token of the chunk


class Share(NamedTuple):
    """A program's, of a segment's near pages, its header, and its tiles from the cache and from the chunk."""

    first_near: tl.tensor
    stop_near: tl.tensor
    has_header: tl.tensor
    first_cached: tl.tensor
    stop_cached: tl.tensor
    first_given: tl.tensor
    stop_given: tl.tensor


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
    """A program has a run of the workspace's pages, and does as much of the work of the segments there."""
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
        if segment.pages <= planned_pages:
            share = _share_of(segment, index - first_page, next_index - first_page, planned_pages)
            _fill(workspace, eight_bit.scales, first_page, segment, share, cache, source, RING_DEPTH)
        index = next_index


@triton.jit
def _share_of(segment: Segment, first: tl.tensor, stop: tl.tensor, whole: tl.tensor) -> Share:
    """The work that starts within this part of the `whole`, when all is laid out by its cost."""
    cached = tl.minimum(tl.maximum(segment.cached - 1, 0) // TILE, segment.tiles)
    counts = segment.near_pages, tl.minimum(segment.tiles, 1), cached, segment.tiles - cached
    total = tl.zeros((), tl.int64)
    for kind in tl.static_range(len(counts)):
        total += counts[kind] * _COSTS[kind]
    first, stop = (first * total // whole).to(tl.int32), (stop * total // whole).to(tl.int32)
    ranges: tl.tuple = ()
    for kind in tl.static_range(len(counts)):
        cost = counts[kind] * _COSTS[kind]
        ranges += (tl.cdiv(tl.minimum(first, cost), _COSTS[kind]), tl.cdiv(tl.minimum(stop, cost), _COSTS[kind]))
        first, stop = tl.maximum(first - cost, 0), tl.maximum(stop - cost, 0)
    return Share(
        ranges[0], ranges[1], ranges[2] < ranges[3], ranges[4], ranges[5], cached + ranges[6], cached + ranges[7]
    )


@triton.jit
def _fill(
    workspace: tl.tensor,
    scales: tl.tensor,
    first_page: tl.tensor,
    segment: Segment,
    share: Share,
    cache: CacheArgs,
    source: Source,
    RING_DEPTH: tl.constexpr,
) -> None:
    if share.first_near < share.stop_near:
        near = share.first_near, share.stop_near
        _unpack_near_pages(workspace, first_page, near, segment.skipped, cache, source, RING_DEPTH)
    if share.has_header | (share.first_cached < share.stop_cached) | (share.first_given < share.stop_given):
        target = Target(workspace, scales, first_page + segment.near_pages, _centre(cache, source))
        if share.has_header:
            _store_header(target, cache, source)
        _recode_tiles(target, share.first_cached, share.stop_cached, cache, source)
        if share.first_given < share.stop_given:
            signs = _signs(source)
            for tile in range(share.first_given, share.stop_given):
                _pack_given_tile(target, tl.cast(tile, tl.int32), cache, source, signs)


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
def _recode_tiles(target: Target, tile: tl.tensor, stop: tl.tensor, cache: CacheArgs, source: Source) -> None:
    """Those that start in the cache. Each side's bytes are on their way while the other side is recoded."""
    if tile < stop:
        centre = recoding.share_centre(target.centre)
        smoothing = recoding.share_smoothing(_scales(cache.value_smoothing, source))
        blocks, next_blocks = _blocks_of(cache, source, tile), _blocks_of(cache, source, tile + 1)
        keys = recoding.read_keys(blocks[0], cache), recoding.read_keys(blocks[1], cache)
        while tile < stop:
            later_blocks = _blocks_of(cache, source, tile + 2)
            values = recoding.read_values(blocks[0], cache) + recoding.read_values(blocks[1], cache)
            for page in tl.static_range(TILE_PAGES):
                prefetch_page(cache, next_blocks[page])
            place, scales = _place_of(target, tile), scales_of(target.scales, target.header, tile)
            tl.store(scales, recoding.recode_keys(keys, centre, place) * _SIZE**-0.5)
            keys = recoding.read_keys(next_blocks[0], cache), recoding.read_keys(next_blocks[1], cache)
            tl.store(scales + 1, recoding.recode_values(values, smoothing, place + 2 * _SIZE))
            tile, blocks, next_blocks = tile + 1, next_blocks, later_blocks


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
