"""A consumer of the staged kernel: one warp group that attends to unpacked pages with 64 rows of each task.

It works as the prefill's consumers do, but every page has units of its own, so a row's reference is an exponent.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.kernels.unpack import PLANE_UNIT
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.mask import is_visible
from fp4_backend.common.kernels.softmax import MINUS_INFINITY, NO_SCORE_YET, WEIGHT_HEADROOM
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.prefill.hopper import barriers
from fp4_backend.dense.prefill.hopper.producer import CONSUMER_ROWS, release, take
from fp4_backend.dense.prefill.hopper.softmax import accumulator_layout, as_operand, by_row, lane_sums, pack_weights
from fp4_backend.dense.wide.tasks import Scratch, Task, name_rows
from fp4_backend.dense.wide.tuned import operands
from fp4_backend.dense.wide.tuned.producer import Unpacked

_LARGEST_SUM = gl.constexpr(2.0**15)  # of a lane's weights of one page
_SCORES = gl.constexpr(accumulator_layout(PAGE.value))
_BY_ROW = gl.constexpr(gl.SliceLayout(1, _SCORES.value))


class State(NamedTuple):
    output: gl.tensor
    weights: gl.tensor  # of the latest page, packed; its values are not yet in the output
    totals: gl.tensor  # [row, lane]
    reference: gl.tensor


@gluon.jit
def attend(
    unpacked: Unpacked,
    use: gl.tensor,
    task: Task,
    scoring: ScoreArgs,
    scratch: Scratch,
    GROUP: gl.constexpr,
    NUMBER: gl.constexpr,
) -> State:
    """The first page's scores go out beside a product with weights of zero, which spares the loop a second body."""
    HEAD_SIZE: gl.constexpr = unpacked.value_pages.shape[1]
    STAGES: gl.constexpr = unpacked.value_pages.shape[0]
    LEFT: gl.constexpr = gl.DotOperandLayout(0, _SCORES, 2)
    first_row, steps = task.rows.index + NUMBER * CONSUMER_ROWS, task.stop_page - task.first_page
    row, dim = gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, LEFT)), gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, LEFT))
    queries = gl.load(scratch.queries + first_row * HEAD_SIZE + (row[:, None] * HEAD_SIZE + dim[None, :]))
    row, zeros = gl.arange(0, CONSUMER_ROWS, _BY_ROW), gl.zeros((CONSUMER_ROWS, PAGE), gl.float32, _SCORES)
    factors = gl.load(scratch.factors + first_row + row)
    nothing = gl.zeros(queries.shape, gl.float32, accumulator_layout(HEAD_SIZE))
    state = State(nothing, pack_weights(zeros, gl.float16), lane_sums(zeros), gl.full_like(factors, NO_SCORE_YET))

    for step in range(steps):
        keys = take(unpacked.key_pages, use + step)
        fence_async_shared()  # the producer's stores are plain ones
        units = unpacked.units.index((use + step) & (STAGES - 1))
        unit, value_unit = gl.maximum(units.gather(row * 0, 0) * factors, 2.0**-120), units.gather(row * 0 + 1, 0)
        barriers.pingpong_wait(NUMBER)
        scores = warpgroup_mma(queries, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
        values = unpacked.value_pages.index((use + gl.maximum(step - 1, 0)) & (STAGES - 1))
        weights = as_operand(state.weights, gl.float16, HEAD_SIZE)
        output = warpgroup_mma(weights, values.permute((1, 0)), state.output, is_async=True)
        barriers.pingpong_signal(1 - NUMBER)
        scores, unit = _adjust(
            warpgroup_mma_wait(1, [scores]), unit, task, task.stop_page - 1 - step, scoring, GROUP, NUMBER
        )
        state = _weigh(state, output, weights, scores, unit, value_unit, NUMBER)
        release(unpacked.key_pages, use + step - 1, step > 0)

    output = state.output
    if steps > 0:
        values = unpacked.value_pages.index((use + steps - 1) & (STAGES - 1))
        output = warpgroup_mma(as_operand(state.weights, gl.float16, HEAD_SIZE), values.permute((1, 0)), output)
        release(unpacked.key_pages, use + steps - 1)
    return State(output, state.weights, state.totals, state.reference)


@gluon.jit
def let_pass(unpacked: Unpacked, use: gl.tensor, steps: gl.tensor, NUMBER: gl.constexpr) -> None:
    """A task that has no rows for this consumer."""
    for step in range(steps):
        take(unpacked.key_pages, use + step)
        barriers.pingpong_wait(NUMBER)
        barriers.pingpong_signal(1 - NUMBER)
        release(unpacked.key_pages, use + step)


@gluon.jit
def store_partial(state: State, first_row: gl.tensor, smoothing: gl.tensor | None, scratch: Scratch) -> None:
    """`smoothing` points to the KV head's."""
    HEAD_SIZE: gl.constexpr = state.output.shape[1]
    LANES: gl.constexpr = [HEAD_SIZE // 16, HEAD_SIZE // 8, HEAD_SIZE, 2 * HEAD_SIZE, 4 * HEAD_SIZE]
    STORED: gl.constexpr = operands.spread(CONSUMER_ROWS * HEAD_SIZE, LANES, [16 * HEAD_SIZE, 32 * HEAD_SIZE])
    inverses, log_sums = softmax.normalize(
        by_row(gl.sum(state.totals, 1), state.output), by_row(state.reference, state.output)
    )
    output = operands.in_order_of_dims(state.output * (inverses * PLANE_UNIT)[:, None])
    output, index = gl.convert_layout(output, STORED, assert_trivial=True), gl.arange(0, output.numel, STORED)
    if smoothing is not None:
        output *= gl.load(smoothing + index % HEAD_SIZE)
    gl.store(scratch.partials.outputs + first_row * HEAD_SIZE + index, output)
    gl.store(scratch.partials.log_sums + first_row + gl.arange(0, CONSUMER_ROWS, log_sums.type.layout), log_sums)


@gluon.jit
def _adjust(
    scores: gl.tensor,
    unit: gl.tensor,
    task: Task,
    page: gl.tensor,
    scoring: ScoreArgs,
    GROUP: gl.constexpr,
    NUMBER: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """By the soft cap, ALiBi and the mask. Also the scores' unit afterwards."""
    rows, token = task.rows, gl.arange(0, PAGE, gl.SliceLayout(0, _SCORES))[None, :]
    in_chunk, head, _ = name_rows(rows, NUMBER * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, unit.type.layout), GROUP)
    own = (rows.kv_len - rows.query_len - page * PAGE + in_chunk)[:, None]
    if scoring.soft_cap is not None or scoring.slopes is not None:
        scores, unit = softmax.cap_scores(scores * unit[:, None], scoring.soft_cap), gl.full_like(unit, 1.0)
    if scoring.slopes is not None:
        scores -= softmax.load_slopes(scoring.slopes, head)[:, None] * (own - token)
    if (page < task.first_plain) | (page >= task.stop_plain):
        visible = is_visible(own - token, scoring.window) & (token < task.stop_position - page * PAGE)
        scores = gl.where(visible, scores, MINUS_INFINITY)
    return scores, unit


@gluon.jit
def _weigh(
    state: State,
    output: gl.tensor,
    in_use: gl.tensor,
    scores: gl.tensor,
    unit: gl.tensor,
    value_unit: gl.tensor,
    NUMBER: gl.constexpr,
) -> State:
    """The tensor cores may still be adding to `output`, from the weights `in_use`. Weights take the values' unit."""
    log, inverse = softmax.log_and_inverse(value_unit)
    reference, totals = state.reference, state.totals
    weights = gl.exp2(scores * unit[:, None] + (log - reference)[:, None])
    sums = lane_sums(weights)
    output, in_use = warpgroup_mma_wait(0, [output, in_use])
    packed = pack_weights(weights, gl.float16)
    if barriers.warp_exceeds(sums, _LARGEST_SUM, NUMBER):
        exponents = scores * unit[:, None] + log[:, None]
        reference = gl.maximum(state.reference, gl.max(exponents, 1) - WEIGHT_HEADROOM)
        decay, weights = gl.exp2(state.reference - reference), gl.exp2(exponents - reference[:, None])
        sums, packed = lane_sums(weights), pack_weights(weights, gl.float16)
        output *= by_row(decay, output)[:, None]
        totals *= by_row(decay, totals)[:, None]
    return State(output, packed, totals + sums * by_row(inverse, sums)[:, None], reference)
