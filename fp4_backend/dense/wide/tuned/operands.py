"""From a page's bytes to FP16 in the registers of four warps: K as [token, dim] and V as [dim, token].

A warp takes 16 of the keys and a quarter of every value, so each byte is unpacked once, and comes out as a left operand
of the tensor cores. Tensors of words are flat until they are read. Every layout conversion only renames registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import GROUP_SIZE, PAGE, TILE
from fp4_backend.cache.kernels.operands import halves, unpack_codes
from fp4_backend.cache.kernels.unpack import reorder_dims, widen_scale_pairs

WARPS = gl.constexpr(4)
CHUNK_DIMS = gl.constexpr(64)  # of the keys in one operand: a group of each lane's


class Section(NamedTuple):
    """The same part of two tiles. Distances are in words."""

    memory: gl.shared_memory_descriptor | gl.tensor  # flat shared memory, or a pointer
    first: gl.tensor
    tile_stride: gl.tensor


class Side(NamedTuple):
    """Two tiles' values, or a part of their keys."""

    codes: Section
    scales: Section


class Planes(NamedTuple):
    of_keys: gl.tuple  # a side for each part
    of_values: Side


class Page(NamedTuple):
    own: Planes
    terms: Section
    key_residuals: Planes | None
    value_residuals: Planes | None


class Words(NamedTuple):
    """A part of a page's keys, or one tile's values, as each thread has read them."""

    codes: gl.tensor
    scales: gl.tensor


class Recent(NamedTuple):
    ring: Planes
    held: gl.tensor  # a bit for each token whose residual is there


@gluon.constexpr_function
def spread(size: int, lanes: list[int], warps: list[int]) -> gl.DistributedLinearLayout:
    """What each bit of a lane's and a warp's number adds to a flat index. The other bits count registers."""
    registers = [[1 << bit] for bit in range(size.bit_length() - 1) if 1 << bit not in [*lanes, *warps]]
    return gl.DistributedLinearLayout(registers, [[step] for step in lanes], [[step] for step in warps], [], [size])


@gluon.constexpr_function
def accumulator_layout(columns: int, wgmma: bool) -> gl.NVMMADistributedLayout:
    """Both kinds of product keep the same numbers in the same lanes."""
    version, shape = ([3, 0], [16, columns, 16]) if wgmma else ([2, 0], [16, 8])
    return gl.NVMMADistributedLayout(version, [WARPS.value, 1], shape)


