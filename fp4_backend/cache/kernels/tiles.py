"""Fetching one tile's bytes, so that each lane receives exactly its share of the MMA operands."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import GROUP_SIZE, PAGE, TILE

UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Four lanes work on the same tokens, so each of them loads those tokens' terms.
_KEY_TERMS = gl.constexpr(gl.SliceLayout(1, gl.BlockedLayout([4, 1], [8, 4], [1, 1], [1, 0])))
_VALUE_FACTORS = gl.constexpr(gl.SliceLayout(1, gl.BlockedLayout([2, 2], [8, 4], [1, 1], [1, 0])))
_TERM_WORDS = gl.constexpr(64)  # a power of two that holds them
_PREFETCH_BYTES = gl.constexpr(64)


class Buffers(NamedTuple):
    """Shared memory as [stage, word]. In each, the keys' section comes before the values'."""

    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    terms: gl.shared_memory_descriptor


class ResidualBuffers(NamedTuple):
    """`Buffers` for a residual plane, which may have keys alone."""

    codes: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor


class Side(NamedTuple):
    """A tile's keys or its values, as words in stored order."""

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
def allocate_buffers(HEAD_SIZE: gl.constexpr, STAGES: gl.constexpr) -> Buffers:
    return Buffers(
        gl.allocate_shared_memory(gl.int32, [STAGES, TILE * HEAD_SIZE // 4], UNSWIZZLED),
        gl.allocate_shared_memory(gl.int32, [STAGES, HEAD_SIZE], UNSWIZZLED),
        gl.allocate_shared_memory(gl.int32, [STAGES, _TERM_WORDS], UNSWIZZLED),
    )


@gluon.jit
def allocate_residual_buffers(HEAD_SIZE: gl.constexpr, STAGES: gl.constexpr, SIDES: gl.constexpr) -> ResidualBuffers:
    return ResidualBuffers(
        gl.allocate_shared_memory(gl.int32, [STAGES, SIDES * TILE * HEAD_SIZE // 8], UNSWIZZLED),
        gl.allocate_shared_memory(gl.int32, [STAGES, SIDES * HEAD_SIZE // 2], UNSWIZZLED),
    )


@gluon.jit
def start_copy(buffers: Buffers, stage: gl.tensor, page: gl.tensor, tile: gl.tensor) -> None:
    """Through shared memory, since the assembler would move a prefetch into registers next to its use."""
    HEAD_SIZE: gl.constexpr = buffers.scales.shape[1]
    plane, terms = _locate(page, tile, HEAD_SIZE, PAGE)
    _copy_plane(buffers, stage, plane)
    word = gl.arange(0, _TERM_WORDS, lane_runs(4))
    async_copy.async_load(buffers.terms.index(stage), terms + word, word // 4 < layout.TERMS_BYTES // 16)


@gluon.jit
def start_residual_copy(
    buffers: ResidualBuffers, stage: gl.tensor, page: gl.tensor, tile: gl.tensor, HEAD_SIZE: gl.constexpr
) -> None:
    SIDES: gl.constexpr = 2 * buffers.scales.shape[1] // HEAD_SIZE
    plane = layout.residuals_of(page, HEAD_SIZE) + layout.plane_start(tile & (PAGE // TILE - 1), HEAD_SIZE, SIDES)
    _copy_plane(buffers, stage, plane.to(gl.pointer_type(gl.int32)))


@gluon.jit
def copied_side(
    buffers: Buffers | ResidualBuffers, stage: gl.tensor, HEAD_SIZE: gl.constexpr, VALUES: gl.constexpr
) -> Side:
    WORDS: gl.constexpr = TILE * HEAD_SIZE // 8
    codes = buffers.codes.index(stage).slice(WORDS * VALUES, WORDS).load(lane_runs(HEAD_SIZE // 32))
    if VALUES:
        scales = buffers.scales.index(stage).gather(HEAD_SIZE // 2 + _value_scale_words(HEAD_SIZE), 0)
    else:
        scales = buffers.scales.index(stage).slice(0, HEAD_SIZE // 2).load(lane_runs(HEAD_SIZE // 64))
    return Side(codes, scales)


@gluon.jit
def copied_terms(buffers: Buffers, stage: gl.tensor) -> Terms:
    terms = buffers.terms.index(stage)
    return Terms(terms.slice(0, TILE).load(_KEY_TERMS), terms.slice(TILE, TILE // 2).load(_VALUE_FACTORS))


@gluon.jit
def load_side(
    block: gl.tensor, tile: gl.tensor, HEAD_SIZE: gl.constexpr, BLOCK_TOKENS: gl.constexpr, VALUES: gl.constexpr
) -> Side:
    """`copied_side`, straight from a page or ring row."""
    plane, _ = _locate(block, tile, HEAD_SIZE, BLOCK_TOKENS)
    code = gl.arange(0, TILE * HEAD_SIZE // 8, lane_runs(HEAD_SIZE // 32))
    if VALUES:
        code += layout.VALUE_CODES * HEAD_SIZE // 4
        scale = layout.VALUE_SCALES * HEAD_SIZE // 4 + _value_scale_words(HEAD_SIZE)
    else:
        scale = layout.KEY_SCALES * HEAD_SIZE // 4 + gl.arange(0, HEAD_SIZE // 2, lane_runs(HEAD_SIZE // 64))
    return Side(gl.load(plane + code), gl.load(plane + scale))


@gluon.jit
def load_terms(block: gl.tensor, tile: gl.tensor, HEAD_SIZE: gl.constexpr, BLOCK_TOKENS: gl.constexpr) -> Terms:
    _, terms = _locate(block, tile, HEAD_SIZE, BLOCK_TOKENS)
    keys, values = gl.arange(0, TILE, _KEY_TERMS), TILE + gl.arange(0, TILE // 2, _VALUE_FACTORS)
    return Terms(gl.load(terms + keys), gl.load(terms + values))


@gluon.jit
def prefetch(start: gl.tensor, BYTES: gl.constexpr, LEVEL: gl.constexpr = "L2") -> None:
    lane = gl.arange(0, 32, lane_runs(1))
    for first in gl.static_range(0, BYTES, 32 * _PREFETCH_BYTES):
        lines = start.to(gl.pointer_type(gl.uint8)) + gl.minimum(first + lane * _PREFETCH_BYTES, BYTES - 1)
        gl.inline_asm_elementwise(f"prefetch.global.{LEVEL} [$1];", "=r,l", [lines], gl.int32, False, 1)


@gluon.jit
def _copy_plane(buffers: Buffers | ResidualBuffers, stage: gl.tensor, plane: gl.tensor) -> None:
    """Its scales follow its codes."""
    CODES: gl.constexpr = buffers.codes.shape[1]
    async_copy.async_load(buffers.codes.index(stage), plane + gl.arange(0, CODES, lane_runs(4)))
    scales = plane + CODES + gl.arange(0, buffers.scales.shape[1], lane_runs(4))
    async_copy.async_load(buffers.scales.index(stage), scales)


@gluon.jit
def _locate(
    block: gl.tensor, tile: gl.tensor, HEAD_SIZE: gl.constexpr, BLOCK_TOKENS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """The words of a sequence's tile, plane and terms, within the page or ring row that holds it."""
    tile = tile & (BLOCK_TOKENS // TILE - 1)
    plane = block + layout.plane_start(tile, HEAD_SIZE)
    terms = block + layout.terms_start(tile, HEAD_SIZE, BLOCK_TOKENS)
    return plane.to(gl.pointer_type(gl.int32)), terms.to(gl.pointer_type(gl.int32))


@gluon.jit
def _value_scale_words(HEAD_SIZE: gl.constexpr) -> gl.tensor:
    """[lane, group, token / 16]. A lane has an eighth of a row: half a group, one, or two."""
    GROUPS: gl.constexpr = (HEAD_SIZE + 127) // 128
    word = gl.arange(0, 64 * GROUPS, lane_runs(2 * GROUPS))
    lane = word // (2 * GROUPS)
    group = lane // 4 * (HEAD_SIZE // 8) // GROUP_SIZE + word // 2 % GROUPS
    return group * 8 + lane % 4 * 2 + word % 2
