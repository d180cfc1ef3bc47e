"""From a page's bytes to the left operands of four warps: K as [token, dim] and V as [dim, token].

A warp takes 16 of the keys, and a quarter of every value, so each byte is unpacked once, in the registers that use it.
Tensors of words are flat until they are read. Every layout conversion here only renames registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import GROUP_SIZE, PAGE, TILE
from fp4_backend.cache.kernels.operands import halves, unpack_codes
from fp4_backend.cache.kernels.unpack import reorder_dims

WARPS = gl.constexpr(4)
CHUNK_DIMS = gl.constexpr(64)  # of the keys in one product: a group of each lane's


class Section(NamedTuple):
    """The same part of two tiles. Distances are in words."""

    memory: gl.shared_memory_descriptor | gl.tensor  # flat shared memory, or a pointer
    first: gl.tensor
    tile_stride: gl.tensor


class Planes(NamedTuple):
    """Of a page, its residuals or a ring row. In each section, the keys come before the values."""

    codes: Section
    scales: Section


class Side(NamedTuple):
    """One product's share of the keys or the values."""

    codes: gl.tensor
    scales: gl.tensor


@gluon.constexpr_function
def spread(size: int, lanes: list[int], warps: list[int]) -> gl.DistributedLinearLayout:
    """What each bit of a lane's and a warp's number adds to a flat index. The other bits count registers."""
    registers = [[1 << bit] for bit in range(size.bit_length() - 1) if 1 << bit not in [*lanes, *warps]]
    return gl.DistributedLinearLayout(registers, [[step] for step in lanes], [[step] for step in warps], [], [size])


