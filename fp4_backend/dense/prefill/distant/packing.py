"""Filling a round's segments in one pass over the cached pages and the chunk, in place of the 16-bit unpacking."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, cache_args, page_block
from fp4_backend.cache.kernels.quantize import round_to_bfloat16
from fp4_backend.cache.kernels.rotation import hadamard_signs, rotate, unsmooth
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.mask import Mask, cached_range
from fp4_backend.common.kernels.rows import Rows, as_rows, row_pointers, row_starts
from fp4_backend.common.scoring import NO_WINDOW
from fp4_backend.dense.prefill.distant import formats
from fp4_backend.dense.prefill.distant.codes import largest_bits, to_e4m3, to_int8
from fp4_backend.dense.prefill.distant.tiles import TILE, TILE_PAGES, column_of, describe_segment, pair_row, scales_of
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.dense.prefill.units import Units, segment_at, share_of_round
from fp4_backend.dense.prefill.workspace import prefetch_lines, prefetch_page, store_rows, store_side

_SIZE, _CENTRE_PAGE = tl.constexpr(formats.HEAD_SIZE), tl.constexpr(formats.CENTRE_PAGE)
_LARGEST_INT8, _VALUE_HEADROOM = tl.constexpr(formats.LARGEST_INT8), tl.constexpr(formats.VALUE_HEADROOM)
_LEAST_SIZE, _NO_WINDOW = tl.constexpr(formats.LEAST_SIZE), tl.constexpr(NO_WINDOW)
_EXPONENT_BITS = tl.constexpr(0x7F800000)
_ROW_BYTES = tl.constexpr(4 * formats.HEAD_SIZE)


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
    workspace: torch.Tensor, scales: torch.Tensor, params: AttentionParams, plan: PrefillPlan, this_round: int
) -> None:
    assert params.chunk is not None
    cache, batch, gpu, requests = params.cache, params.batch, params.gpu, plan.shape.span.requests
    _launch(
        (min(plan.layout.workspace_pages, gpu.multiprocessors),),
        workspace.device,
        workspace,
        scales,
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
        num_warps=8,
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit(
    do_not_specialize=["first_request", "num_requests", "kv_heads", "round_pages", "this_round", "table_stride"],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens", "page_table"],
)
def pack_segments_kernel(
    workspace: tl.tensor,
    scales: tl.tensor,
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
    signs = hadamard_signs(_SIZE)
    follow_previous_kernel(DEPENDENT_LAUNCH)
    units = Units(table, num_requests, kv_heads, round_pages)
    round_start, index, last_index = share_of_round(units, this_round)
    while index < last_index:
        unit, first_page, planned_pages = segment_at(units, round_start, index)
        next_index = tl.minimum(first_page + planned_pages, last_index)
        request = first_request + unit.request
        first_token, kv_len = tl.load(query_offsets + request), tl.load(kv_lens + request)
        query_len = tl.load(query_offsets + request + 1) - first_token
        cached, prefix_len = cached_range(query_len, kv_len, Mask(_NO_WINDOW, 1))[1], kv_len - query_len
        pages = page_table + request.to(tl.int64) * table_stride
        source = Source(pages, unit.kv_head, cached, kv_len, key, value, first_token - prefix_len)
        segment = describe_segment(prefix_len, cached, kv_len)
        header = first_page + segment.near_pages
        stop = tl.where(segment.pages > planned_pages, index, next_index)

        for page in range(index - first_page, tl.minimum(stop, header) - first_page):
            first = tl.cast(page, tl.int32) * PAGE
            first += tl.where(first < TILE, 0, segment.skipped)
            if first < cached:
                rows = load_rows(cache, tl.load(pages + first // PAGE), unit.kv_head, first, kv_len, PAGE, RING_DEPTH)
                store_rows(workspace, (first_page + page) * PAGE, rows, signs, cache, unit.kv_head)
        if (segment.tiles > 0) & (stop > tl.maximum(header, index)):
            centre, rotated_centre = _centre(cache, source, signs, workspace.dtype.element_ty)
            if index <= header:
                _store_header(workspace + header.to(tl.int64) * (PAGE * 2 * _SIZE), cache, source, signs, centre)
            target, first_tile = Target(workspace, scales, header, rotated_centre), header + TILE_PAGES
            tile, stop_tile = tl.maximum(index - first_tile, 0), tl.minimum(stop - first_tile, segment.tiles)
            # Loops of their own keep branches out of the tiles, whose loads then overlap.
            while (tile < stop_tile) & ((tile + 2) * TILE <= cached):
                _pack_tile(target, tile, cache, source, signs, CACHED=True, GIVEN=False)
                tile += 1
            if (tile < stop_tile) & ((tile + 1) * TILE < cached):
                _pack_tile(target, tile, cache, source, signs, CACHED=True, GIVEN=True)
                tile += 1
            while tile < stop_tile:
                _pack_tile(target, tile, cache, source, signs, CACHED=False, GIVEN=True)
                tile += 1
        index = next_index


@triton.jit
def _centre(cache: CacheArgs, source: Source, signs: tl.tensor, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """As [1, dim]: in the model's coordinates and type, and exactly the same vector in the cache's."""
    dims, smoothing = tl.arange(0, _SIZE)[None, :], _smoothing(cache, source)
    mean = tl.sum(
        _load_keys(cache, source, tl.full((), _CENTRE_PAGE * PAGE, tl.int32), signs, True, True), 0, keep_dims=True
    ) * (1 / PAGE)
    centre = rotate(mean, dims) * smoothing
    if dtype == tl.bfloat16:
        centre = round_to_bfloat16(centre)
    else:
        centre = tl.clamp(centre, -65504.0, 65504.0, tl.PropagateNan.ALL).to(dtype).to(tl.float32)
    return centre, rotate(centre / smoothing, dims)


@triton.jit
def _store_header(header: tl.tensor, cache: CacheArgs, source: Source, signs: tl.tensor, centre: tl.tensor) -> None:
    store_side(header, signs.to(tl.float32) * _smoothing(cache, source), _SIZE)
    store_side(header + _SIZE, tl.broadcast_to(centre, TILE, _SIZE), _SIZE)


@triton.jit
def _pack_tile(
    target: Target,
    tile: tl.tensor,
    cache: CacheArgs,
    source: Source,
    signs: tl.tensor,
    CACHED: tl.constexpr,
    GIVEN: tl.constexpr,
) -> None:
    """The last two say whether it has tokens of the cache, and of the chunk."""
    first, token, dim = (tile + 1) * TILE, tl.arange(0, PAGE), tl.arange(0, _SIZE)
    pair = target.workspace.to(tl.pointer_type(tl.int8)) + pair_row(target.header, tile // 2).to(tl.int64) * _ROW_BYTES
    place, scales = pair + tile % 2 * _SIZE, scales_of(target.scales, target.header, tile)
    if CACHED:
        for page in tl.static_range(TILE_PAGES):
            next_page = _page_at(source, first + TILE + page * PAGE)
            prefetch_page(cache, page_block(cache, next_page, source.kv_head))
    else:
        _prefetch_given(source, source.value, first)
        _prefetch_given(source, source.key, first + TILE)

    low = _load_keys(cache, source, first, signs, CACHED, GIVEN) - target.centre
    high = _load_keys(cache, source, first + PAGE, signs, CACHED, GIVEN) - target.centre
    scale = _largest(low, high).to(tl.float32, bitcast=True) * (1 / _LARGEST_INT8)
    keys = place + column_of(token)[:, None] * _ROW_BYTES + dim[None, :]
    tl.store(keys, to_int8(low * (1 / scale)))
    tl.store(keys + PAGE * _ROW_BYTES, to_int8(high * (1 / scale)))
    tl.store(scales, scale * _SIZE**-0.5)  # which normalises the header's matrix

    low, high = (
        _load_values(cache, source, first, CACHED, GIVEN),
        _load_values(cache, source, first + PAGE, CACHED, GIVEN),
    )
    scale = (_largest(low, high) & _EXPONENT_BITS).to(tl.float32, bitcast=True) * (1 / _VALUE_HEADROOM)
    values = place + 2 * _SIZE + dim[None, :] * _ROW_BYTES + token[:, None]
    tl.store(values, to_e4m3(low * (1 / scale)))
    tl.store(values + PAGE, to_e4m3(high * (1 / scale)))
    tl.store(scales + 1, scale)


@triton.jit
def _largest(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return largest_bits(tl.maximum(tl.abs(low), tl.abs(high), tl.PropagateNan.ALL), None)


@triton.jit
def _load_keys(
    cache: CacheArgs, source: Source, first: tl.tensor, signs: tl.tensor, CACHED: tl.constexpr, GIVEN: tl.constexpr
) -> tl.tensor:
    """A page's worth, in FP32 and the cache's coordinates."""
    position = (first + tl.arange(0, PAGE))[:, None]
    if CACHED:
        rows, factors, _, _ = _load_page(cache, source, first)
        keys = rows.to(tl.float32) * factors[:, None]
    if GIVEN:
        given = _load_given(source, source.key, position) * (1 / _smoothing(cache, source))
        sizes = tl.maximum(tl.max(tl.abs(given), 1, keep_dims=True), _LEAST_SIZE)
        rotated = tl.dot((given * (1 / sizes)).to(tl.float16), signs) * (sizes * _SIZE**-0.5)
        keys = tl.where(position < source.cached, keys, rotated) if CACHED else rotated
    return keys


@triton.jit
def _load_values(
    cache: CacheArgs, source: Source, first: tl.tensor, CACHED: tl.constexpr, GIVEN: tl.constexpr
) -> tl.tensor:
    position = (first + tl.arange(0, PAGE))[:, None]
    if CACHED:
        _, _, rows, factors = _load_page(cache, source, first)
        values = unsmooth(rows.to(tl.float32) * factors[:, None], cache.value_smoothing, source.kv_head)
    if GIVEN:
        given = _load_given(source, source.value, position)
        values = tl.where(position < source.cached, values, given) if CACHED else given
    return values


@triton.jit
def _page_at(source: Source, position: tl.tensor) -> tl.tensor:
    return tl.load(source.pages + tl.minimum(position, source.kv_len - 1) // PAGE)


@triton.jit
def _load_page(cache: CacheArgs, source: Source, first: tl.tensor) -> tl.tuple:
    return load_rows(cache, _page_at(source, first), source.kv_head, first, source.kv_len, PAGE, 0)


@triton.jit
def _load_given(source: Source, rows: Rows, position: tl.tensor) -> tl.tensor:
    pointers = row_pointers(rows, position + source.token_shift, source.kv_head, _SIZE)
    return tl.load(pointers, position >= source.cached, 0.0).to(tl.float32)


@triton.jit
def _prefetch_given(source: Source, rows: Rows, first: tl.tensor) -> None:
    line = tl.arange(0, 2 * TILE)
    token = tl.minimum(first + line // 2, source.kv_len - 1) + source.token_shift
    prefetch_lines(row_starts(rows, token, source.kv_head) + line % 2 * (_SIZE // 2))


@triton.jit
def _smoothing(cache: CacheArgs, source: Source) -> tl.tensor:
    return unsmooth(tl.full((1, _SIZE), 1.0, tl.float32), cache.smoothing, source.kv_head)


_launch = Relauncher(pack_segments_kernel)
