"""From pages in shared memory to the left operands of `wgmma`, in registers.

The same half words are unpacked twice: as keys, with a warp for each strip of tokens, and transposed
as values, with a warp for each range of dims. bits.py explains the notation.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4_backend.cache.kernels.layout import low_bfloat16
from fp4_backend.cache.kernels.operands import CAP_SCALES, WIDEN_SCALES
from fp4_backend.mla import formats
from fp4_backend.mla.hopper.bits import Holder, held, rearrange, repeat

LATENT_SIZE = gl.constexpr(formats.LATENT_SIZE)  # the only one that these layouts fit
_STRIP = gl.constexpr(formats.STRIP_TOKENS)

# Two half words' codes, each masked into an FP16 worth code * 2^-14.
_SPREAD_CODES = gl.constexpr("""{
.reg .b32 seconds, signs;
shr.u32 seconds, $4, 3; shl.b32 signs, $4, 7; lop3.b32 seconds, signs, seconds, 0x80808080, 0xE4;
shl.b32 $0, $4, 8; and.b32 $0, $0, 0x8E008E00; shl.b32 $1, seconds, 8; and.b32 $1, $1, 0x8E008E00;
and.b32 $2, $4, 0x8E008E00; and.b32 $3, seconds, 0x8E008E00;
}""")
# Under the high byte 0x64, a byte is the FP16 number 1024 + byte. 0x6480 is 1024 + 128.
_WIDEN_BYTES = gl.constexpr("""{
.reg .b32 even, odd, zero; mov.b32 zero, 0x64806480;
prmt.b32 even, $2, 0x64, 0x4240; sub.f16x2 even, even, zero; mul.rn.f16x2 $0, even, $3;
prmt.b32 odd, $2, 0x64, 0x4341; sub.f16x2 odd, odd, zero; mul.rn.f16x2 $1, odd, $3;
}""")
_VALUE_DIMS = gl.constexpr("c1 c0 r1 o1 o0 r0 g2 g1 g0")
_VALUES = gl.constexpr(f"{_VALUE_DIMS.value}, t3 t2 t1 t0")
_KEYS = gl.constexpr("p s1 s0 t3 t2 t1 t0, r1 c1 c0 r0 g2 g1 g0")
_KEY_CODES = gl.constexpr("p, s1 s0, r1 r0 t3 t2 t1 t0 g2 g1 g0")
_KEY_SCALES = gl.constexpr("p, s1 s0, t2 t1 t0 g2 g1 g0")
_VALUE_CODES = gl.constexpr(", , o1 o0 r1 r0 t3 t2 t1 t0 g2 g1 g0")
_VALUE_SCALES = gl.constexpr(", , o1 o0 t2 t1 t0 g2 g1 g0")


class Stage(NamedTuple):
    """A step's pages in shared memory. Each section is int16 [page, block, half word]."""

    codes: gl.shared_memory_descriptor
    rope: gl.shared_memory_descriptor
    scales: gl.shared_memory_descriptor
    anchors: gl.shared_memory_descriptor | None
    terms: gl.shared_memory_descriptor


@gluon.constexpr_function
def accumulator_layout(rows: int, warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, rows, 16])


@gluon.constexpr_function
def paged(axes: str, warps: int) -> str:
    return axes if warps == 8 else axes.replace("p", "")


@gluon.constexpr_function
def chunk_dims(warps: int) -> int:
    """Of the keys that are unpacked at once. Two warp groups have two chunks in registers."""
    return 64 if warps == 8 else 128


@gluon.constexpr_function
def _chunked(axes: str, warps: int) -> str:
    return axes.replace("r1" if warps == 8 else "p", "")


@gluon.constexpr_function
def _of_keys(warps: int) -> Holder:
    return Holder("g0 t3 c0 c1 r0 r1", "g1 g2 t0 t1 t2", paged("s0 s1 p", warps))


@gluon.constexpr_function
def _of_values(warps: int, registers: str = "t0 r0 t3 c0 c1") -> Holder:
    if warps == 8:
        return Holder(registers, "t1 t2 g0 g1 g2", "o0 o1 r1")
    return Holder(f"{registers} r1", "t1 t2 g0 g1 g2", "o0 o1")


