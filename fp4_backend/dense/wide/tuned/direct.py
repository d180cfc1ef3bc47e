"""Persistent workers of four warps, which share each page's unpacking among 32 or 64 query rows.

Several workers have a multiprocessor, so one unpacks while another multiplies. A task goes from its last page to its
first: recent keys mostly weigh more, so the first reference score seldom has to rise.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, TableArgs, table_row
from fp4_backend.cache.kernels.tiles import UNSWIZZLED
from fp4_backend.common.kernels import softmax, vote
from fp4_backend.common.kernels.launch import follow_previous_kernel
from fp4_backend.common.kernels.mask import is_visible
from fp4_backend.common.kernels.softmax import MINUS_INFINITY
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.decode.plan import TaskList
from fp4_backend.dense.prefill.hopper.barriers import as_uniform
from fp4_backend.dense.wide.tasks import Scratch, Task, Work, count_tasks, draw, name_rows, read_task
from fp4_backend.dense.wide.tuned import attend, loads, operands
from fp4_backend.dense.wide.tuned.attend import RUN_PAGES, Shared, Sums
from fp4_backend.dense.wide.tuned.loads import Feed
from fp4_backend.dense.wide.tuned.operands import CHUNK_DIMS, Page, Recent


class Context(NamedTuple):
    """What stays the same through a task."""

    feed: Feed
    task: Task
    shared: Shared
    query_factors: gl.tensor  # a pointer to the rows'
    scoring: ScoreArgs
    group: gl.tensor
    ring_depth: gl.tensor


@gluon.jit(do_not_specialize=["table", "work", "scoring"])
def wide_kernel(
    cache: CacheArgs,
    table: TableArgs,
    tasks: TaskList,
    work: Work,
    scoring: ScoreArgs,
    scratch: Scratch,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    ROWS: gl.constexpr,
    RING_DEPTH: gl.constexpr,
    STAGES: gl.constexpr,
    WGMMA: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> None:
    """The kernel before it only prepares queries, and has waited for the append, so pages are read at once."""
    MMA: gl.constexpr = operands.accumulator_layout(ROWS, WGMMA)
    HEAD_SIZE: gl.constexpr = cache.head_size
    vote.declare()
    number, num_tasks = gl.program_id(0), count_tasks(tasks, work, KV_HEADS, ROWS)
    while number < num_tasks:
        task = read_task(tasks, work, number, KV_HEADS, GROUP, ROWS, RING_DEPTH)
        if task.rows.first < task.rows.stop:
            pages = table_row(table, task.rows.request, task.rows.kv_head)
            feed = loads.start_feed(cache, pages, task, HEAD_SIZE, cache.value_size, STAGES, cache.residual_sides)
            follow_previous_kernel(DEPENDENT_LAUNCH)
            shared = _set_up_shared(scratch.queries + task.rows.index * HEAD_SIZE, HEAD_SIZE, ROWS)
            context = Context(feed, task, shared, scratch.factors + task.rows.index, scoring, GROUP, RING_DEPTH)
            _store_partial(_attend(attend.start(shared, cache.value_size, MMA), context), context, scratch)
        follow_previous_kernel(DEPENDENT_LAUNCH)
        number = as_uniform(draw(scratch, num_tasks))
    follow_previous_kernel(DEPENDENT_LAUNCH)  # the merge waits for this kernel alone


@gluon.jit
def _set_up_shared(queries: gl.tensor, HEAD_SIZE: gl.constexpr, ROWS: gl.constexpr) -> Shared:
    return Shared(
        loads.start_queries(queries, HEAD_SIZE, ROWS),
        gl.allocate_shared_memory(gl.float16, [1, PAGE, ROWS], loads.operand_layout(PAGE, ROWS)),
        gl.allocate_shared_memory(gl.float32, [RUN_PAGES * ROWS], UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [ROWS], UNSWIZZLED),
    )


@gluon.jit
def _attend(state: Sums, context: Context) -> Sums:
    """Step 0 is the last page. Each round of the loop takes one page with care, and then all that it can without."""
    MMA: gl.constexpr = state.output.type.layout
    task, step = context.task, gl.to_tensor(0)
    steps, first_plain = task.stop_page - task.first_page, task.stop_page - task.stop_plain
    factors = gl.load(context.query_factors + gl.arange(0, state.output.shape[1], loads.EACH_THREAD))
    unscaled = as_uniform(gl.max((factors != 1).to(gl.int32), 0)) == 0
    stop_plain = gl.where(unscaled, gl.minimum(task.stop_page - task.first_plain, steps), 0)
    while step < steps:
        if step % RUN_PAGES == 0:
            anchors = loads.load_anchors(context.feed, step, RUN_PAGES)
            async_copy.wait_group(0)  # for the queries
            if MMA.version[0] == 3:
                fence_async_shared()
            gl.barrier()
            attend.score_anchors(context.shared, anchors, step, MMA)
        state, keys = _add_page_with_care(state, context, step)
        step += 1
        stop = gl.where(step >= first_plain, gl.minimum(stop_plain, (step + RUN_PAGES - 1) // RUN_PAGES * RUN_PAGES), 0)
        while step < stop:
            state, keys, done = _add_plain_page(state, keys, context, step)
            step, stop = gl.where(done, step + 1, step), gl.where(done, stop, 0)
    async_copy.wait_group(0)  # a task with no pages has not yet waited for its queries
    return state


@gluon.jit
def _add_plain_page(
    state: Sums, words: gl.tuple, context: Context, step: gl.tensor
) -> tuple[Sums, gl.tuple, gl.tensor]:
    """Given the words of its keys, and returns the next page's. Also whether its weights fitted, or nothing changed."""
    HEAD_SIZE: gl.constexpr = context.shared.queries.shape[0] * CHUNK_DIMS
    MMA: gl.constexpr = state.output.type.layout
    feed, scoring, shared = context.feed, context.scoring, context.shared
    ahead, page = loads.look_ahead(feed, step), loads.page_at(feed, step)
    keys = operands.unpack_keys(words, page, None, None, HEAD_SIZE, gl.DotOperandLayout(0, MMA, 2))
    key_terms, factor_bits = operands.read_terms(page.terms, gl.arange(0, PAGE, gl.SliceLayout(1, MMA)))
    products = attend.start_scores(keys, shared, step)
    logs, inverses = softmax.log_and_inverse(layout.low_bfloat16(factor_bits))
    on_anchors = attend.load_rows(shared.on_anchors, step % RUN_PAGES, shared, MMA)
    references = attend.load_rows(shared.references, 0, shared, MMA)
    products = attend.await_product(products, keys)
    if scoring.soft_cap is None and scoring.slopes is None:
        log_weights = attend.add_terms(products, key_terms, on_anchors, references)
    else:
        log_weights = _adjust(attend.add_terms(products, key_terms, on_anchors, None), context, step)
        log_weights -= references[None, :]
    log_weights += logs[:, None]
    values = operands.read_values(page.own, state.output.shape[0])
    fitted = attend.all_fit(log_weights)
    if fitted:
        loads.refill(feed, step, ahead)
        state = attend.share_weights(state, log_weights, inverses, shared)
        state, words = _add_values(state, values, page, None, context, step)
    return state, words, fitted


