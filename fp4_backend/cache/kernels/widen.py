"""Padding queries, keys and values with zeros, in one launch."""

import torch
import triton
import triton.language as tl

from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, as_rows, row_pointers

_TOKENS = tl.constexpr(16)


def widen(inputs: tuple[torch.Tensor, ...], wide: torch.Tensor) -> None:
    """`inputs` are the queries, alone or with the keys and values. Their heads follow each other in `wide`."""
    query, key, value = inputs if len(inputs) > 1 else inputs * 3
    tokens, heads, width = wide.shape
    _launch(
        (-(-tokens // _TOKENS.value), heads),
        wide.device,
        *map(as_rows, (query, key, value, wide)),
        tokens,
        HEADS=query.shape[1],
        KV_HEADS=key.shape[1],
        HEAD_SIZE=query.shape[2],
        VALUE_SIZE=value.shape[2],
        WIDTH=width,
    )


@triton.jit(do_not_specialize=["num_tokens"])
def widen_kernel(
    query: Rows,
    key: Rows,
    value: Rows,
    wide: Rows,
    num_tokens: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    token, head = (tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS))[:, None], tl.program_id(1)
    real = (token < num_tokens) & (tl.arange(0, WIDTH)[None, :] < HEAD_SIZE)
    if head < HEADS:
        rows = tl.load(row_pointers(query, token, head, WIDTH), real, 0.0)
    elif head < HEADS + KV_HEADS:
        rows = tl.load(row_pointers(key, token, head - HEADS, WIDTH), real, 0.0)
    else:
        real &= tl.arange(0, WIDTH)[None, :] < VALUE_SIZE
        rows = tl.load(row_pointers(value, token, head - HEADS - KV_HEADS, WIDTH), real, 0.0)
    tl.store(row_pointers(wide, token, head, WIDTH), rows, token < num_tokens)


_launch = Relauncher(widen_kernel)
