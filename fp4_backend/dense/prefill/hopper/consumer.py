"""A consumer of the prefill kernel: one warp group that attends with 64 rows of each task, and stores them."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from fp4_backend.common.kernels.combine import Results
from fp4_backend.common.kernels.softmax import load_slopes
from fp4_backend.dense.prefill.distant.tiles import near_tile, read_divided_task
from fp4_backend.dense.prefill.hopper import mainloop
from fp4_backend.dense.prefill.hopper.distant import EightBit, Sums, add_distant_tiles
from fp4_backend.dense.prefill.hopper.mainloop import Feed
from fp4_backend.dense.prefill.hopper.producer import CONSUMER_ROWS, Ring, TaskRange, release, take, whole_lines
from fp4_backend.dense.prefill.hopper.softmax import accumulator_layout, mask_scores, subtract_ages
from fp4_backend.dense.prefill.results import finish_rows, store_output, store_partial
from fp4_backend.dense.prefill.tasks import Task, name_rows, needs_mask, read_task


class Consumer(NamedTuple):
    tasks: TaskRange
    query_ring: Ring
    feed: Feed
    slopes: gl.tensor | None
    sinks: gl.tensor | None
    results: Results
    eight_bit: EightBit | None


@gluon.jit
def consume(
    me: Consumer, NUMBER: gl.constexpr, ROWS: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr
) -> None:
    CONSUMERS: gl.constexpr = ROWS // CONSUMER_ROWS
    TOKENS: gl.constexpr = me.feed.key_ring.buffers.shape[1]
    mainloop.begin_pingpong(NUMBER, CONSUMERS)
    use = gl.to_tensor(0)
    for index in range(me.tasks.first, me.tasks.stop):
        if me.eight_bit is None:
            task, opening = read_task(me.tasks.work, index, GROUP, ROWS, TOKENS), None
        else:
            task, opening, distant = read_divided_task(me.tasks.work, me.tasks.least_keys, index, GROUP, ROWS)
        query_use = (index - me.tasks.first) * CONSUMERS + NUMBER
        queries = take(me.query_ring, query_use)
        fence_async_shared()  # the queries came by plain copies
        window, slopes = me.tasks.work.mask.window, me.slopes
        if slopes is not None:
            row = NUMBER * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, accumulator_layout(TOKENS)))
            slopes = load_slopes(slopes, name_rows(task, row, GROUP)[1]) / mainloop.score_unit(me.feed)
        state, use = mainloop.attend_to_tiles(
            me.feed,
            queries,
            task.first_tile,
            task.stop_tile,
            use,
            _mask,
            (task, opening, window, slopes, NUMBER, GROUP),
            NUMBER,
            CONSUMERS,
        )
        if me.eight_bit is None:
            release(me.query_ring, query_use)
        output, row_max, totals = mainloop.add_last_values(me.feed, state, use)
        if me.eight_bit is not None:
            sums = Sums(output, row_max, totals)
            if distant.first < distant.stop:
                sums, use = add_distant_tiles(me.feed, me.eight_bit, queries, distant, sums, use + 1, NUMBER)
            release(me.query_ring, query_use)
            output, row_max, totals = sums
        _store(me, task, output, row_max, totals, NUMBER, ROWS, KV_HEADS, GROUP)
        use += 1
    mainloop.end_pingpong(NUMBER)


@gluon.jit
def _mask(
    scores: gl.tensor,
    number: gl.tensor,
    task: Task,
    opening: Task | None,
    window: gl.tensor,
    slopes: gl.tensor | None,
    NUMBER: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tensor:
    tile = near_tile(task, opening, number, scores.shape[1])
    if slopes is not None:
        scores = subtract_ages(scores, slopes, task, tile, NUMBER * CONSUMER_ROWS, GROUP)
    if needs_mask(task, tile, window, scores.shape[1]):
        scores = mask_scores(scores, task, tile, NUMBER * CONSUMER_ROWS, window, GROUP)
    return scores


@gluon.jit
def _store(
    me: Consumer,
    task: Task,
    output: gl.tensor,
    row_max: gl.tensor,
    totals: gl.tensor,
    NUMBER: gl.constexpr,
    ROWS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    row, dim = mainloop.indices(output, NUMBER)
    output *= finish_rows(me.results, me.sinks, task, row, totals, row_max, KV_HEADS, GROUP, ROWS)[:, None]
    if task.partial >= 0:
        store_partial(me.results, task, row[:, None], dim[None, :], output, GROUP, ROWS)
    else:
        out: gl.tensor = me.results.out.data
        lines = gl.convert_layout(output.to(out.dtype.element_ty), whole_lines(4))
        line_row, line_dim = mainloop.indices(lines, NUMBER)
        store_output(me.results, task, line_row[:, None], line_dim[None, :], lines, GROUP)