@gluon.jit
def _add_page_with_care(state: Sums, context: Context, step: gl.tensor) -> tuple[Sums, gl.tuple]:
    """Value factors are masked too, since bytes that no query sees may never have been written."""
    HEAD_SIZE: gl.constexpr = context.shared.queries.shape[0] * CHUNK_DIMS
    MMA: gl.constexpr = state.output.type.layout
    feed, task, shared = context.feed, context.task, context.shared
    ahead, page = loads.look_ahead(feed, step), loads.page_at(feed, step)
    first, token = loads.first_position(feed, step), gl.arange(0, PAGE, gl.SliceLayout(1, MMA))
    key_terms, factor_bits = operands.read_terms(page.terms, token)
    recent = loads.find_recent(feed, step, page.terms, task.rows.kv_len, context.ring_depth)
    words = operands.read_keys(page.own, HEAD_SIZE)
    keys = operands.unpack_keys(words, page, recent, None, HEAD_SIZE, gl.DotOperandLayout(0, MMA, 2))
    products = attend.await_product(attend.start_scores(keys, shared, step), keys)
    on_anchors = attend.load_rows(shared.on_anchors, step % RUN_PAGES, shared, MMA)
    scores = attend.add_terms(products, key_terms, on_anchors, None)
    scores *= gl.load(context.query_factors + gl.arange(0, scores.shape[1], gl.SliceLayout(0, MMA)))[None, :]

    read = (token >= task.first_position - first) & (token < task.stop_position - first)
    logs, inverses = softmax.log_and_inverse(gl.where(read, layout.low_bfloat16(factor_bits), 1.0))
    visible = read[:, None] & is_visible(_ages(scores, context, step), context.scoring.window)
    scores = gl.where(visible, _adjust(scores, context, step) + logs[:, None], MINUS_INFINITY)
    state, log_weights = attend.raise_references(state, scores, shared)
    values = operands.read_values(page.own, state.output.shape[0])
    loads.refill(feed, step, ahead)
    return _add_values(attend.share_weights(state, log_weights, inverses, shared), values, page, recent, context, step)


