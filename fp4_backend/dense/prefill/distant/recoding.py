"""Packing a tile of the cache, from 4 bits to 8, at the speed of memory.

Each of 128 threads works on the bytes that it loads, in pairs of FP16, and stores what they become. A distant tile has
no mask, so its tokens may come in the order that this gives: by `t / 2 % 16`, `t / 32`, `t % 2`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import GROUP_SIZE, PAGE_TILES, CacheArgs
from fp4_backend.cache.kernels.unpack import CODE_MASK, PLANE_UNIT, SIGN_BITS
from fp4_backend.common.kernels import pairs
from fp4_backend.dense.prefill.distant import formats
from fp4_backend.dense.prefill.distant.codes import largest_bits, pairs_to_e4m3, pairs_to_int8, power_above
from fp4_backend.dense.prefill.distant.tiles import ROW_BYTES, TILE_PAGES, column_of

THREADS = tl.constexpr(128)
_SIZE, _DIMS = tl.constexpr(formats.HEAD_SIZE), tl.constexpr(2 * formats.HEAD_SIZE)
_GROUPS = tl.constexpr(formats.HEAD_SIZE // GROUP_SIZE.value)
_LARGEST_INT8, _LARGEST_FP16 = tl.constexpr(formats.LARGEST_INT8), tl.constexpr(65504.0)
# In units that keep a sum of all three within FP16. A plane's numbers are at most 22.5, and an anchor's below 2.
_LARGEST_WEIGHT, _LARGEST_CENTRE = tl.constexpr(2.0**12), tl.constexpr(2.0**13)
_LARGEST_SMOOTHING = tl.constexpr(16.0)  # times 22.5 it is within E4M3


class Channels(NamedTuple):
    """What is the same for all of a unit's tiles: a number for each of a thread's dims, as pairs, and their unit."""

    numbers: tl.tensor
    unit: tl.tensor


@triton.jit
def share_centre(centre: tl.tensor) -> Channels:
    """Of FP32 [1, dim], negated, as [thread, word, pair]."""
    unit = power_above(tl.abs(centre) * (1 / _LARGEST_CENTRE), None)
    even, odd = tl.split((centre * (-1 / unit)).reshape(1, _GROUPS, 2, 4, 2))
    return Channels(pairs.pack(even, odd).broadcast_to(THREADS // _GROUPS, _GROUPS, 2, 4).reshape(THREADS, 2, 4), unit)


@triton.jit
def share_smoothing(scales: tl.tensor) -> Channels:
    """Of the values' FP32 [1, dim], as [word, dim of the word, thread]."""
    unit = power_above(scales * (1 / _LARGEST_SMOOTHING), None)
    scales = (scales * (1 / unit)).reshape(_GROUPS, 4, 4, 1).permute(1, 2, 0, 3)
    numbers = pairs.pack(scales, scales).broadcast_to(4, 4, _GROUPS, THREADS // _GROUPS)
    return Channels(numbers.reshape(4, 4, THREADS), unit)


@triton.jit
def recode_keys(blocks: tl.tuple, cache: CacheArgs, centre: Channels, target: tl.tensor) -> tl.tensor:
    """Returns their scale. A thread has one group of eight keys, in a unit of its own until the largest is known."""
    thread, four = tl.arange(0, THREADS)[:, None], tl.arange(0, 4)[None, :]
    first, group = thread // 64 * layout.TILE + thread // _GROUPS % 8, thread % _GROUPS
    terms: tl.tuple = ()
    bounds = tl.zeros((THREADS, 4), tl.float32) + centre.unit
    for page in tl.static_range(TILE_PAGES):
        words = _load_runs(layout.key_terms(blocks[page], first, _DIMS, layout.PAGE) + four)
        weights, factors = layout.low_bfloat16(words), layout.high_bfloat16(words) * PLANE_UNIT
        bounds = tl.maximum(bounds, tl.maximum(tl.abs(weights) * (1 / _LARGEST_WEIGHT), factors))
        terms += (weights, factors)
    unit = power_above(bounds, 1)[:, None]
    inverse = 1 / unit
    centres = pairs.multiply(centre.numbers, _twice(centre.unit * inverse)[:, :, None])

    keys: tl.tuple = ()
    largest = tl.zeros((THREADS, 2, 4), tl.int32)
    for page in tl.static_range(TILE_PAGES):
        anchor = layout.anchor_of(blocks[page], _DIMS).to(tl.pointer_type(tl.int32)) + (group * 8 + four)
        anchors = tl.join(_load_runs(anchor), _load_runs(anchor + 4)).permute(0, 2, 1)
        weights, ratios = _columns(_twice(terms[2 * page] * inverse)), _twice(terms[2 * page + 1] * inverse)
        rows: tl.tuple = ()
        for octet in tl.static_range(4):
            rows += (pairs.fma(anchors, weights[octet], centres),)
        rows = _add_key_plane(rows, blocks[page], first, ratios, _DIMS)
        if cache.residual_sides > 0:
            rows = _add_key_plane(
                rows, layout.residuals_of(blocks[page], _SIZE), first, ratios, cache.residual_sides * _SIZE
            )
        for octet in tl.static_range(4):
            largest = pairs.larger(largest, rows[octet])
        keys += rows

    low, high = pairs.unpack(largest.reshape(THREADS, 8))
    sizes = tl.maximum(tl.abs(low * unit), tl.abs(high * unit), tl.PropagateNan.ALL)
    scale = largest_bits(sizes, None).to(tl.float32, bitcast=True) * (1 / _LARGEST_INT8)
    gain = _twice(tl.minimum(unit * (1 / scale), _LARGEST_FP16))
    for index in tl.static_range(len(keys)):
        token = first + (index // 4 * layout.PAGE + index % 4 * 8)
        row = column_of(token // 2 % 16 * 8 + token // layout.TILE * 2 + token % 2)
        places = (target + row * ROW_BYTES).to(tl.pointer_type(tl.int32)) + (group * 4 + four)
        tl.store(_in_runs(places), pairs_to_int8(keys[index].reshape(THREADS, 4, 2), gain))
    return scale


@triton.jit
def recode_values(blocks: tl.tuple, cache: CacheArgs, smoothing: Channels, target: tl.tensor) -> tl.tensor:
    """Returns their scale, which follows from the row factors. A thread has one group of two values in each plane."""
    thread, four = tl.arange(0, THREADS), tl.arange(0, 4)
    group, run = thread // 16, thread % 16
    factors: tl.tuple = ()
    bounds = tl.zeros((THREADS,), tl.float32)
    for tile in tl.static_range(TILE_PAGES * PAGE_TILES):
        block, even = blocks[tile // PAGE_TILES], (run * 2 + tile * layout.TILE) % layout.PAGE
        low = layout.low_bfloat16(tl.load(layout.value_factors(block, even, _DIMS, layout.PAGE)))
        high = layout.low_bfloat16(tl.load(layout.value_factors(block, even + 1, _DIMS, layout.PAGE)))
        factors += (low, high)
        bounds = tl.maximum(bounds, tl.maximum(low, high))
    unit = power_above(bounds, None)

    values: tl.tuple = ()
    for tile in tl.static_range(TILE_PAGES * PAGE_TILES):
        block, even = blocks[tile // PAGE_TILES], (run * 2 + tile * layout.TILE) % layout.PAGE
        ratios = pairs.pack(factors[2 * tile] * (1 / unit), factors[2 * tile + 1] * (1 / unit))
        rows = pairs.multiply(*_value_plane(block, even, ratios))
        if cache.residual_sides > 1:
            codes, scales = _value_plane(layout.residuals_of(block, _SIZE), even, ratios)
            rows = pairs.fma(codes, scales, rows)
        values += (pairs.multiply(rows, smoothing.numbers),)
    low, high = pairs_to_e4m3(values[0], values[1]), pairs_to_e4m3(values[2], values[3])
    dim = group[None, None, :] * GROUP_SIZE + four[:, None, None] * 4 + four[None, :, None]
    places = tl.max_contiguous((target + dim * ROW_BYTES).to(tl.pointer_type(tl.int64)) + run[None, None, :], [1, 1, 1])
    tl.store(places, high.to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64))
    return unit * smoothing.unit * PLANE_UNIT


@triton.jit
def _add_key_plane(
    rows: tl.tuple, block: tl.tensor, first: tl.tensor, ratios: tl.tensor, DIMS: tl.constexpr
) -> tl.tuple:
    """To the keys that lie 0, 8, 16 and 24 tokens after each thread's `first`."""
    group, four = tl.arange(0, THREADS)[:, None] % _GROUPS, tl.arange(0, 4)[None, :]
    scales = tl.load(layout.key_scales(block, first, group, _SIZE, DIMS).to(tl.pointer_type(tl.int32)))
    scales = _columns(pairs.multiply(_widen(pairs.choose_bytes(scales, scales * 0, 0x4040 + four * 0x0101)), ratios))
    sums: tl.tuple = ()
    for octet in tl.static_range(4):
        words = _load_runs(
            layout.key_words(block, first + octet * 8, group * 2 + tl.arange(0, 2)[None, :], _SIZE, DIMS)
        )
        sums += (pairs.fma(_spread(words[:, :, None], 0x4000 + four[None] * 0x1010), scales[octet], rows[octet]),)
    return sums


@triton.jit
def _value_plane(block: tl.tensor, even: tl.tensor, ratios: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The codes of each thread's `even` token and the next, as [word, dim of the word, thread], and their scales."""
    group, four = tl.arange(0, THREADS) // 16, tl.arange(0, 4)
    words = _load_runs(layout.value_words(block, even[:, None], group[:, None] * 4, _SIZE, _DIMS) + four[None, :])
    scales = tl.load(layout.value_scales(block, even & ~8, group, _SIZE, _DIMS).to(tl.pointer_type(tl.int32)))
    codes = _spread(words.T[:, None, :], 0x2000 + (four % 2 * 4 + four // 2)[None, :, None] * 0x1010)
    return codes, pairs.multiply(_widen(scales >> (even & 8) & 0x00FF00FF), ratios)[None, None, :]


@triton.jit
def _spread(words: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Pairs worth code * 2^-14. The selector counts the bytes' first codes from 0, and their second from 4."""
    seconds = (words >> 3 & ~SIGN_BITS) | (words << 7 & SIGN_BITS)
    return pairs.choose_bytes(words, seconds, selector) & CODE_MASK


@triton.jit
def _widen(scales: tl.tensor) -> tl.tensor:
    """An E4M3 byte in each half, to pairs worth scale * 2^8."""
    return scales * 128 + 0x40004000


@triton.jit
def _twice(number: tl.tensor) -> tl.tensor:
    return pairs.pack(number, number)


@triton.jit
def _columns(rows: tl.tensor) -> tl.tuple:
    """The four of [thread, 4], as [thread, 1, 1]."""
    even, odd = tl.split(rows.reshape(THREADS, 1, 1, 2, 2))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _in_runs(pointers: tl.tensor) -> tl.tensor:
    """[thread, word], where each thread's words lie together and are aligned."""
    WORDS: tl.constexpr = pointers.shape[1]
    return tl.max_contiguous(tl.multiple_of(pointers, [1, 4 * WORDS]), [1, WORDS])


@triton.jit
def _load_runs(pointers: tl.tensor) -> tl.tensor:
    return tl.load(_in_runs(pointers))
