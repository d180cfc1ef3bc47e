"""One warp group's way through a task's distant tiles, on the 8-bit tensor cores.

An FP8 product keeps only about 14 bits of its sum. So each tile's starts from zero, and is then added to the FP32
output. That also lets each row weigh a tile against its own largest score there, however far below the row's it is.

A tile's steps follow each other, and the two warp groups fill each other's waits. Ping-pong barriers were slower, and
so was overlapping one tile's weights with another's product, for which a third accumulator takes the last registers.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from fp4_backend.dense.prefill.distant import formats
from fp4_backend.dense.prefill.distant.codes import to_int8
from fp4_backend.dense.prefill.distant.tiles import TILE, Distant, scales_of
from fp4_backend.dense.prefill.hopper import barriers
from fp4_backend.dense.prefill.hopper.mainloop import Feed
from fp4_backend.dense.prefill.hopper.producer import CONSUMER_ROWS, Ring, buffer_of, release, take
from fp4_backend.dense.prefill.hopper.softmax import accumulator_layout, by_row

_SIZE = gl.constexpr(formats.HEAD_SIZE)
_LARGEST_INT8, _LARGEST_WEIGHT = gl.constexpr(formats.LARGEST_INT8), gl.constexpr(formats.LARGEST_WEIGHT)
_CODES_AN_OCTAVE = gl.constexpr(formats.CODES_AN_OCTAVE)
_MAX_GAIN = gl.constexpr(2.0**30)
_LEAST_SIZE = gl.constexpr(formats.LEAST_SIZE)
_NARROW = gl.constexpr(8)  # the fewest columns of a product
_BYTES = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8, rank=2))
_WIDE_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 32]))
_NARROW_PRODUCT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 8, 32]))

# Of four scores, their row's largest and its codes for a unit of score, negated. How far a score lies below the largest
# is, as a float, a subnormal number. So is the result of the FMA, whose bits are then the nearest code, or negative.
_WEIGH = gl.constexpr(
    "{ .reg .b32 code<4>;"
    + "".join(
        f"sub.s32 code{n}, $5, ${n + 1}; fma.rn.f32 code{n}, code{n}, $6, 0f{formats.LARGEST_CODE:08X};"
        for n in range(4)
    )
    + "cvt.pack.sat.u8.s32.b32 code2, code3, code2, 0; cvt.pack.sat.u8.s32.b32 $0, code1, code0, code2; }"
)


class EightBit(NamedTuple):
    scales: gl.tensor
    ones: gl.shared_memory_descriptor  # their product with the weights gives the sums of those, as rounded


class Queries(NamedTuple):
    codes: gl.shared_memory_descriptor
    units: gl.tensor  # [row]: times a tile's scale, they turn its scores into exponents
    offsets: gl.tensor  # [row]: the exponent of the keys' centre


class Sums(NamedTuple):
    output: gl.tensor
    reference: gl.tensor  # [row]: the exponent that has a weight of 1
    totals: gl.tensor


@gluon.jit
def allocate_ones() -> gl.shared_memory_descriptor:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    ones = gl.full([_NARROW, TILE], 0x38, gl.int8, LAYOUT).to(gl.float8e4nv, bitcast=True)
    return gl.allocate_shared_memory(gl.float8e4nv, [_NARROW, TILE], _BYTES, ones)


@gluon.jit
def add_distant_tiles(
    feed: Feed,
    eight_bit: EightBit,
    query_buffer: gl.shared_memory_descriptor,
    distant: Distant,
    near: Sums,
    use: gl.tensor,
    NUMBER: gl.constexpr,
) -> tuple[Sums, gl.tensor]:
    """`use` of the rings is the header's, and the last pair's is returned. It overwrites the queries."""
    tile = distant.stop - 1
    scales = scales_of(eight_bit.scales, distant.header, tile)
    next_scale = gl.load(scales)
    queries = _quantize_queries(feed, query_buffer, use)
    output = gl.convert_layout(near.output, _WIDE_PRODUCT, assert_trivial=True)
    sums = Sums(output, by_row(near.reference, output), by_row(near.totals, output))
    # A step is twice a use of the rings, and one more for a pair's second turn, which is its first tile.
    step = 2 * (use + 1) + (~tile & 1)
    last_step = step + tile - distant.first

    take(feed.key_ring, step >> 1)
    while step <= last_step:
        key_scale, value_scale, next_scale = next_scale, gl.load(scales + 1), gl.load(scales - 2)
        scores = _start_scores(queries, _tile_of(feed.key_ring, step, gl.int8))
        take(feed.value_ring, step >> 1)  # each wait for memory hides behind a product
        weights, top = _weigh(warpgroup_mma_wait(0, [scores]), queries, key_scale)
        product, totals = _start_values(weights, _tile_of(feed.value_ring, step, gl.float8e4nv), eight_bit.ones)
        _release(feed.key_ring, step, last_step)
        if step < last_step:
            take(feed.key_ring, (step + 1) >> 1)
        sums, gain = _make_room(sums, top, NUMBER)
        product, totals, _ = warpgroup_mma_wait(0, [product, totals, weights])
        _release(feed.value_ring, step, last_step)
        output = sums.output + product * (gain * value_scale)[:, None]
        sums = Sums(output, sums.reference, sums.totals + _column_pair(totals)[0] * gain)
        step, scales = step + 1, scales - 2

    output = gl.convert_layout(sums.output, near.output.type.layout, assert_trivial=True)
    return Sums(output, by_row(sums.reference, output), by_row(sums.totals, output)), last_step >> 1


@gluon.jit
def _quantize_queries(feed: Feed, buffer: gl.shared_memory_descriptor, use: gl.tensor) -> Queries:
    rotation, centre = take(feed.key_ring, use), take(feed.value_ring, use).slice(0, _NARROW)
    rotated = gl.zeros([CONSUMER_ROWS, _SIZE], gl.float32, accumulator_layout(_SIZE))
    offsets = gl.zeros([CONSUMER_ROWS, _NARROW], gl.float32, accumulator_layout(_NARROW))
    rotated = warpgroup_mma(buffer, rotation.permute((1, 0)), rotated, use_acc=False, is_async=True)
    offsets = warpgroup_mma(buffer, centre.permute((1, 0)), offsets, use_acc=False, is_async=True)
    rotated, offsets = warpgroup_mma_wait(0, [rotated, offsets])
    release(feed.key_ring, use)
    release(feed.value_ring, use)

    steps = gl.maximum(gl.max(gl.abs(rotated), 1), _LEAST_SIZE) * (1 / _LARGEST_INT8)
    codes = buffer._reinterpret(gl.int8, [2, CONSUMER_ROWS, _SIZE], _BYTES).index(0)
    codes.store(to_int8(rotated * (1 / steps)[:, None]))
    fence_async_shared()
    gl.barrier()
    ROWS: gl.constexpr = gl.SliceLayout(1, _WIDE_PRODUCT)
    units = gl.convert_layout(steps * feed.scale, ROWS, assert_trivial=True)
    leading, rest = _column_pair(offsets)
    return Queries(codes, units, (leading + rest) * feed.scale)


@gluon.jit
def _column_pair(narrow: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Of a product whose pairs of columns are equal, so that each lane has its rows' numbers without asking another."""
    ROWS: gl.constexpr = gl.SliceLayout(1, _WIDE_PRODUCT)
    even, odd = gl.split(narrow.reshape(CONSUMER_ROWS, _NARROW // 2, 2))
    even, odd = gl.reduce(even, 1, _keep_own), gl.reduce(odd, 1, _keep_own)
    return gl.convert_layout(even, ROWS, assert_trivial=True), gl.convert_layout(odd, ROWS, assert_trivial=True)


@gluon.jit
def _keep_own(own: gl.tensor, other: gl.tensor) -> gl.tensor:
    return own


@gluon.jit
def _tile_of(ring: Ring, step: gl.tensor, dtype: gl.constexpr) -> gl.shared_memory_descriptor:
    """As the right operand, from a buffer that has been taken."""
    pair = buffer_of(ring, step >> 1)._reinterpret(dtype, [2, TILE, _SIZE], _BYTES)
    return pair.index(~step & 1).permute((1, 0))


@gluon.jit
def _release(ring: Ring, step: gl.tensor, last_step: gl.tensor) -> None:
    if (step & 1 != 0) | (step == last_step):
        release(ring, step >> 1)


@gluon.jit
def _start_scores(queries: Queries, keys: gl.shared_memory_descriptor) -> gl.tensor:
    unused = gl.zeros([CONSUMER_ROWS, TILE], gl.int32, _WIDE_PRODUCT)
    return warpgroup_mma(queries.codes, keys, unused, use_acc=False, is_async=True)


@gluon.jit
def _weigh(scores: gl.tensor, queries: Queries, key_scale: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The weights, four a word, and the exponent of each row's largest."""
    in_short_chains = gl.max(scores.reshape(CONSUMER_ROWS, TILE // 16, 16), 1)
    largest = by_row(gl.max(in_short_chains, 1), scores)
    units = queries.units * key_scale
    # [row, 16 columns, 8 columns, lane, column]
    by_word = scores.reshape(CONSUMER_ROWS, TILE // 16, 2, 4, 2).permute(0, 1, 3, 2, 4)
    even, odd = gl.split(by_word.reshape(CONSUMER_ROWS, TILE // 4, 2, 2))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    rows = by_row(largest, first)[:, None], by_row(units * -_CODES_AN_OCTAVE, first)[:, None]
    words = gl.inline_asm_elementwise(
        _WEIGH, "=r,r,r,r,r,r,r", [first, second, third, fourth, rows[0], rows[1]], gl.int32, False, 1
    )
    return words, largest.to(gl.float32) * units + queries.offsets


@gluon.jit
def _as_operand(words: gl.tensor, PRODUCT: gl.constexpr) -> gl.tensor:
    even, odd = gl.join(words, words >> 16), gl.join(words >> 8, words >> 24)
    codes = gl.join(even, odd).to(gl.int8).reshape(CONSUMER_ROWS, TILE).to(gl.float8e4nv, bitcast=True)
    return gl.convert_layout(codes, gl.DotOperandLayout(0, PRODUCT, 4), assert_trivial=True)


@gluon.jit
def _start_values(
    words: gl.tensor, values: gl.shared_memory_descriptor, ones: gl.shared_memory_descriptor
) -> tuple[gl.tensor, gl.tensor]:
    """Also starts the sums of the weights, whose registers must stay as they are until both products are done."""
    product = gl.zeros([CONSUMER_ROWS, _SIZE], gl.float32, _WIDE_PRODUCT)
    totals = gl.zeros([CONSUMER_ROWS, _NARROW], gl.float32, _NARROW_PRODUCT)
    return (
        warpgroup_mma(_as_operand(words, _WIDE_PRODUCT), values, product, use_acc=False, is_async=True),
        warpgroup_mma(_as_operand(words, _NARROW_PRODUCT), ones.permute((1, 0)), totals, use_acc=False, is_async=True),
    )


@gluon.jit
def _make_room(sums: Sums, top: gl.tensor, NUMBER: gl.constexpr) -> tuple[Sums, gl.tensor]:
    """Also returns the gain of a tile's weights. The reference moves only where FP32 could not hold that."""
    output, reference, totals = sums
    gain = gl.exp2(top - reference)
    if barriers.warp_exceeds(gain, _MAX_GAIN, NUMBER):
        reference = gl.maximum(reference, top)
        decay, gain = gl.exp2(sums.reference - reference), gl.exp2(top - reference)
        output, totals = output * decay[:, None], totals * decay
    return Sums(output, reference, totals), gain * (1 / _LARGEST_WEIGHT)
