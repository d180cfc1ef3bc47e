"""Quantise a step's latents and RoPE keys into pages and the ring, as mla/reference.py does."""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels import quantize
from fp4_backend.cache.kernels.layout import GROUP_SIZE, PAGE, ring_holds, ring_row_of
from fp4_backend.cache.kernels.quantize import FIRST_SCALE_STEP, LAST_SCALE_STEP, MIN_ROW_FACTOR, Plane
from fp4_backend.cache.kernels.unpack import PLANE_UNIT
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.mla import formats
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.kernels import layout
from fp4_backend.mla.kernels.layout import ROPE_SIZE, ROPE_ZERO, LatentArgs, latent_args
from fp4_backend.mla.shards import Shard

_ANCHOR_SIZE = tl.constexpr(formats.ANCHOR_SIZE)
_LATENT_REACH, _ROPE_REACH = tl.constexpr(formats.LATENT_REACH), tl.constexpr(formats.ROPE_REACH)
_ROPE_STEPS = tl.constexpr(formats.ROPE_STEPS)
_WHOLE_NUMBERS = tl.constexpr(1.5 * 2**23)  # a sum with it has no fraction


def tokens_a_program(gpu: DeviceInfo) -> int:
    return 1 if gpu.is_gpu else 32  # the interpreter's time goes by programs, not by elements