@gluon.jit
def _add_values(
    state: Sums, words: gl.tuple, page: Page, recent: Recent | None, context: Context, step: gl.tensor
) -> tuple[Sums, gl.tuple]:
    """Meanwhile it reads the next page's keys, which the weights' barrier makes visible too."""
    HEAD_SIZE: gl.constexpr = context.shared.queries.shape[0] * CHUNK_DIMS
    LEFT: gl.constexpr = gl.DotOperandLayout(0, state.output.type.layout, 2)
    values = operands.unpack_values(words, page, recent, None, state.output.shape[0], LEFT)
    loads.await_next(context.feed)
    output = attend.start_values(state.output, values, context.shared)
    keys = operands.read_keys(loads.page_at(context.feed, step + 1).own, HEAD_SIZE)
    return Sums(attend.await_product(output, values), state.totals), keys


@gluon.jit
def _adjust(scores: gl.tensor, context: Context, step: gl.tensor) -> gl.tensor:
    """By the soft cap and ALiBi."""
    scores = softmax.cap_scores(scores, context.scoring.soft_cap)
    if context.scoring.slopes is not None:
        row = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))
        slopes = softmax.load_slopes(context.scoring.slopes, name_rows(context.task.rows, row, context.group)[1])
        scores -= slopes[None, :] * _ages(scores, context, step)
    return scores


@gluon.jit
def _ages(scores: gl.tensor, context: Context, step: gl.tensor) -> gl.tensor:
    """How far each token lies behind each row's query."""
    rows = context.task.rows
    row = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout)) + (step >> 30)
    first = rows.kv_len - rows.query_len - (context.task.stop_page - 1 - step) * PAGE
    token = gl.arange(0, PAGE, gl.SliceLayout(1, scores.type.layout))
    return (first + name_rows(rows, row, context.group)[0])[None, :] - token[:, None]


@gluon.jit
def _store_partial(state: Sums, context: Context, scratch: Scratch) -> None:
    VALUE_SIZE: gl.constexpr = state.output.shape[0]
    cache, task = context.feed.cache, context.task
    output, log_sums = attend.finish(state, context.shared)
    index = gl.arange(0, output.numel, output.type.layout)
    if cache.value_smoothing is not None:
        output *= gl.load(cache.value_smoothing + task.rows.kv_head * VALUE_SIZE + index % VALUE_SIZE)
    gl.store(scratch.partials.outputs + task.partial * VALUE_SIZE + index, output)
    gl.store(scratch.partials.log_sums + task.partial + gl.arange(0, log_sums.numel, log_sums.type.layout), log_sums)