@gluon.jit
def in_quarter_rows(WIDTH: gl.constexpr) -> gl.tensor:
    """The flat index of [token, column], where each lane has a quarter of two rows."""
    LANES: gl.constexpr = [WIDTH // 4, WIDTH // 2, WIDTH, 2 * WIDTH, 4 * WIDTH]
    return gl.arange(0, PAGE * WIDTH, spread(PAGE * WIDTH, LANES, [16 * WIDTH, 32 * WIDTH]))


@gluon.jit
def read_keys(planes: Planes, HEAD_SIZE: gl.constexpr) -> gl.tuple:
    """`Words` for each part. Those of the scales are [warp, token % 8, group]."""
    WORDS: gl.constexpr = layout.part_size(HEAD_SIZE) // 8
    GROUPS: gl.constexpr = layout.part_size(HEAD_SIZE) // GROUP_SIZE
    LANES: gl.constexpr = [GROUPS // 4, GROUPS // 2, GROUPS, 2 * GROUPS, 4 * GROUPS]
    word, scale = (
        in_quarter_rows(WORDS),
        gl.arange(0, 32 * GROUPS, spread(32 * GROUPS, LANES, [8 * GROUPS, 16 * GROUPS])),
    )
    parts: gl.tuple = ()
    for part in gl.static_range(len(planes.of_keys)):
        codes = read(planes.of_keys[part].codes, word // (TILE * WORDS), word % (TILE * WORDS))
        parts += (Words(codes, read(planes.of_keys[part].scales, scale // (16 * GROUPS), scale % (8 * GROUPS))),)
    return parts


@gluon.jit
def read_values(planes: Planes, VALUE_SIZE: gl.constexpr) -> tuple[Words, Words]:
    DIMS: gl.constexpr = VALUE_SIZE // 32
    octet, first_dim, pair, word = _value_places(VALUE_SIZE)
    word += octet * VALUE_SIZE + first_dim // (4 * DIMS) * (4 * DIMS) + pair * DIMS + first_dim // 4 % DIMS
    scale = first_dim // GROUP_SIZE * 8 + pair * 2 + octet // 2
    codes, scales = planes.of_values
    return Words(read(codes, 0, word), read(scales, 0, scale)), Words(read(codes, 1, word), read(scales, 1, scale))


@gluon.jit
def unpack_keys(
    own: gl.tuple,
    page: Page,
    recent: Recent | None,
    ratios: gl.tensor | None,
    HEAD_SIZE: gl.constexpr,
    LEFT: gl.constexpr,
) -> gl.tuple:
    """For each chunk, [token, dim in operand order] worth code * scale / 64. `ratios`, in quarter rows, scale them."""
    keys = _key_plane(own, None, ratios, LEFT)
    if page.key_residuals is not None:
        keys = _add(keys, _key_plane(read_keys(page.key_residuals, HEAD_SIZE), None, ratios, LEFT))
    elif recent is not None:  # noqa: SIM102 - this test is made at compile time
        if recent.held != 0:
            keys = _add(keys, _key_plane(read_keys(recent.ring, HEAD_SIZE), recent.held, ratios, LEFT))
    return keys


@gluon.jit
def unpack_values(
    own: gl.tuple,
    page: Page,
    recent: Recent | None,
    ratios: gl.tensor | None,
    VALUE_SIZE: gl.constexpr,
    LEFT: gl.constexpr,
) -> gl.tuple:
    """For each tile, [dim in output order, token]. `ratios` is [warp, token / 2], as pairs of FP16 in words.

    Only a page with `recent` may have bytes that were never written. They come out finite.
    """
    FINITE: gl.constexpr = recent is not None
    values = _value_plane(own, None, ratios, VALUE_SIZE, LEFT, FINITE)
    if page.value_residuals is not None:
        residuals = read_values(page.value_residuals, VALUE_SIZE)
        values = _add(values, _value_plane(residuals, None, ratios, VALUE_SIZE, LEFT, FINITE))
    elif recent is not None:  # noqa: SIM102 - this test is made at compile time
        if recent.held != 0:
            residuals = read_values(recent.ring, VALUE_SIZE)
            values = _add(values, _value_plane(residuals, recent.held, ratios, VALUE_SIZE, LEFT, FINITE))
    return values


@gluon.jit
def as_key_operand(rows: gl.tensor, LEFT: gl.constexpr) -> gl.tensor:
    """Of a chunk in quarter rows."""
    return gl.convert_layout(reorder_dims(rows.reshape(PAGE, CHUNK_DIMS)), LEFT, assert_trivial=True)


@gluon.jit
def read_terms(terms: Section, token: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Each key's word, and the bits of each value's factor."""
    keys = read(terms, token // TILE, token % 8 * 4 + token // 8 % 4)
    pairs = read(terms, token // TILE, layout.VALUE_FACTORS // 4 + token % 8 * 2 + token // 16 % 2)
    return keys, gl.where(token // 8 % 2 == 0, pairs & 0xFFFF, pairs >> 16 & 0xFFFF)


@gluon.jit
def read(section: Section, tile: gl.tensor, word: gl.tensor) -> gl.tensor:
    word += section.first + tile * section.tile_stride
    if isinstance(section.memory, gl.tensor):
        return gl.load(section.memory + word)
    else:
        return section.memory.gather(word, 0)


@gluon.jit
def in_order_of_dims(output: gl.tensor) -> gl.tensor:
    """[row, dim in output order] to flat [row, dim]."""
    ROWS: gl.constexpr = output.shape[0]
    return output.reshape(ROWS, output.shape[1] // 64, WARPS, 2, 8).permute(0, 2, 4, 1, 3).reshape(output.numel)


@gluon.jit
def _key_plane(parts: gl.tuple, held: gl.tensor | None, ratios: gl.tensor | None, LEFT: gl.constexpr) -> gl.tuple:
    chunks: gl.tuple = ()
    for part in gl.static_range(len(parts)):
        chunks += _key_part(parts[part], held, ratios, LEFT)
    return chunks


@gluon.jit
def _key_part(words: Words, held: gl.tensor | None, ratios: gl.tensor | None, LEFT: gl.constexpr) -> gl.tuple:
    GROUPS: gl.constexpr = words.scales.shape[0] // 32
    word = gl.arange(0, 32 * GROUPS, words.scales.type.layout)
    warp = word // (8 * GROUPS)
    first, second = halves(_widen_scales(words.scales, 0x4140 + warp % 2 * 0x0202), MAKE_FINITE=False)
    if held is not None:
        token = warp * 16 + word // GROUPS % 8
        first, second = gl.where(_is_held(held, token), first, 0.0), gl.where(_is_held(held, token + 8), second, 0.0)
    scales = gl.join(first, second).reshape(WARPS, 8 * GROUPS, 2).permute(0, 2, 1)
    codes = _unstack(words.codes.reshape(PAGE * 4, GROUPS // 4, 2).permute(0, 2, 1))
    scales = _unstack(scales.reshape(PAGE * 4, 1, GROUPS // 4))
    chunks: gl.tuple = ()
    for chunk in gl.static_range(GROUPS // 4):
        scale = scales[chunk].reshape(PAGE * 4)
        if ratios is not None:
            scale *= gl.convert_layout(ratios, scale.type.layout, assert_trivial=True)
        scale = gl.join(scale, scale).reshape(PAGE * 8)
        chunks += (as_key_operand(unpack_codes(codes[chunk].reshape(PAGE * 8), scale, scale), LEFT),)
    return chunks


@gluon.jit
def _value_plane(
    words: gl.tuple,
    held: gl.tensor | None,
    ratios: gl.tensor | None,
    VALUE_SIZE: gl.constexpr,
    LEFT: gl.constexpr,
    MAKE_FINITE: gl.constexpr,
) -> gl.tuple:
    DIMS: gl.constexpr = VALUE_SIZE // 32
    WORDS: gl.constexpr = (DIMS + 3) // 4
    octet, first_dim, pair, _ = _value_places(VALUE_SIZE)
    tiles: gl.tuple = ()
    for tile in gl.static_range(PAGE // TILE):
        codes, scales = words[tile]
        even, odd = halves(_widen_scales(scales, 0x4240 + octet % 2 * 0x0101), MAKE_FINITE)
        token = tile * TILE + octet * 8 + pair * 2
        if ratios is not None:
            wanted = (token // 2).reshape(4, WARPS, 32 * WORDS).permute(1, 0, 2).reshape(WARPS, 128 * WORDS)
            pairs = gl.gather(ratios, wanted, 1).reshape(WARPS, 4, 32 * WORDS).permute(1, 0, 2).reshape(512 * WORDS)
            even, odd = _multiply_pairs(even, odd, gl.convert_layout(pairs, codes.type.layout, assert_trivial=True))
        if held is not None:
            even, odd = gl.where(_is_held(held, token), even, 0.0), gl.where(_is_held(held, token + 1), odd, 0.0)
        if DIMS == 2:  # two lanes share a word, and each takes one byte of its halves
            values = gl.split(unpack_codes(codes >> first_dim % 4 * 4, even, odd).permute(0, 1, 3, 2))[0]
        else:
            values = unpack_codes(codes, even, odd)
        # [token / 8, warp, lane / 4, token / 2 % 4, word, token % 2, byte, code]
        values = values.reshape(4, WARPS, 8, 4, WORDS, 2, 1 if DIMS == 2 else 2, 2).permute(4, 6, 1, 7, 2, 0, 3, 5)
        tiles += (gl.convert_layout(values.reshape(VALUE_SIZE, TILE), LEFT, assert_trivial=True),)
    return tiles


@gluon.jit
def _value_places(VALUE_SIZE: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """For a tile's words: token / 8, the first of its lane's dims, token / 2 % 4, and which of the lane's words."""
    WORDS: gl.constexpr = (VALUE_SIZE + 127) // 128
    LANES: gl.constexpr = [WORDS, 2 * WORDS, 4 * WORDS, 8 * WORDS, 16 * WORDS]
    index = gl.arange(0, 512 * WORDS, spread(512 * WORDS, LANES, [32 * WORDS, 64 * WORDS]))
    return index // (128 * WORDS), index // (4 * WORDS) % 32 * (VALUE_SIZE // 32), index // WORDS % 4, index % WORDS


@gluon.jit
def _add(operands: gl.tuple, residuals: gl.tuple) -> gl.tuple:
    sums: gl.tuple = ()
    for index in gl.static_range(len(operands)):
        sums += (operands[index] + residuals[index],)
    return sums


@gluon.jit
def _widen_scales(words: gl.tensor, selector: gl.tensor) -> gl.tensor:
    """Two of each word's E4M3 bytes as a pair of FP16, times 2^8. The selector is that of `prmt`, where 4 is a zero."""
    pairs = gl.inline_asm_elementwise("prmt.b32 $0, $1, 0, $2;", "=r,r,r", [words, selector], gl.int32, True, 1)
    return widen_scale_pairs(pairs)


@gluon.jit
def _multiply_pairs(low: gl.tensor, high: gl.tensor, pairs: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    CODE: gl.constexpr = (
        "{.reg .b32 pair; mov.b32 pair, {$2, $3}; mul.rn.f16x2 pair, pair, $4; mov.b32 {$0, $1}, pair;}"
    )
    return gl.inline_asm_elementwise(CODE, "=h,=h,h,h,r", [low, high, pairs], (gl.float16,) * 2, True, 1)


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
