"""A latent decode's pass over the pages on Hopper: persistent workers of one or two warp groups.

Pages are unpacked again for every 64 heads, since the output of 128 would fill the registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.kernels.tiles import UNSWIZZLED
from fp4_backend.common.kernels import vote
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.softmax import SoftmaxState
from fp4_backend.mla.hopper import attend, loads
from fp4_backend.mla.hopper.attend import Recent, SharedBuffers
from fp4_backend.mla.hopper.loads import Stages
from fp4_backend.mla.hopper.operands import LATENT_SIZE, chunk_dims
from fp4_backend.mla.kernels.layout import ROPE_SIZE, LatentArgs
from fp4_backend.mla.kernels.plan import Task, Work, next_task, open_share
from fp4_backend.mla.kernels.portable import launch_workers
from fp4_backend.mla.kernels.workspace import LatentStep, TaskRows, Workspace, rows_of
from fp4_backend.mla.plan import LatentShares


class Feed(NamedTuple):
    source: tuple[tma.tensor_descriptor, tma.tensor_descriptor]
    stages: Stages
    workspace: Workspace


def attend_to_pages(step: LatentStep) -> None:
    launch_workers(_launch, step, *loads.page_descriptors(step.cache.pages))


@gluon.jit(
    do_not_specialize=["table_stride", "num_tokens", "unread"],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens", "page_table"],
)
def latent_decode_kernel(
    codes: tma.tensor_descriptor,
    rest: tma.tensor_descriptor,
    cache: LatentArgs,
    shares: LatentShares,
    query_offsets: gl.tensor,
    kv_lens: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    num_tokens: gl.tensor,
    unread: gl.tensor,
    workspace: Workspace,
    HEADS: gl.constexpr,
    ROWS: gl.constexpr,
    PASS_QUERIES: gl.constexpr,
    STEP_TOKENS: gl.constexpr,
    RING_DEPTH: gl.constexpr,
) -> None:
    """The kernel before it only prepares queries, and has waited for the append, so pages are read at once."""
    vote.declare()
    feed = Feed((codes, rest), loads.allocate_stages(STEP_TOKENS // PAGE), workspace)
    cursor, use = open_share(shares, gl.program_id(1)), gl.to_tensor(0)
    while cursor.left > 0:
        task, cursor = next_task(Work(query_offsets, kv_lens, PASS_QUERIES, STEP_TOKENS, unread), cursor)
        if task.start < task.stop:
            rows, pages = rows_of(task, num_tokens, HEADS, ROWS), page_table + task.request.to(gl.int64) * table_stride
            state = _attend(feed, cache, use, pages, task, rows, HEADS, ROWS, STEP_TOKENS, RING_DEPTH)
            store_partial(state, workspace, rows)
            use += task.stop - task.start
    follow_previous_kernel(DEPENDENT_LAUNCH=True)  # the combine waits for this kernel alone


@gluon.jit
def _attend(
    feed: Feed,
    cache: LatentArgs,
    use: gl.tensor,
    pages: gl.tensor,
    task: Task,
    rows: TaskRows,
    HEADS: gl.constexpr,
    ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
    RING_DEPTH: gl.constexpr,
) -> SoftmaxState:
    """`use` counts the steps before this task."""
    PAGES: gl.constexpr = TOKENS // PAGE
    stages, state = feed.stages, attend.start(ROWS, TOKENS)
    loads.start_pages(stages, use, feed.source, loads.look_up(pages, task.start, task.kv_len, PAGES), True)
    next_pages = loads.look_up(pages, task.start + 1, task.kv_len, PAGES)
    follow_previous_kernel(DEPENDENT_LAUNCH=True)
    shared = set_up_shared(feed.workspace, rows, ROWS, TOKENS)

    first_recent = gl.minimum(gl.maximum((task.kv_len - RING_DEPTH) // TOKENS, task.start), task.stop)
    for step in range(task.start, first_recent):
        mbarrier.wait(stages.arrived, use & 1)
        gl.barrier()  # every warp has seen this arrival, and is done with the other stage
        loads.start_pages(stages, use + 1, feed.source, next_pages, step + 1 < task.stop)
        next_pages = loads.look_up(pages, step + 2, task.kv_len, PAGES)
        state = attend.add_step(state, loads.stage_at(stages, use), attend.at_step(shared, step), None)
        use += 1

    # The other stage now takes the residuals, so the next pages have to wait.
    for step in range(first_recent, task.stop):
        gl.barrier()
        own_pages, first = loads.look_up(pages, step, task.kv_len, PAGES), step * TOKENS
        if step > first_recent:
            loads.start_pages(stages, use, feed.source, own_pages, True)
        residuals = loads.stage_at(stages, use + 1)
        loads.start_residuals(residuals, cache, own_pages, first, task.kv_len, RING_DEPTH)
        async_copy.wait_group(0)
        mbarrier.wait(stages.arrived, use & 1)
        gl.barrier()
        row = gl.minimum(gl.arange(0, ROWS, state.row_max.type.layout), rows.number - 1)
        recent = Recent(residuals, task.kv_len - first, task.first_position - first + row // HEADS)
        state = attend.add_step(state, loads.stage_at(stages, use), attend.at_step(shared, step), recent)
        use += 1
    return state


@gluon.jit
def set_up_shared(workspace: Workspace, rows: TaskRows, ROWS: gl.constexpr, TOKENS: gl.constexpr) -> SharedBuffers:
    CHUNK_DIMS: gl.constexpr = chunk_dims(gl.num_warps())
    queries = loads.start_queries(workspace, rows, 0, [LATENT_SIZE // CHUNK_DIMS, ROWS, CHUNK_DIMS])
    rope_queries = loads.start_queries(workspace, rows, LATENT_SIZE, [1, ROWS, ROPE_SIZE])
    row = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    factors = gl.load(workspace.query_factors + rows.first + gl.minimum(row, rows.number - 1))
    shared_factors = gl.allocate_shared_memory(gl.float32, [ROWS], UNSWIZZLED, factors)
    weights = gl.allocate_shared_memory(gl.float16, [1, TOKENS, ROWS], loads.operand_layout(TOKENS, ROWS))
    async_copy.wait_group(0)
    fence_async_shared()  # the queries came by plain copies
    return SharedBuffers(queries, rope_queries, shared_factors, weights, gl.to_tensor(0))


@gluon.jit
def store_partial(state: SoftmaxState, workspace: Workspace, rows: TaskRows) -> None:
    output, log_sums = attend.finish(state)
    row = gl.arange(0, output.shape[0], log_sums.type.layout)
    gl.store(workspace.log_sums + rows.first_partial + row, log_sums, row < rows.number)
    output_row = gl.arange(0, output.shape[0], gl.SliceLayout(1, output.type.layout))[:, None]
    index = output_row * LATENT_SIZE + gl.arange(0, LATENT_SIZE, gl.SliceLayout(0, output.type.layout))[None, :]
    gl.store(workspace.outputs + rows.first_partial * LATENT_SIZE + index, output, output_row < rows.number)


_launch = Relauncher(latent_decode_kernel)
