"""One step's attention, with the cache as the left operand: scores are [token, row] and the output [dim, row].

So 16 query rows waste nothing of the tensor cores. A chunk's bytes are loaded before the product of
the chunk before is issued, since loads from shared memory queue behind `wgmma`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.kernels import softmax, vote
from fp4_backend.common.kernels.softmax import MINUS_INFINITY, NO_SCORE_YET, WEIGHT_HEADROOM, SoftmaxState
from fp4_backend.mla.hopper import operands
from fp4_backend.mla.hopper.operands import LATENT_SIZE, Stage, accumulator_layout, chunk_dims
from fp4_backend.mla.kernels.layout import STRIP

_LARGEST_LOG_WEIGHT = gl.constexpr(15.0)  # FP16 ends just below 2^16


class Product(NamedTuple):
    """One that the tensor cores may still be working on."""

    total: gl.tensor
    left: gl.tensor  # its latest operand, whose registers must stay as they are


class SharedBuffers(NamedTuple):
    """A task's shared memory, beside its pages."""

    queries: gl.shared_memory_descriptor  # [chunk, row, index]
    rope_queries: gl.shared_memory_descriptor  # [1, row, index]
    query_factors: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor  # [1, token, row]
    zero: gl.tensor  # one that the compiler cannot foresee, or it keeps every operand's address in a register


class Recent(NamedTuple):
    """What a step needs that reaches the request's latest tokens. Positions count from its first."""

    residuals: Stage
    tokens: gl.tensor
    own: gl.tensor  # each row's position


@gluon.jit
def at_step(shared: SharedBuffers, step: gl.tensor) -> SharedBuffers:
    return SharedBuffers(shared.queries, shared.rope_queries, shared.query_factors, shared.weights, step >> 30)


@gluon.jit
def start(ROWS: gl.constexpr, TOKENS: gl.constexpr) -> SoftmaxState:
    """The output is [dim, row]. Totals are [strip, token % 8, row], and are summed across threads only at the end."""
    MMA: gl.constexpr = accumulator_layout(ROWS, gl.num_warps())
    return SoftmaxState(
        gl.zeros((LATENT_SIZE, ROWS), gl.float32, MMA),
        _sum_within_threads(gl.zeros((TOKENS, ROWS), gl.float32, MMA)),
        gl.full((ROWS,), NO_SCORE_YET, gl.float32, gl.SliceLayout(0, MMA)),
    )


@gluon.jit
def add_step(state: SoftmaxState, stage: Stage, shared: SharedBuffers, recent: Recent | None) -> SoftmaxState:
    MMA: gl.constexpr = state.output.type.layout
    rope_steps, factors = operands.terms(stage, gl.SliceLayout(1, MMA))
    if recent is not None:  # whatever lies past the end gets a finite product, and no weight
        token = gl.arange(0, factors.shape[0], factors.type.layout)
        written = token < recent.tokens
        rope_steps, factors = gl.where(written, rope_steps, 0), gl.where(written, factors, 1)
    logs, inverses = softmax.log_and_inverse(factors)
    products = _key_products(stage, rope_steps, shared, recent)
    scores = products * shared.query_factors.load(gl.SliceLayout(0, MMA))[None, :] * factors[:, None] + logs[:, None]
    if recent is not None:
        scores = gl.where(token[:, None] <= recent.own[None, :], scores, MINUS_INFINITY)

    output, totals, row_max = state.output, state.totals, state.row_max
    log_weights = scores - row_max[None, :]
    if _any_too_heavy(log_weights):  # rare after a task's first step
        row_max = gl.maximum(state.row_max, gl.max(scores, 0) - WEIGHT_HEADROOM)
        decay, log_weights = gl.exp2(state.row_max - row_max), scores - row_max[None, :]
        output *= decay[None, :]
        totals *= _sum_within_threads(decay[None, :].broadcast_to(scores.shape) * 0.5)
    tile_weights = gl.exp2(log_weights)
    totals += _sum_within_threads(tile_weights * inverses[:, None])
    shared.weights.index(shared.zero).store(tile_weights.to(gl.float16))
    return SoftmaxState(_add_values(output, stage, shared.weights.index(shared.zero), recent), totals, row_max)


