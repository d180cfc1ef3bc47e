"""A consumer of the prefill kernel: one warp group that takes 64 rows of each task through its key tiles.

A tile's scores are issued together with the product of the tile before and its values, so its
softmax runs while the tensor cores work. That holds from one task to the next as well.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma, warpgroup_mma_wait

from fp4_backend.kernels.gluon import prefill_softmax as softmax
from fp4_backend.kernels.gluon.prefill_loads import CONSUMER_ROWS, Ring, TaskRange, release, take
from fp4_backend.kernels.gluon.prefill_softmax import Running, accumulator_layout
from fp4_backend.kernels.triton.prefill_results import Results, finish_rows, store_output, store_partial
from fp4_backend.kernels.triton.prefill_tasks import Task, key_tile, needs_mask, read_task


class Consumer(NamedTuple):
    tasks: TaskRange
    query_ring: Ring
    key_ring: Ring
    value_ring: Ring
    scale: gl.tensor
    soft_cap: gl.tensor | None
    results: Results


@gluon.jit
def consume(me: Consumer, NUMBER: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, X: gl.constexpr) -> None:
    ROWS: gl.constexpr = me.query_ring.buffers.shape[0] * CONSUMER_ROWS
    TOKENS: gl.constexpr = me.key_ring.buffers.shape[1]
    HEAD_SIZE: gl.constexpr = me.key_ring.buffers.shape[2]
    tasks, use = me.tasks, gl.to_tensor(0)
    no_output = gl.zeros([CONSUMER_ROWS, HEAD_SIZE], gl.float32, accumulator_layout(HEAD_SIZE))
    if NUMBER == 1:
        _pass_turn(NUMBER, X)
    if X.chain:
        done, output = read_task(tasks.work, tasks.first, GROUP, ROWS, TOKENS), no_output
        running = softmax.start_softmax(CONSUMER_ROWS, TOKENS)
        weights = _pack(me, gl.zeros([CONSUMER_ROWS, TOKENS], gl.float32, accumulator_layout(TOKENS)))
        for place in range(tasks.first, tasks.stop):
            task = read_task(tasks.work, place, GROUP, ROWS, TOKENS)
            queries = _take_queries(me, place, NUMBER, X)
            if place == tasks.first:
                running, weights = _first_tile(me, task, queries, use, NUMBER, GROUP, X)
            else:
                finished, running = running, softmax.start_softmax(CONSUMER_ROWS, TOKENS)
                running, weights, output, _ = _next_tile(me, task, task.first_tile, queries, running, weights, output, use, NUMBER, GROUP, X)
                use += 1
                _store(me, done, finished, output, NUMBER, KV_HEADS, GROUP, X)
            output, done = no_output, task
            for tile in range(task.first_tile + 1, task.stop_tile):
                running, weights, output, decay = _next_tile(me, task, tile, queries, running, weights, output, use, NUMBER, GROUP, X)
                output = _decayed(output, decay, X)
                use += 1
            _release_queries(me, NUMBER, X)
        _store(me, done, running, _last_values(me, weights, output, use), NUMBER, KV_HEADS, GROUP, X)
    else:
        for place in range(tasks.first, tasks.stop):
            task = read_task(tasks.work, place, GROUP, ROWS, TOKENS)
            queries = _take_queries(me, place, NUMBER, X)
            running, weights = _first_tile(me, task, queries, use, NUMBER, GROUP, X)
            output = no_output
            for tile in range(task.first_tile + 1, task.stop_tile):
                running, weights, output, decay = _next_tile(me, task, tile, queries, running, weights, output, use, NUMBER, GROUP, X)
                output = _decayed(output, decay, X)
                use += 1
            _release_queries(me, NUMBER, X)
            output = _last_values(me, weights, output, use)
            use += 1
            _store(me, task, running, output, NUMBER, KV_HEADS, GROUP, X)
    if NUMBER == 0:
        _await_turn(NUMBER, X)


@gluon.jit
def _take_queries(me: Consumer, place: gl.tensor, NUMBER: gl.constexpr, X: gl.constexpr) -> gl.tensor:
    ring = me.query_ring
    mbarrier.wait(ring.filled.index(NUMBER), place - me.tasks.first & 1)
    queries = ring.buffers.index(NUMBER)
    if X.q_regs:
        queries = queries.load(gl.DotOperandLayout(0, accumulator_layout(me.key_ring.buffers.shape[1]), 2))
        mbarrier.arrive(ring.emptied.index(NUMBER))
    else:
        fence_async_shared()
    return queries


@gluon.jit
def _release_queries(me: Consumer, NUMBER: gl.constexpr, X: gl.constexpr) -> None:
    if not X.q_regs:
        mbarrier.arrive(me.query_ring.emptied.index(NUMBER))


@gluon.jit
def _start_scores(me: Consumer, queries: gl.tensor, use: gl.tensor, NUMBER: gl.constexpr, X: gl.constexpr) -> gl.tensor:
    keys = take(me.key_ring, use)
    unused = gl.zeros([CONSUMER_ROWS, keys.shape[0]], gl.float32, accumulator_layout(keys.shape[0]))
    _await_turn(NUMBER, X)
    return warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _first_tile(
    me: Consumer, task: Task, queries: gl.tensor, use: gl.tensor, NUMBER: gl.constexpr, GROUP: gl.constexpr, X: gl.constexpr
) -> tuple[Running, gl.tensor]:
    scores = _start_scores(me, queries, use, NUMBER, X)
    _pass_turn(NUMBER, X)
    scores = warpgroup_mma_wait(0, [scores])
    release(me.key_ring, use)
    running = softmax.start_softmax(CONSUMER_ROWS, scores.shape[1])
    running, weights, _ = _weigh(me, task, task.first_tile, running, scores, NUMBER, GROUP, X)
    return running, _pack(me, weights)


@gluon.jit
def _next_tile(
    me: Consumer,
    task: Task,
    tile: gl.tensor,
    queries: gl.tensor,
    running: Running,
    weights: gl.tensor,
    output: gl.tensor,
    use: gl.tensor,
    NUMBER: gl.constexpr,
    GROUP: gl.constexpr,
    X: gl.constexpr,
) -> tuple[Running, gl.tensor, gl.tensor, gl.tensor]:
    """Adds the values of the tile before, whose `use` and `weights` these are, and weighs this one's keys."""
    weights = _as_operand(me, weights)
    scores = _start_scores(me, queries, use + 1, NUMBER, X)
    output = warpgroup_mma(weights, take(me.value_ring, use), output, is_async=True)
    _pass_turn(NUMBER, X)
    scores = warpgroup_mma_wait(1, [scores])
    release(me.key_ring, use + 1)
    running, next_weights, decay = _weigh(me, task, tile, running, scores, NUMBER, GROUP, X)
    if X.x1 == 0:
        take(me.value_ring, use)  # never waits, but its branch keeps ptxas from moving the wait below above the softmax
    output, weights = warpgroup_mma_wait(0, [output, weights])
    release(me.value_ring, use)
    return running, _pack(me, next_weights), output, decay


