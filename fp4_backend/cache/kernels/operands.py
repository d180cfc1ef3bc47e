"""From a tile's bytes to tensor-core operands, within the registers of one warp.

The cache is the wide operand of m16n8k16: K as [token, dim] and V as [dim, token]. A lane's codes
are contiguous in memory, which fixes an order of the dims; queries are put into the same order and
the output is put back. Every layout conversion here only renames registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4_backend.cache.kernels.layout import TILE
from fp4_backend.cache.kernels.unpack import reorder_dims

MMA = gl.constexpr(gl.NVMMADistributedLayout(version=[2, 0], warps_per_cta=[1, 1], instr_shape=[16, 8]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, MMA.value, 2))
RIGHT = gl.constexpr(gl.DotOperandLayout(1, MMA.value, 2))
BY_TOKEN = gl.constexpr(gl.SliceLayout(1, MMA.value))
BY_ROW = gl.constexpr(gl.SliceLayout(0, MMA.value))

# A word's eight codes, each masked into an FP16 worth code * 2^-14, times the scales of the word's
# two halves. The outputs are the four codes of the low half, then those of the high half.
_UNPACK = gl.constexpr("""{
.reg .b32 scales, seconds, signs, pair;
mov.b32 scales, {$9, $10};
shr.u32 seconds, $8, 3; shl.b32 signs, $8, 7; lop3.b32 seconds, signs, seconds, 0x80808080, 0xE4;
shl.b32 pair, $8, 8;      and.b32 pair, pair, 0x8E008E00; mul.rn.f16x2 pair, pair, scales; mov.b32 {$0, $4}, pair;
shl.b32 pair, seconds, 8; and.b32 pair, pair, 0x8E008E00; mul.rn.f16x2 pair, pair, scales; mov.b32 {$1, $5}, pair;
and.b32 pair, $8, 0x8E008E00;      mul.rn.f16x2 pair, pair, scales; mov.b32 {$2, $6}, pair;
and.b32 pair, seconds, 0x8E008E00; mul.rn.f16x2 pair, pair, scales; mov.b32 {$3, $7}, pair;
}""")
# A word's even E4M3 bytes and its odd ones as pairs of FP16, times 2^8.
WIDEN_SCALES = gl.constexpr("""{
.reg .b32 low, high, exponent; mov.b32 exponent, 0x40004000; shl.b32 low, $2, 7; shr.u32 high, $2, 1;
lop3.b32 $0, low, 0x3F803F80, exponent, 0xEA; lop3.b32 $1, high, 0x3F803F80, exponent, 0xEA;
}""")
# The minimum of a NaN and 240 * 2^8 is the number.
CAP_SCALES = gl.constexpr("{.reg .b32 most; mov.b32 most, 0x7B807B80; min.f16x2 $0, $1, most;}")


@gluon.constexpr_function
def quarter_rows(head_size: int) -> gl.BlockedLayout:
    """[row, dim], with a quarter of a row in each lane, as the codes of keys are."""
    return gl.BlockedLayout([1, head_size // 4], [8, 4], [1, 1], [1, 0])


@gluon.constexpr_function
def _stored(rows: int, head_size: int) -> gl.DistributedLinearLayout:
    """The accumulator's layout with runs of four dims first, so that they go out in one store."""
    indices = [[0, index] for index in (1, 2, 32, 64, 128) if index < head_size]
    registers = indices + [[row, 0] for row in (1, 8) if row < rows]
    return gl.DistributedLinearLayout(registers, [[2, 0], [4, 0], [0, 4], [0, 8], [0, 16]], [], [], [rows, head_size])


@gluon.jit
def key_operand(codes: gl.tensor, scale_words: gl.tensor) -> gl.tensor:
    """FP16 [token, dim in operand order], worth code * scale / 64."""
    HEAD_SIZE: gl.constexpr = codes.shape[0] * 8 // TILE
    first, second, third, fourth = _widen_scales(scale_words, MAKE_FINITE=False)
    scales = gl.join(gl.join(first, third), gl.join(second, fourth))  # [lane's group, token / 8]
    scales = gl.join(scales, scales).permute(1, 2, 0, 3).reshape(codes.shape)  # two words a group
    return in_operand_order(unpack_codes(codes, scales, scales).reshape(TILE, HEAD_SIZE))


@gluon.jit
def value_operand(codes: gl.tensor, scale_words: gl.tensor) -> gl.tensor:
    """FP16 [dim in output order, token], worth code * scale / 64. Finite even where nothing was written."""
    RUN: gl.constexpr = codes.shape[0] // 128
    even_first, even_second, odd_first, odd_second = _widen_scales(scale_words, MAKE_FINITE=True)
    even = _for_each_value_word(even_first, even_second, RUN)
    odd = _for_each_value_word(odd_first, odd_second, RUN)
    # [token / 8, eighth of the row, token / 2 % 4, word, token % 2, code]
    values = unpack_codes(codes, even, odd).reshape(4, 8, 4, RUN, 2, 4)
    return gl.convert_layout(values.permute(3, 5, 1, 0, 2, 4).reshape(32 * RUN, TILE), LEFT, assert_trivial=True)


