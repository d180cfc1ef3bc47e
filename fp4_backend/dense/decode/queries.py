"""From a task's query rows to the rotated operand of the tensor cores."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fp4_backend.cache.kernels import operands
from fp4_backend.cache.kernels.layout import CacheArgs, part_size
from fp4_backend.cache.kernels.operands import BY_ROW, LEFT, MMA, RIGHT
from fp4_backend.cache.kernels.rotation import log2
from fp4_backend.cache.kernels.unpack import reorder_dims
from fp4_backend.common.kernels.rows import Rows, row_starts
from fp4_backend.dense.decode.tasks import Task, name_rows

_BLOCK = gl.constexpr(16)  # the dims that one MMA contracts


class Queries(NamedTuple):
    operands: gl.tuple  # for each part, rotated FP16 [dim in operand order, row], each row scaled into range
    factors: gl.tensor  # [row]: what undoes that, times the softmax scale


@gluon.jit
def load_queries(
    query: Rows, first_token: gl.tensor, task: Task, cache: CacheArgs, GROUP: gl.constexpr, ROWS: gl.constexpr
) -> tuple[gl.tuple, gl.tuple]:
    """What `prepare_queries` takes."""
    PART: gl.constexpr = part_size(cache.head_size)
    QUARTERS: gl.constexpr = operands.quarter_rows(PART)
    in_chunk, head, real = name_rows(task, gl.arange(0, ROWS, gl.SliceLayout(1, QUARTERS))[:, None], GROUP)
    starts, dim = row_starts(query, first_token + in_chunk, head), gl.arange(0, PART, gl.SliceLayout(0, QUARTERS))
    parts: gl.tuple = ()
    smoothing: gl.tuple = ()
    for first in gl.static_range(0, cache.head_size, PART):
        parts += (gl.load(starts + (first + dim)[None, :], real, 0.0),)
        if cache.smoothing is not None:
            smoothing += (gl.load(cache.smoothing + (task.kv_head * cache.head_size + first + dim)),)
    return parts, smoothing


@gluon.jit
def prepare_queries(parts: gl.tuple, smoothing: gl.tuple, scale: gl.tensor) -> Queries:
    """From each part's [row, dim], held in quarter rows, and the smoothing scales of its dims, if there are any."""
    smoothed: gl.tuple = ()
    largest: gl.tensor = 2.0**-60
    for part in gl.static_range(len(parts)):
        rows = parts[part].to(gl.float32)
        if len(smoothing) > 0:
            rows *= smoothing[part][None, :]
        smoothed += (rows,)
        largest = gl.maximum(gl.max(gl.abs(rows), 1), largest)
    rotated: gl.tuple = ()
    for part in gl.static_range(len(parts)):
        rotated += (_rotate(smoothed[part] * (1 / largest)[:, None]),)
    return Queries(rotated, gl.convert_layout(largest * (scale * parts[0].shape[1] ** -0.5), BY_ROW))


@gluon.jit
def _rotate(rows: gl.tensor) -> gl.tensor:
    """The Hadamard matrix is a product of one factor for each bit of the dim, in any order.

    A lane applies those between blocks in its own registers, and an MMA those within one, which span lanes.
    """
    ROWS: gl.constexpr = rows.shape[0]
    PART: gl.constexpr = rows.shape[1]
    blocks = reorder_dims(rows).reshape(ROWS, PART // _BLOCK, _BLOCK)
    blocks = blocks.permute(1, 0, 2)
    for level in gl.static_range(log2(PART // _BLOCK)):
        pairs = blocks.reshape(PART // _BLOCK >> (level + 1), 2, ROWS * _BLOCK << level)
        low, high = gl.split(pairs.permute(0, 2, 1))
        blocks = gl.join(low + high, low - high).permute(0, 2, 1)

    blocks = gl.convert_layout(blocks.reshape(ROWS * PART // _BLOCK, _BLOCK), LEFT, assert_trivial=True)
    rotated = mma_v2(blocks.to(gl.float16), _hadamard_block(), gl.zeros(blocks.shape, gl.float32, MMA))
    rotated = rotated.reshape(PART // _BLOCK, ROWS, _BLOCK).permute(0, 2, 1).reshape(PART, ROWS)
    # Narrowing last packs the pairs that the MMA takes; otherwise each half keeps a register.
    return gl.convert_layout(rotated, RIGHT, assert_trivial=True).to(gl.float16)


@gluon.jit
def _hadamard_block() -> gl.tensor:
    row, column = gl.arange(0, _BLOCK, gl.SliceLayout(1, RIGHT)), gl.arange(0, _BLOCK, gl.SliceLayout(0, RIGHT))
    odd = (0x6996 >> (row[:, None] & column[None, :])) & 1  # bit n of the constant is the parity of n
    return gl.where(odd == 1, -1.0, 1.0).to(gl.float16)
