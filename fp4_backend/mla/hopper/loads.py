"""Copying a step's pages, their residuals and a task's queries into shared memory.

A page arrives as two boxes: its 64 lines of codes, and the rest, which TMA pads with zeros to 32 lines.
"""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.kernels.tiles import along
from fp4_backend.mla.hopper.operands import LATENT_SIZE, Stage
from fp4_backend.mla.kernels import layout
from fp4_backend.mla.kernels.layout import ROPE_SIZE, STRIP, LatentArgs
from fp4_backend.mla.kernels.workspace import TaskRows, Workspace

STAGES = gl.constexpr(2)
ROW_SIZE = LATENT_SIZE + ROPE_SIZE
_CODE_LINES, _OTHER_LINES = gl.constexpr(64), gl.constexpr(32)
_LINE = gl.constexpr(128)  # in half words
_BOX = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=16, rank=3))
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0]))


class Stages(NamedTuple):
    """Boxes, by stage and then by page."""

    codes: gl.shared_memory_descriptor
    rest: gl.shared_memory_descriptor
    arrived: gl.shared_memory_descriptor  # a barrier that every copy completes, as only one is in flight


def page_descriptors(pages: torch.Tensor) -> list[TensorDescriptor]:
    lines = pages.view(torch.int16).unflatten(1, (-1, _LINE.value))
    boxes = ([1, count.value, _LINE.value] for count in (_CODE_LINES, _OTHER_LINES))
    return [TensorDescriptor.from_tensor(lines, box, _BOX.value) for box in boxes]


@gluon.jit
def allocate_stages(PAGES: gl.constexpr) -> Stages:
    arrived = mbarrier.allocate_mbarrier()
    mbarrier.init(arrived, 1)
    fence_async_shared()
    return Stages(
        gl.allocate_shared_memory(gl.int16, [STAGES * PAGES, 1, _CODE_LINES, _LINE], _BOX),
        gl.allocate_shared_memory(gl.int16, [STAGES * PAGES, 1, _OTHER_LINES, _LINE], _BOX),
        arrived,
    )


@gluon.jit
def stage_at(stages: Stages, use: gl.tensor) -> Stage:
    PAGES: gl.constexpr = stages.rest.shape[0] // STAGES
    codes = stages.codes._reinterpret(gl.int16, [STAGES, PAGES, PAGE // STRIP, 2048], _UNSWIZZLED).index(use & 1)
    rest = stages.rest._reinterpret(gl.int16, [STAGES, PAGES, 16, 256], _UNSWIZZLED).index(use & 1)
    return Stage(codes, rest.slice(0, 8, 1), rest.slice(8, 4, 1), rest.slice(12, 2, 1), rest.slice(14, 1, 1))


@gluon.jit
def look_up(pages: gl.tensor, step: gl.tensor, kv_len: gl.tensor, PAGES: gl.constexpr) -> gl.tuple:
    """A step's first and last page. Past the request's end, its last stands in."""
    last = (kv_len - 1) // PAGE
    return gl.load(pages + gl.minimum(step * PAGES, last)), gl.load(pages + gl.minimum(step * PAGES + PAGES - 1, last))


@gluon.jit
def start_pages(stages: Stages, use: gl.tensor, source: gl.tuple, pages: gl.tuple, wanted: gl.tensor) -> None:
    PAGES: gl.constexpr = stages.rest.shape[0] // STAGES
    mbarrier.expect(stages.arrived, PAGES * (_CODE_LINES + _OTHER_LINES) * _LINE * 2, wanted)
    for page in gl.static_range(PAGES):
        index = (use & 1) * PAGES + page
        tma.async_load(source[0], [pages[page], 0, 0], stages.arrived, stages.codes.index(index), wanted)
        tma.async_load(source[1], [pages[page], _CODE_LINES, 0], stages.arrived, stages.rest.index(index), wanted)


@gluon.jit
def start_residuals(
    stage: Stage, cache: LatentArgs, pages: gl.tuple, first_position: gl.tensor, kv_len: gl.tensor, DEPTH: gl.constexpr
) -> None:
    """Lays the ring's entries out as the pages are. Tokens that have none get codes of zero."""
    PAGES: gl.constexpr = stage.codes.shape[0]
    LINES: gl.constexpr = gl.BlockedLayout([1, 1, 8], [1, 1, 32], [PAGES, 4, 1], [2, 1, 0])
    number, strip = along(0, PAGES, LINES), along(1, PAGE // STRIP, LINES)
    page, first = gl.where(number == 0, pages[0], pages[1]), strip * STRIP % DEPTH

    # Each thread's copies of codes all belong to one token.
    token = strip * STRIP + along(2, stage.codes.shape[2], LINES) // 8 % STRIP
    position = first_position + number * PAGE + token
    recent = (position >= kv_len - DEPTH) & (position < kv_len)
    row, held = layout.find_residuals(cache, page, token, recent, DEPTH)
    ring = layout.ring_block(cache, cache.residuals, row, DEPTH)
    _copy_strips(stage.codes, layout.code_lines(cache, ring, first, 0, DEPTH), gl.max_constancy(held, [1, 1, 8]))
    _copy_strips(stage.scales, layout.scales(cache, ring, first, 0, DEPTH), None)
    async_copy.commit_group()


@gluon.jit
def start_queries(
    workspace: Workspace, rows: TaskRows, FIRST_INDEX: gl.constexpr, SHAPE: gl.constexpr
) -> gl.shared_memory_descriptor:
    """As [chunk, row, index]."""
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    queries = gl.allocate_shared_memory(gl.float16, SHAPE, operand_layout(SHAPE[1], SHAPE[2]))
    row = gl.minimum(gl.arange(0, SHAPE[1], gl.SliceLayout(1, LINES)), rows.number - 1)
    sources = workspace.queries + rows.first * ROW_SIZE + FIRST_INDEX
    sources += row[:, None] * ROW_SIZE + gl.arange(0, SHAPE[2], gl.SliceLayout(0, LINES))[None, :]
    for chunk in gl.static_range(SHAPE[0]):
        async_copy.async_load(queries.index(chunk), sources + chunk * SHAPE[2])
    async_copy.commit_group()
    return queries


@gluon.constexpr_function
def operand_layout(rows: int, columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for([rows, columns], gl.float16)


@gluon.jit
def _copy_strips(target: gl.shared_memory_descriptor, starts: gl.tensor, mask: gl.tensor | None) -> None:
    sources = starts.to(gl.pointer_type(gl.int16)) + along(2, target.shape[2], starts.type.layout)
    async_copy.async_load(target, gl.max_contiguous(gl.multiple_of(sources, [1, 1, 16]), [1, 1, 8]), mask)
