"""Online softmax on a warp group's [row, key] accumulator."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4_backend.kernels.triton.prefill_tasks import KeyTile, Task, name_rows
from fp4_backend.kernels.triton.softmax import MINUS_INFINITY, NO_SCORE_YET

_LANES_A_ROW = gl.constexpr(4)
_HEADROOM = gl.constexpr(6.0)  # weights may reach 2 to this power before the running maximum moves
_HUGE_EXPONENT = gl.constexpr(2.0**20)
_EXPONENT_BITS = gl.constexpr(0x7F800000)


class Running(NamedTuple):
    top: gl.tensor  # [row], before scaling
    totals: gl.tensor  # [row, lane]: lanes are summed once, at the end


@gluon.constexpr_function
def accumulator_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def start_softmax(ROWS: gl.constexpr, TOKENS: gl.constexpr) -> Running:
    LAYOUT: gl.constexpr = accumulator_layout(TOKENS)
    top = gl.full([ROWS], NO_SCORE_YET, gl.float32, gl.SliceLayout(1, LAYOUT))
    return Running(top, gl.zeros_like(_lane_sums(gl.zeros([ROWS, TOKENS], gl.float32, LAYOUT))))


@gluon.jit
def cap_scores(scores: gl.tensor, scale: gl.tensor, soft_cap: gl.tensor) -> gl.tensor:
    """In units of the cap."""
    return gl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=r,r", [scores * (scale / soft_cap)], gl.float32, True, 1)


@gluon.jit
def mask_scores(
    scores: gl.tensor, task: Task, tile: KeyTile, first_row: gl.tensor, window: gl.tensor, GROUP: gl.constexpr
) -> gl.tensor:
    """A tile's keys end at its last column."""
    LAYOUT: gl.constexpr = scores.type.layout
    row = first_row + gl.arange(0, scores.shape[0], gl.SliceLayout(1, LAYOUT))[:, None]
    column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    own = task.prefix_len + name_rows(task, row, GROUP)[0]
    # A lane holds two columns in every eight. One word says which it sees, and each column's bit is a constant.
    origin = tile.stop - scores.shape[1] + (column & 6)
    seen = _bits_below(own + 1 - origin) & ~_bits_below(gl.maximum(own - window + 1, tile.start) - origin)
    return gl.where(seen & 1 << (column >> 3 << 1 | column & 1) != 0, scores, MINUS_INFINITY)


@gluon.jit
def _bits_below(columns: gl.tensor) -> gl.tensor:
    """A bit for each of a lane's columns among so many, counted from its first."""
    columns = gl.minimum(gl.maximum(columns, 0), 128)
    count = (columns >> 3 << 1) + gl.minimum(columns & 7, 2)
    return ((1 << count.to(gl.int64)) - 1).to(gl.int32)


@gluon.jit
def add_scores(running: Running, scores: gl.tensor, unit: gl.tensor, LAZY: gl.constexpr) -> tuple[Running, gl.tensor, gl.tensor]:
    """Also returns the weights, and what earlier ones decay by. Scores times `unit` are exponents of 2."""
    top = gl.max(scores, 1)
    top = gl.where((top - running.top) * unit > _HEADROOM * LAZY, top, running.top)
    decay = gl.exp2((running.top - top) * unit)
    # A fused scale-and-subtract leaves the rounding error of the product, which overflows once scores are huge.
    # There a power of two stands in for the unit: it is exact, and the largest score has all the weight anyway.
    exact_unit = (unit.to(gl.int32, bitcast=True) & _EXPONENT_BITS).to(gl.float32, bitcast=True)
    units = gl.where(gl.abs(top * unit) < _HUGE_EXPONENT, unit, exact_unit)
    weights = gl.exp2(scores * units[:, None] - (top * units)[:, None])
    lane_decay = gl.convert_layout(decay, gl.SliceLayout(1, running.totals.type.layout), assert_trivial=True)
    return Running(top, running.totals * lane_decay[:, None] + _lane_sums(weights)), weights, decay


@gluon.jit
def decay_rows(output: gl.tensor, decay: gl.tensor) -> gl.tensor:
    """A warp skips the products where all its rows decay by 1. Gluon itself branches only by whole warp groups."""
    IN_LANE: gl.constexpr = output.shape[1] // 2
    return gl.inline_asm_elementwise(
        _decay_code(IN_LANE), _decay_operands(IN_LANE), [output, decay[:, None]], gl.float32, True, IN_LANE
    )


@gluon.constexpr_function
def _decay_code(count: int) -> str:
    upper, lower = f"${2 * count}", f"${2 * count + 2}"  # the decays of a lane's two rows
    products = "".join(f"mul.f32 ${at}, ${at}, ${2 * count + at};" for at in range(count))
    return (
        f"{{.reg .pred kept; setp.eq.f32 kept, {upper}, 1.0; setp.eq.and.f32 kept, {lower}, 1.0, kept;"
        f"vote.sync.all.pred kept, kept, -1; @kept bra.uni done; {products} done: }}"
    )


@gluon.constexpr_function
def _decay_operands(count: int) -> str:
    return ",".join(["=f"] * count + [str(at) for at in range(count)] + ["f"] * count)


@gluon.jit
def _lane_sums(weights: gl.tensor) -> gl.tensor:
    ROWS: gl.constexpr = weights.shape[0]
    by_lane = weights.reshape(ROWS, weights.shape[1] // 8, _LANES_A_ROW, 2)
    LAYOUT: gl.constexpr = gl.DistributedLinearLayout(
        [[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [ROWS, _LANES_A_ROW]
    )
    return gl.convert_layout(gl.sum(gl.sum(by_lane, 1), 2), LAYOUT, assert_trivial=True)
