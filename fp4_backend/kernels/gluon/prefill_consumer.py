"""A consumer of the prefill kernel: one warp group that takes 64 rows of each task through its key tiles.

In its turn, a consumer issues a tile's scores together with the values of the tile before. It then
runs the softmax while the other consumers keep the tensor cores busy with both of their products.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fp4_backend.kernels.gluon import prefill_signals as signals
from fp4_backend.kernels.gluon import prefill_softmax as softmax
from fp4_backend.kernels.gluon.prefill_loads import CONSUMER_ROWS, Ring, TaskRange, release, take
from fp4_backend.kernels.gluon.prefill_softmax import Running, accumulator_layout, by_row
from fp4_backend.kernels.triton.prefill_results import Results, finish_rows, store_output, store_partial
from fp4_backend.kernels.triton.prefill_tasks import Task, key_tile, needs_mask, read_task

# What a lane's weights of one tile may sum to. The FP32 output has room for the product with any real value.
_MAX_FP16_WEIGHT, _MAX_BF16_WEIGHT = gl.constexpr(2.0**15), gl.constexpr(2.0**40)


class Consumer(NamedTuple):
    tasks: TaskRange
    query_ring: Ring
    key_ring: Ring
    value_ring: Ring
    scale: gl.tensor
    soft_cap: gl.tensor | None
    results: Results


class Attention(NamedTuple):
    running: Running
    weights: gl.tensor  # of the latest tile, packed; its values are not yet in the output
    output: gl.tensor


@gluon.jit
def consume(
    me: Consumer, NUMBER: gl.constexpr, ROWS: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr
) -> None:
    CONSUMERS: gl.constexpr = ROWS // CONSUMER_ROWS
    NEXT: gl.constexpr = (NUMBER + 1) % CONSUMERS
    TOKENS: gl.constexpr = me.key_ring.buffers.shape[1]
    signals.declare_vote(NUMBER)
    if NEXT == 0:
        signals.give_turn_to(NEXT)
    use = gl.to_tensor(0)
    for place in range(me.tasks.first, me.tasks.stop):
        task = read_task(me.tasks.work, place, GROUP, ROWS, TOKENS)
        query_use = (place - me.tasks.first) * CONSUMERS + NUMBER
        queries = take(me.query_ring, query_use)
        fence_async_shared()  # the queries came by plain copies
        scores = _start_scores(me, queries, use, NUMBER)
        signals.give_turn_to(NEXT)
        scores = _finish_scores(me, task, task.first_tile, warpgroup_mma_wait(0, [scores]), use, NUMBER, GROUP)
        state = _weigh_first(me, scores)

        for tile in range(task.first_tile + 1, task.stop_tile):
            scores = _start_scores(me, queries, use + 1, NUMBER)
            output, weights = _start_values(me, state, use)
            signals.give_turn_to(NEXT)
            scores = _finish_scores(me, task, tile, warpgroup_mma_wait(1, [scores]), use + 1, NUMBER, GROUP)
            state = _weigh_next(me, state.running, _finish_values(me, output, weights, use), scores, NUMBER)
            use += 1

        release(me.query_ring, query_use)
        output, weights = _start_values(me, state, use)
        _store(me, task, state.running, _finish_values(me, output, weights, use), NUMBER, ROWS, KV_HEADS, GROUP)
        use += 1
    if NUMBER == 0:
        signals.await_turn(NUMBER)


@gluon.jit
def _start_scores(
    me: Consumer, queries: gl.shared_memory_descriptor, use: gl.tensor, NUMBER: gl.constexpr
) -> gl.tensor:
    keys = take(me.key_ring, use)
    unused = gl.zeros([CONSUMER_ROWS, keys.shape[0]], gl.float32, accumulator_layout(keys.shape[0]))
    signals.await_turn(NUMBER)
    return warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _finish_scores(
    me: Consumer,
    task: Task,
    number: gl.tensor,
    scores: gl.tensor,
    use: gl.tensor,
    NUMBER: gl.constexpr,
    GROUP: gl.constexpr,
) -> gl.tensor:
    release(me.key_ring, use)
    tile, window = key_tile(task, number, scores.shape[1]), me.tasks.work.sight.window
    if me.soft_cap is not None:
        scores = softmax.cap_scores(scores, me.scale, me.soft_cap)
    if needs_mask(task, tile, window, scores.shape[1]):
        scores = softmax.mask_scores(scores, task, tile, NUMBER * CONSUMER_ROWS, window, GROUP)
    return scores


@gluon.jit
def _start_values(me: Consumer, state: Attention, use: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Also returns the operand, whose registers must stay as they are until the product is done."""
    values = take(me.value_ring, use)
    weights = softmax.as_operand(state.weights, values.dtype, values.shape[1])
    return warpgroup_mma(weights, values, state.output, is_async=True), weights