@gluon.jit
def _last_values(me: Consumer, weights: gl.tensor, output: gl.tensor, use: gl.tensor) -> gl.tensor:
    weights = _as_operand(me, weights)
    output = warpgroup_mma(weights, take(me.value_ring, use), output, is_async=True)
    output, weights = warpgroup_mma_wait(0, [output, weights])
    release(me.value_ring, use)
    return output


@gluon.jit
def _weigh(
    me: Consumer, task: Task, number: gl.tensor, running: Running, scores: gl.tensor, NUMBER: gl.constexpr, GROUP: gl.constexpr, X: gl.constexpr
) -> tuple[Running, gl.tensor, gl.tensor]:
    tile, window = key_tile(task, number, scores.shape[1]), me.tasks.work.sight.window
    if me.soft_cap is not None:
        scores = softmax.cap_scores(scores, me.scale, me.soft_cap)
    if needs_mask(task, tile, window, scores.shape[1]):
        scores = softmax.mask_scores(scores, task, tile, NUMBER * CONSUMER_ROWS, window, GROUP)
    return softmax.add_scores(running, scores, _unit(me), X.lazy)


@gluon.jit
def _unit(me: Consumer) -> gl.tensor:
    return me.scale if me.soft_cap is None else me.soft_cap


@gluon.jit
def _pack(me: Consumer, weights: gl.tensor) -> gl.tensor:
    """Two weights a word. As 16-bit numbers, the compiler would take them apart at each turn of a loop."""
    low, high = gl.split(weights.reshape(weights.shape[0], weights.shape[1] // 2, 2))
    BFLOAT16: gl.constexpr = me.value_ring.buffers.dtype == gl.bfloat16
    PACK: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if BFLOAT16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(PACK, "=r,r,r", [low, high], gl.int32, False, 1)


@gluon.jit
def _as_operand(me: Consumer, words: gl.tensor) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(me.value_ring.buffers.shape[2]), 2)
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape(words.shape[0], 2 * words.shape[1])
    return gl.convert_layout(halves.to(me.value_ring.buffers.dtype, bitcast=True), LAYOUT, assert_trivial=True)


@gluon.jit
def _by_row(vector: gl.tensor, output: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, output.type.layout), assert_trivial=True)


