"""One warp group's way through a task's key tiles, with 64 of its rows.

Consumers ping-pong: one issues a tile's scores together with the values of the tile before, and then
runs the softmax while the others keep the tensor cores busy with both of their products.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from fp4_backend.dense.prefill.hopper import barriers, softmax
from fp4_backend.dense.prefill.hopper.producer import CONSUMER_ROWS, Ring, release, take
from fp4_backend.dense.prefill.hopper.softmax import SoftmaxState, accumulator_layout, by_row

# What a lane's weights of one tile may sum to. The FP32 output has room for the product with any real value.
_MAX_FP16_WEIGHT, _MAX_BF16_WEIGHT = gl.constexpr(2.0**15), gl.constexpr(2.0**40)


class Feed(NamedTuple):
    key_ring: Ring
    value_ring: Ring
    scale: gl.tensor
    soft_cap: gl.tensor | None


class Attention(NamedTuple):
    softmax_state: SoftmaxState
    weights: gl.tensor  # of the latest tile, packed; its values are not yet in the output
    output: gl.tensor


@gluon.jit
def begin_pingpong(NUMBER: gl.constexpr, CONSUMERS: gl.constexpr) -> None:
    barriers.declare_vote(NUMBER)
    if NUMBER == CONSUMERS - 1:
        barriers.pingpong_signal(0)


@gluon.jit
def end_pingpong(NUMBER: gl.constexpr) -> None:
    if NUMBER == 0:
        barriers.pingpong_wait(NUMBER)


@gluon.jit
def attend_to_tiles(
    feed: Feed,
    queries: gl.shared_memory_descriptor,
    first_tile: gl.tensor,
    stop_tile: gl.tensor,
    use: gl.tensor,
    mask: gl.constexpr,
    mask_arguments: gl.tuple,
    NUMBER: gl.constexpr,
    CONSUMERS: gl.constexpr,
) -> tuple[Attention, gl.tensor]:
    """All that needs the queries, and the last tile's use of the rings. `mask` takes scores and their tile first."""
    NEXT: gl.constexpr = (NUMBER + 1) % CONSUMERS
    scores = _start_scores(feed, queries, use, NUMBER)
    barriers.pingpong_signal(NEXT)
    scores = _finish_scores(feed, warpgroup_mma_wait(0, [scores]), use)
    state = _weigh_first(feed, mask(scores, first_tile, *mask_arguments))

    for tile in range(first_tile + 1, stop_tile):
        scores = _start_scores(feed, queries, use + 1, NUMBER)
        output, weights = _start_values(feed, state, use)
        barriers.pingpong_signal(NEXT)
        scores = mask(_finish_scores(feed, warpgroup_mma_wait(1, [scores]), use + 1), tile, *mask_arguments)
        state = _weigh_next(feed, state.softmax_state, _finish_values(feed, output, weights, use), scores, NUMBER)
        use += 1
    return state, use


@gluon.jit
def add_last_values(feed: Feed, state: Attention, use: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The output, and each row's reference exponent and sum of weights."""
    output, weights = _start_values(feed, state, use)
    output = _finish_values(feed, output, weights, use)
    totals = by_row(gl.sum(state.softmax_state.totals, 1), output)
    return output, by_row(state.softmax_state.reference, output) * score_unit(feed), totals


@gluon.jit
def indices(output: gl.tensor, NUMBER: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The rows within the task, and the dims."""
    row = NUMBER * CONSUMER_ROWS + gl.arange(0, CONSUMER_ROWS, gl.SliceLayout(1, output.type.layout))
    return row, gl.arange(0, output.shape[1], gl.SliceLayout(0, output.type.layout))


@gluon.jit
def _start_scores(feed: Feed, queries: gl.shared_memory_descriptor, use: gl.tensor, NUMBER: gl.constexpr) -> gl.tensor:
    keys = take(feed.key_ring, use)
    unused = gl.zeros([CONSUMER_ROWS, keys.shape[0]], gl.float32, accumulator_layout(keys.shape[0]))
    barriers.pingpong_wait(NUMBER)
    return warpgroup_mma(queries, keys.permute((1, 0)), unused, use_acc=False, is_async=True)


@gluon.jit
def _finish_scores(feed: Feed, scores: gl.tensor, use: gl.tensor) -> gl.tensor:
    release(feed.key_ring, use)
    if feed.soft_cap is not None:
        scores = softmax.cap_scores(scores, feed.scale, feed.soft_cap)
    return scores


@gluon.jit
def _start_values(feed: Feed, state: Attention, use: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Also returns the operand, whose registers must stay as they are until the product is done."""
    values = take(feed.value_ring, use)
    weights = softmax.as_operand(state.weights, values.dtype, values.shape[1])
    return warpgroup_mma(weights, values, state.output, is_async=True), weights


@gluon.jit
def _finish_values(feed: Feed, output: gl.tensor, weights: gl.tensor, use: gl.tensor) -> gl.tensor:
    output, weights = warpgroup_mma_wait(0, [output, weights])
    release(feed.value_ring, use)
    return output


@gluon.jit
def _weigh_first(feed: Feed, scores: gl.tensor) -> Attention:
    HEAD_SIZE: gl.constexpr = feed.value_ring.buffers.shape[2]
    softmax_state, weights, _ = softmax.weigh_against_maximum(softmax.start_softmax(scores), scores, score_unit(feed))
    output = gl.zeros([CONSUMER_ROWS, HEAD_SIZE], gl.float32, accumulator_layout(HEAD_SIZE))
    return Attention(softmax_state, softmax.pack_weights(weights, feed.value_ring.buffers.dtype), output)


@gluon.jit
def _weigh_next(
    feed: Feed, softmax_state: SoftmaxState, output: gl.tensor, scores: gl.tensor, NUMBER: gl.constexpr
) -> Attention:
    DTYPE: gl.constexpr = feed.value_ring.buffers.dtype
    weights = softmax.weigh(scores, softmax_state.reference, score_unit(feed))
    sums, packed = softmax.lane_sums(weights), softmax.pack_weights(weights, DTYPE)
    if barriers.warp_exceeds(sums, _MAX_BF16_WEIGHT if gl.bfloat16 == DTYPE else _MAX_FP16_WEIGHT, NUMBER):
        softmax_state, weights, decay = softmax.weigh_against_maximum(softmax_state, scores, score_unit(feed))
        packed = softmax.pack_weights(weights, DTYPE)
        output *= by_row(decay, output)[:, None]
    else:
        softmax_state = SoftmaxState(softmax_state.reference, softmax_state.totals + sums)
    return Attention(softmax_state, packed, output)


@gluon.jit
def score_unit(feed: Feed) -> gl.tensor:
    return feed.scale if feed.soft_cap is None else feed.soft_cap
