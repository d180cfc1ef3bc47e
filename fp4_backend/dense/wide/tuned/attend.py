"""One page's attention, with the cache as the left operand: scores are [token, row] and the output [dim, row].

Any reference score will do while a row's weights fit FP16. So a plain page is weighed against the reference as it
stands, with no mask and no search for a maximum. If a weight comes out too large, it is done again with care.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import PAGE, PAGE_TILES, TILE
from fp4_backend.cache.kernels.unpack import PLANE_UNIT
from fp4_backend.common.kernels import softmax, vote
from fp4_backend.common.kernels.softmax import NO_SCORE_YET, WEIGHT_HEADROOM
from fp4_backend.dense.wide.tuned import operands
from fp4_backend.dense.wide.tuned.operands import WARPS

RUN_PAGES = gl.constexpr(64)  # whose anchors are scored together
_KEPT_CHUNKS = gl.constexpr(4)  # of the queries, whose addresses fit in registers
_LARGEST_LOG_WEIGHT = gl.constexpr(15.0)  # FP16 ends just below 2^16


class Shared(NamedTuple):
    """A task's shared memory, beside its pages."""

    queries: gl.shared_memory_descriptor  # [chunk, row, index]
    weights: gl.shared_memory_descriptor  # [1, token, row]
    on_anchors: gl.shared_memory_descriptor  # q . anchor, as flat [page of the run, row]
    references: gl.shared_memory_descriptor  # each row's reference score, for which there are no registers


class Sums(NamedTuple):
    output: gl.tensor  # [dim, row]
    totals: gl.tensor  # [warp, token % 8, row]; they are summed across threads only at the end


@gluon.jit
def start(shared: Shared, VALUE_SIZE: gl.constexpr, MMA: gl.constexpr) -> Sums:
    ROWS: gl.constexpr = shared.queries.shape[1]
    _store_rows(shared.references, gl.full((1, ROWS), NO_SCORE_YET, gl.float32, MMA))
    output = gl.zeros((VALUE_SIZE, ROWS), gl.float32, MMA)
    return Sums(output, _by_thread(gl.zeros((PAGE, ROWS), gl.float32, MMA))[0])


@gluon.jit
def finish(state: Sums, shared: Shared) -> tuple[gl.tensor, gl.tensor]:
    """The normalised output as flat [row, dim], and the log-sum-exp."""
    references = load_rows(shared.references, 0, shared, state.output.type.layout)
    totals = gl.convert_layout(gl.sum(gl.sum(state.totals, 1), 0), references.type.layout)
    inverses, log_sums = softmax.normalize(totals, references)
    output = operands.in_order_of_dims((state.output * (inverses * PLANE_UNIT)[None, :]).permute(1, 0))
    DIMS: gl.constexpr = state.output.shape[0] // 32  # of a lane
    STORED: gl.constexpr = operands.spread(
        output.numel, [64 * DIMS, 128 * DIMS, DIMS, 2 * DIMS, 4 * DIMS], [8 * DIMS, 16 * DIMS]
    )
    return gl.convert_layout(output, STORED, assert_trivial=True), log_sums


@gluon.jit
def score_anchors(shared: Shared, anchors: gl.tuple, step: gl.tensor, MMA: gl.constexpr) -> None:
    """Of a run's, as [page, dim] in quarter rows for each chunk."""
    keys: gl.tuple = ()
    for chunk in gl.static_range(len(anchors)):
        keys += (operands.as_key_operand(anchors[chunk], gl.DotOperandLayout(0, MMA, 2)),)
    _store_rows(shared.on_anchors, await_product(start_scores(keys, shared, step), keys))


@gluon.jit
def start_scores(keys: gl.tuple, shared: Shared, step: gl.tensor) -> gl.tensor:
    """A chunk is unpacked while the tensor cores work on the one before."""
    products = gl.zeros((PAGE, shared.queries.shape[1]), gl.float32, keys[0].type.layout.parent)
    # A zero that the compiler cannot foresee, or it keeps the address of every operand, and spills them.
    zero = step >> 30 if len(keys) > _KEPT_CHUNKS else 0
    for chunk in gl.static_range(len(keys)):
        products = _multiply(keys[chunk], shared.queries.index(zero + chunk).permute((1, 0)), products, chunk > 0)
    return products


