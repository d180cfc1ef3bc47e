"""Queries, keys, values and outputs as kernel arguments, with whatever strides they come in."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl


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
