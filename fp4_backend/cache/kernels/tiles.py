"""Fetching one tile's bytes, so that each lane receives exactly its share of the MMA operands."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import GROUP_SIZE, PAGE, TILE, CacheArgs, part_size
from fp4_backend.common.kernels.rows import padded

UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Four lanes work on the same tokens, so each of them loads those tokens' terms.
_KEY_TERMS = gl.constexpr(gl.SliceLayout(1, gl.BlockedLayout([4, 1], [8, 4], [1, 1], [1, 0])))
_VALUE_FACTORS = gl.constexpr(gl.SliceLayout(1, gl.BlockedLayout([2, 2], [8, 4], [1, 1], [1, 0])))
_TERM_WORDS = gl.constexpr(64)  # a power of two that holds them
_PREFETCH_BYTES = gl.constexpr(64)


class PlaneBuffers(NamedTuple):
    """Shared memory as [stage, word]. Each size is a power of two, so sections of codes lie apart."""

    codes: gl.tuple  # of each part of the keys, and then of the values, which a residual plane may lack
    scales: gl.shared_memory_descriptor  # of all of them


class Buffers(NamedTuple):
    plane: PlaneBuffers
    terms: gl.shared_memory_descriptor


class Side(NamedTuple):
    """A tile's values or a part of its keys, as words in stored order."""

    codes: gl.tensor
    scales: gl.tensor


class Terms(NamedTuple):
    of_keys: gl.tensor  # a word a token, in stored order
    of_values: gl.tensor  # half a word a token


@gluon.constexpr_function
def lane_runs(length: int) -> gl.BlockedLayout:
    """Each lane holds `length` neighbouring elements."""
    return gl.BlockedLayout([length], [32], [1], [0])