@gluon.jit
def load_rows(table: gl.shared_memory_descriptor, line: gl.tensor, shared: Shared, MMA: gl.constexpr) -> gl.tensor:
    """A number for each row."""
    row = gl.arange(0, shared.queries.shape[1], gl.SliceLayout(0, MMA))
    place = row // 16 * 16 + row // 2 % 4 * 4 + row // 8 % 2 * 2 + row % 2
    return table.gather(line * row.shape[0] + place, 0)


@gluon.jit
def add_terms(products: gl.tensor, key_terms: gl.tensor, on_anchors: gl.tensor, offsets: gl.tensor | None) -> gl.tensor:
    """The products with whole keys, less each row's offset."""
    weights, factors = layout.low_bfloat16(key_terms)[:, None], (layout.high_bfloat16(key_terms) * PLANE_UNIT)[:, None]
    anchors_part = weights * on_anchors[None, :]
    if offsets is not None:
        anchors_part -= offsets[None, :]
    return products * factors + anchors_part


@gluon.jit
def raise_references(state: Sums, scores: gl.tensor, shared: Shared) -> tuple[Sums, gl.tensor]:
    """Also the scores less the new ones."""
    old = load_rows(shared.references, 0, shared, scores.type.layout)
    new = gl.maximum(old, gl.max(scores, 0) - WEIGHT_HEADROOM)[None, :]
    _store_rows(shared.references, new)
    decay = gl.exp2(old[None, :] - new)
    return Sums(state.output * decay, state.totals * _by_thread(decay.broadcast_to(scores.shape))[0]), scores - new


@gluon.jit
def all_fit(log_weights: gl.tensor) -> gl.tensor:
    """As integers, positive numbers keep their order, and compare three at a time."""
    by_thread = log_weights.to(gl.int32, bitcast=True).reshape(WARPS, 2, 8, log_weights.shape[1] // 8, 4, 2)
    largest = gl.max(gl.max(gl.max(by_thread, 5), 1), 2).to(gl.float32, bitcast=True)
    return ~vote.any_above(largest, _LARGEST_LOG_WEIGHT)


@gluon.jit
def share_weights(state: Sums, log_weights: gl.tensor, factor_inverses: gl.tensor, shared: Shared) -> Sums:
    """They have V's row factors in them. They go to shared memory, and into the totals."""
    weights = gl.exp2(log_weights)
    shared.weights.index(0).store(weights.to(gl.float16))
    first, second = _by_thread(weights * factor_inverses[:, None])
    return Sums(state.output, state.totals + first + second)


@gluon.jit
def start_values(output: gl.tensor, values: gl.tuple, shared: Shared) -> gl.tensor:
    if output.type.layout.version[0] == 3:
        fence_async_shared()
    gl.barrier()
    for tile in gl.static_range(PAGE_TILES):
        output = _multiply(values[tile], shared.weights.index(0).slice(tile * TILE, TILE), output, True)
    return output


@gluon.jit
def _multiply(left: gl.tensor, right: gl.shared_memory_descriptor, total: gl.tensor, ADDS: gl.constexpr) -> gl.tensor:
    MMA: gl.constexpr = left.type.layout.parent
    if MMA.version[0] == 3:
        return warpgroup_mma(left, right, total, use_acc=ADDS, is_async=True)
    else:
        return mma_v2(left, right.load(gl.DotOperandLayout(1, MMA, 2)), total)


@gluon.jit
def await_product(total: gl.tensor, lefts: gl.tuple) -> gl.tensor:
    """The operands' registers must stay as they are until then."""
    if lefts[0].type.layout.parent.version[0] == 3:
        return warpgroup_mma_wait(0, (total,) + lefts)[0]  # noqa: RUF005 - Triton cannot unpack
    else:
        return total


@gluon.jit
def _store_rows(table: gl.shared_memory_descriptor, lines: gl.tensor) -> None:
    """So that a lane's come four at a time."""
    table.store(lines.reshape(lines.numel // 16, 2, 4, 2).permute(0, 2, 1, 3).reshape(lines.numel))


@gluon.jit
def _by_thread(tile: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """[token, row] as each thread's first token and its second."""
    return gl.split(tile.reshape(WARPS, 2, 8, tile.shape[1]).permute(0, 2, 3, 1))
