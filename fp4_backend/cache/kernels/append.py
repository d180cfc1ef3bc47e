"""Quantise a step's keys and values into pages and the ring, in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels import layout, quantize
from fp4_backend.cache.kernels.layout import GROUP_SIZE, PAGE, CacheArgs, cache_args
from fp4_backend.cache.kernels.quantize import Plane
from fp4_backend.cache.kernels.rotation import rotate_keys, smooth
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows, as_rows, row_pointers

_WARPS = 4
MANY_VALUES = 1 << 18  # from here on, fewer instructions count for more than a shorter chain of them
_INTERPRETED_TOKENS = 64  # the interpreter's time goes by programs, not by elements


class Destination(NamedTuple):
    """Where a run of one KV head's tokens goes."""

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
    num_tokens = slots.shape[0]
    in_lane = 8 if num_tokens * cache.kv_heads * cache.head_size >= MANY_VALUES else 4
    tokens = _WARPS * 32 * in_lane // cache.head_size if gpu.is_gpu else _INTERPRETED_TOKENS
    _launch(
        (-(-num_tokens // tokens), cache.kv_heads, 2),
        slots.device,
        as_rows(key),
        as_rows(value),
        cache_args(cache),
        slots,
        num_tokens,
        int(quarantine),
        HEAD_SIZE=cache.head_size,
        RING_DEPTH=cache.ring.depth,
        TOKENS=tokens,
        REFIT_KEYS=cache.refit_keys,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=_WARPS,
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
    HEAD_SIZE: tl.constexpr,
    RING_DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    REFIT_KEYS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The grid is (run of tokens, KV head, keys or values)."""
    follow_previous_kernel(DEPENDENT_LAUNCH)  # the decode kernel looks up its tasks and pages meanwhile
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    head = tl.program_id(1)
    dim = tl.arange(0, HEAD_SIZE)[None, :]
    dims = tl.broadcast_to(dim, TOKENS, HEAD_SIZE)
    in_batch = token < num_tokens
    slot = tl.load(slots + token, in_batch, -1).to(tl.int32)
    written = slot >= 0
    slot = tl.maximum(slot, 0)
    ring_row = layout.ring_row_of(cache, slot // PAGE)
    target = Destination(head, slot, written, ring_row, written & layout.ring_holds(cache, ring_row, slot, RING_DEPTH))

    if tl.program_id(2) == 0:
        keys = tl.load(row_pointers(key, token, head, HEAD_SIZE), in_batch, 0.0)
        keys = rotate_keys(keys, dims, cache.smoothing, head)

        # Another program may be writing the page's anchor, so take it from the batch if it is there.
        offset = slot % PAGE
        opens_here = tl.load(slots + token - offset, written & (token >= offset), -1) == slot - offset
        first_keys = tl.load(row_pointers(key, token - offset, head, HEAD_SIZE), opens_here, 0.0)
        stored = layout.anchor_of(layout.page_block(cache, slot // PAGE, head), HEAD_SIZE) + dim
        anchors = quantize.make_anchor(rotate_keys(first_keys, dims, cache.smoothing, head))
        anchors = tl.where(opens_here, anchors, tl.load(stored, written & ~opens_here, 0.0))
        tl.store(stored, anchors, written & (offset == 0))

        weights, rest = quantize.split_off_anchor(keys, anchors)
        factors, base = quantize.quantize_rows(rest)
        if REFIT_KEYS:
            factors = quantize.refit_factors(factors, rest * quantize.reciprocal(factors), base.kept)
            weights, _ = quantize.split_off_anchor(keys - base.kept * factors, anchors)
            rest = keys - weights * anchors.to(tl.float32)
        _append_rows(cache, target, rest, base, factors, weights, RING_DEPTH)
    else:
        given = row_pointers(value, token, head, HEAD_SIZE)
        values = smooth(tl.load(given, in_batch, 0.0), dims, cache.value_smoothing, head)
        factors, base = quantize.quantize_rows(values)
        _append_rows(cache, target, values, base, factors, None, RING_DEPTH)
        quantize.quarantine_rows(row_pointers(key, token, head, HEAD_SIZE), given, factors, quarantine != 0)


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
    _store_rows(page, target.slot % PAGE, target.written, base, factors, weights, PAGE)
    IN_PAGE: tl.constexpr = cache.residual_sides > (1 if weights is None else 0)
    if IN_PAGE or tl.max(target.held.to(tl.int32)) > 0:
        residual = quantize.quantize_plane(rows * quantize.reciprocal(factors) - base.kept, 0, 0)
        if IN_PAGE:
            planes = layout.residuals_of(page, rows.shape[1])
            _store_plane(planes, target.slot % PAGE, target.written, residual, weights is None, cache.residual_sides)
        ring = layout.ring_block(cache, target.ring_row, target.head)
        _store_rows(ring, target.slot % RING_DEPTH, target.held, residual, factors, weights, RING_DEPTH)


@triton.jit
def _store_rows(
    block: tl.tensor,
    token: tl.tensor,
    mask: tl.tensor,
    plane: Plane,
    factors: tl.tensor,
    weights: tl.tensor | None,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    HEAD_SIZE: tl.constexpr = plane.codes.shape[1]
    _store_plane(block, token, mask, plane, weights is None, SIDES=2)
    factor_bits = factors.to(tl.int32, bitcast=True)
    if weights is None:
        tl.store(layout.value_factors(block, token, HEAD_SIZE, BLOCK_TOKENS), (factor_bits >> 16).to(tl.int16), mask)
    else:
        terms = factor_bits | weights.to(tl.int32, bitcast=True) >> 16 & 0xFFFF
        tl.store(layout.key_terms(block, token, HEAD_SIZE, BLOCK_TOKENS), terms, mask)


@triton.jit
def _store_plane(
    block: tl.tensor, token: tl.tensor, mask: tl.tensor, plane: Plane, VALUES: tl.constexpr, SIDES: tl.constexpr
) -> None:
    """Codes go out four to a half word, so that no store touches a neighbouring token's bytes."""
    codes, scales = plane.codes, plane.scales
    HEAD_SIZE: tl.constexpr = codes.shape[1]
    quads = quantize.pack_quads(codes)
    quad = tl.arange(0, HEAD_SIZE // 4)[None, :]
    group = tl.arange(0, HEAD_SIZE // GROUP_SIZE)[None, :]
    if VALUES:
        words = layout.value_words(block, token, quad, HEAD_SIZE)
        tl.store(words.to(tl.pointer_type(tl.int16)) + token % 2, quads, mask)
        tl.store(layout.value_scales(block, token, group, HEAD_SIZE), scales.to(tl.uint8), mask)
    else:
        words = layout.key_words(block, token, 0, HEAD_SIZE, SIDES)
        tl.store(words.to(tl.pointer_type(tl.int16)) + quad, quads, mask)
        tl.store(layout.key_scales(block, token, group, HEAD_SIZE, SIDES), scales.to(tl.uint8), mask)


_launch = Relauncher(append_kernel)
