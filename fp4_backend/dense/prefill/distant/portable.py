"""The portable kernel's way through distant tiles. It has the Hopper kernel's arithmetic, but not its speed."""

import triton
import triton.language as tl

from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.softmax import SoftmaxState
from fp4_backend.dense.prefill.distant import formats
from fp4_backend.dense.prefill.distant.codes import from_e4m3, largest_bits, to_int8
from fp4_backend.dense.prefill.distant.tiles import ROW_BYTES, TILE, Distant, column_of, header_of, place_of, scales_of

_LARGEST_INT8, _LARGEST_WEIGHT = tl.constexpr(formats.LARGEST_INT8), tl.constexpr(formats.LARGEST_WEIGHT)
_CODES_AN_OCTAVE, _LARGEST_CODE = tl.constexpr(formats.CODES_AN_OCTAVE), tl.constexpr(formats.LARGEST_CODE)


@triton.jit
def add_distant_tiles(
    state: SoftmaxState, queries: tl.tensor, workspace: tl.tensor, scales: tl.tensor, distant: Distant, scale: tl.tensor
) -> SoftmaxState:
    """The state's maximum is an exponent."""
    SIZE: tl.constexpr = queries.shape[1]
    output, totals, row_max = state
    line, dim = tl.arange(0, TILE)[:, None], tl.arange(0, SIZE)[None, :]
    header = header_of(workspace, distant.header)
    centre = tl.load(header + SIZE + dim).to(tl.float32) + tl.load(header + 3 * SIZE + dim).to(tl.float32)
    offsets = tl.sum(queries.to(tl.float32) * centre, 1) * scale
    rotated = softmax.product(queries, tl.load(header + line * (2 * SIZE) + dim).T, None)
    steps = largest_bits(tl.abs(rotated), 1).to(tl.float32, bitcast=True) * (1 / _LARGEST_INT8)
    codes = to_int8(rotated * (1 / steps)[:, None])

    for tile in range(distant.first, distant.stop):
        place = place_of(workspace, distant.header, tile)
        keys = tl.load(place + column_of(line) * ROW_BYTES + dim)
        values = tl.load(place + 2 * SIZE + line + dim * ROW_BYTES)
        tile_scales = scales_of(scales, distant.header, tile)
        scores, units = tl.dot(codes, keys.T, out_dtype=tl.int32), steps * scale * tl.load(tile_scales)
        largest = tl.max(scores, 1)
        rises = (scores - largest[:, None]).to(tl.float32) * (units * _CODES_AN_OCTAVE)[:, None]
        weights = from_e4m3(to_int8(tl.maximum(rises + _LARGEST_CODE, 0.0)))

        top = largest.to(tl.float32) * units + offsets
        new_max = tl.maximum(row_max, top)
        decay, gain = tl.exp2(row_max - new_max), tl.exp2(top - new_max) * (1 / _LARGEST_WEIGHT)
        totals = totals * decay + tl.sum(weights.to(tl.float32), 1) * gain
        gain *= tl.load(tile_scales + 1)
        output, row_max = output * decay[:, None] + tl.dot(weights, from_e4m3(values)) * gain[:, None], new_max
    return SoftmaxState(output, totals, row_max)