@gluon.jit
def _decayed(output: gl.tensor, decay: gl.tensor, X: gl.constexpr) -> gl.tensor:
    if X.lazy:
        return softmax.decay_rows(output, _by_row(decay, output))
    return output * _by_row(decay, output)[:, None]


@gluon.jit
def _store(
    me: Consumer, task: Task, running: Running, output: gl.tensor, NUMBER: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, X: gl.constexpr
) -> None:
    ROWS: gl.constexpr = me.query_ring.buffers.shape[0] * CONSUMER_ROWS
    row, dim = _indices(output, NUMBER)
    totals, top = _by_row(gl.sum(running.totals, 1), output), _by_row(running.top, output) * _unit(me)
    output *= finish_rows(me.results, task, row, totals, top, KV_HEADS, GROUP, ROWS)[:, None]
    if task.partial >= 0:
        store_partial(me.results, task, row[:, None], dim[None, :], output, GROUP, ROWS)
    else:
        narrow = output.to(me.results.out.data.dtype.element_ty)
        if X.store == 1:
            narrow = gl.convert_layout(narrow, gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
        if X.store == 2:
            narrow = gl.convert_layout(narrow, _wide_lanes(narrow.shape[1]))
        wide_row, wide_dim = _indices(narrow, NUMBER)
        store_output(me.results, task, wide_row[:, None], wide_dim[None, :], narrow, GROUP)


@gluon.constexpr_function
def _wide_lanes(head_size: int) -> gl.DistributedLinearLayout:
    """The accumulator's rows, with 16 bytes side by side in each lane."""
    further = [[0, 32 << level] for level in range((head_size // 32).bit_length() - 1)]
    lanes = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[0, 1], [0, 2], [0, 4], *further, [8, 0]], lanes, [[16, 0], [32, 0]], [], [64, head_size])


@gluon.jit
def _indices(output: gl.tensor, NUMBER: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    row = NUMBER * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, output.type.layout))
    return row, gl.arange(0, output.shape[1], gl.SliceLayout(0, output.type.layout))


@gluon.constexpr_function
def _barrier(verb: str, consumer: int) -> str:
    """Triton's own barriers take the low numbers."""
    return f"bar.{verb} {14 + consumer}, 256; mov.b32 $0, 0;"


@gluon.jit
def _await_turn(NUMBER: gl.constexpr, X: gl.constexpr) -> None:
    if X.turns:
        gl.inline_asm_elementwise(_barrier("sync", NUMBER), "=r", [], gl.int32, False, 1)


@gluon.jit
def _pass_turn(NUMBER: gl.constexpr, X: gl.constexpr) -> None:
    if X.turns:
        gl.inline_asm_elementwise(_barrier("arrive", 1 - NUMBER), "=r", [], gl.int32, False, 1)
