"""Addresses within latent pages and ring rows, as mla/formats.py lays them out, and reading rows from them.

A block is a ring row of RING_DEPTH tokens, or a page where that is 0, and `token` counts from its start.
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
    token_major: tl.constexpr


class Tile(NamedTuple):
    """Rotated FP16 rows, before their factors."""

    latents: tl.tensor
    rope: tl.tensor
    factors: tl.tensor


def latent_args(cache: LatentCache) -> LatentArgs:
    pages, ring, form = cache.pages, cache.ring, map(tl.constexpr, (cache.format.size, cache.format.token_major))
    return LatentArgs(pages, pages.stride(0), cache.residuals, ring.page_rows, ring.entry_slots, cache.smoothing, *form)


@triton.constexpr_function
def _start(section: str, size: int, token_major: bool, ring_depth: int) -> int:
    """In bytes for each token."""
    latents = formats.LatentFormat(size, token_major)
    starts = {"codes": 0, "rope": latents.rope_start, "anchor": latents.anchor_start}
    return (starts | (latents.in_ring if ring_depth else latents.in_page)._asdict())[section]


@triton.jit
def section(
    cache: LatentArgs, block: tl.tensor, token: tl.tensor, NAME: tl.constexpr, RING_DEPTH: tl.constexpr
) -> tl.tensor:
    """Where it starts, or in a token-major block where the token's part of it does."""
    START: tl.constexpr = _start(NAME, cache.size, cache.token_major, RING_DEPTH)
    ROW_BYTES: tl.constexpr = _start("terms", cache.size, cache.token_major, RING_DEPTH)
    if cache.token_major and START < ROW_BYTES:
        start = block + (token * ROW_BYTES + START)
    else:
        start = block + START * (RING_DEPTH if RING_DEPTH else PAGE)
    return start


@triton.jit
def page_block(cache: LatentArgs, page: tl.tensor) -> tl.tensor:
    return cache.pages + page.to(tl.int64) * cache.page_stride


@triton.jit
def ring_block(cache: LatentArgs, rows: tl.tensor, row: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    return rows + row * (_start("end", cache.size, cache.token_major, DEPTH) * DEPTH)


@triton.jit
def code_lines(
    cache: LatentArgs, block: tl.tensor, token: tl.tensor, line: tl.tensor, RING_DEPTH: tl.constexpr
) -> tl.tensor:
    """Each of a token's lines has 16 bytes, and holds four dims of eight groups."""
    if cache.token_major:
        within = line * 16
    else:
        within = token // STRIP * (STRIP * cache.size // 2) + line * (STRIP * 16) + token % STRIP * 16
    return section(cache, block, token, "codes", RING_DEPTH) + within


@triton.jit
def scales(
    cache: LatentArgs, block: tl.tensor, token: tl.tensor, group: tl.tensor, RING_DEPTH: tl.constexpr
) -> tl.tensor:
    if cache.token_major:
        within = group
    else:
        strip = token // STRIP * (STRIP * cache.size // GROUP_SIZE)
        within = strip + group // 8 * 128 + token % 8 * 16 + group % 8 * 2 + token // 8 % 2
    return section(cache, block, token, "scales", RING_DEPTH) + within


@triton.jit
def terms(cache: LatentArgs, block: tl.tensor, token: tl.tensor, RING_DEPTH: tl.constexpr) -> tl.tensor:
    """A word a token: the RoPE key's FP16 step in its low half, the BF16 factor in its high half."""
    return section(cache, block, token, "terms", RING_DEPTH).to(tl.pointer_type(tl.int32)) + token


@triton.jit
def rope_bytes(cache: LatentArgs, page: tl.tensor, token: tl.tensor) -> tl.tensor:
    within = tl.arange(0, ROPE_SIZE)[None, :]
    if not cache.token_major:
        within = token // STRIP * (STRIP * ROPE_SIZE) + within // 16 * (STRIP * 16) + token % STRIP * 16 + within % 16
    return section(cache, page, token, "rope", 0) + within


@triton.jit
def first_residual(cache: LatentArgs, page: tl.tensor) -> tl.tensor:
    """Of a token-major page. It is laid out as the start of a block."""
    return section(cache, page, 0, "anchor", 0)


@triton.jit
def anchor_numbers(cache: LatentArgs, page: tl.tensor) -> tl.tensor:
    """[row, index]"""
    return section(cache, page, 0, "anchor", 0).to(tl.pointer_type(tl.float16)) + tl.arange(0, cache.size)[None, :]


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
    cache: LatentArgs, page: tl.tensor, token: tl.tensor, recent: tl.tensor, RING_DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The page's ring row, and which of the `recent` tokens it holds. Terms that differ expose a replaced page."""
    row = layout.ring_row_of(cache, page)
    in_ring = terms(cache, ring_block(cache, cache.residuals, row, RING_DEPTH), token % RING_DEPTH, RING_DEPTH)
    current = tl.load(in_ring) == tl.load(terms(cache, page_block(cache, page), token, 0))
    return row, recent & current & layout.ring_holds(cache, row, page * PAGE + token, RING_DEPTH)


@triton.jit
def load_tile(cache: LatentArgs, page: tl.tensor, token: tl.tensor, wanted: tl.tensor) -> Tile:
    """Of [row, 1] tokens, whose pages may differ. Unwanted rows are finite, and have a factor of 0."""
    block = page_block(cache, page)
    own_terms = tl.load(terms(cache, block, token, 0), wanted, 0)
    latents = load_plane(cache, block, token, wanted, 0)
    if not cache.token_major:
        latents += anchors_by_dim(tl.load(anchor_numbers(cache, block)))
    steps = own_terms.to(tl.int16).to(tl.float16, bitcast=True)
    rope = (tl.load(rope_bytes(cache, block, token), wanted, 0).to(tl.float16) - ROPE_ZERO) * steps
    return Tile(latents, rope, layout.high_bfloat16(own_terms).reshape(token.shape[0]))


@triton.jit
def load_plane(
    cache: LatentArgs, block: tl.tensor, token: tl.tensor, wanted: tl.tensor, RING_DEPTH: tl.constexpr
) -> tl.tensor:
    word = tl.arange(0, cache.size // 8)[None, :]
    lines = code_lines(cache, block, token, word // 4, RING_DEPTH)
    words = tl.load(lines.to(tl.pointer_type(tl.int32)) + word % 4, wanted, 0)
    group = word // GROUP_SIZE * 8 + word % 4 * 2
    low = widen_scales(tl.load(scales(cache, block, token, group, RING_DEPTH), wanted, 0))
    high = widen_scales(tl.load(scales(cache, block, token, group + 1, RING_DEPTH), wanted, 0))
    stored = unpack_words(words, low, high).reshape(wanted.shape[0], cache.size // 128, 4, 8, 4)
    return stored.permute(0, 1, 3, 2, 4).reshape(wanted.shape[0], cache.size)
