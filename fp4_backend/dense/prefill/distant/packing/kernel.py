"""One launch fills a round's segments, and shares their work out by its cost."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import CacheArgs, cache_args
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.common.tuning import registers_for
from fp4_backend.dense.prefill.distant.packing import recoding
from fp4_backend.dense.prefill.distant.packing.cached import recode_tiles
from fp4_backend.dense.prefill.distant.packing.given import pack_given_tile
from fp4_backend.dense.prefill.distant.packing.near import find_centre, store_header, unpack_near_pages
from fp4_backend.dense.prefill.distant.packing.places import Source, Target, rotation_signs
from fp4_backend.dense.prefill.distant.tiles import TILE, EightBitArgs, Segment, describe_segment
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.dense.prefill.units import Round, round_of, segment_at, share_of_round, units_of

_COSTS = tl.constexpr((4, 4, 1, 6))  # of a near page, a header, a cached tile and a tile of the chunk
_WARPS, _PROGRAMS = recoding.THREADS.value // 32, 2  # on a multiprocessor; a third would spill


class Share(NamedTuple):
    """A program's, of a segment's near pages, its header, and its tiles from the cache and from the chunk."""

    first_near: tl.tensor
    stop_near: tl.tensor
    has_header: tl.tensor
    first_cached: tl.tensor
    stop_cached: tl.tensor
    first_given: tl.tensor
    stop_given: tl.tensor


def allocate_scales(pages: int, query: torch.Tensor) -> torch.Tensor:
    return query.new_empty(pages, 2, dtype=torch.float32)


def pack_segments(
    workspace: torch.Tensor, eight_bit: EightBitArgs, params: AttentionParams, plan: PrefillPlan, this_round: int
) -> None:
    assert params.chunk is not None
    cache, batch, gpu = params.cache, params.batch, params.gpu
    _launch(
        (min(plan.layout.workspace_pages, _PROGRAMS * gpu.multiprocessors),),
        workspace.device,
        workspace,
        eight_bit,
        cache_args(cache),
        *map(as_rows, params.chunk),
        round_of(plan, batch, this_round),
        RING_DEPTH=cache.ring.depth,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=_WARPS,
        maxnreg=registers_for(_PROGRAMS * _WARPS),
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit(do_not_specialize=["work"])
def pack_segments_kernel(
    workspace: tl.tensor,
    eight_bit: EightBitArgs,
    cache: CacheArgs,
    key: Rows,
    value: Rows,
    work: Round,
    RING_DEPTH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program has a run of the workspace's pages, and does as much of the work of the segments there."""
    follow_previous_kernel(DEPENDENT_LAUNCH)
    units = units_of(work)
    round_start, index, last_index = share_of_round(units, work.number)
    while index < last_index:
        unit, first_page, planned_pages = segment_at(units, round_start, index)
        next_index = tl.minimum(first_page + planned_pages, last_index)
        request = work.first_request + unit.request
        first_token, kv_len = tl.load(work.query_offsets + request), tl.load(work.kv_lens + request)
        query_len = tl.load(work.query_offsets + request + 1) - first_token
        segment = describe_segment(query_len, kv_len, eight_bit.least_keys)
        pages = work.page_table + request.to(tl.int64) * work.table_stride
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
        unpack_near_pages(workspace, first_page, near, segment.skipped, cache, source, RING_DEPTH)
    if share.has_header | (share.first_cached < share.stop_cached) | (share.first_given < share.stop_given):
        target = Target(workspace, scales, first_page + segment.near_pages, find_centre(cache, source))
        if share.has_header:
            store_header(target, cache, source)
        recode_tiles(target, share.first_cached, share.stop_cached, cache, source)
        if share.first_given < share.stop_given:
            signs = rotation_signs(source)
            for tile in range(share.first_given, share.stop_given):
                pack_given_tile(target, tl.cast(tile, tl.int32), cache, source, signs)


_launch = Relauncher(pack_segments_kernel)
