"""Online softmax on a warp group's [row, key] accumulator. Scores times `unit` are exponents of 2.

A row's reference score need not be its largest: any will do while the weights stay in range. So a
tile is first weighed against the reference as it stands, with no search for a maximum. A tile's keys end at its last
column, and a lane holds two columns in every eight.

That saves a third of the softmax's instructions, and the kernel is limited by power.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4_backend.common.kernels.softmax import MINUS_INFINITY, NO_SCORE_YET
from fp4_backend.dense.prefill.tasks import KeyTile, Task, name_rows

_LANES_A_ROW = gl.constexpr(4)
_HUGE_EXPONENT = gl.constexpr(2.0**20)
_EXPONENT_BITS = gl.constexpr(0x7F800000)


class SoftmaxState(NamedTuple):
    reference: gl.tensor  # [row]
    totals: gl.tensor  # [row, lane]: lanes are summed once, at the end


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def start_softmax(scores: gl.tensor) -> SoftmaxState:
    reference = gl.full([scores.shape[0]], NO_SCORE_YET, gl.float32, gl.SliceLayout(1, scores.type.layout))
    return SoftmaxState(reference, gl.zeros_like(lane_sums(scores)))


@gluon.jit
def cap_scores(scores: gl.tensor, scale: gl.tensor, soft_cap: gl.tensor) -> gl.tensor:
    """Their unit is then the cap."""
    scores *= scale / soft_cap
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [scores], gl.float32, True, 1)


@gluon.jit
def mask_scores(
    scores: gl.tensor, task: Task, tile: KeyTile, first_row: gl.tensor, window: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    own, first = _own_positions(scores, task, first_row, GROUP), tile.stop - scores.shape[1]
    return keep_columns(scores, gl.maximum(own - window + 1, tile.start) - first, own + 1 - first)


@gluon.jit
def keep_columns(scores: gl.tensor, start: gl.tensor, stop: gl.tensor) -> gl.tensor:
    """Each row's own range. One word says which columns a lane sees, and each column's bit is a constant."""
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    visible = _bits_below(stop - (column & 6)) & ~_bits_below(start - (column & 6))
    return gl.where(visible & 1 << (column >> 3 << 1 | column & 1) != 0, scores, MINUS_INFINITY)


@gluon.jit
def subtract_ages(
    scores: gl.tensor, slopes: gl.tensor, task: Task, tile: KeyTile, first_row: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """ALiBi, by each row's slope. A column's distance from its lane's first is a constant, and takes no register."""
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
    ahead = tile.stop - scores.shape[1] + (column & 6) - _own_positions(scores, task, first_row, GROUP)
    return scores + slopes[:, None] * ahead + slopes[:, None] * (column & ~6)


@gluon.jit
def _own_positions(scores: gl.tensor, task: Task, first_row: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    row = first_row + gl.arange(0, scores.shape[0], gl.SliceLayout(1, scores.type.layout))[:, None]
    return task.prefix_len + name_rows(task, row, GROUP)[0]


@gluon.jit
def _bits_below(columns: gl.tensor) -> gl.tensor:
    """A bit for each of a lane's columns among so many, counted from its first."""
    columns = gl.minimum(gl.maximum(columns, 0), 32 * _LANES_A_ROW)
    count = (columns >> 3 << 1) + gl.minimum(columns & 7, 2)
    return ((1 << count.to(gl.int64)) - 1).to(gl.int32)


@gluon.jit
def weigh(scores: gl.tensor, reference: gl.tensor, unit: gl.tensor) -> gl.tensor:
    # A fused scale-and-subtract leaves the rounding error of the product, which overflows once scores are huge.
    # There a power of two stands in for the unit: it is exact, and the largest score has all the weight anyway.
    exact_unit = (unit.to(gl.int32, bitcast=True) & _EXPONENT_BITS).to(gl.float32, bitcast=True)
    units = gl.where(gl.abs(reference * unit) < _HUGE_EXPONENT, unit, exact_unit)
    return gl.exp2(scores * units[:, None] - (reference * units)[:, None])


@gluon.jit
def weigh_against_maximum(
    state: SoftmaxState, scores: gl.tensor, unit: gl.tensor
) -> tuple[SoftmaxState, gl.tensor, gl.tensor]:
    """Also returns the weights, and what earlier ones decay by."""
    in_short_chains = gl.max(scores.reshape(scores.shape[0], scores.shape[1] // 16, 16), 1)
    row_max = gl.convert_layout(gl.max(in_short_chains, 1), state.reference.type.layout, assert_trivial=True)
    row_max = gl.maximum(row_max, state.reference)
    decay, weights = gl.exp2((state.reference - row_max) * unit), weigh(scores, row_max, unit)
    return (
        SoftmaxState(row_max, state.totals * by_row(decay, state.totals)[:, None] + lane_sums(weights)),
        weights,
        decay,
    )


@gluon.jit
def by_row(vector: gl.tensor, matrix: gl.tensor) -> gl.tensor:
    return gl.convert_layout(vector, gl.SliceLayout(1, matrix.type.layout), assert_trivial=True)


@gluon.jit
def lane_sums(weights: gl.tensor) -> gl.tensor:
    ROWS: gl.constexpr = weights.shape[0]
    by_lane = weights.reshape(ROWS, weights.shape[1] // 8, _LANES_A_ROW, 2)
    LAYOUT: gl.constexpr = gl.DistributedLinearLayout(
        [[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [ROWS, _LANES_A_ROW]
    )
    return gl.convert_layout(gl.sum(gl.sum(by_lane, 1), 2), LAYOUT, assert_trivial=True)


@gluon.jit
def pack_weights(weights: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Two a word. As 16-bit numbers, the compiler would take them apart in each iteration of a loop."""
    low, high = gl.split(weights.reshape(weights.shape[0], weights.shape[1] // 2, 2))
    PACK: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(PACK, "=r,r,r", [low, high], gl.int32, False, 1)


@gluon.jit
def as_operand(words: gl.tensor, dtype: gl.constexpr, HEAD_SIZE: gl.constexpr) -> gl.tensor:
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).reshape(words.shape[0], 2 * words.shape[1])
    LAYOUT: gl.constexpr = gl.DotOperandLayout(0, accumulator_layout(HEAD_SIZE), 2)
    return gl.convert_layout(halves.to(dtype, bitcast=True), LAYOUT, assert_trivial=True)
