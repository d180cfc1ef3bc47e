"""Recoding a tile of the cache, from 4 bits to 8.

Each of 128 threads works on the bytes that it loads, in pairs of FP16, and stores what they become. A distant tile has
no mask, so its tokens may come in the order that this gives: by `t / 2 % 16`, `t / 32`, `t % 2`.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import GROUP_SIZE, CacheArgs
from fp4_backend.cache.kernels.unpack import CODE_MASK, PLANE_UNIT, second_codes, widen_scale_pairs
from fp4_backend.common.kernels import pairs
from fp4_backend.dense.prefill.distant import formats
from fp4_backend.dense.prefill.distant.codes import largest_bits, pairs_to_e4m3, pairs_to_int8, power_above
from fp4_backend.dense.prefill.distant.tiles import ROW_BYTES, column_of

THREADS = tl.constexpr(128)
_SIZE, _DIMS = tl.constexpr(formats.HEAD_SIZE), tl.constexpr(2 * formats.HEAD_SIZE)
_GROUPS = tl.constexpr(formats.HEAD_SIZE // GROUP_SIZE.value)
_LARGEST_INT8, _LARGEST_FP16 = tl.constexpr(formats.LARGEST_INT8), tl.constexpr(65504.0)
# In units that keep a sum of all three within FP16. A plane's numbers are at most 22.5, and an anchor's below 2.
_LARGEST_WEIGHT, _LARGEST_CENTRE = tl.constexpr(2.0**12), tl.constexpr(2.0**13)
_LARGEST_SMOOTHING = tl.constexpr(16.0)  # times 22.5 it is within E4M3


class Plane(NamedTuple):
    codes: tl.tensor | tl.tuple
    scales: tl.tensor


class Keys(NamedTuple):
    """A page's bytes, of which each thread has one group of four keys."""

    terms: tl.tensor
    anchor: tl.tuple
    planes: tl.tuple


