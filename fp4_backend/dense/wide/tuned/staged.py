"""Hopper's worker for 128 query rows: two producers unpack pages into shared memory, for two consumers.

The output of that many rows leaves a warp group no registers to unpack in.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.language.extra.cuda import gdc_wait

from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, TableArgs, table_row
from fp4_backend.cache.kernels.tiles import UNSWIZZLED
from fp4_backend.common.kernels.launch import follow_previous_kernel
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.decode.plan import TaskList
from fp4_backend.dense.prefill.hopper import barriers, mainloop
from fp4_backend.dense.prefill.hopper.producer import (
    CONSUMER_ROWS,
    Ring,
    allocate_ring,
    await_empty,
    release,
    ring_over,
    take,
)
from fp4_backend.dense.wide.tasks import Scratch, Work, count_tasks, draw, read_task
from fp4_backend.dense.wide.tuned import consumer, loads
from fp4_backend.dense.wide.tuned.loads import EACH_THREAD
from fp4_backend.dense.wide.tuned.operands import WARPS
from fp4_backend.dense.wide.tuned.producer import TILE_PAGES, Unpacked, count_tiles, unpack_pages

_CONSUMERS = gl.constexpr(2)
_STAGES = gl.constexpr(2)  # of tiles, and of each producer's pages


class Worker(NamedTuple):
    cache: CacheArgs
    table: TableArgs
    tasks: TaskList
    work: Work
    scoring: ScoreArgs
    scratch: Scratch
    unpacked: Unpacked
    drawn: Ring  # the numbers of its tasks after the first


@gluon.jit(do_not_specialize=["table", "work", "scoring"])
def staged_wide_kernel(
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
) -> None:
    """The kernel before it only prepares queries, and has waited for the append, so pages are read at once."""
    unpacked = Unpacked(
        allocate_ring(gl.float16, _STAGES, TILE_PAGES * PAGE, cache.head_size, TILE_PAGES, _CONSUMERS),
        allocate_ring(gl.float16, _STAGES, cache.value_size, TILE_PAGES * PAGE, TILE_PAGES, _CONSUMERS),
        gl.allocate_shared_memory(gl.float32, [_STAGES * TILE_PAGES, 2 * WARPS], UNSWIZZLED),
    )
    drawn = ring_over(gl.allocate_shared_memory(gl.int32, [2, 1], UNSWIZZLED), 1, _CONSUMERS + TILE_PAGES - 1)
    me = Worker(cache, table, tasks, work, scoring, scratch, unpacked, drawn)
    SIDES: gl.constexpr = cache.residual_sides
    gl.warp_specialize(
        [
            (_consume, (me, 0, KV_HEADS, GROUP, ROWS, RING_DEPTH)),
            (_consume, (me, 1, KV_HEADS, GROUP, ROWS, RING_DEPTH)),
            (_produce, (me, 0, SIDES, KV_HEADS, GROUP, ROWS, RING_DEPTH)),
            (_produce, (me, 1, SIDES, KV_HEADS, GROUP, ROWS, RING_DEPTH)),
        ],
        worker_num_warps=[4, 4, 4],
        worker_num_regs=[192, 64, 64],
    )


@gluon.jit
def _produce(
    me: Worker,
    NUMBER: gl.constexpr,
    SIDES: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    ROWS: gl.constexpr,
    RING_DEPTH: gl.constexpr,
) -> None:
    HEAD_SIZE: gl.constexpr = me.unpacked.key_ring.buffers.shape[2]
    VALUE_SIZE: gl.constexpr = me.unpacked.value_ring.buffers.shape[1]
    number, num_tasks = gl.program_id(0), count_tasks(me.tasks, me.work, KV_HEADS, ROWS)
    turn, use = gl.to_tensor(0), gl.to_tensor(0)
    while number < num_tasks:
        task = read_task(me.tasks, me.work, number, KV_HEADS, GROUP, ROWS, RING_DEPTH)
        pages = table_row(me.table, task.rows.request, task.rows.kv_head)
        feed = loads.start_feed(me.cache, pages, task, HEAD_SIZE, VALUE_SIZE, _STAGES, SIDES, NUMBER, TILE_PAGES)
        unpack_pages(me.unpacked, use, feed, task, TILE_PAGES - 1 - NUMBER, RING_DEPTH)
        async_copy.wait_group(0)
        if NUMBER == 0:
            gdc_wait()
            number, stage = draw(me.scratch, num_tasks), await_empty(me.drawn, turn)
            me.drawn.buffers.index(stage).store(gl.full((1,), number, gl.int32, EACH_THREAD))
            mbarrier.arrive(me.drawn.filled.index(stage))
        else:
            number = _next_task(me.drawn, turn)
        turn, use = turn + 1, use + count_tiles(task)


@gluon.jit
def _consume(
    me: Worker,
    NUMBER: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    ROWS: gl.constexpr,
    RING_DEPTH: gl.constexpr,
) -> None:
    mainloop.begin_pingpong(NUMBER, _CONSUMERS)
    number, num_tasks = gl.program_id(0), count_tasks(me.tasks, me.work, KV_HEADS, ROWS)
    turn, use = gl.to_tensor(0), gl.to_tensor(0)
    follow_previous_kernel(DEPENDENT_LAUNCH=True)
    while number < num_tasks:
        task = read_task(me.tasks, me.work, number, KV_HEADS, GROUP, ROWS, RING_DEPTH)
        if task.rows.first + NUMBER * CONSUMER_ROWS < task.rows.stop:
            state = consumer.attend(me.unpacked, use, task, me.scoring, me.scratch, GROUP, NUMBER)
            smoothing = me.cache.value_smoothing
            if smoothing is not None:
                smoothing += task.rows.kv_head * state.output.shape[1]
            consumer.store_partial(state, task.partial + NUMBER * CONSUMER_ROWS, smoothing, me.scratch)
        else:
            consumer.let_pass(me.unpacked, use, task, NUMBER)
        number = _next_task(me.drawn, turn)
        turn, use = turn + 1, use + count_tiles(task)
    mainloop.end_pingpong(NUMBER)


@gluon.jit
def _next_task(drawn: Ring, turn: gl.tensor) -> gl.tensor:
    number = barriers.as_uniform(gl.max(take(drawn, turn).load(EACH_THREAD), 0))
    release(drawn, turn)
    return number