def append(
    latent: torch.Tensor,
    rope_key: torch.Tensor,
    cache: LatentCache,
    slots: torch.Tensor,
    gpu: DeviceInfo,
    quarantine: bool,
    shard: Shard,
) -> None:
    tokens = tokens_a_program(gpu)
    _launch(
        (-(-len(slots) // tokens),),
        slots.device,
        latent,
        latent.stride(0),
        rope_key,
        rope_key.stride(0),
        latent_args(cache),
        cache.mean,
        slots,
        len(slots),
        int(quarantine),
        cache.ring.broken_rows,
        RING_DEPTH=cache.ring.depth,
        TOKENS=tokens,
        RANKS=shard.ranks,
        RUN=shard.run,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=4,
        launch_pdl=gpu.has_dependent_launch,
        enable_fp_fusion=False,
    )


@triton.jit(do_not_specialize=["num_tokens", "quarantine"], do_not_specialize_on_alignment=["slots"])
def latent_append_kernel(
    latent: tl.tensor,
    latent_stride: tl.tensor,
    rope_key: tl.tensor,
    rope_stride: tl.tensor,
    cache: LatentArgs,
    mean: tl.tensor | None,
    slots: tl.tensor,
    num_tokens: tl.tensor,
    quarantine: tl.tensor,
    broken_rows: tl.tensor,
    RING_DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    RANKS: tl.constexpr,
    RUN: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    follow_previous_kernel(DEPENDENT_LAUNCH)
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    slot = tl.load(slots + token, token < num_tokens, -1).to(tl.int32)
    written = slot >= 0
    slot = tl.maximum(slot, 0)
    page, offset, ring_row = layout.page_block(cache, slot // PAGE), slot % PAGE, ring_row_of(cache, slot // PAGE)
    held = written & ring_holds(cache, ring_row, slot, RING_DEPTH)
    if cache.token_major:
        stored = tl.zeros((TOKENS, cache.size), tl.float16)
    else:
        stored = tl.load(layout.anchor_numbers(cache, page), written, 0.0)
    given_rope = rope_key + token * rope_stride + tl.arange(0, ROPE_SIZE)[None, :]
    rope = tl.load(given_rope, token < num_tokens, 0.0)
    rotated = load_rotated(latent + token * latent_stride, token < num_tokens, cache, mean)
    rope = layout.rotate_blocks(rope)

    # Another program may be writing the page's anchor, so take it from the batch if it is there.
    back = offset  # to the page's first token
    if RANKS > 1:
        back += offset // RUN * (RUN * (RANKS - 1))
    opens_here = tl.load(slots + token - back, written & (token >= back), -1) == slot - offset
    anchors = layout.anchors_by_dim(stored)
    if not cache.token_major and tl.max(opens_here.to(tl.int32)) > 0:
        first = load_rotated(latent + (token - back) * latent_stride, opens_here, cache, mean)
        anchors = tl.where(
            opens_here, (quantize.make_anchor(first).to(tl.float32) * _ANCHOR_SIZE).to(tl.float16), anchors
        )
        tl.store(layout.anchor_numbers(cache, page), layout.anchors_as_stored(anchors), written & (offset == 0))
    anchors = anchors.to(tl.float32)

    factors = _fit_factors(rotated, rope, anchors)
    steps, whole = _quantize_rope(rope * quantize.reciprocal(factors))
    tl.store(layout.rope_bytes(cache, page, offset), (whole + ROPE_ZERO).to(tl.uint8), written)
    terms = factors.to(tl.int32, bitcast=True) | steps.to(tl.int16, bitcast=True).to(tl.int32) & 0xFFFF
    rest = (rotated * quantize.reciprocal(factors) - anchors) * PLANE_UNIT
    base = quantize.quantize_plane(rest, FIRST_SCALE_STEP, LAST_SCALE_STEP)
    store_plane(cache, page, offset, written, base, 0)
    tl.store(layout.terms(cache, page, offset, 0), terms, written)
    keeps_residual = written & (offset == 0) & cache.token_major
    if tl.max((held | keeps_residual).to(tl.int32)) > 0:
        residual = quantize.quantize_plane(rest - base.kept, 0, 0)
        ring = layout.ring_block(cache, cache.residuals, ring_row, RING_DEPTH)
        store_plane(cache, ring, slot % RING_DEPTH, held, residual, RING_DEPTH)
        tl.store(layout.terms(cache, ring, slot % RING_DEPTH, RING_DEPTH), terms, held)
        if cache.token_major:
            store_plane(cache, layout.first_residual(cache, page), offset, keeps_residual, residual, 0)
    given_latent = latent + token * latent_stride + tl.arange(0, cache.size)[None, :]
    quantize.quarantine_rows(given_rope, given_latent, factors, quarantine != 0)
    quantize.count_broken(broken_rows, factors, written & (quarantine != 0))


@triton.jit
def load_rotated(starts: tl.tensor, mask: tl.tensor, cache: LatentArgs, mean: tl.tensor | None) -> tl.tensor:
    dim = tl.arange(0, cache.size)[None, :]
    rows = tl.load(starts + dim, mask, 0.0).to(tl.float32)
    if mean is not None:
        rows -= tl.load(mean + dim)
    if cache.smoothing is not None:
        rows *= quantize.reciprocal(tl.load(cache.smoothing + dim))
    return layout.rotate_blocks(rows)


@triton.jit
def _fit_factors(rotated: tl.tensor, rope: tl.tensor, anchors: tl.tensor) -> tl.tensor:
    norms = quantize.pairwise_sum(anchors * anchors)
    weights = tl.div_rn(quantize.pairwise_sum(rotated * anchors), tl.where(norms == 0, 1.0, norms))
    least = tl.maximum(
        quantize.largest_size(rotated) * (1 / _LATENT_REACH), quantize.largest_size(rope) * (1 / _ROPE_REACH)
    )
    least = tl.maximum(least, MIN_ROW_FACTOR)
    return quantize.round_to_bfloat16(tl.where(weights > least, weights, least))


@triton.jit
def _quantize_rope(rope: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    steps = (quantize.largest_size(rope) * (1 / _ROPE_STEPS)).to(tl.float16)
    rope *= quantize.reciprocal(tl.where(steps == 0, 1.0, steps.to(tl.float32)))
    rope = tl.minimum(tl.maximum(tl.where(rope == rope, rope, 0.0), -_ROPE_STEPS), _ROPE_STEPS)
    return steps, (rope + _WHOLE_NUMBERS - _WHOLE_NUMBERS).to(tl.int32)


@triton.jit
def store_plane(
    cache: LatentArgs, block: tl.tensor, token: tl.tensor, mask: tl.tensor, plane: Plane, RING_DEPTH: tl.constexpr
) -> None:
    quad, group = tl.arange(0, cache.size // 4)[None, :], tl.arange(0, cache.size // GROUP_SIZE)[None, :]
    lines = layout.code_lines(cache, block, token, quad // 32 * 4 + quad % 4, RING_DEPTH)
    tl.store(lines.to(tl.pointer_type(tl.int16)) + quad // 4 % 8, quantize.pack_quads(plane.rounded), mask)
    tl.store(layout.scales(cache, block, token, group, RING_DEPTH), plane.scales.to(tl.uint8), mask)


_launch = Relauncher(latent_append_kernel)
