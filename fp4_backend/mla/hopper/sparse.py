"""Sparse MLA's pass over the lists on Hopper: the decode's steps, on pages that it gathers in shared memory.

Two lanes copy each token's row, 16 bytes at a time, to where a page has those bytes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.kernels import vote
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.softmax import SoftmaxState
from fp4_backend.mla.hopper import attend
from fp4_backend.mla.hopper.attend import Recent
from fp4_backend.mla.hopper.bits import Holder, held, rearrange
from fp4_backend.mla.hopper.kernel import set_up_shared, store_partial
from fp4_backend.mla.hopper.loads import STAGES
from fp4_backend.mla.hopper.operands import Stage, paged
from fp4_backend.mla.kernels import layout
from fp4_backend.mla.kernels import lists as token_lists
from fp4_backend.mla.kernels.layout import STRIP, LatentArgs
from fp4_backend.mla.kernels.lists import Division, List, Lists
from fp4_backend.mla.kernels.plan import Task
from fp4_backend.mla.kernels.workspace import TaskRows, Workspace, rows_of


@gluon.jit(do_not_specialize=["division"])
def sparse_latent_kernel(
    cache: LatentArgs,
    lists: Lists,
    division: Division,
    workspace: Workspace,
    HEADS: gl.constexpr,
    ROWS: gl.constexpr,
    STEP_TOKENS: gl.constexpr,
) -> None:
    """The kernel before it only prepares queries, and has waited for the lists, so tokens are read at once."""
    vote.declare()
    stages = _allocate_stages(STEP_TOKENS // PAGE)
    cursor, end = token_lists.open_share(division)
    while cursor < end:
        task, cursor = token_lists.next_task(lists, division, cursor, end, STEP_TOKENS)
        if task.start < task.stop:
            rows = rows_of(task, division.queries, HEADS, ROWS)
            tokens = token_lists.list_of(lists, division, task)
            state = _attend(cache, tokens, stages, workspace, task, rows, ROWS, STEP_TOKENS)
            store_partial(state, workspace, rows)
    follow_previous_kernel(DEPENDENT_LAUNCH=True)  # the combine waits for this kernel alone


@gluon.jit
def _attend(
    cache: LatentArgs,
    tokens: List,
    stages: Stage,
    workspace: Workspace,
    task: Task,
    rows: TaskRows,
    ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
) -> SoftmaxState:
    state = attend.start(ROWS, TOKENS)
    slots = token_lists.slots_at(tokens, _indices(task.start))
    gl.barrier()  # every warp is done with the task before
    _start_tokens(_stage_at(stages, task.start), cache, slots)
    slots = token_lists.slots_at(tokens, _indices(task.start + 1))
    follow_previous_kernel(DEPENDENT_LAUNCH=True)
    shared = set_up_shared(workspace, rows, ROWS, TOKENS)

    first_recent = gl.minimum(gl.maximum(tokens.plain // TOKENS, task.start), task.stop)
    for step in range(task.start, first_recent):
        async_copy.wait_group(0)
        gl.barrier()  # every warp's copies have arrived, and it is done with the other stage
        stage = _stage_at(stages, step)
        _pair_scales(stage)
        if step + 1 < task.stop:
            _start_tokens(_stage_at(stages, step + 1), cache, slots)
        slots = token_lists.slots_at(tokens, _indices(step + 2))
        gl.barrier()
        state = attend.add_step(state, stage, attend.at_step(shared, step), None)

    # The other stage now takes the residuals, so the next tokens have to wait.
    for step in range(first_recent, task.stop):
        residual_rows, has_residual = token_lists.residuals_at(tokens, _indices(step))
        stage, residuals = _stage_at(stages, step), _stage_at(stages, step + 1)
        gl.barrier()
        if step > first_recent:
            _start_tokens(stage, cache, token_lists.slots_at(tokens, _indices(step)))
        _start_plane(residuals, cache, residual_rows, 0, has_residual)
        async_copy.commit_group()
        async_copy.wait_group(0)
        gl.barrier()
        _pair_scales(stage)
        _pair_scales(residuals)
        gl.barrier()
        length = tokens.length - step * TOKENS
        recent = Recent(residuals, length, gl.zeros((ROWS,), gl.int32, state.row_max.type.layout) + (length - 1))
        state = attend.add_step(state, stage, attend.at_step(shared, step), recent)
    return state


@gluon.constexpr_function
def _unswizzled(rank: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(rank))))


@gluon.constexpr_function
def _lines(warps: int) -> gl.BlockedLayout:
    """[strip, line, token, half word]"""
    return gl.BlockedLayout([1, 1, 1, 8], [1, 2, STRIP.value, 1], [warps, 1, 1, 1], [3, 2, 1, 0])


@gluon.jit
def _allocate_stages(PAGES: gl.constexpr) -> Stage:
    """Each section has a further axis in front."""
    return Stage(
        gl.allocate_shared_memory(gl.int16, [STAGES, PAGES, 4, 2048], _unswizzled(3)),
        gl.allocate_shared_memory(gl.int16, [STAGES, PAGES, 8, 256], _unswizzled(3)),
        gl.allocate_shared_memory(gl.int16, [STAGES, PAGES, 4, 256], _unswizzled(3)),
        None,
        gl.allocate_shared_memory(gl.int16, [STAGES, PAGES, 1, 128], _unswizzled(3)),
    )


@gluon.jit
def _stage_at(stages: Stage, step: gl.tensor) -> Stage:
    at = step & 1
    return Stage(stages.codes.index(at), stages.rope.index(at), stages.scales.index(at), None, stages.terms.index(at))


@gluon.jit
def _indices(step: gl.tensor) -> gl.tensor:
    """Of a step's tokens in their list, as [strip, token]. Each warp copies a strip."""
    STRIPS: gl.constexpr = gl.num_warps()
    TOKENS: gl.constexpr = gl.SliceLayout(1, gl.SliceLayout(3, _lines(STRIPS)))
    strip, token = gl.arange(0, STRIPS, gl.SliceLayout(1, TOKENS)), gl.arange(0, STRIP, gl.SliceLayout(0, TOKENS))
    return (step * STRIPS + strip[:, None]) * STRIP + token[None, :]


