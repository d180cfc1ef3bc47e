"""Addresses within latent pages and ring rows, as mla/formats.py lays them out, and reading rows from them.

A block is a ring row of RING_DEPTH tokens, or a page where that is 0, and `token` counts from its start. SIZE is the
number of dims in a latent.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import GROUP_SIZE, PAGE
from fp4_backend.cache.kernels.rotation import log2, rotate
from fp4_backend.cache.kernels.unpack import unpack_words, widen_scales
from fp4_backend.mla import formats
from fp4_backend.mla.cache import LatentCache

ROPE_SIZE = tl.constexpr(formats.ROPE_SIZE)
ROTATED_BLOCK = tl.constexpr(formats.ROTATED_BLOCK)
STRIP = tl.constexpr(formats.STRIP_TOKENS)
ROPE_ZERO = tl.constexpr(formats.ROPE_ZERO)


class LatentArgs(NamedTuple):
    """A LatentCache as one kernel argument, less the mean, which no pass over the pages needs."""

    pages: torch.Tensor
    page_stride: int
    residuals: torch.Tensor
    page_rows: torch.Tensor
    entry_slots: torch.Tensor
    smoothing: torch.Tensor | None
    size: tl.constexpr


class Tile(NamedTuple):
    """Rotated FP16 rows, before their factors."""

    latents: tl.tensor
    rope: tl.tensor
    factors: tl.tensor


def latent_args(cache: LatentCache) -> LatentArgs:
    pages, ring, size = cache.pages, cache.ring, tl.constexpr(cache.format.size)
    return LatentArgs(pages, pages.stride(0), cache.residuals, ring.page_rows, ring.entry_slots, cache.smoothing, size)


@triton.constexpr_function
def _start(section: str, size: int, ring_depth: int) -> int:
    """In bytes from the start of a block."""
    latents = formats.LatentFormat(size)
    if ring_depth:
        return getattr(latents.in_ring, section) * ring_depth
    starts = latents.in_page._asdict() | {"rope": latents.rope_start, "anchor": latents.anchor_start}
    return starts[section] * PAGE.value


@triton.jit
def page_block(cache: LatentArgs, page: tl.tensor) -> tl.tensor:
    return cache.pages + page.to(tl.int64) * cache.page_stride


@triton.jit
def ring_block(cache: LatentArgs, row: tl.tensor, SIZE: tl.constexpr, DEPTH: tl.constexpr) -> tl.tensor:
    return cache.residuals + row * _start("end", SIZE, DEPTH)


@triton.jit
def code_lines(block: tl.tensor, token: tl.tensor, line: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Each of a token's lines has 16 bytes, and holds four dims of eight groups."""
    return block + (token // STRIP * (STRIP * SIZE // 2) + line * (STRIP * 16) + token % STRIP * 16)


@triton.jit
def scales(
    block: tl.tensor, token: tl.tensor, group: tl.tensor, SIZE: tl.constexpr, RING_DEPTH: tl.constexpr
) -> tl.tensor:
    within = (
        token // STRIP * (STRIP * SIZE // GROUP_SIZE)
        + group // 8 * 128
        + token % 8 * 16
        + group % 8 * 2
        + token // 8 % 2
    )
    return block + (_start("scales", SIZE, RING_DEPTH) + within)


@triton.jit
def terms(block: tl.tensor, token: tl.tensor, SIZE: tl.constexpr, RING_DEPTH: tl.constexpr) -> tl.tensor:
    """A word a token: the RoPE key's FP16 step in its low half, the BF16 factor in its high half."""
    return (block + _start("terms", SIZE, RING_DEPTH)).to(tl.pointer_type(tl.int32)) + token


@triton.jit
def rope_bytes(page: tl.tensor, token: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    dim = tl.arange(0, ROPE_SIZE)[None, :]
    within = token // STRIP * (STRIP * ROPE_SIZE) + dim // 16 * (STRIP * 16) + token % STRIP * 16 + dim % 16
    return page + (_start("rope", SIZE, 0) + within)


@triton.jit
def anchor_numbers(page: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """[row, index]"""
    return (page + _start("anchor", SIZE, 0)).to(tl.pointer_type(tl.float16)) + tl.arange(0, SIZE)[None, :]


@triton.jit
def anchors_by_dim(stored: tl.tensor) -> tl.tensor:
    return (
        stored.reshape(stored.shape[0], stored.shape[1] // 128, 4, 4, 4, 2)
        .permute(0, 1, 3, 5, 2, 4)
        .reshape(stored.shape)
    )


@triton.jit
def anchors_as_stored(anchors: tl.tensor) -> tl.tensor:
    return (
        anchors.reshape(anchors.shape[0], anchors.shape[1] // 128, 4, 2, 4, 4)
        .permute(0, 1, 4, 2, 5, 3)
        .reshape(anchors.shape)
    )


@triton.jit
def rotate_blocks(rows: tl.tensor) -> tl.tensor:
    blocks = rows.to(tl.float32).reshape(rows.numel // ROTATED_BLOCK, ROTATED_BLOCK)
    dims = tl.broadcast_to(tl.arange(0, ROTATED_BLOCK)[None, :], blocks.shape)
    return rotate(blocks, dims).reshape(rows.shape)


@triton.jit
def rotate_operand(rows: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """`rotate_blocks` of FP16 rows, on the tensor cores."""
    blocks = rows.reshape(rows.numel // ROTATED_BLOCK, ROTATED_BLOCK)
    return (tl.dot(blocks, signs) * ROTATED_BLOCK**-0.5).reshape(rows.shape)


@triton.jit
def rotate_quickly(rows: tl.tensor) -> tl.tensor:
    """`rotate_blocks` with half the shuffles, and other rounding: a difference is the sum less twice one term."""
    SHAPE: tl.constexpr = rows.shape
    for level in tl.static_range(log2(ROTATED_BLOCK)):
        rows = rows.reshape(rows.numel >> (level + 1), 2, 1 << level)
        rows = tl.sum(rows, 1)[:, None, :] - rows * (2.0 * tl.arange(0, 2))[None, :, None]
    return rows.reshape(SHAPE) * ROTATED_BLOCK**-0.5


@triton.jit
def find_residuals(
    cache: LatentArgs,
    page: tl.tensor,
    token: tl.tensor,
    recent: tl.tensor,
    SIZE: tl.constexpr,
    RING_DEPTH: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The page's ring row, and which of the `recent` tokens it holds. Terms that differ expose a replaced page."""
    row = layout.ring_row_of(cache, page)
    ring = ring_block(cache, row, SIZE, RING_DEPTH)
    own_terms = tl.load(terms(page_block(cache, page), token, SIZE, 0))
    current = tl.load(terms(ring, token % RING_DEPTH, SIZE, RING_DEPTH)) == own_terms
    return ring, recent & current & layout.ring_holds(cache, row, page * PAGE + token, RING_DEPTH)


@triton.jit
def load_tile(cache: LatentArgs, page: tl.tensor, token: tl.tensor, wanted: tl.tensor) -> Tile:
    """Of [row, 1] tokens, whose pages may differ. Unwanted rows are finite, and have a factor of 0."""
    block = page_block(cache, page)
    own_terms = tl.load(terms(block, token, cache.size, 0), wanted, 0)
    latents = load_plane(block, token, wanted, cache.size, 0)
    latents += anchors_by_dim(tl.load(anchor_numbers(block, cache.size)))
    steps = own_terms.to(tl.int16).to(tl.float16, bitcast=True)
    rope = (tl.load(rope_bytes(block, token, cache.size), wanted, 0).to(tl.float16) - ROPE_ZERO) * steps
    return Tile(latents, rope, layout.high_bfloat16(own_terms).reshape(token.shape[0]))


@triton.jit
def load_plane(
    block: tl.tensor, token: tl.tensor, wanted: tl.tensor, SIZE: tl.constexpr, RING_DEPTH: tl.constexpr
) -> tl.tensor:
    word = tl.arange(0, SIZE // 8)[None, :]
    words = tl.load(code_lines(block, token, word // 4, SIZE).to(tl.pointer_type(tl.int32)) + word % 4, wanted, 0)
    group = word // GROUP_SIZE * 8 + word % 4 * 2
    low = widen_scales(tl.load(scales(block, token, group, SIZE, RING_DEPTH), wanted, 0))
    high = widen_scales(tl.load(scales(block, token, group + 1, SIZE, RING_DEPTH), wanted, 0))
    stored = unpack_words(words, low, high).reshape(token.shape[0], SIZE // 128, 4, 8, 4)
    return stored.permute(0, 1, 3, 2, 4).reshape(token.shape[0], SIZE)
