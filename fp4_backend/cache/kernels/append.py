"""Quantise a step's keys and values into pages and the ring, in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.formats import padded_size
from fp4_backend.cache.kernels import lanes, layout, quantize
from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, cache_args
from fp4_backend.cache.kernels.quantize import Plane
from fp4_backend.cache.kernels.rotation import rotate
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows, as_rows, padded, row_starts

MANY_VALUES = 1 << 18  # from here on, fewer instructions count for more than a shorter chain of them
_INTERPRETED_TOKENS = 64  # the interpreter's time goes by programs, not by elements


class Tiling(NamedTuple):
    in_lane: int  # the dims of one token that a lane has
    warps: int
    registers: int


_FEW = Tiling(in_lane=4, warps=4, registers=64)
_MANY = Tiling(in_lane=16, warps=4, registers=128)  # a lane has a whole group, and searches with no shuffles


class Destination(NamedTuple):
    """Where a run of one KV head's tokens goes, as [token, lane]."""

    head: tl.tensor
    slot: tl.tensor
    written: tl.tensor  # false for padding
    ring_row: tl.tensor
    held: tl.tensor  # whether the ring has an entry for the token


def append(
    key: torch.Tensor,
    value: torch.Tensor,
    cache: PagedCache,
    slots: torch.Tensor,
    gpu: DeviceInfo,
    quarantine: bool = False,
) -> None:
    num_tokens, width = slots.shape[0], padded_size(cache.head_size)
    tiling = _MANY if num_tokens * cache.kv_heads * cache.head_size >= MANY_VALUES else _FEW
    tokens = tiling.warps * 32 * tiling.in_lane // width if gpu.is_gpu else _INTERPRETED_TOKENS
    _launch(
        (-(-num_tokens // tokens), cache.kv_heads, 2),
        slots.device,
        as_rows(key),
        as_rows(value),
        cache_args(cache),
        slots,
        num_tokens,
        int(quarantine),
        cache.ring.broken_rows,
        RING_DEPTH=cache.ring.depth,
        TOKENS=tokens,
        IN_LANE=tiling.in_lane,
        REFIT_KEYS=cache.refit_keys,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=tiling.warps,
        maxnreg=tiling.registers,
        launch_pdl=gpu.has_dependent_launch,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["num_tokens", "quarantine"], do_not_specialize_on_alignment=["slots"])
def append_kernel(
    key: Rows,
    value: Rows,
    cache: CacheArgs,
    slots: tl.tensor,
    num_tokens: tl.tensor,
    quarantine: tl.tensor,
    broken_rows: tl.tensor,
    RING_DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    IN_LANE: tl.constexpr,
    REFIT_KEYS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The grid is (run of tokens, KV head, keys or values). Both are padded to one width, since they share code."""
    follow_previous_kernel(DEPENDENT_LAUNCH)  # the decode kernel looks up its tasks and pages meanwhile
    token = lanes.count_from(tl.program_id(0) * TOKENS, tl.arange(0, TOKENS))
    token = tl.broadcast_to(token[:, None], TOKENS, padded(cache.head_size) // IN_LANE)
    head = tl.program_id(1)
    in_batch = token < num_tokens
    slot = tl.load(slots + token, in_batch, -1).to(tl.int32)
    of_keys = tl.program_id(2) == 0

    if of_keys:
        given = lanes.load(row_starts(key, token, head), lanes.within(in_batch, cache.head_size, IN_LANE), IN_LANE)
        inverses = _inverse_smoothing(cache.smoothing, head, token, cache.head_size, IN_LANE)
        target = _destination(cache, head, slot, RING_DEPTH)
        anchors = _settle_anchors(key, cache, slots, token, target, inverses, IN_LANE)
        keys = _rotate_keys(given, inverses, cache.head_size)
        weights, rows = quantize.split_off_anchor(keys, anchors)
    else:
        in_value = lanes.within(in_batch, cache.value_size, IN_LANE)
        rows = lanes.load(row_starts(value, token, head), in_value, IN_LANE).to(tl.float32)
        rows *= _inverse_smoothing(cache.value_smoothing, head, token, cache.value_size, IN_LANE)
        target = _destination(cache, head, slot, RING_DEPTH)
        # Both branches must set these. New tensors for the first two would bring a layout of their own.
        keys, anchors, weights = rows, rows, tl.zeros((TOKENS, 1), tl.float32)

    factors, base = quantize.quantize_rows(rows)  # a copy in each branch would take far longer to compile

    if of_keys:
        if REFIT_KEYS:
            factors = quantize.refit_factors(factors, rows * quantize.reciprocal(factors), base.kept)
            weights, _ = quantize.split_off_anchor(keys - base.kept * factors, anchors)
            rows = keys - weights * anchors
        _append_rows(cache, target, rows, base, factors, weights, RING_DEPTH)
    else:
        _append_rows(cache, target, rows, base, factors, None, RING_DEPTH)
        quantize.quarantine_rows(
            lanes.pointers(row_starts(key, token, head), IN_LANE),
            lanes.pointers(row_starts(value, token, head), IN_LANE),
            factors[None, :, :, None],
            lanes.within(tl.broadcast_to(quarantine != 0, token.shape), cache.head_size, IN_LANE)[None, :, :, None],
            lanes.within(tl.full(token.shape, True, tl.int1), cache.value_size, IN_LANE)[None, :, :, None],
        )
        quantize.count_broken(broken_rows, factors, target.written & (quarantine != 0))


@triton.jit
def _destination(cache: CacheArgs, head: tl.tensor, slot: tl.tensor, RING_DEPTH: tl.constexpr) -> Destination:
    """Its loads wait for each other, so they come after those of the rows."""
    written = slot >= 0
    slot = tl.maximum(slot, 0)
    ring_row = layout.ring_row_of(cache, slot // PAGE)
    return Destination(head, slot, written, ring_row, written & layout.ring_holds(cache, ring_row, slot, RING_DEPTH))


@triton.jit
def _inverse_smoothing(
    scales: tl.tensor | None, head: tl.tensor, token: tl.tensor, SIZE: tl.constexpr, IN_LANE: tl.constexpr
) -> tl.tensor:
    """Each lane inverts its own scales, since sharing them would take a barrier."""
    inverses = 1.0
    if scales is not None:
        starts = tl.broadcast_to(scales + head * SIZE, token.shape)
        in_row = lanes.within(tl.full(token.shape, True, tl.int1), SIZE, IN_LANE)
        inverses = quantize.scale_inverse(lanes.load(starts, in_row, IN_LANE, OTHER=1.0))
    return inverses


@triton.jit
def _rotate_keys(keys: tl.tensor, inverses: tl.tensor, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    dims = tl.broadcast_to(tl.arange(0, keys.shape[1])[None, :], keys.shape)
    return rotate(keys.to(tl.float32) * inverses, dims, HEAD_SIZE)


@triton.jit
def _settle_anchors(
    key: Rows,
    cache: CacheArgs,
    slots: tl.tensor,
    token: tl.tensor,
    target: Destination,
    inverses: tl.tensor,
    IN_LANE: tl.constexpr,
) -> tl.tensor:
    """Each token's anchor, in FP32. A page's first token stores it.

    Another program may be doing so now, so an anchor comes from the batch if the page opens there. Both
    sources are loaded, so that neither waits for the answer.
    """
    offset = target.slot % PAGE
    in_reach = target.written & (token >= offset)
    opens_here = tl.load(slots + (token - offset), in_reach, -1) == target.slot - offset
    SIZE: tl.constexpr = cache.head_size
    first_keys = lanes.load(
        row_starts(key, token - offset, target.head), lanes.within(in_reach, SIZE, IN_LANE), IN_LANE
    )
    places = layout.anchor_of(layout.page_block(cache, target.slot // PAGE, target.head), SIZE + cache.value_size)
    stored = lanes.load(places, lanes.within(offset > 0, SIZE, IN_LANE), IN_LANE)
    anchors = quantize.make_anchor(_rotate_keys(first_keys, inverses, SIZE))
    lanes.store(places, anchors, lanes.within(target.written & (offset == 0), SIZE, IN_LANE))
    return tl.where(lanes.repeat(opens_here, IN_LANE), anchors, stored).to(tl.float32)


@triton.jit
def _append_rows(
    cache: CacheArgs,
    target: Destination,
    rows: tl.tensor,
    base: Plane,
    factors: tl.tensor,
    weights: tl.tensor | None,
    RING_DEPTH: tl.constexpr,
) -> None:
    """Store the base plane, and what it loses of `rows`. Rows with anchor `weights` are keys."""
    page = layout.page_block(cache, target.slot // PAGE, target.head)
    _store_rows(cache, page, target.slot % PAGE, target.written, base, factors, weights, PAGE)
    IN_PAGE: tl.constexpr = cache.residual_sides > (1 if weights is None else 0)
    if IN_PAGE or tl.max(target.held.to(tl.int32)) > 0:
        residual = quantize.quantize_plane(rows * quantize.reciprocal(factors) - base.kept, 0, 0)
        if IN_PAGE:
            planes = layout.residuals_of(page, cache.head_size)
            DIMS: tl.constexpr = cache.residual_sides * cache.head_size
            _store_plane(cache, planes, target.slot % PAGE, target.written, residual, weights is None, DIMS)
        ring = layout.ring_block(cache, target.ring_row, target.head)
        _store_rows(cache, ring, target.slot % RING_DEPTH, target.held, residual, factors, weights, RING_DEPTH)


@triton.jit
def _store_rows(
    cache: CacheArgs,
    block: tl.tensor,
    token: tl.tensor,
    mask: tl.tensor,
    plane: Plane,
    factors: tl.tensor,
    weights: tl.tensor | None,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    DIMS: tl.constexpr = cache.head_size + cache.value_size
    _store_plane(cache, block, token, mask, plane, weights is None, DIMS)
    factor_bits = factors.to(tl.int32, bitcast=True)
    if weights is None:
        places, terms = layout.value_factors(block, token, DIMS, BLOCK_TOKENS), (factor_bits >> 16).to(tl.int16)
    else:
        places = layout.key_terms(block, token, DIMS, BLOCK_TOKENS)
        terms = factor_bits | weights.to(tl.int32, bitcast=True) >> 16 & 0xFFFF
    tl.store(places, terms, mask & (tl.arange(0, token.shape[1]) == 0))


@triton.jit
def _store_plane(
    cache: CacheArgs,
    block: tl.tensor,
    token: tl.tensor,
    mask: tl.tensor,
    plane: Plane,
    VALUES: tl.constexpr,
    DIMS: tl.constexpr,
) -> None:
    """Codes go out four to a half word, so that no store touches a neighbouring token's bytes."""
    SIZE: tl.constexpr = cache.value_size if VALUES else cache.head_size
    TOKENS: tl.constexpr = token.shape[0]
    LANES: tl.constexpr = token.shape[1]
    QUADS: tl.constexpr = plane.rounded.shape[1] // LANES // 4
    SHARING: tl.constexpr = LANES // plane.scales.shape[1]  # the lanes of one group
    quads = quantize.pack_quads(plane.rounded)
    lane, mask = tl.arange(0, LANES)[None, :], lanes.within(mask, SIZE, 4 * QUADS)
    if VALUES:
        quad = lanes.count_from(lane * QUADS, tl.arange(0, QUADS)[:, None, None])
        words = layout.value_words(block, token, quad, SIZE, DIMS)
        quads = quads.reshape(TOKENS, LANES, QUADS).permute(2, 0, 1)
        tl.store(words.to(tl.pointer_type(tl.int16)) + token % 2, quads, mask)
        places = layout.value_scales(block, token, lane // SHARING, SIZE, DIMS)
    else:
        PART: tl.constexpr = layout.part_size(SIZE)
        first = 0 if PART == SIZE else lane * (4 * QUADS) // PART * (PART // 8)  # the first word of the lane's part
        starts = layout.key_words(block, token, first, SIZE, DIMS) - first
        lanes.store(starts.to(tl.pointer_type(tl.int16)), quads, mask)
        places = layout.key_scales(block, token, lane // SHARING, SIZE, DIMS)
    tl.store(places, lanes.repeat(plane.scales, SHARING).to(tl.uint8), mask & (lane % SHARING == 0))


_launch = Relauncher(append_kernel)
