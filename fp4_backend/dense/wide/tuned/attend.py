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
from fp4_backend.cache.kernels.unpack import PLANE_UNIT, reorder_dims
from fp4_backend.common.kernels import softmax, vote
from fp4_backend.common.kernels.softmax import NO_SCORE_YET, WEIGHT_HEADROOM
from fp4_backend.dense.wide.tuned import operands
from fp4_backend.dense.wide.tuned.operands import CHUNK_DIMS, WARPS, Planes

RUN_PAGES = gl.constexpr(64)  # whose anchors are scored together
_LARGEST_WEIGHT = gl.constexpr(2.0**15)


class Shared(NamedTuple):
    """A task's shared memory, beside its pages."""

    queries: gl.shared_memory_descriptor  # [chunk, row, index]
    weights: gl.shared_memory_descriptor  # [1, token, row]
    on_anchors: gl.shared_memory_descriptor  # q . anchor, as flat [page of the run, row]
    references: gl.shared_memory_descriptor  # each row's reference score, for which there are no registers


class Sums(NamedTuple):
    output: gl.tensor  # [dim, row]
    totals: gl.tensor  # [warp, token % 8, row]; they are summed across threads only at the end


class Residuals(NamedTuple):
    """What is added to a page's own codes."""

    of_keys: Planes | None  # in the page
    of_values: Planes | None
    ring: Planes | None
    held: gl.tensor | None  # a bit for each token that the ring holds


@gluon.constexpr_function
def accumulator_layout(rows: int, wgmma: bool) -> gl.NVMMADistributedLayout:
    """Both kinds of product keep the same numbers in the same lanes."""
    version, shape = ([3, 0], [16, rows, 16]) if wgmma else ([2, 0], [16, 8])
    return gl.NVMMADistributedLayout(version, [WARPS.value, 1], shape)


@gluon.jit
def start(shared: Shared, MMA: gl.constexpr) -> Sums:
    ROWS: gl.constexpr = shared.queries.shape[1]
    _store_rows(shared.references, gl.full((1, ROWS), NO_SCORE_YET, gl.float32, MMA))
    output = gl.zeros((shared.queries.shape[0] * CHUNK_DIMS, ROWS), gl.float32, MMA)
    return Sums(output, _by_thread(gl.zeros((PAGE, ROWS), gl.float32, MMA))[0])


@gluon.jit
def finish(state: Sums, shared: Shared) -> tuple[gl.tensor, gl.tensor]:
    """The normalised output as flat [row, dim], and the log-sum-exp."""
    references = load_rows(shared.references, 0, shared, state.output.type.layout)
    totals = gl.convert_layout(gl.sum(gl.sum(state.totals, 1), 0), references.type.layout)
    inverses, log_sums = softmax.normalize(totals, references)
    return operands.output_rows(state.output * (inverses * PLANE_UNIT)[None, :]), log_sums