@gluon.jit
def terms(stage: Stage, BY_TOKEN: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Each token's FP16 RoPE step, and its FP32 factor."""
    WARPS: gl.constexpr = gl.num_warps()
    STORED: gl.constexpr = paged("p, , s1 s0 t3 t2 t1 t0 c0", WARPS)
    halves = stage.terms.slice(0, 128, 2).load(held(STORED, _of_keys(WARPS)))
    steps, factors = gl.split(halves.reshape(halves.numel // 2, 2))
    steps = gl.convert_layout(steps, BY_TOKEN, assert_trivial=True).to(gl.float16, bitcast=True)
    return steps, low_bfloat16(gl.convert_layout(factors, BY_TOKEN, assert_trivial=True))


@gluon.jit
def key_anchors(stage: Stage, CHUNK: gl.constexpr, LEFT: gl.constexpr) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    STORED: gl.constexpr = _chunked("p, , r1 r0 g2 g1 c1 c0 g0", WARPS)
    FIRST: gl.constexpr = CHUNK * chunk_dims(WARPS)
    if stage.anchors is None:
        anchors = gl.zeros((WARPS * _STRIP, chunk_dims(WARPS)), gl.float16, LEFT)
    else:
        stored = stage.anchors.slice(FIRST // 256, 1, 1).slice(FIRST % 256, chunk_dims(WARPS), 2)
        anchors = stored.load(held(STORED, _of_keys(WARPS))).to(gl.float16, bitcast=True)
        anchors = repeat(anchors, STORED, _chunked(_KEYS, WARPS), _of_keys(WARPS), LEFT)
    return anchors


@gluon.jit
def key_codes(stage: Stage, CHUNK: gl.constexpr) -> gl.tensor:
    WARPS: gl.constexpr = gl.num_warps()
    SIZE: gl.constexpr = 4 * chunk_dims(WARPS)
    return stage.codes.slice(CHUNK * SIZE, SIZE, 2).load(held(_chunked(_KEY_CODES, WARPS), _of_keys(WARPS)))


@gluon.jit
def key_scales(stage: Stage, CHUNK: gl.constexpr) -> gl.tensor:
    """Of the eight groups that the chunk lies in."""
    WARPS: gl.constexpr = gl.num_warps()
    scales = stage.scales.slice(CHUNK * chunk_dims(WARPS) // 128 * 64, 64, 2)
    return scales.load(held(_chunked(_KEY_SCALES, WARPS), _of_keys(WARPS)))


@gluon.jit
def add_keys(addend: gl.tensor, codes: gl.tensor, scales: gl.tensor, ALL_WRITTEN: gl.constexpr) -> gl.tensor:
    """[token, a chunk's dims in operand order]"""
    WARPS: gl.constexpr = gl.num_warps()
    KEYS: gl.constexpr = _chunked(_KEYS, WARPS)
    scales = _widen_scales(scales, ALL_WRITTEN)
    return _scale_and_add(
        rearrange(_spread_codes(codes), _chunked(_KEY_CODES + " c1 c0", WARPS), KEYS, addend.type.layout),
        repeat(scales, _chunked(_KEY_SCALES + " t3", WARPS), KEYS, _of_keys(WARPS), addend.type.layout),
        addend,
    )


@gluon.jit
def rope_keys(stage: Stage, steps: gl.tensor, LEFT: gl.constexpr) -> gl.tensor:
    """[token, even dims then odd ones]. A dim is r1 r0 g2 g1 g0 c0 here."""
    WARPS: gl.constexpr = gl.num_warps()
    PAIRS: gl.constexpr = paged("p, s1 s0 r1, r0 t3 t2 t1 t0 g2 g1 g0", WARPS)
    BY_TOKEN: gl.constexpr = paged("p s1 s0 t3 t2 t1 t0, r1 r0 g2 g1 g0", WARPS)
    pairs = rearrange(stage.rope.load(held(PAIRS, _of_keys(WARPS))), PAIRS, BY_TOKEN, LEFT)
    steps = gl.convert_layout(steps, gl.SliceLayout(1, LEFT), assert_trivial=True)[:, None]
    even, odd = gl.inline_asm_elementwise(_WIDEN_BYTES, "=r,=r,r,r", [pairs, steps], (gl.float16,) * 2, True, 2)
    KEYS: gl.constexpr = paged("p s1 s0 t3 t2 t1 t0, c0 r1 r0 g2 g1 g0", WARPS)
    return rearrange(gl.join(even, odd), BY_TOKEN + " c0", KEYS, LEFT)


@gluon.jit
def value_anchors(stage: Stage, PAGE: gl.constexpr, LEFT: gl.constexpr) -> gl.tensor:
    STORED: gl.constexpr = ", o1, o0 r1 r0 g2 g1 c1 c0 g0"
    if stage.anchors is None:
        anchors = gl.zeros((LATENT_SIZE, _STRIP), gl.float16, LEFT)
    else:
        anchors = stage.anchors.slice(PAGE, 1, 0).load(held(STORED, _of_values(gl.num_warps())))
        anchors = repeat(anchors.to(gl.float16, bitcast=True), STORED, _VALUES, _of_values(gl.num_warps()), LEFT)
    return anchors


@gluon.jit
def value_strip(stage: Stage, STRIP: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The codes and scales of a step's strip."""
    codes = stage.codes.slice(STRIP // 4, 1, 0).slice(STRIP % 4, 1, 1)
    scales = stage.scales.slice(STRIP // 4, 1, 0).slice(STRIP % 4, 1, 1)
    HOLDER: gl.constexpr = _of_values(gl.num_warps())
    return codes.load(held(_VALUE_CODES, HOLDER)), scales.load(held(_VALUE_SCALES, HOLDER))


@gluon.jit
def add_values(addend: gl.tensor, codes: gl.tensor, scales: gl.tensor, ALL_WRITTEN: gl.constexpr) -> gl.tensor:
    """[dim in output order, 16 tokens]"""
    scales = _widen_scales(scales, ALL_WRITTEN)
    return _scale_and_add(
        rearrange(_spread_codes(codes), _VALUE_CODES + " c1 c0", _VALUES, addend.type.layout),
        repeat(scales, _VALUE_SCALES + " t3", _VALUES, _of_values(gl.num_warps()), addend.type.layout),
        addend,
    )


@gluon.constexpr_function
def _row_bits(rows: int) -> str:
    return " ".join(f"n{bit}" for bit in reversed(range(rows.bit_length() - 1)))


@gluon.constexpr_function
def _of_output(warps: int) -> Holder:
    values = _of_values(warps, "c0 c1 r0")
    return Holder(f"{values.registers} n0 n3 n4 n5", "n1 n2 g0 g1 g2", values.warps)


@gluon.jit
def output_rows(accumulator: gl.tensor) -> gl.tensor:
    """[dim in output order, row] to [row, dim], where a lane holds neighbouring dims."""
    ROW: gl.constexpr = _row_bits(accumulator.shape[1])
    OUTPUT: gl.constexpr = ROW + ", o1 o0 g2 g1 g0 r1 r0 c1 c0"
    return rearrange(accumulator, _VALUE_DIMS + ", " + ROW, OUTPUT, held(OUTPUT, _of_output(gl.num_warps())))


@gluon.jit
def _spread_codes(half_words: gl.tensor) -> gl.tensor:
    code = gl.inline_asm_elementwise(_SPREAD_CODES, "=r,=r,=r,=r,r", [half_words], (gl.float16,) * 4, True, 2)
    return gl.join(gl.join(code[0], code[2]), gl.join(code[1], code[3]))


@gluon.jit
def _widen_scales(half_words: gl.tensor, ALL_WRITTEN: gl.constexpr) -> gl.tensor:
    low, high = gl.inline_asm_elementwise(WIDEN_SCALES, "=r,=r,r", [half_words], (gl.float16,) * 2, True, 2)
    if not ALL_WRITTEN:
        low = gl.inline_asm_elementwise(CAP_SCALES, "=r,r", [low], gl.float16, True, 2)
        high = gl.inline_asm_elementwise(CAP_SCALES, "=r,r", [high], gl.float16, True, 2)
    return gl.join(low, high)


@gluon.jit
def _scale_and_add(codes: gl.tensor, scales: gl.tensor, anchors: gl.tensor) -> gl.tensor:
    FMA: gl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;"
    return gl.inline_asm_elementwise(FMA, "=r,r,r,r", [codes, scales, anchors], gl.float16, True, 2)
