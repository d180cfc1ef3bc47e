"""Queries, keys, values and outputs as kernel arguments, with whatever strides they come in."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


@triton.constexpr_function
def padded(size: int) -> int:
    """To a power of two, as Triton's tensors need. SGLang replaces Triton's own with one that kernels cannot call."""
    return 1 << (size - 1).bit_length()


class Rows(NamedTuple):
    """A [token, head, dim] tensor whose dims are contiguous."""

    data: torch.Tensor
    token_stride: int
    head_stride: int


def as_rows(tensor: torch.Tensor) -> Rows:
    token_stride, head_stride, _ = tensor.stride()
    return Rows(tensor, token_stride, head_stride)


@triton.jit
def row_starts(rows: Rows, token: tl.tensor, head: tl.tensor) -> tl.tensor:
    return rows.data + token.to(tl.int64) * rows.token_stride + head.to(tl.int64) * rows.head_stride


@triton.jit
def row_pointers(rows: Rows, token: tl.tensor, head: tl.tensor, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    return row_starts(rows, token, head) + tl.arange(0, HEAD_SIZE)[None, :]


@triton.jit
def below(index: tl.tensor, SIZE: tl.constexpr, mask: tl.tensor | None = None) -> tl.tensor | None:
    """`mask`, without the padding of an index that runs to `padded(SIZE)`."""
    if padded(SIZE) == SIZE:
        return mask
    else:
        return index < SIZE if mask is None else mask & (index < SIZE)


@triton.jit
def load_padded(pointers: tl.tensor, index: tl.tensor, SIZE: tl.constexpr, mask: tl.tensor | None = None) -> tl.tensor:
    """With zeros where `below` masks."""
    if padded(SIZE) == SIZE and mask is None:
        return tl.load(pointers)
    else:
        return tl.load(pointers, below(index, SIZE, mask), 0)


@triton.jit
def load_heads(
    rows: Rows, token: tl.tensor, head: tl.tensor, SIZE: tl.constexpr, mask: tl.tensor | None = None
) -> tl.tensor:
    """[row, dim], padded with zeros."""
    return load_padded(row_pointers(rows, token, head, padded(SIZE)), tl.arange(0, padded(SIZE))[None, :], SIZE, mask)
