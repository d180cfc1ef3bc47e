"""Checks of arguments. They never wait for the GPU."""

import math

import torch

from fp4_backend.common.batch import PagedBatch

DTYPES = (torch.bfloat16, torch.float16)


def check_rows(name: str, rows: torch.Tensor, tokens: int, heads: int, head_size: int, device: torch.device) -> None:
    """`rows` must be [token, head, dim], and may be padded with further tokens."""
    if rows.dim() != 3 or rows.shape[0] < tokens or rows.shape[1:] != (heads, head_size):
        raise ValueError(f"{name} must have shape [{tokens}, {heads}, {head_size}], not {list(rows.shape)}")
    _check_storage(name, rows, device)


def check_matrix(name: str, rows: torch.Tensor, tokens: int, size: int, device: torch.device) -> None:
    if rows.dim() != 2 or rows.shape[0] < tokens or rows.shape[1] != size:
        raise ValueError(f"{name} must have shape [{tokens or 'rows'}, {size}], not {list(rows.shape)}")
    _check_storage(name, rows, device)


def _check_storage(name: str, rows: torch.Tensor, device: torch.device) -> None:
    if rows.dtype not in DTYPES:
        raise ValueError(f"{name} must be bfloat16 or float16, not {rows.dtype}")
    if rows.stride(-1) != 1:
        raise ValueError(f"the last axis of {name} must be contiguous; call {name}.contiguous()")
    if rows.device != device:
        raise ValueError(f"{name} is on {rows.device}, but the cache is on {device}")


def check_vector(name: str, vector: torch.Tensor, dtype: torch.dtype, length: int, device: torch.device) -> None:
    if vector.dim() != 1 or vector.shape[0] < length or vector.dtype != dtype or not vector.is_contiguous():
        raise ValueError(f"{name} must be contiguous {dtype} [{length}], not {vector.dtype} {list(vector.shape)}")
    if vector.device != device:
        raise ValueError(f"{name} is on {vector.device}, but the cache is on {device}")


def check_batch(batch: PagedBatch, device: torch.device) -> None:
    requests = batch.num_requests
    check_vector("query_offsets", batch.query_offsets, torch.int32, requests + 1, device)
    check_vector("kv_lens", batch.kv_lens, torch.int32, requests, device)
    check_vector("slots", batch.slots, torch.int64, batch.num_tokens, device)
    check_page_table(batch.page_table, requests, device)


def check_page_table(table: torch.Tensor, requests: int, device: torch.device) -> None:
    if table.dim() != 2 or table.shape[0] < requests or table.dtype != torch.int32 or table.device != device:
        raise ValueError(f"page_table must be int32 [{requests}, pages] on {device}")
    if table.shape[1] > 1 and table.stride(1) != 1:
        raise ValueError("the rows of page_table must be contiguous")


def check_no_stray_rows(batch: PagedBatch, **tensors: torch.Tensor | None) -> None:
    """Only an engine's buffers are padded. Elsewhere, further rows would be dropped in silence."""
    if batch.page_use is not None:
        for name, rows in tensors.items():
            if rows is not None and len(rows) > batch.num_tokens:
                raise ValueError(f"{name} has {len(rows)} tokens, but the batch's query_lens sum to {batch.num_tokens}")


def check_positive(name: str, number: float | None) -> None:
    if number is not None and not 0 < number < math.inf:
        raise ValueError(f"{name} must be positive and finite, or None, not {number}")


def check_whole(
    name: str, tensor: torch.Tensor, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device
) -> None:
    if (tensor.dtype, tensor.shape, tensor.device) != (dtype, shape, device) or not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous {str(dtype).removeprefix('torch.')} {list(shape)} on {device}")