@gluon.jit
def in_quarter_rows(WIDTH: gl.constexpr) -> gl.tensor:
    """The flat index of [token, column], where each lane has a quarter of two rows."""
    LANES: gl.constexpr = [WIDTH // 4, WIDTH // 2, WIDTH, 2 * WIDTH, 4 * WIDTH]
    return gl.arange(0, PAGE * WIDTH, spread(PAGE * WIDTH, LANES, [16 * WIDTH, 32 * WIDTH]))


@gluon.jit
def read_keys(planes: Planes, held: gl.tensor | None, HEAD_SIZE: gl.constexpr) -> gl.tuple:
    """A `Side` for each chunk of the dims. `held` has a bit for each token that counts."""
    WORDS: gl.constexpr = HEAD_SIZE // 8
    GROUPS: gl.constexpr = HEAD_SIZE // GROUP_SIZE
    word = in_quarter_rows(WORDS)
    codes = _read(planes.codes, word // (TILE * WORDS), word % (TILE * WORDS))
    LANES: gl.constexpr = [GROUPS // 4, GROUPS // 2, GROUPS, 2 * GROUPS, 4 * GROUPS]
    word = gl.arange(0, 32 * GROUPS, spread(32 * GROUPS, LANES, [8 * GROUPS, 16 * GROUPS]))  # [warp, token % 8, group]
    warp, words = word // (8 * GROUPS), _read(planes.scales, word // (16 * GROUPS), word % (8 * GROUPS))
    first, second = _widen_scales(words, 0x4140 + warp % 2 * 0x0202, MAKE_FINITE=False)
    if held is not None:
        token = warp * 16 + word // GROUPS % 8
        first, second = gl.where(_is_held(held, token), first, 0.0), gl.where(_is_held(held, token + 8), second, 0.0)
    scales = gl.join(first, second).reshape(WARPS, 8 * GROUPS, 2).permute(0, 2, 1)
    codes = _unstack(codes.reshape(PAGE * 4, GROUPS // 4, 2).permute(0, 2, 1))
    scales = _unstack(gl.join(scales, scales).reshape(PAGE * 4, GROUPS // 4, 2).permute(0, 2, 1))
    sides = ()
    for chunk in gl.static_range(GROUPS // 4):
        sides += (Side(codes[chunk].reshape(PAGE * 8), scales[chunk].reshape(PAGE * 8)),)
    return sides


@gluon.jit
def key_operand(keys: Side, LEFT: gl.constexpr) -> gl.tensor:
    """FP16 [token, dim in operand order], worth code * scale / 64."""
    rows = unpack_codes(keys.codes, keys.scales, keys.scales).reshape(PAGE, CHUNK_DIMS)
    return gl.convert_layout(reorder_dims(rows), LEFT, assert_trivial=True)


@gluon.jit
def read_values(planes: Planes, tile: gl.constexpr, HEAD_SIZE: gl.constexpr) -> Side:
    eighth_of_tile, first_dim, pair, word = _value_places(HEAD_SIZE)
    RUN: gl.constexpr = HEAD_SIZE // 32
    word += eighth_of_tile * HEAD_SIZE + first_dim // (4 * RUN) * (4 * RUN) + pair * RUN + first_dim // 4 % RUN
    scale_word = first_dim // GROUP_SIZE * 8 + pair * 2 + eighth_of_tile // 2
    return Side(
        _read(planes.codes, tile, 4 * HEAD_SIZE + word), _read(planes.scales, tile, HEAD_SIZE // 2 + scale_word)
    )


@gluon.jit
def value_operand(
    values: Side,
    held: gl.tensor | None,
    tile: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    LEFT: gl.constexpr,
    MAKE_FINITE: gl.constexpr,
) -> gl.tensor:
    """FP16 [dim in output order, token of the tile], worth code * scale / 64."""
    eighth_of_tile, first_dim, pair, _ = _value_places(HEAD_SIZE)
    even, odd = _widen_scales(values.scales, 0x4240 + eighth_of_tile % 2 * 0x0101, MAKE_FINITE)
    if held is not None:
        token = tile * TILE + eighth_of_tile * 8 + pair * 2
        even, odd = gl.where(_is_held(held, token), even, 0.0), gl.where(_is_held(held, token + 1), odd, 0.0)
    if HEAD_SIZE == 64:  # two lanes share a word, and each takes one byte of its halves
        both = unpack_codes(values.codes >> first_dim % 4 * 4, even, odd)
        unpacked = gl.split(both.permute(0, 1, 3, 2))[0]
    else:
        unpacked = unpack_codes(values.codes, even, odd)
    # [token / 8, warp, lane / 4, token / 2 % 4, word, token % 2, byte, code]
    unpacked = unpacked.reshape(4, WARPS, 8, 4, (HEAD_SIZE + 127) // 128, 2, 1 if HEAD_SIZE == 64 else 2, 2)
    rows = unpacked.permute(4, 6, 1, 7, 2, 0, 3, 5).reshape(HEAD_SIZE, TILE)
    return gl.convert_layout(rows, LEFT, assert_trivial=True)


@gluon.jit
def read_terms(terms: Section, token: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Each key's word, and the bits of each value's factor."""
    keys = _read(terms, token // TILE, token % 8 * 4 + token // 8 % 4)
    pairs = _read(terms, token // TILE, layout.VALUE_FACTORS // 4 + token % 8 * 2 + token // 16 % 2)
    return keys, gl.where(token // 8 % 2 == 0, pairs & 0xFFFF, pairs >> 16 & 0xFFFF)


@gluon.jit
def output_rows(accumulator: gl.tensor) -> gl.tensor:
    """[dim in output order, row] to [row, dim], where a lane's dims lie side by side."""
    HEAD_SIZE: gl.constexpr = accumulator.shape[0]
    ROWS: gl.constexpr = accumulator.shape[1]
    rows = accumulator.reshape(HEAD_SIZE // 64, WARPS, 2, 8, ROWS).permute(4, 1, 3, 0, 2).reshape(ROWS * HEAD_SIZE)
    RUN: gl.constexpr = HEAD_SIZE // 32
    LANES: gl.constexpr = [2 * HEAD_SIZE, 4 * HEAD_SIZE, RUN, 2 * RUN, 4 * RUN]
    return gl.convert_layout(rows, spread(ROWS * HEAD_SIZE, LANES, [8 * RUN, 16 * RUN]), assert_trivial=True)


@gluon.jit
def _value_places(HEAD_SIZE: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """For a tile's words: token / 8, the lane's first dim, token / 2 % 4, and the word among the lane's."""
    RUN: gl.constexpr = (HEAD_SIZE + 127) // 128
    LANES: gl.constexpr = [RUN, 2 * RUN, 4 * RUN, 8 * RUN, 16 * RUN]
    index = gl.arange(0, 512 * RUN, spread(512 * RUN, LANES, [32 * RUN, 64 * RUN]))
    return index // (128 * RUN), index // (4 * RUN) % 32 * (HEAD_SIZE // 32), index // RUN % 4, index % RUN


@gluon.jit
def _read(section: Section, tile: gl.tensor, word: gl.tensor) -> gl.tensor:
    word += section.first + tile * section.tile_stride
    if isinstance(section.memory, gl.tensor):
        return gl.load(section.memory + word)
    else:
        return section.memory.gather(word, 0)


@gluon.jit
def _widen_scales(words: gl.tensor, selector: gl.tensor, MAKE_FINITE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Two of each word's E4M3 bytes as FP16, times 2^8. The selector is that of `prmt`, where 4 is a zero."""
    pairs = gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, $2;", "=r,r,r", [words, selector], gl.int32, True, 1)
    return halves(pairs * 128 + 0x40004000, MAKE_FINITE)


@gluon.jit
def _is_held(held: gl.tensor, token: gl.tensor) -> gl.tensor:
    return held >> token.to(gl.int64) & 1 != 0


@gluon.jit
def _unstack(stacked: gl.tensor) -> gl.tuple:
    """Along the last of three axes."""
    COUNT: gl.constexpr = stacked.shape[2]
    if COUNT == 1:
        return (stacked.reshape(stacked.shape[0], stacked.shape[1]),)
    else:
        low, high = gl.split(stacked.reshape(stacked.shape[0], stacked.shape[1], 2, COUNT // 2).permute(0, 1, 3, 2))
        return _unstack(low) + _unstack(high)