@gluon.jit
def finish(state: SoftmaxState) -> tuple[gl.tensor, gl.tensor]:
    """The normalised output as BF16 [row, dim], and the log-sum-exp."""
    totals = gl.convert_layout(gl.sum(gl.sum(state.totals, 1), 0), state.row_max.type.layout)
    inverses, log_sums = softmax.normalize(totals, state.row_max)
    return operands.output_rows(state.output * inverses[None, :]).to(gl.bfloat16), log_sums


@gluon.jit
def _key_products(stage: Stage, rope_steps: gl.tensor, shared: SharedBuffers, recent: Recent | None) -> gl.tensor:
    MMA: gl.constexpr = accumulator_layout(shared.queries.shape[1], gl.num_warps())
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    CHUNKS: gl.constexpr = LATENT_SIZE // chunk_dims(gl.num_warps())
    keys, queries = operands.rope_keys(stage, rope_steps, LEFT), shared.rope_queries.index(shared.zero)
    anchors, codes = operands.key_anchors(stage, 0, LEFT), operands.key_codes(stage, 0)
    scales, unused = operands.key_scales(stage, 0), gl.zeros((keys.shape[0], queries.shape[0]), gl.float32, MMA)
    product = Product(warpgroup_mma(keys, queries.permute((1, 0)), unused, use_acc=False, is_async=True), keys)
    for chunk in gl.static_range(CHUNKS):
        keys = operands.add_keys(anchors, codes, scales, recent is None)
        if recent is not None:
            residuals = operands.key_codes(recent.residuals, chunk), operands.key_scales(recent.residuals, chunk)
            keys = operands.add_keys(keys, *residuals, False)
        if chunk + 1 < CHUNKS:
            anchors, codes = operands.key_anchors(stage, chunk + 1, LEFT), operands.key_codes(stage, chunk + 1)
            if (chunk + 1) * keys.shape[1] % 128 == 0:
                scales = operands.key_scales(stage, chunk + 1)
        product = _multiply(keys, shared.queries.index(shared.zero + chunk).permute((1, 0)), product)
    return _finish(product)


@gluon.jit
def _add_values(
    output: gl.tensor, stage: Stage, weights: gl.shared_memory_descriptor, recent: Recent | None
) -> gl.tensor:
    """The weights have just been stored."""
    LEFT: gl.constexpr = gl.DotOperandLayout(0, output.type.layout, 2)
    STRIPS: gl.constexpr = weights.shape[0] // STRIP
    anchors, packed = operands.value_anchors(stage, 0, LEFT), operands.value_strip(stage, 0)
    for strip in gl.static_range(STRIPS):
        values = operands.add_values(anchors, *packed, recent is None)
        if recent is not None:
            values = operands.add_values(values, *operands.value_strip(recent.residuals, strip), False)
        if strip + 1 < STRIPS:
            packed = operands.value_strip(stage, strip + 1)
            if (strip + 1) * STRIP % PAGE == 0:
                anchors = operands.value_anchors(stage, (strip + 1) * STRIP // PAGE, LEFT)
        if strip == 0:
            fence_async_shared()
            gl.barrier()
            product = Product(output, values)
        product = _multiply(values, weights.slice(strip * STRIP, STRIP), product)
    return _finish(product)


@gluon.jit
def _multiply(left: gl.tensor, right: gl.shared_memory_descriptor, product: Product) -> Product:
    """A worker that has its multiprocessor to itself unpacks on meanwhile. Others save the registers, and wait."""
    total = warpgroup_mma(left, right, product.total, is_async=True)
    if gl.num_warps() == 8:
        warpgroup_mma_wait(1, [product.left])
    else:
        warpgroup_mma_wait(0, [product.left, left])
    return Product(total, left)


@gluon.jit
def _finish(product: Product) -> gl.tensor:
    return warpgroup_mma_wait(0, [product.total, product.left])[0]


@gluon.jit
def _any_too_heavy(log_weights: gl.tensor) -> gl.tensor:
    ROWS: gl.constexpr = log_weights.shape[1]
    by_thread = log_weights.reshape(log_weights.shape[0] // STRIP, 2, 8, ROWS // 8, 4, 2)
    largest = gl.max(gl.max(gl.max(by_thread, 5), 1), 2)
    return vote.any_above(largest, _LARGEST_LOG_WEIGHT)


@gluon.jit
def _sum_within_threads(tile: gl.tensor) -> gl.tensor:
    return gl.sum(tile.reshape(tile.shape[0] // STRIP, 2, 8, tile.shape[1]), 1)
