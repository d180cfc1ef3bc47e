"""Addresses within pages and ring rows, as formats.py lays them out.

A block is one KV head's page, its residual planes or a ring row, and `token` counts from its start.
A plane's DIMS are those of a key and a value together, except for residuals of keys alone.
"""

from functools import cache
from typing import NamedTuple, get_args

import torch
import triton
import triton.language as tl

from fp4_backend.cache import formats
from fp4_backend.cache.tensors import PAGE_ROW_CELLS, PagedCache
from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch
from fp4_backend.options import ResidualPlanes

PAGE = tl.constexpr(PAGE_TOKENS)
TILE = tl.constexpr(formats.TILE_TOKENS)
PAGE_TILES = tl.constexpr(PAGE_TOKENS // formats.TILE_TOKENS)
GROUP_SIZE = tl.constexpr(formats.GROUP_SIZE)
CODE_BYTES = tl.constexpr(formats.CODE_BYTES)
SCALE_BYTES = tl.constexpr(formats.SCALE_BYTES)
PLANE_BYTES = tl.constexpr(formats.PLANE_BYTES)
KEY_TERMS = tl.constexpr(formats.KEY_TERMS)
VALUE_FACTORS = tl.constexpr(formats.VALUE_FACTORS)
TERMS_BYTES = tl.constexpr(formats.TERMS_BYTES)
MAX_SCALE_BITS = tl.constexpr(formats.MAX_SCALE_BITS)
ROW_CELLS = tl.constexpr(PAGE_ROW_CELLS)
_SIDES = {
    planes: tl.constexpr(formats.PageFormat(formats.HEAD_SIZES[0], planes).residual_sides)
    for planes in (None, *get_args(ResidualPlanes))
}
_constant = cache(tl.constexpr)
part_size = triton.constexpr_function(formats.part_size)


class CacheArgs(NamedTuple):
    """A PagedCache as one kernel argument. Strides are in bytes."""

    pages: torch.Tensor
    page_stride: int
    page_head_stride: int
    residuals: torch.Tensor
    row_stride: int
    row_head_stride: int
    page_rows: torch.Tensor
    entry_slots: torch.Tensor
    smoothing: torch.Tensor | None
    value_smoothing: torch.Tensor | None
    residual_sides: tl.constexpr  # of keys and values, how many have a residual plane in the page
    head_size: tl.constexpr
    value_size: tl.constexpr


class TableArgs(NamedTuple):
    """A page table as one kernel argument."""

    pages: torch.Tensor
    stride: int
    head_stride: int | None  # None where a request's row serves every KV head


def cache_args(cache: PagedCache) -> CacheArgs:
    pages, residuals, ring = cache.pages, cache.residuals, cache.ring
    return CacheArgs(
        pages,
        pages.stride(0),
        pages.stride(1),
        residuals,
        residuals.stride(0),
        residuals.stride(1),
        ring.page_rows,
        ring.entry_slots,
        cache.smoothing,
        cache.value_smoothing,
        _SIDES[cache.residual_planes],
        _constant(cache.head_size),
        _constant(cache.value_size),
    )


def table_args(batch: PagedBatch, head_tables: torch.Tensor | None) -> TableArgs:
    if head_tables is None:
        return TableArgs(batch.page_table, batch.page_table.stride(0), None)
    return TableArgs(head_tables, head_tables.stride(0), head_tables.stride(1))


@triton.jit
def table_row(table: TableArgs, request: tl.tensor, head: tl.tensor) -> tl.tensor:
    row = table.pages + request.to(tl.int64) * table.stride
    if table.head_stride is not None:
        row += head * table.head_stride
    return row


@triton.jit
def page_block(cache: CacheArgs, page: tl.tensor, head: tl.tensor) -> tl.tensor:
    return cache.pages + head.to(tl.int64) * cache.page_head_stride + page.to(tl.int64) * cache.page_stride


@triton.jit
def ring_block(cache: CacheArgs, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    return cache.residuals + head * cache.row_head_stride + row.to(tl.int64) * cache.row_stride


@triton.jit
def ring_row_of(cache: CacheArgs, page: tl.tensor) -> tl.tensor:
    return tl.load(cache.page_rows + (page & (ROW_CELLS - 1)))


@triton.jit
def ring_holds(cache: CacheArgs, row: tl.tensor, slot: tl.tensor, DEPTH: tl.constexpr) -> tl.tensor:
    return tl.load(cache.entry_slots + row * DEPTH + (slot & (DEPTH - 1))) == slot


@triton.jit
def plane_start(tile: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    return tile * (PLANE_BYTES * DIMS)


@triton.jit
def terms_start(tile: tl.tensor, DIMS: tl.constexpr, BLOCK_TOKENS: tl.constexpr) -> tl.tensor:
    return BLOCK_TOKENS // TILE * PLANE_BYTES * DIMS + tile * TERMS_BYTES


@triton.jit
def anchor_of(page: tl.tensor, DIMS: tl.constexpr) -> tl.tensor:
    return (page + PAGE // TILE * (PLANE_BYTES * DIMS + TERMS_BYTES)).to(tl.pointer_type(tl.float16))


@triton.jit
def residuals_of(page: tl.tensor, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    """Only pages with keys and values of one size have them."""
    return page + (PAGE // TILE * (PLANE_BYTES * 2 * HEAD_SIZE + TERMS_BYTES) + 2 * HEAD_SIZE)


@triton.jit
def key_words(
    block: tl.tensor, token: tl.tensor, word: tl.tensor, HEAD_SIZE: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    """A word holds eight dims of one key."""
    WORDS: tl.constexpr = part_size(HEAD_SIZE) // 8
    if WORDS < HEAD_SIZE // 8:
        word += word // WORDS * ((TILE - 1) * WORDS)
    return (block + plane_start(token // TILE, DIMS)).to(tl.pointer_type(tl.int32)) + (token % TILE * WORDS + word)


@triton.jit
def value_words(
    block: tl.tensor, token: tl.tensor, word: tl.tensor, VALUE_SIZE: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    """A word holds four dims of an even token's value, then the same dims of the next token's."""
    RUN: tl.constexpr = VALUE_SIZE // 32
    section = block + plane_start(token // TILE, DIMS) + CODE_BYTES * (DIMS - VALUE_SIZE)
    run = token % TILE // 8 * 32 + word // RUN * 4 + token // 2 % 4
    return section.to(tl.pointer_type(tl.int32)) + (run * RUN + word % RUN)


@triton.jit
def key_scales(
    block: tl.tensor, token: tl.tensor, group: tl.tensor, HEAD_SIZE: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    GROUPS: tl.constexpr = part_size(HEAD_SIZE) // GROUP_SIZE
    if GROUPS < HEAD_SIZE // GROUP_SIZE:
        group += group // GROUPS * (7 * GROUPS)
    within = (token % 8 * GROUPS + group) * 4 + token // 8 % 4
    return block + (plane_start(token // TILE, DIMS) + CODE_BYTES * DIMS + within)


@triton.jit
def value_scales(
    block: tl.tensor, token: tl.tensor, group: tl.tensor, VALUE_SIZE: tl.constexpr, DIMS: tl.constexpr
) -> tl.tensor:
    within = group * TILE + token // 2 % 4 * 8 + token // 16 % 2 * 4 + token % 2 * 2 + token // 8 % 2
    return block + (plane_start(token // TILE, DIMS) + (PLANE_BYTES * DIMS - SCALE_BYTES * VALUE_SIZE) + within)


@triton.jit
def key_terms(block: tl.tensor, token: tl.tensor, DIMS: tl.constexpr, BLOCK_TOKENS: tl.constexpr) -> tl.tensor:
    """A word a token: the BF16 anchor weight in its low half, the BF16 row factor in its high half."""
    section = block + terms_start(token // TILE, DIMS, BLOCK_TOKENS) + KEY_TERMS
    return section.to(tl.pointer_type(tl.int32)) + (token % 8 * 4 + token // 8 % 4)


@triton.jit
def value_factors(block: tl.tensor, token: tl.tensor, DIMS: tl.constexpr, BLOCK_TOKENS: tl.constexpr) -> tl.tensor:
    section = block + terms_start(token // TILE, DIMS, BLOCK_TOKENS) + VALUE_FACTORS
    return section.to(tl.pointer_type(tl.int16)) + (token % 8 * 4 + token // 8 % 4)


@triton.jit
def low_bfloat16(bits: tl.tensor) -> tl.tensor:
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def high_bfloat16(bits: tl.tensor) -> tl.tensor:
    return (bits & -0x10000).to(tl.float32, bitcast=True)