@gluon.jit
def along(AXIS: gl.constexpr, SIZE: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """A range along one of three axes."""
    LOW: gl.constexpr = 1 if AXIS == 0 else 0
    HIGH: gl.constexpr = 1 if AXIS == 2 else 2
    return gl.arange(0, SIZE, gl.SliceLayout(LOW, gl.SliceLayout(HIGH, LAYOUT))).expand_dims(LOW).expand_dims(HIGH)


@gluon.jit
def allocate_buffers(cache: CacheArgs, STAGES: gl.constexpr) -> Buffers:
    plane = allocate_plane(cache.head_size, cache.value_size, STAGES)
    return Buffers(plane, gl.allocate_shared_memory(gl.int32, [STAGES, _TERM_WORDS], UNSWIZZLED))


@gluon.jit
def allocate_plane(HEAD_SIZE: gl.constexpr, VALUE_SIZE: gl.constexpr, STAGES: gl.constexpr) -> PlaneBuffers:
    """A VALUE_SIZE of 0 leaves the values out."""
    PART: gl.constexpr = part_size(HEAD_SIZE)
    codes: gl.tuple = ()
    for _ in gl.static_range(HEAD_SIZE // PART):
        codes += (gl.allocate_shared_memory(gl.int32, [STAGES, TILE * PART // 8], UNSWIZZLED),)
    if VALUE_SIZE > 0:
        codes += (gl.allocate_shared_memory(gl.int32, [STAGES, TILE * VALUE_SIZE // 8], UNSWIZZLED),)
    SCALES: gl.constexpr = padded(HEAD_SIZE + VALUE_SIZE) // 2
    return PlaneBuffers(codes, gl.allocate_shared_memory(gl.int32, [STAGES, SCALES], UNSWIZZLED))


@gluon.jit
def start_copy(buffers: Buffers, stage: gl.tensor, cache: CacheArgs, page: gl.tensor, tile: gl.tensor) -> None:
    """Through shared memory, since the assembler would move a prefetch into registers next to its use."""
    plane, terms = _locate(cache, page, tile, PAGE)
    _copy_plane(buffers.plane, stage, plane, cache.head_size + cache.value_size)
    word = gl.arange(0, _TERM_WORDS, lane_runs(4))
    async_copy.async_load(buffers.terms.index(stage), terms + word, word // 4 < layout.TERMS_BYTES // 16)


@gluon.jit
def start_residual_copy(
    buffers: PlaneBuffers, stage: gl.tensor, cache: CacheArgs, page: gl.tensor, tile: gl.tensor
) -> None:
    DIMS: gl.constexpr = cache.residual_sides * cache.head_size
    plane = layout.residuals_of(page, cache.head_size) + layout.plane_start(tile & (PAGE // TILE - 1), DIMS)
    _copy_plane(buffers, stage, plane.to(gl.pointer_type(gl.int32)), DIMS)


@gluon.jit
def copied_keys(buffers: PlaneBuffers, stage: gl.tensor, cache: CacheArgs) -> gl.tuple:
    """A `Side` for each part."""
    PART: gl.constexpr = part_size(cache.head_size)
    parts: gl.tuple = ()
    for part in gl.static_range(cache.head_size // PART):
        codes = buffers.codes[part].index(stage).load(lane_runs(PART // 32))
        scales = buffers.scales.index(stage).slice(part * PART // 2, PART // 2).load(lane_runs(PART // 64))
        parts += (Side(codes, scales),)
    return parts


@gluon.jit
def copied_values(buffers: PlaneBuffers, stage: gl.tensor, cache: CacheArgs) -> Side:
    codes = buffers.codes[len(buffers.codes) - 1].index(stage).load(lane_runs(cache.value_size // 32))
    return Side(
        codes, buffers.scales.index(stage).gather(cache.head_size // 2 + _value_scale_words(cache.value_size), 0)
    )


@gluon.jit
def copied_terms(buffers: Buffers, stage: gl.tensor) -> Terms:
    terms = buffers.terms.index(stage)
    return Terms(terms.slice(0, TILE).load(_KEY_TERMS), terms.slice(TILE, TILE // 2).load(_VALUE_FACTORS))


@gluon.jit
def load_keys(cache: CacheArgs, block: gl.tensor, tile: gl.tensor, BLOCK_TOKENS: gl.constexpr) -> gl.tuple:
    """`copied_keys`, straight from a page or ring row."""
    PART: gl.constexpr = part_size(cache.head_size)
    plane, _ = _locate(cache, block, tile, BLOCK_TOKENS)
    code = gl.arange(0, TILE * PART // 8, lane_runs(PART // 32))
    scale = layout.CODE_BYTES * (cache.head_size + cache.value_size) // 4 + gl.arange(
        0, PART // 2, lane_runs(PART // 64)
    )
    parts: gl.tuple = ()
    for part in gl.static_range(cache.head_size // PART):
        parts += (Side(gl.load(plane + (part * code.numel + code)), gl.load(plane + (part * scale.numel + scale))),)
    return parts


@gluon.jit
def load_values(cache: CacheArgs, block: gl.tensor, tile: gl.tensor, BLOCK_TOKENS: gl.constexpr) -> Side:
    SIZE: gl.constexpr = cache.value_size
    plane, _ = _locate(cache, block, tile, BLOCK_TOKENS)
    code = layout.CODE_BYTES * cache.head_size // 4 + gl.arange(0, TILE * SIZE // 8, lane_runs(SIZE // 32))
    scale = (layout.PLANE_BYTES * cache.head_size + layout.CODE_BYTES * SIZE) // 4 + _value_scale_words(SIZE)
    return Side(gl.load(plane + code), gl.load(plane + scale))


@gluon.jit
def load_terms(cache: CacheArgs, block: gl.tensor, tile: gl.tensor, BLOCK_TOKENS: gl.constexpr) -> Terms:
    _, terms = _locate(cache, block, tile, BLOCK_TOKENS)
    keys, values = gl.arange(0, TILE, _KEY_TERMS), TILE + gl.arange(0, TILE // 2, _VALUE_FACTORS)
    return Terms(gl.load(terms + keys), gl.load(terms + values))


@gluon.jit
def prefetch(start: gl.tensor, BYTES: gl.constexpr, LEVEL: gl.constexpr = "L2") -> None:
    lane = gl.arange(0, 32, lane_runs(1))
    for first in gl.static_range(0, BYTES, 32 * _PREFETCH_BYTES):
        lines = start.to(gl.pointer_type(gl.uint8)) + gl.minimum(first + lane * _PREFETCH_BYTES, BYTES - 1)
        gl.inline_asm_elementwise(f"prefetch.global.{LEVEL} [$1];", "=r,l", [lines], gl.int32, False, 1)


@gluon.jit
def _copy_plane(buffers: PlaneBuffers, stage: gl.tensor, plane: gl.tensor, DIMS: gl.constexpr) -> None:
    """Its scales follow its codes."""
    for section in gl.static_range(len(buffers.codes)):
        words = section * buffers.codes[0].shape[1] + gl.arange(0, buffers.codes[section].shape[1], lane_runs(4))
        async_copy.async_load(buffers.codes[section].index(stage), plane + words)
    word = gl.arange(0, buffers.scales.shape[1], lane_runs(4))
    wanted = None if word.numel == DIMS // 2 else word // 4 < DIMS // 8
    async_copy.async_load(buffers.scales.index(stage), plane + layout.CODE_BYTES * DIMS // 4 + word, wanted)


@gluon.jit
def _locate(
    cache: CacheArgs, block: gl.tensor, tile: gl.tensor, BLOCK_TOKENS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The words of a sequence's tile, plane and terms, within the page or ring row that holds it."""
    DIMS: gl.constexpr = cache.head_size + cache.value_size
    tile = tile & (BLOCK_TOKENS // TILE - 1)
    plane, terms = block + layout.plane_start(tile, DIMS), block + layout.terms_start(tile, DIMS, BLOCK_TOKENS)
    return plane.to(gl.pointer_type(gl.int32)), terms.to(gl.pointer_type(gl.int32))


@gluon.jit
def _value_scale_words(VALUE_SIZE: gl.constexpr) -> gl.tensor:
    """[lane, group, token / 16]. A lane has an eighth of a row: half a group, one, or two."""
    GROUPS: gl.constexpr = (VALUE_SIZE + 127) // 128
    word = gl.arange(0, 64 * GROUPS, lane_runs(2 * GROUPS))
    lane = word // (2 * GROUPS)
    group = lane // 4 * (VALUE_SIZE // 8) // GROUP_SIZE + word // 2 % GROUPS
    return group * 8 + lane % 4 * 2 + word % 2