@gluon.jit
def _start_tokens(stage: Stage, cache: LatentArgs, slots: gl.tensor) -> None:
    page, token = layout.page_block(cache, slots // PAGE), slots & (PAGE - 1)
    _start_plane(stage, cache, page, token, None)
    _copy_lines(stage.rope, layout.section(cache, page, token, "rope", 0), None)
    terms = stage.terms._reinterpret(gl.int32, slots.shape, _unswizzled(2))
    async_copy.async_load(terms, layout.terms(cache, page, token, 0))
    async_copy.commit_group()


@gluon.jit
def _start_plane(stage: Stage, cache: LatentArgs, block: gl.tensor, token: gl.tensor, wanted: gl.tensor | None) -> None:
    """Unwanted tokens get zeros."""
    _copy_lines(stage.codes, layout.section(cache, block, token, "codes", 0), wanted)
    _copy_lines(stage.scales, layout.section(cache, block, token, "scales", 0), wanted)


@gluon.jit
def _copy_lines(section: gl.shared_memory_descriptor, starts: gl.tensor, wanted: gl.tensor | None) -> None:
    LAYOUT: gl.constexpr = _lines(gl.num_warps())
    LINES: gl.constexpr = section.numel // starts.numel // 8
    IN_ROW: gl.constexpr = gl.SliceLayout(0, gl.SliceLayout(2, LAYOUT))
    line, half_word = gl.arange(0, LINES, gl.SliceLayout(1, IN_ROW)), gl.arange(0, 8, gl.SliceLayout(0, IN_ROW))
    within = (line[:, None] * 8 + half_word[None, :]).expand_dims(0).expand_dims(2)
    sources = starts.to(gl.pointer_type(gl.int16)).expand_dims(1).expand_dims(3) + within
    sources = gl.max_contiguous(gl.multiple_of(sources, [1, 1, 1, 16]), [1, 1, 1, 8])
    mask = None if wanted is None else wanted.expand_dims(1).expand_dims(3)
    async_copy.async_load(section._reinterpret(gl.int16, sources.shape, _unswizzled(4)), sources, mask)


@gluon.jit
def _pair_scales(stage: Stage) -> None:
    """A page has the scales of tokens t and t + 8 in one half word, and no copy is as fine as that."""
    WARPS: gl.constexpr = gl.num_warps()
    COPIED: gl.constexpr = paged("p s1 s0 o1 t3 t2 t1 t0 o0 g2 g1 g0", WARPS)
    PAIRED: gl.constexpr = paged("p s1 s0 o1 o0 t2 t1 t0 g2 g1 g0 t3", WARPS)
    scales = stage.scales._reinterpret(gl.int8, [2 * stage.scales.numel], _unswizzled(1))
    copied = scales.load(held(COPIED, _of_scales(WARPS)))
    scales.store(rearrange(copied, COPIED, PAIRED, held(PAIRED, _of_scales(WARPS))))


@gluon.constexpr_function
def _of_scales(warps: int) -> Holder:
    return Holder("t3 g0 g1 g2", "t0 t1 t2 o0 o1", paged("s0 s1 p", warps))


launch = Relauncher(sparse_latent_kernel)
