"""A latent decode's pass over the pages on Hopper: persistent workers of one or two warp groups."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from fp4_backend.kernels.gluon.latent import attend, loads
from fp4_backend.kernels.gluon.latent.attend import Running
from fp4_backend.kernels.gluon.tiles import UNSWIZZLED
from fp4_backend.kernels.triton.dependent_launch import follow_previous_kernel
from fp4_backend.kernels.triton.latent.layout import LATENT_SIZE, LatentArgs
from fp4_backend.kernels.triton.latent.pages import launch_workers
from fp4_backend.kernels.triton.latent.plan import Task, Work, next_task, open_share
from fp4_backend.kernels.triton.latent.workspace import LatentStep, TaskRows, Workspace, rows_of
from fp4_backend.kernels.triton.launch import Relauncher
from fp4_backend.kernels.triton.layout import PAGE
from fp4_backend.metadata.latent_plan import LatentShares


def attend_to_pages(step: LatentStep) -> None:
    launch_workers(_launch, step)


@gluon.jit(
    do_not_specialize=["table_stride", "num_tokens"],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens", "page_table"],
)
def latent_decode_kernel(
    cache: LatentArgs,
    shares: LatentShares,
    query_offsets: gl.tensor,
    kv_lens: gl.tensor,
    page_table: gl.tensor,
    table_stride: gl.tensor,
    num_tokens: gl.tensor,
    workspace: Workspace,
    HEADS: gl.constexpr,
    ROWS: gl.constexpr,
    PASS_QUERIES: gl.constexpr,
    STEP_TOKENS: gl.constexpr,
    RING_DEPTH: gl.constexpr,
) -> None:
    """The kernel before it only prepares queries, and has waited for the append, so pages are read at once."""
    attend.declare_vote()
    cursor = open_share(shares, gl.program_id(1))
    while cursor.left > 0:
        task, cursor = next_task(Work(query_offsets, kv_lens, PASS_QUERIES, STEP_TOKENS, RING_DEPTH), cursor)
        if task.start < task.stop:
            rows, pages = rows_of(task, num_tokens, HEADS, ROWS), page_table + task.request.to(gl.int64) * table_stride
            _store_partial(_attend(cache, pages, task, workspace, rows, ROWS, STEP_TOKENS), workspace, rows)
    follow_previous_kernel(DEPENDENT_LAUNCH=True)  # the combine waits for this kernel alone


@gluon.jit
def _attend(
    cache: LatentArgs,
    pages: gl.tensor,
    task: Task,
    workspace: Workspace,
    rows: TaskRows,
    ROWS: gl.constexpr,
    TOKENS: gl.constexpr,
) -> Running:
    stages, state = loads.allocate_stages(TOKENS // PAGE), attend.start(ROWS, TOKENS)
    weights = gl.allocate_shared_memory(
        gl.float16, [TOKENS, ROWS], gl.NVMMASharedLayout.get_default_for([TOKENS, ROWS], gl.float16)
    )
    loads.start_pages(loads.stage_at(stages, task.start), cache, loads.look_up(pages, task.start, task.old_tokens))
    next_page = loads.look_up(pages, task.start + 1, task.old_tokens)
    follow_previous_kernel(DEPENDENT_LAUNCH=True)
    queries = loads.start_queries(workspace, rows, ROWS)
    row = gl.arange(0, ROWS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    factors = gl.load(workspace.query_factors + rows.first + gl.minimum(row, rows.number - 1))
    query_factors = gl.allocate_shared_memory(gl.float32, [ROWS], UNSWIZZLED, factors)
    async_copy.wait_group(0)
    fence_async_shared()  # the queries came by plain copies

    for step in range(task.start, task.stop):
        async_copy.wait_group(0)
        gl.barrier()
        if step + 1 < task.stop:
            loads.start_pages(loads.stage_at(stages, step + 1), cache, next_page)
        next_page = loads.look_up(pages, step + 2, task.old_tokens)
        stage = loads.stage_at(stages, step)
        state = attend.add_step(state, stage, queries, query_factors, weights, task.old_tokens - step * TOKENS)
    return state


@gluon.jit
def _store_partial(state: Running, workspace: Workspace, rows: TaskRows) -> None:
    output, log_sums = attend.finish(state)
    row = gl.arange(0, output.shape[0], log_sums.type.layout)
    gl.store(workspace.log_sums + rows.first_partial + row, log_sums, row < rows.number)
    output_row = gl.arange(0, output.shape[0], gl.SliceLayout(1, output.type.layout))[:, None]
    place = output_row * LATENT_SIZE + gl.arange(0, LATENT_SIZE, gl.SliceLayout(0, output.type.layout))[None, :]
    gl.store(workspace.outputs + rows.first_partial * LATENT_SIZE + place, output, output_row < rows.number)


_launch = Relauncher(latent_decode_kernel)
