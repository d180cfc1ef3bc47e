"""Argument checks that read shapes and strides only, and so never wait for the GPU."""

import math

import torch

from fp4_backend import formats
from fp4_backend.cache import PagedCache
from fp4_backend.config import Kernels
from fp4_backend.device import DeviceInfo, describe
from fp4_backend.metadata.scoring import NO_WINDOW
from fp4_backend.metadata.varlen import PagedBatch

DTYPES = (torch.bfloat16, torch.float16)


def device_for(device: torch.device, kernels: Kernels) -> DeviceInfo:
    info = describe(device)
    if kernels == "triton" and not info.is_gpu:
        import triton

        if not triton.knobs.runtime.interpret:
            raise ValueError('kernels="triton" on the CPU needs TRITON_INTERPRET=1, set before Triton is imported')
    return info


def check_rows(name: str, rows: torch.Tensor, tokens: int, heads: int, head_size: int, device: torch.device) -> None:
    """`rows` must be [token, head, dim], and may be padded with further tokens."""
    if rows.dim() != 3 or rows.shape[0] < tokens or rows.shape[1:] != (heads, head_size):
        raise ValueError(f"{name} must have shape [{tokens}, {heads}, {head_size}], not {list(rows.shape)}")
    if rows.dtype not in DTYPES:
        raise ValueError(f"{name} must be bfloat16 or float16, not {rows.dtype}")
    if rows.stride(2) != 1:
        raise ValueError(f"the last axis of {name} must be contiguous; call {name}.contiguous()")
    if rows.device != device:
        raise ValueError(f"{name} is on {rows.device}, but the cache is on {device}")


def check_vector(name: str, vector: torch.Tensor, dtype: torch.dtype, length: int, device: torch.device) -> None:
    if vector.dim() != 1 or vector.shape[0] < length or vector.dtype != dtype or not vector.is_contiguous():
        raise ValueError(f"{name} must be contiguous {dtype} [{length}], not {vector.dtype} {list(vector.shape)}")
    if vector.device != device:
        raise ValueError(f"{name} is on {vector.device}, but the cache is on {device}")


def check_batch(batch: PagedBatch, device: torch.device) -> None:
    requests, table = batch.num_requests, batch.page_table
    check_vector("query_offsets", batch.query_offsets, torch.int32, requests + 1, device)
    check_vector("kv_lens", batch.kv_lens, torch.int32, requests, device)
    check_vector("slots", batch.slots, torch.int64, batch.num_tokens, device)
    if table.dim() != 2 or table.shape[0] < requests or table.dtype != torch.int32 or table.device != device:
        raise ValueError(f"page_table must be int32 [{requests}, pages] on {device}")
    if table.shape[1] > 1 and table.stride(1) != 1:
        raise ValueError("the rows of page_table must be contiguous")


def check_pages(batch: PagedBatch, cache: PagedCache) -> None:
    if batch.last_page is not None and batch.last_page >= cache.pages.shape[0]:
        raise ValueError(f"page_table names page {batch.last_page}, but the cache has {cache.pages.shape[0]}")


def check_heads(heads: int, kv_heads: int, head_size: int) -> None:
    formats.check_head_size(head_size)
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise ValueError(f"heads must be a positive multiple of kv_heads, not {heads} and {kv_heads}")


def window_reach(window: int | None) -> int:
    check_positive("window", window)
    if window is not None and window != int(window):
        raise ValueError(f"window must be a whole number of tokens, not {window}")
    return min(int(window or NO_WINDOW), NO_WINDOW)


def check_positive(name: str, number: float | None) -> None:
    if number is not None and not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, or None, not {number}")
