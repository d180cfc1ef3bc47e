"""The Hadamard rotation of keys and queries, and the smoothing that readers undo."""

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import part_size
from fp4_backend.common.kernels.rows import load_padded
from fp4_backend.common.kernels.softmax import INTERPRETED


@triton.constexpr_function
def log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def rotate(rows: tl.tensor, dims: tl.tensor, HEAD_SIZE: tl.constexpr = None) -> tl.tensor:
    """Rotate FP32 [row, dim], bit for bit as the reference does. `dims` is each element's column.

    Here and below, HEAD_SIZE is that of rows that are padded.
    """
    ROWS: tl.constexpr = rows.shape[0]
    SIZE: tl.constexpr = rows.shape[1]
    PART: tl.constexpr = SIZE if HEAD_SIZE is None else part_size(HEAD_SIZE)
    for level in tl.static_range(log2(PART)):
        rows = rows.reshape(ROWS * SIZE >> (level + 1), 2, 1 << level)
        signs = tl.where((dims & (1 << level)) != 0, -1.0, 1.0).reshape(rows.shape)
        rows = tl.fma(rows, signs, _partners(rows))
    return rows.reshape(ROWS, SIZE) * PART**-0.5


@triton.jit
def _partners(pairs: tl.tensor) -> tl.tensor:
    """Swaps along axis 1, which costs nothing within a lane and one shuffle between lanes."""
    if INTERPRETED:  # where tl.flip goes element by element
        bits = pairs.to(tl.int32, bitcast=True)
        return (tl.sum(bits, 1, keep_dims=True) - bits).to(tl.float32, bitcast=True)
    return tl.flip(pairs, 1)


@triton.jit
def unsmooth(
    rows: tl.tensor, scales: tl.tensor | None, kv_head: tl.tensor, HEAD_SIZE: tl.constexpr = None
) -> tl.tensor:
    """FP32 [row, dim] times a KV head's scales."""
    if scales is not None:
        SIZE: tl.constexpr = rows.shape[1] if HEAD_SIZE is None else HEAD_SIZE
        dim = tl.arange(0, rows.shape[1])
        rows *= load_padded(scales + kv_head * SIZE + dim, dim, SIZE)[None, :]
    return rows


@triton.jit
def rotate_queries(queries: tl.tensor, dims: tl.tensor, smoothing: tl.tensor | None, kv_head: tl.tensor) -> tl.tensor:
    queries = queries.to(tl.float32)
    if smoothing is not None:
        queries *= tl.load(smoothing + kv_head * queries.shape[1] + dims)
    return rotate(queries, dims)


@triton.jit
def rotated_operand(
    queries: tl.tensor, smoothing: tl.tensor | None, kv_head: tl.tensor, scale: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """FP16 queries in the cache's coordinates, and the factor that turns each one's products into scores."""
    dims = tl.broadcast_to(tl.arange(0, queries.shape[1])[None, :], queries.shape[0], queries.shape[1])
    queries = rotate_queries(queries, dims, smoothing, kv_head)
    factors = tl.maximum(tl.max(tl.abs(queries), 1), 2.0**-60)
    return (queries * (1 / factors)[:, None]).to(tl.float16), factors * scale


@triton.jit
def hadamard_signs(SIZE: tl.constexpr) -> tl.tensor:
    return hadamard_columns(tl.arange(0, SIZE), SIZE)


@triton.jit
def hadamard_columns(columns: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    parity = tl.arange(0, SIZE)[:, None] & columns[None, :]
    for level in tl.static_range(3):
        parity ^= parity >> (1 << level)
    return tl.where(parity % 2 == 1, -1.0, 1.0).to(tl.float16)


@triton.jit
def rotate_parts(rows: tl.tensor, signs: tl.tensor, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    """FP16 [row, dim] into or out of the cache's coordinates: in FP32, and times the root of a part's size."""
    PART: tl.constexpr = part_size(HEAD_SIZE)
    return times_hadamard(rows.reshape(rows.numel // PART, PART), signs).reshape(rows.shape)


@triton.jit
def times_hadamard(rows: tl.tensor, signs: tl.tensor) -> tl.tensor:
    """Of FP16 [row, dim], in FP32. `signs` may be a smaller matrix, where the whole would not fit shared memory."""
    ROWS: tl.constexpr = rows.shape[0]
    SIZE: tl.constexpr = rows.shape[1]
    if signs.shape[0] == SIZE:
        product = tl.dot(rows, signs)
    else:
        low, high = tl.split(rows.reshape(ROWS, 2, SIZE // 2).permute(0, 2, 1))
        low, high = times_hadamard(low, signs), times_hadamard(high, signs)
        product = tl.join(low + high, low - high).permute(0, 2, 1).reshape(ROWS, SIZE)
    return product
