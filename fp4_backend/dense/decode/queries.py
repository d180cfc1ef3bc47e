"""From a task's query rows to the rotated operand of the tensor cores."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from fp4_backend.cache.kernels import operands
from fp4_backend.cache.kernels.operands import BY_ROW, LEFT, MMA, RIGHT
from fp4_backend.cache.kernels.rotation import log2
from fp4_backend.cache.kernels.unpack import reorder_dims
from fp4_backend.common.kernels.rows import Rows, row_starts
from fp4_backend.dense.decode.tasks import Task, name_rows

_BLOCK = gl.constexpr(16)  # the dims that one MMA contracts


class Queries(NamedTuple):
    operand: gl.tensor  # rotated FP16 [dim in operand order, row], each row scaled into range
    factors: gl.tensor  # [row]: what undoes that, times the softmax scale


@gluon.jit
def load_queries(
    query: Rows, first_token: gl.tensor, task: Task, GROUP: gl.constexpr, HEAD_SIZE: gl.constexpr, ROWS: gl.constexpr
) -> gl.tensor:
    QUARTERS: gl.constexpr = operands.quarter_rows(HEAD_SIZE)
    in_chunk, head, real = name_rows(task, gl.arange(0, ROWS, gl.SliceLayout(1, QUARTERS))[:, None], GROUP)
    dim = gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, QUARTERS))
    return gl.load(row_starts(query, first_token + in_chunk, head) + dim[None, :], real, 0.0)


@gluon.jit
def prepare_queries(rows: gl.tensor, smoothing: gl.tensor | None, scale: gl.tensor) -> Queries:
    """From [row, dim], held in quarter rows, and the smoothing scales of their dims.

    The Hadamard matrix is a product of one factor for each bit of the dim, in any order. A lane
    applies those between blocks in its own registers, and an MMA those within one, which span lanes.
    """
    ROWS: gl.constexpr = rows.shape[0]
    HEAD_SIZE: gl.constexpr = rows.shape[1]
    rows = rows.to(gl.float32)
    if smoothing is not None:
        rows *= smoothing[None, :]
    largest = gl.maximum(gl.max(gl.abs(rows), 1), 2.0**-60)
    blocks = reorder_dims(rows * (1 / largest)[:, None]).reshape(ROWS, HEAD_SIZE // _BLOCK, _BLOCK)
    blocks = blocks.permute(1, 0, 2)
    for level in gl.static_range(log2(HEAD_SIZE // _BLOCK)):
        pairs = blocks.reshape(HEAD_SIZE // _BLOCK >> (level + 1), 2, ROWS * _BLOCK << level)
        low, high = gl.split(pairs.permute(0, 2, 1))
        blocks = gl.join(low + high, low - high).permute(0, 2, 1)

    blocks = gl.convert_layout(blocks.reshape(ROWS * HEAD_SIZE // _BLOCK, _BLOCK), LEFT, assert_trivial=True)
    rotated = mma_v2(blocks.to(gl.float16), _hadamard_block(), gl.zeros(blocks.shape, gl.float32, MMA))
    rotated = rotated.reshape(HEAD_SIZE // _BLOCK, ROWS, _BLOCK).permute(0, 2, 1).reshape(HEAD_SIZE, ROWS)
    # Narrowing last packs the pairs that the MMA takes; otherwise each half keeps a register.
    operand = gl.convert_layout(rotated, RIGHT, assert_trivial=True).to(gl.float16)
    return Queries(operand, gl.convert_layout(largest * (scale * HEAD_SIZE**-0.5), BY_ROW))


@gluon.jit
def _hadamard_block() -> gl.tensor:
    row, column = gl.arange(0, _BLOCK, gl.SliceLayout(1, RIGHT)), gl.arange(0, _BLOCK, gl.SliceLayout(0, RIGHT))
    odd = (0x6996 >> (row[:, None] & column[None, :])) & 1  # bit n of the constant is the parity of n
    return gl.where(odd == 1, -1.0, 1.0).to(gl.float16)