@gluon.jit
def in_operand_order(rows: gl.tensor) -> gl.tensor:
    """[row, dim], held in quarter rows, as a left operand."""
    return gl.convert_layout(reorder_dims(rows), LEFT, assert_trivial=True)


@gluon.jit
def weight_operand(weights: gl.tensor) -> gl.tensor:
    """FP32 [token, row], as an MMA leaves it, to the FP16 right operand: one transpose each 8 tokens."""
    moved = gl.inline_asm_elementwise(
        "movmatrix.sync.aligned.m8n8.trans.b16 $0, $1;", "=r,r", [weights.to(gl.float16)], gl.float16, True, 2
    )
    moved = moved.reshape(TILE // 8, 8, weights.shape[1] // 8, 8).permute(0, 3, 2, 1).reshape(weights.shape)
    return gl.convert_layout(moved, RIGHT, assert_trivial=True)


@gluon.jit
def output_rows(accumulator: gl.tensor) -> gl.tensor:
    """[dim in output order, row] to [row, stored index], where eight lanes' runs of four dims lie side by side."""
    HEAD_SIZE: gl.constexpr = accumulator.shape[0]
    ROWS: gl.constexpr = accumulator.shape[1]
    rows = accumulator.reshape(HEAD_SIZE // 32, 4, 8, ROWS).permute(3, 0, 2, 1).reshape(ROWS, HEAD_SIZE)
    return gl.convert_layout(rows, _stored(ROWS, HEAD_SIZE), assert_trivial=True)


@gluon.jit
def dim_at(index: gl.tensor, HEAD_SIZE: gl.constexpr) -> gl.tensor:
    """The dim that `output_rows` leaves at each index. Runs of four stay together."""
    dim = index // 4 % 8 * (HEAD_SIZE // 8) + index // 32 * 4 + index % 4
    RUNS: gl.constexpr = [1, 4] if len(index.shape) == 2 else [1, 1, 4]
    return gl.max_contiguous(gl.multiple_of(dim, RUNS), RUNS)


@gluon.jit
def by_token(stored: gl.tensor) -> gl.tensor:
    """A tile's key terms or value factors, from stored order to the order of tokens."""
    return gl.convert_layout(stored.reshape(8, 4).permute(1, 0).reshape(TILE), BY_TOKEN, assert_trivial=True)


@gluon.jit
def value_factors(words: gl.tensor) -> gl.tensor:
    """A tile's words of value factors, as the bits of one for each token."""
    half = gl.arange(0, 2, gl.SliceLayout(0, words.type.layout.parent))
    return by_token((words[:, None] >> half[None, :] * 16 & 0xFFFF).reshape(TILE))


@gluon.jit
def any_above(values: gl.tensor, POSITIVE_BITS: gl.constexpr) -> gl.tensor:
    """Whether any of the warp's FP32 values exceeds a bound. As integers, one instruction spans the lanes."""
    return gl.max(values.to(gl.int32, bitcast=True).reshape(values.numel), 0) > POSITIVE_BITS


@gluon.jit
def _for_each_value_word(first: gl.tensor, second: gl.tensor, RUN: gl.constexpr) -> gl.tensor:
    scales = gl.join(first, second).reshape(first.shape[0] // 2, 4).permute(1, 0)  # [token / 8, lane's group]
    scales = gl.join(scales, scales)
    if RUN >= 4:
        scales = gl.join(scales, scales)
    return scales.reshape(128 * RUN)


@gluon.jit
def _widen_scales(words: gl.tensor, MAKE_FINITE: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor, gl.tensor]:
    """The four E4M3 bytes of each word as FP16, times 2^8."""
    low, high = gl.inline_asm_elementwise(WIDEN_SCALES, "=r,=r,r", [words], (gl.int32,) * 2, True, 1)
    first, third = halves(low, MAKE_FINITE)
    second, fourth = halves(high, MAKE_FINITE)
    return first, second, third, fourth


@gluon.jit
def halves(pairs: gl.tensor, MAKE_FINITE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    if MAKE_FINITE:
        pairs = gl.inline_asm_elementwise(CAP_SCALES, "=r,r", [pairs], gl.int32, True, 1)
    return gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.float16,) * 2, True, 1)


@gluon.jit
def unpack_codes(words: gl.tensor, low_scales: gl.tensor, high_scales: gl.tensor) -> gl.tensor:
    """[word] to [word, half of the word, byte, code of the byte]."""
    low_scales = gl.convert_layout(low_scales, words.type.layout, assert_trivial=True)
    high_scales = gl.convert_layout(high_scales, words.type.layout, assert_trivial=True)
    code = gl.inline_asm_elementwise(
        _UNPACK, "=h," * 8 + "r,h,h", [words, low_scales, high_scales], (gl.float16,) * 8, True, 1
    )
    firsts = gl.join(gl.join(code[0], code[4]), gl.join(code[2], code[6]))
    seconds = gl.join(gl.join(code[1], code[5]), gl.join(code[3], code[7]))
    return gl.join(firsts, seconds)