class Values(NamedTuple):
    """Those of 32 tokens, of which each thread has one group of two neighbouring values."""

    factors: tl.tuple
    planes: tl.tuple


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
    numbers = _twice(scales).broadcast_to(4, 4, _GROUPS, THREADS // _GROUPS)
    return Channels(numbers.reshape(4, 4, THREADS), unit)


@triton.jit
def read_keys(block: tl.tensor, cache: CacheArgs) -> Keys:
    first, group, four = _first_key(), tl.arange(0, THREADS)[:, None] % _GROUPS, tl.arange(0, 4)[None, :]
    anchor = layout.anchor_of(block, _DIMS).to(tl.pointer_type(tl.int32)) + (group * 8 + four)
    planes: tl.tuple = (_read_key_plane(block, _DIMS),)
    if cache.residual_sides > 0:
        planes += (_read_key_plane(layout.residuals_of(block, _SIZE), cache.residual_sides * _SIZE),)
    terms = _load_runs(layout.key_terms(block, first, _DIMS, layout.PAGE) + four)
    return Keys(terms, (_load_runs(anchor), _load_runs(anchor + 4)), planes)


@triton.jit
def read_values(block: tl.tensor, cache: CacheArgs) -> tuple[Values, Values]:
    even = tl.arange(0, THREADS) % 16 * 2
    return _read_value_tile(block, cache, even), _read_value_tile(block, cache, even + layout.TILE)


@triton.jit
def recode_keys(pages: tl.tuple, centre: Channels, target: tl.tensor) -> tl.tensor:
    """Returns their scale. A thread's keys have a unit of their own until the largest of all is known."""
    bounds = tl.zeros((THREADS, 4), tl.float32) + centre.unit
    for page in tl.static_range(len(pages)):
        weights, factors = _key_terms(pages[page])
        bounds = tl.maximum(bounds, tl.maximum(tl.abs(weights) * (1 / _LARGEST_WEIGHT), factors))
    unit = power_above(bounds, 1)[:, None]
    centres = pairs.multiply(centre.numbers, _twice(centre.unit * (1 / unit))[:, :, None])
    keys = _unpack_keys(pages[0], 1 / unit, centres) + _unpack_keys(pages[1], 1 / unit, centres)

    largest = keys[0]  # ptxas turns a comparison with zeros into a ReLU, which loses the negative numbers
    for index in tl.static_range(1, len(keys)):
        largest = pairs.larger(largest, keys[index])
    low, high = pairs.unpack(largest.reshape(THREADS, 8))
    sizes = tl.maximum(tl.abs(low * unit), tl.abs(high * unit), tl.PropagateNan.ALL)
    scale = largest_bits(sizes, None).to(tl.float32, bitcast=True) * (1 / _LARGEST_INT8)
    gain = _twice(tl.minimum(unit * (1 / scale), _LARGEST_FP16))
    word = tl.arange(0, THREADS)[:, None] % _GROUPS * 4 + tl.arange(0, 4)[None, :]
    for index in tl.static_range(len(keys)):
        token = _first_key() + (index // 4 * layout.PAGE + index % 4 * 8)
        row = column_of(token // 2 % 16 * 8 + token // layout.TILE * 2 + token % 2)
        places = (target + row * ROW_BYTES).to(tl.pointer_type(tl.int32)) + word
        tl.store(_in_runs(places), pairs_to_int8(keys[index].reshape(THREADS, 4, 2), gain))
    return scale


@triton.jit
def recode_values(tiles: tl.tuple, smoothing: Channels, target: tl.tensor) -> tl.tensor:
    """Returns their scale, which follows from the row factors."""
    bounds = tl.zeros((THREADS,), tl.float32)
    for tile in tl.static_range(len(tiles)):
        bounds = tl.maximum(bounds, tl.maximum(*_value_factors(tiles[tile])))
    unit = power_above(bounds, None)
    values: tl.tuple = ()
    for tile in tl.static_range(len(tiles)):
        values += (pairs.multiply(_unpack_values(tiles[tile], 1 / unit), smoothing.numbers),)

    low, high = pairs_to_e4m3(values[0], values[1]), pairs_to_e4m3(values[2], values[3])
    thread, four = tl.arange(0, THREADS)[None, None, :], tl.arange(0, 4)
    dim = thread // 16 * GROUP_SIZE + four[:, None, None] * 4 + four[None, :, None]
    places = tl.max_contiguous((target + dim * ROW_BYTES).to(tl.pointer_type(tl.int64)) + thread % 16, [1, 1, 1])
    tl.store(places, high.to(tl.int64) << 32 | low.to(tl.uint32, bitcast=True).to(tl.int64))
    return unit * smoothing.unit * PLANE_UNIT


@triton.jit
def _first_key() -> tl.tensor:
    """Of each thread in a page, as [thread, 1]. Its others follow at every eighth token."""
    thread = tl.arange(0, THREADS)[:, None]
    return thread // 64 * layout.TILE + thread // _GROUPS % 8


@triton.jit
def _read_key_plane(block: tl.tensor, DIMS: tl.constexpr) -> Plane:
    first, group = _first_key(), tl.arange(0, THREADS)[:, None] % _GROUPS
    word = group * 2 + tl.arange(0, 2)[None, :]
    codes: tl.tuple = ()
    for octet in tl.static_range(4):
        codes += (_load_runs(layout.key_words(block, first + octet * 8, word, _SIZE, DIMS)),)
    return Plane(codes, tl.load(layout.key_scales(block, first, group, _SIZE, DIMS).to(tl.pointer_type(tl.int32))))


@triton.jit
def _read_value_tile(block: tl.tensor, cache: CacheArgs, even: tl.tensor) -> Values:
    planes: tl.tuple = (_read_value_plane(block, even),)
    if cache.residual_sides > 1:
        planes += (_read_value_plane(layout.residuals_of(block, _SIZE), even),)
    factors = (
        layout.value_factors(block, even, _DIMS, layout.PAGE),
        layout.value_factors(block, even + 1, _DIMS, layout.PAGE),
    )
    return Values((tl.load(factors[0]), tl.load(factors[1])), planes)


@triton.jit
def _read_value_plane(block: tl.tensor, even: tl.tensor) -> Plane:
    group = tl.arange(0, THREADS) // 16
    codes = layout.value_words(block, even[:, None], group[:, None] * 4, _SIZE, _DIMS) + tl.arange(0, 4)[None, :]
    scales = layout.value_scales(block, even & ~8, group, _SIZE, _DIMS).to(tl.pointer_type(tl.int32))
    return Plane(_load_runs(codes), tl.load(scales))


@triton.jit
def _key_terms(keys: Keys) -> tuple[tl.tensor, tl.tensor]:
    return layout.low_bfloat16(keys.terms), layout.high_bfloat16(keys.terms) * PLANE_UNIT


@triton.jit
def _value_factors(values: Values) -> tuple[tl.tensor, tl.tensor]:
    return layout.low_bfloat16(values.factors[0]), layout.low_bfloat16(values.factors[1])


@triton.jit
def _unpack_keys(keys: Keys, inverse: tl.tensor, centres: tl.tensor) -> tl.tuple:
    """A thread's four, each as [thread, word, pair]."""
    weights, factors = _key_terms(keys)
    weights, ratios, four = _columns(_twice(weights * inverse)), _twice(factors * inverse), tl.arange(0, 4)[None, :]
    anchors = tl.join(keys.anchor[0], keys.anchor[1]).permute(0, 2, 1)
    rows: tl.tuple = ()
    for octet in tl.static_range(4):
        row = pairs.fma(anchors, weights[octet], centres)
        for plane in tl.static_range(len(keys.planes)):
            codes, scales = keys.planes[plane]
            scales = pairs.choose_bytes(scales, scales * 0, 0x4040 + four * 0x0101)
            scales = pairs.multiply(widen_scale_pairs(scales), ratios)
            row = pairs.fma(
                _spread(codes[octet][:, :, None], 0x4000 + four[None] * 0x1010), _columns(scales)[octet], row
            )
        rows += (row,)
    return rows


@triton.jit
def _unpack_values(values: Values, inverse: tl.tensor) -> tl.tensor:
    """As [word, dim of the word, thread], where a pair is two tokens."""
    low, high = _value_factors(values)
    ratios, four = pairs.pack(low * inverse, high * inverse), tl.arange(0, 4)[None, :, None]
    rows = tl.zeros((4, 4, THREADS), tl.int32)
    for plane in tl.static_range(len(values.planes)):
        codes, scales = values.planes[plane]
        scales = pairs.multiply(widen_scale_pairs(scales >> (tl.arange(0, THREADS) * 2 & 8) & 0x00FF00FF), ratios)
        codes = _spread(codes.T[:, None, :], 0x2000 + (four % 2 * 4 + four // 2) * 0x1010)
        rows = pairs.fma(codes, scales[None, None, :], rows)
    return rows


@triton.jit
def _spread(words: tl.tensor, selector: tl.tensor) -> tl.tensor:
    """Pairs worth code * 2^-14. The selector counts the bytes' first codes from 0, and their second from 4."""
    return pairs.choose_bytes(words, second_codes(words), selector) & CODE_MASK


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
