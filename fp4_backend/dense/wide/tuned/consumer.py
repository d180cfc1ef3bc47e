"""A consumer of the staged kernel: one warp group that attends to unpacked pages with 64 rows of each task.

It works as the prefill's consumers do, on tiles of two pages. But every page has units of its own, so a row's reference
is an exponent and not a score.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.kernels.unpack import PLANE_UNIT
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.mask import window_start
from fp4_backend.common.kernels.softmax import NO_SCORE_YET, WEIGHT_HEADROOM
from fp4_backend.common.scoring import ScoreArgs
from fp4_backend.dense.prefill.hopper import barriers
from fp4_backend.dense.prefill.hopper.producer import BUFFER_LAYOUT, CONSUMER_ROWS, release, take, whole_lines
from fp4_backend.dense.prefill.hopper.softmax import (
    accumulator_layout,
    as_operand,
    by_row,
    keep_columns,
    lane_sums,
    pack_weights,
)
from fp4_backend.dense.wide.tasks import Scratch, Task, name_rows
from fp4_backend.dense.wide.tuned import operands
from fp4_backend.dense.wide.tuned.producer import TILE_PAGES, Unpacked, count_tiles, units_of

_LARGEST_SUM = gl.constexpr(2.0**15)  # of a lane's weights of one tile
_TOKENS = gl.constexpr(TILE_PAGES.value * PAGE.value)
_SCORES = gl.constexpr(accumulator_layout(_TOKENS.value))
_BY_ROW, _BY_TOKEN = gl.constexpr(gl.SliceLayout(1, _SCORES.value)), gl.constexpr(gl.SliceLayout(0, _SCORES.value))


class State(NamedTuple):
    output: gl.tensor
    weights: gl.tensor  # of the latest tile, packed; its values are not yet in the output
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
    """The first tile's scores go out beside a product with weights of zero, which spares the loop a second body."""
    HEAD_SIZE: gl.constexpr = unpacked.key_ring.buffers.shape[2]
    VALUE_SIZE: gl.constexpr = unpacked.value_ring.buffers.shape[1]
    first_row, tiles = task.rows.index + NUMBER * CONSUMER_ROWS, count_tiles(task)
    row = gl.arange(0, CONSUMER_ROWS, _BY_ROW)
    factors = gl.load(scratch.factors + first_row + row)
    queries = _load_queries(scratch.queries + first_row * HEAD_SIZE, HEAD_SIZE)
    zeros = gl.zeros((CONSUMER_ROWS, _TOKENS), gl.float32, _SCORES)
    nothing = gl.zeros((CONSUMER_ROWS, VALUE_SIZE), gl.float32, accumulator_layout(VALUE_SIZE))
    state = State(nothing, pack_weights(zeros, gl.float16), lane_sums(zeros), gl.full_like(factors, NO_SCORE_YET))

    for tile in range(tiles):
        keys, values = take(unpacked.key_ring, use + tile), take(unpacked.value_ring, use + gl.maximum(tile - 1, 0))
        fence_async_shared()  # the producers' stores are plain ones
        barriers.pingpong_wait(NUMBER)
        scores = warpgroup_mma(queries, keys.permute((1, 0)), zeros, use_acc=False, is_async=True)
        weights = as_operand(state.weights, gl.float16, VALUE_SIZE)
        output = warpgroup_mma(weights, values.permute((1, 0)), state.output, is_async=True)
        barriers.pingpong_signal(1 - NUMBER)
        first, second = units_of(unpacked, use + tile, 0, row), units_of(unpacked, use + tile, 1, row)
        units = _each_page(gl.maximum(first[0] * factors, 2.0**-120), gl.maximum(second[0] * factors, 2.0**-120))
        scores, value_units = warpgroup_mma_wait(1, [scores]), (first[1], second[1])
        release(unpacked.key_ring, use + tile)
        scores, units = _adjust(scores, units, task, task.stop_page - (tile + 1) * TILE_PAGES, scoring, GROUP, NUMBER)
        output, weights = warpgroup_mma_wait(0, [output, weights])
        release(unpacked.value_ring, use + tile - 1, tile > 0)
        state = _weigh(State(output, state.weights, state.totals, state.reference), scores, units, value_units, NUMBER)

    total = state.output
    if tiles > 0:
        last = take(unpacked.value_ring, use + tiles - 1)
        fence_async_shared()
        total = warpgroup_mma(as_operand(state.weights, gl.float16, VALUE_SIZE), last.permute((1, 0)), total)
        release(unpacked.value_ring, use + tiles - 1)
    return State(total, state.weights, state.totals, state.reference)


@gluon.jit
def let_pass(unpacked: Unpacked, use: gl.tensor, task: Task, NUMBER: gl.constexpr) -> None:
    """A task that has no rows for this consumer."""
    for tile in range(count_tiles(task)):
        take(unpacked.key_ring, use + tile)
        release(unpacked.key_ring, use + tile)
        barriers.pingpong_wait(NUMBER)
        barriers.pingpong_signal(1 - NUMBER)
        take(unpacked.value_ring, use + tile)
        release(unpacked.value_ring, use + tile)


