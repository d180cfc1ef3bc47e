"""Copying a step's pages, and a task's queries, into shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4_backend.kernels.gluon.latent.operands import Stage
from fp4_backend.kernels.triton.latent import layout
from fp4_backend.kernels.triton.latent.layout import LATENT_SIZE, ROPE_SIZE, ROW_SIZE, STRIP, LatentArgs
from fp4_backend.kernels.triton.latent.workspace import TaskRows, Workspace
from fp4_backend.kernels.triton.layout import GROUP_SIZE, PAGE

STAGES = gl.constexpr(2)
CHUNK_DIMS = gl.constexpr(64)
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_BY_ROWS = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


@gluon.jit
def allocate_stages(PAGES: gl.constexpr) -> Stage:
    STRIPS: gl.constexpr = PAGES * PAGE // STRIP
    return Stage(
        gl.allocate_shared_memory(gl.int16, [STAGES, STRIPS, STRIP * LATENT_SIZE // 4], _BY_ROWS),
        gl.allocate_shared_memory(gl.int16, [STAGES, STRIPS, STRIP * LATENT_SIZE // GROUP_SIZE // 2], _BY_ROWS),
        gl.allocate_shared_memory(gl.int16, [STAGES, STRIPS, STRIP * ROPE_SIZE // 2], _BY_ROWS),
        gl.allocate_shared_memory(gl.float16, [STAGES, PAGES, LATENT_SIZE], _BY_ROWS),
        gl.allocate_shared_memory(gl.int32, [STAGES, PAGES * PAGE], _FLAT),
    )


@gluon.jit
def stage_at(stages: Stage, number: gl.tensor) -> Stage:
    at = number % STAGES
    return Stage(
        stages.codes.index(at),
        stages.scales.index(at),
        stages.rope.index(at),
        stages.anchors.index(at),
        stages.terms.index(at),
    )


@gluon.jit
def look_up(pages: gl.tensor, step: gl.tensor, old_tokens: gl.tensor) -> gl.tensor:
    """For each thread, the page that its warp group copies. Past the end, the last page stands in."""
    WARPS: gl.constexpr = gl.num_warps()
    group = gl.arange(0, WARPS // 4, gl.SliceLayout(1, _copying(WARPS, 8)))
    return gl.load(pages + gl.minimum(step * (WARPS // 4) + group, (old_tokens - 1) // PAGE))


@gluon.jit
def start_pages(stage: Stage, cache: LatentArgs, page: gl.tensor) -> None:
    block = layout.page_block(cache, page)
    _copy(stage.codes, block, 8)
    _copy(stage.scales, block + layout.SCALES * PAGE, 8)
    _copy(stage.terms, block + layout.TERMS * PAGE, 1)
    _copy(stage.rope, block + layout.ROPE * PAGE, 8)
    _copy(stage.anchors, block + layout.ANCHOR * PAGE, 4)
    async_copy.commit_group()


@gluon.jit
def start_queries(workspace: Workspace, rows: TaskRows, ROWS: gl.constexpr) -> gl.shared_memory_descriptor:
    """As [chunk, row, place], with the RoPE dims last."""
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
    SHARED: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, CHUNK_DIMS], gl.float16)
    queries = gl.allocate_shared_memory(gl.float16, [ROW_SIZE // CHUNK_DIMS, ROWS, CHUNK_DIMS], SHARED)
    row = gl.minimum(gl.arange(0, ROWS, gl.SliceLayout(1, LINES)), rows.number - 1)
    sources = workspace.queries + rows.first * ROW_SIZE
    sources += row[:, None] * ROW_SIZE + gl.arange(0, CHUNK_DIMS, gl.SliceLayout(0, LINES))[None, :]
    for chunk in gl.static_range(ROW_SIZE // CHUNK_DIMS):
        async_copy.async_load(queries.index(chunk), sources + chunk * CHUNK_DIMS)
    async_copy.commit_group()
    return queries


@gluon.constexpr_function
def _copying(warps: int, run: int) -> gl.BlockedLayout:
    """[page, element]"""
    return gl.BlockedLayout([1, run], [1, 32], [warps // 4, 4], [1, 0])


@gluon.jit
def _copy(target: gl.shared_memory_descriptor, starts: gl.tensor, RUN: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = _copying(gl.num_warps(), RUN)
    SIZE: gl.constexpr = target.numel // starts.shape[0]
    starts = gl.convert_layout(starts, gl.SliceLayout(1, LAYOUT), assert_trivial=True).to(gl.pointer_type(target.dtype))
    sources = starts[:, None] + gl.arange(0, SIZE, gl.SliceLayout(0, LAYOUT))[None, :]
    async_copy.async_load(target, sources.reshape(target.shape))
