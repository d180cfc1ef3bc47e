"""Fetching one tile's bytes, so that each lane receives exactly its share of the MMA operands."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4_backend.kernels.triton import layout
from fp4_backend.kernels.triton.layout import GROUP_SIZE, TILE

UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# Four lanes work on the same tokens, so each of them loads those tokens' terms.
_TERMS = gl.constexpr(gl.SliceLayout(1, gl.BlockedLayout([4, 1], [8, 4], [1, 1], [1, 0])))


class Tile(NamedTuple):
    """A tile's sections in stored order: as pointers, as shared-memory buffers, or as their contents."""

    key_codes: gl.tensor
    key_scales: gl.tensor
    key_terms: gl.tensor
    value_codes: gl.tensor
    value_scales: gl.tensor
    value_factors: gl.tensor


@gluon.constexpr_function
def lane_runs(length: int) -> gl.BlockedLayout:
    """Each lane holds `length` neighbouring elements."""
    return gl.BlockedLayout([length], [32], [1], [0])


@gluon.jit
def locate(block: gl.tensor, tile: gl.tensor, HEAD_SIZE: gl.constexpr, BLOCK_TOKENS: gl.constexpr) -> Tile:
    """Pointers to a sequence's tile, within the page or ring row that holds it."""
    tile = tile & (BLOCK_TOKENS // TILE - 1)
    plane = (block + layout.plane_start(tile, HEAD_SIZE)).to(gl.pointer_type(gl.int32))
    terms = block + layout.terms_start(tile, HEAD_SIZE, BLOCK_TOKENS)
    code = gl.arange(0, TILE * HEAD_SIZE // 8, lane_runs(HEAD_SIZE // 32))
    key_scale = gl.arange(0, TILE * HEAD_SIZE // 64, lane_runs(HEAD_SIZE // 64))
    # Eight words of scales for each eighth of a row; the eighths of one group read the same ones.
    word = gl.arange(0, 64, lane_runs(2))
    value_scale = word // 8 * (HEAD_SIZE // 8) // GROUP_SIZE * 8 + word % 8
    place = gl.arange(0, TILE, _TERMS)
    return Tile(
        plane + layout.KEY_CODES * HEAD_SIZE // 4 + code,
        plane + layout.KEY_SCALES * HEAD_SIZE // 4 + key_scale,
        (terms + layout.KEY_TERMS).to(gl.pointer_type(gl.int32)) + place,
        plane + layout.VALUE_CODES * HEAD_SIZE // 4 + code,
        plane + layout.VALUE_SCALES * HEAD_SIZE // 4 + value_scale,
        (terms + layout.VALUE_FACTORS).to(gl.pointer_type(gl.int16)) + place,
    )


@gluon.jit
def allocate_buffers(pointers: Tile) -> Tile:
    return Tile(*[gl.allocate_shared_memory(part.dtype.element_ty, part.shape, UNSWIZZLED) for part in pointers])


@gluon.jit
def start_copy(buffers: Tile, pointers: Tile) -> None:
    """Copy through shared memory. The assembler would move a prefetch into registers next to its use."""
    for section in gl.static_range(len(pointers)):
        async_copy.async_load(buffers[section], pointers[section])
    async_copy.commit_group()


@gluon.jit
def finish_copy(buffers: Tile, pointers: Tile) -> Tile:
    """The copied tile in registers, laid out as `pointers` are. The buffers are then free again."""
    async_copy.wait_group(0)
    return Tile(
        buffers.key_codes.load(pointers.key_codes.type.layout),
        buffers.key_scales.load(pointers.key_scales.type.layout),
        buffers.key_terms.load(pointers.key_terms.type.layout),
        buffers.value_codes.load(pointers.value_codes.type.layout),
        buffers.value_scales.load(pointers.value_scales.type.layout),
        buffers.value_factors.load(pointers.value_factors.type.layout),
    )