@gluon.jit
def store_partial(state: State, first_row: gl.tensor, smoothing: gl.tensor | None, scratch: Scratch) -> None:
    """`smoothing` points to the KV head's."""
    VALUE_SIZE: gl.constexpr = state.output.shape[1]
    LANES: gl.constexpr = [VALUE_SIZE // 16, VALUE_SIZE // 8, VALUE_SIZE, 2 * VALUE_SIZE, 4 * VALUE_SIZE]
    STORED: gl.constexpr = operands.spread(CONSUMER_ROWS * VALUE_SIZE, LANES, [16 * VALUE_SIZE, 32 * VALUE_SIZE])
    totals, reference = by_row(gl.sum(state.totals, 1), state.output), by_row(state.reference, state.output)
    inverses, log_sums = softmax.normalize(totals, reference)
    output = operands.in_order_of_dims(state.output * (inverses * PLANE_UNIT)[:, None])
    output, index = gl.convert_layout(output, STORED, assert_trivial=True), gl.arange(0, output.numel, STORED)
    if smoothing is not None:
        output *= gl.load(smoothing + index % VALUE_SIZE)
    gl.store(scratch.partials.outputs + first_row * VALUE_SIZE + index, output)
    gl.store(scratch.partials.log_sums + first_row + gl.arange(0, CONSUMER_ROWS, log_sums.type.layout), log_sums)


@gluon.jit
def _load_queries(rows: gl.tensor, HEAD_SIZE: gl.constexpr) -> gl.shared_memory_descriptor:
    LINES: gl.constexpr = whole_lines(4)
    queries = gl.allocate_shared_memory(gl.float16, [CONSUMER_ROWS, HEAD_SIZE], BUFFER_LAYOUT)
    row, dim = gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, LINES)), gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, LINES))
    async_copy.async_load(queries, rows + (row[:, None] * HEAD_SIZE + dim[None, :]), cache_modifier=".cg")
    async_copy.commit_group()
    async_copy.wait_group(0)
    gl.barrier()
    return queries


@gluon.jit
def _adjust(
    scores: gl.tensor,
    units: gl.tensor,
    task: Task,
    first_page: gl.tensor,
    scoring: ScoreArgs,
    GROUP: gl.constexpr,
    NUMBER: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """By the soft cap, ALiBi and the mask. Also the scores' units afterwards."""
    rows, first, column = task.rows, first_page * PAGE, gl.arange(0, _TOKENS, _BY_TOKEN)[None, :]
    in_chunk, head, _ = name_rows(rows, NUMBER * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, _BY_ROW)[:, None], GROUP)
    own = rows.kv_len - rows.query_len + in_chunk
    if scoring.soft_cap is not None or scoring.slopes is not None:
        scores, units = softmax.cap_scores(scores * units, scoring.soft_cap), gl.full_like(units, 1.0)
    if scoring.slopes is not None:  # a column's distance from its lane's first is a constant, and takes no register
        slopes = softmax.load_slopes(scoring.slopes, head)
        scores += slopes * (first + (column & 6) - own) + slopes * (column & ~6)
    if (first_page < gl.maximum(task.first_plain, task.first_page)) | (first_page + TILE_PAGES > task.stop_plain):
        start = gl.maximum(window_start(own, scoring.window), task.first_page * PAGE)
        scores = keep_columns(scores, start - first, gl.minimum(own + 1, task.stop_position) - first)
    return scores, units


@gluon.jit
def _weigh(state: State, scores: gl.tensor, units: gl.tensor, value_units: gl.tuple, NUMBER: gl.constexpr) -> State:
    """The weights take the values' units."""
    first_log, first_inverse = softmax.log_and_inverse(value_units[0])
    second_log, second_inverse = softmax.log_and_inverse(value_units[1])
    output, totals, reference = state.output, state.totals, state.reference
    packed, first, second = _pack_and_sum(
        gl.exp2(scores * units + _each_page(first_log - reference, second_log - reference))
    )
    if barriers.warp_exceeds(first + second, _LARGEST_SUM, NUMBER):
        exponents = scores * units + _each_page(first_log, second_log)
        reference = gl.maximum(state.reference, gl.max(exponents, 1) - WEIGHT_HEADROOM)
        packed, first, second = _pack_and_sum(gl.exp2(exponents - reference[:, None]))
        decay = gl.exp2(state.reference - reference)
        output, totals = output * by_row(decay, output)[:, None], totals * by_row(decay, totals)[:, None]
    totals += first * by_row(first_inverse, totals)[:, None] + second * by_row(second_inverse, totals)[:, None]
    return State(output, packed, totals, reference)


@gluon.jit
def _pack_and_sum(weights: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each lane's sums, for the first page and the second."""
    first, second = gl.split(weights.reshape(CONSUMER_ROWS, TILE_PAGES, PAGE).permute(0, 2, 1))
    return pack_weights(weights, gl.float16), lane_sums(first), lane_sums(second)


@gluon.jit
def _each_page(first: gl.tensor, second: gl.tensor) -> gl.tensor:
    """Two numbers for each row, as [row, token]."""
    return gl.where(gl.arange(0, _TOKENS, _BY_TOKEN)[None, :] < PAGE, first[:, None], second[:, None])