@gluon.jit
def _finish_values(me: Consumer, output: gl.tensor, weights: gl.tensor, use: gl.tensor) -> gl.tensor:
    output, weights = warpgroup_mma_wait(0, [output, weights])
    release(me.value_ring, use)
    return output


@gluon.jit
def _weigh_first(me: Consumer, scores: gl.tensor) -> Attention:
    HEAD_SIZE: gl.constexpr = me.value_ring.buffers.shape[2]
    running, weights, _ = softmax.weigh_against_maximum(softmax.start_softmax(scores), scores, _unit(me))
    output = gl.zeros([CONSUMER_ROWS, HEAD_SIZE], gl.float32, accumulator_layout(HEAD_SIZE))
    return Attention(running, softmax.pack_weights(weights, me.value_ring.buffers.dtype), output)


@gluon.jit
def _weigh_next(
    me: Consumer, running: Running, output: gl.tensor, scores: gl.tensor, NUMBER: gl.constexpr
) -> Attention:
    DTYPE: gl.constexpr = me.value_ring.buffers.dtype
    weights = softmax.weigh(scores, running.reference, _unit(me))
    sums, packed = softmax.lane_sums(weights), softmax.pack_weights(weights, DTYPE)
    if signals.warp_exceeds(sums, _MAX_BF16_WEIGHT if gl.bfloat16 == DTYPE else _MAX_FP16_WEIGHT, NUMBER):
        running, weights, decay = softmax.weigh_against_maximum(running, scores, _unit(me))
        packed = softmax.pack_weights(weights, DTYPE)
        output *= by_row(decay, output)[:, None]
    else:
        running = Running(running.reference, running.totals + sums)
    return Attention(running, packed, output)


@gluon.jit
def _unit(me: Consumer) -> gl.tensor:
    return me.scale if me.soft_cap is None else me.soft_cap


@gluon.jit
def _store(
    me: Consumer,
    task: Task,
    running: Running,
    output: gl.tensor,
    NUMBER: gl.constexpr,
    ROWS: gl.constexpr,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    row, dim = _indices(output, NUMBER)
    totals, top = by_row(gl.sum(running.totals, 1), output), by_row(running.reference, output) * _unit(me)
    output *= finish_rows(me.results, task, row, totals, top, KV_HEADS, GROUP, ROWS)[:, None]
    if task.partial >= 0:
        store_partial(me.results, task, row[:, None], dim[None, :], output, GROUP, ROWS)
    else:
        WHOLE_LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
        out: gl.tensor = me.results.out.data
        lines = gl.convert_layout(output.to(out.dtype.element_ty), WHOLE_LINES)
        line_row, line_dim = _indices(lines, NUMBER)
        store_output(me.results, task, line_row[:, None], line_dim[None, :], lines, GROUP)


@gluon.jit
def _indices(output: gl.tensor, NUMBER: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    row = NUMBER * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, output.type.layout))
    return row, gl.arange(0, output.shape[1], gl.SliceLayout(0, output.type.layout))