@gluon.jit
def score_anchors(shared: Shared, anchors: gl.tuple, MMA: gl.constexpr) -> None:
    """Of a run's, as [page, dim] in quarter rows for each chunk."""
    products = gl.zeros((RUN_PAGES, shared.queries.shape[1]), gl.float32, MMA)
    for chunk in gl.static_range(len(anchors)):
        left = gl.convert_layout(reorder_dims(anchors[chunk]), gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
        products = _finish(_multiply(left, shared.queries.index(chunk).permute((1, 0)), products, True), (left,))
    _store_rows(shared.on_anchors, products)


@gluon.jit
def key_products(page: Planes, residuals: Residuals, shared: Shared, MMA: gl.constexpr) -> gl.tensor:
    """A chunk is unpacked while the tensor cores work on the one before."""
    HEAD_SIZE: gl.constexpr = shared.queries.shape[0] * CHUNK_DIMS
    LEFT: gl.constexpr = gl.DotOperandLayout(0, MMA, 2)
    keys, lefts = operands.read_keys(page, None, HEAD_SIZE), ()
    if residuals.of_keys is not None:
        extra = operands.read_keys(residuals.of_keys, None, HEAD_SIZE)
    products = gl.zeros((PAGE, shared.queries.shape[1]), gl.float32, MMA)
    for chunk in gl.static_range(len(keys)):
        left = operands.key_operand(keys[chunk], LEFT)
        if residuals.of_keys is not None:
            left += operands.key_operand(extra[chunk], LEFT)
        elif residuals.ring is not None:  # noqa: SIM102 - this test is made at compile time
            if residuals.held != 0:
                left += operands.key_operand(operands.read_keys(residuals.ring, residuals.held, HEAD_SIZE)[chunk], LEFT)
        queries = shared.queries.index(chunk).permute((1, 0))
        products, lefts = _multiply(left, queries, products, chunk > 0), lefts + (left,)  # noqa: RUF005
        if residuals.ring is not None or chunk + 1 == len(keys):  # no product may be in flight across a branch
            products, lefts = _finish(products, lefts), ()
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
def share_weights(weights: gl.tensor, shared: Shared) -> gl.tensor:
    """Leave them in shared memory, behind a barrier. Returns whether they all fit."""
    ROWS: gl.constexpr = weights.shape[1]
    narrowed = weights.to(gl.float16)
    shared.weights.index(0).store(narrowed)
    if weights.type.layout.version[0] == 3:
        fence_async_shared()
    by_thread = narrowed.reshape(WARPS, 2, 8, ROWS // 8, 4, 2)
    largest = gl.reduce(gl.reduce(gl.reduce(by_thread, 1, _larger), 2, _larger), 3, _larger)
    too_heavy = vote.any_above(largest.to(gl.float32), _LARGEST_WEIGHT)
    gl.barrier()
    return ~too_heavy


@gluon.jit
def read_values(page: Planes, HEAD_SIZE: gl.constexpr) -> gl.tuple:
    return operands.read_values(page, 0, HEAD_SIZE), operands.read_values(page, 1, HEAD_SIZE)


@gluon.jit
def add_values(
    state: Sums,
    weights: gl.tensor,
    factor_inverses: gl.tensor,
    values: gl.tuple,
    residuals: Residuals,
    shared: Shared,
) -> Sums:
    """The weights have V's row factors in them, and have been shared."""
    HEAD_SIZE: gl.constexpr = state.output.shape[0]
    LEFT: gl.constexpr = gl.DotOperandLayout(0, state.output.type.layout, 2)
    AT_EDGE: gl.constexpr = residuals.ring is not None
    first, second = _by_thread(weights * factor_inverses[:, None])
    output, totals, lefts = state.output, state.totals + first + second, ()
    for tile in gl.static_range(PAGE_TILES):
        left = operands.value_operand(values[tile], None, tile, HEAD_SIZE, LEFT, AT_EDGE)
        if residuals.of_values is not None:
            extra = operands.read_values(residuals.of_values, tile, HEAD_SIZE)
            left += operands.value_operand(extra, None, tile, HEAD_SIZE, LEFT, AT_EDGE)
        elif AT_EDGE:  # noqa: SIM102 - this test is made at compile time
            if residuals.held != 0:
                recent = operands.read_values(residuals.ring, tile, HEAD_SIZE)
                left += operands.value_operand(recent, residuals.held, tile, HEAD_SIZE, LEFT, AT_EDGE)
        right = shared.weights.index(0).slice(tile * TILE, TILE)
        output, lefts = _multiply(left, right, output, True), lefts + (left,)  # noqa: RUF005
        if AT_EDGE or tile + 1 == PAGE_TILES:
            output, lefts = _finish(output, lefts), ()
    return Sums(output, totals)


@gluon.jit
def _multiply(left: gl.tensor, right: gl.shared_memory_descriptor, total: gl.tensor, ADDS: gl.constexpr) -> gl.tensor:
    MMA: gl.constexpr = left.type.layout.parent
    if MMA.version[0] == 3:
        return warpgroup_mma(left, right, total, use_acc=ADDS, is_async=True)
    else:
        return mma_v2(left, right.load(gl.DotOperandLayout(1, MMA, 2)), total)


@gluon.jit
def _finish(total: gl.tensor, lefts: gl.tuple) -> gl.tensor:
    """The operands' registers must stay as they are until then."""
    if lefts[0].type.layout.parent.version[0] == 3:
        return warpgroup_mma_wait(0, (total,) + lefts)[0]  # noqa: RUF005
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


@gluon.jit
def _larger(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    return gl.maximum(left, right)
