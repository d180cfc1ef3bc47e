"""Argument checks. They never wait for the GPU, so only CPU tensors have their contents read."""

import math

import torch

from fp4_backend import formats
from fp4_backend.cache import LatentCache, PagedCache
from fp4_backend.config import REPAIR_SHARE, Kernels
from fp4_backend.device import DeviceInfo, describe
from fp4_backend.metadata.scoring import NO_WINDOW, Scoring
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


def check_pages(batch: PagedBatch, cache: PagedCache | LatentCache, *, writes: bool = False) -> None:
    use = batch.page_use or (_read_back(batch, writes).page_use if batch.kv_lens.is_cpu else None)
    if use is None:
        return
    if use.highest >= cache.pages.shape[0]:
        raise ValueError(f"page_table names page {use.highest}, but the cache has {cache.pages.shape[0]}")
    if writes and use.written_twice is not None:
        raise ValueError(f"this step writes page {use.written_twice} twice; give each request's new tokens their own")


def _read_back(batch: PagedBatch, writes: bool) -> PagedBatch:
    """The batch that the caller's CPU buffers describe, which must be the one that the host was told of."""
    requests, spans = batch.num_requests, (batch.decodes, batch.prefills)
    query_lens, kv_lens = batch.query_offsets[: requests + 1].diff(), batch.kv_lens[:requests]
    table = batch.page_table[:requests].clamp_min(0)  # an engine may have freed the pages behind a window
    found = PagedBatch.from_lengths(query_lens.tolist(), kv_lens.tolist(), table)
    if batch.query_offsets[0] or (found.decodes, found.prefills) != spans:
        raise ValueError("query_offsets differs from the host_query_offsets that the batch was made with")
    planned = slice(batch.prefills.requests.start, None)  # a draft model's decodes grow in place
    if batch.host_lengths is not None and (kv_lens.numpy() > batch.host_lengths.kv_lens)[planned].any():
        raise ValueError("kv_lens exceeds host_kv_lens, which must hold upper bounds")
    slots = batch.slots[: batch.num_tokens]
    if writes and ((slots >= 0) & (slots != found.slots)).any():
        raise ValueError("slots differs from where page_table and kv_lens put this step's tokens")
    return found


def check_no_stray_rows(batch: PagedBatch, **tensors: torch.Tensor | None) -> None:
    """Only an engine's buffers are padded. Elsewhere, further rows would be dropped in silence."""
    if batch.page_use is not None:
        for name, rows in tensors.items():
            if rows is not None and len(rows) > batch.num_tokens:
                raise ValueError(f"{name} has {len(rows)} tokens, but the batch's query_lens sum to {batch.num_tokens}")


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


def repair_share(repair: float | None, cache: PagedCache) -> float:
    if repair is None:
        return REPAIR_SHARE
    if cache.residual_planes is None:
        raise ValueError('this cache has nothing to repair from; allocate it with residual_planes="keys"')
    if isinstance(repair, bool) or not isinstance(repair, int | float) or not 0 < repair <= 1:
        raise ValueError(f"repair must be a number above 0 and up to 1, not {repair!r}")
    return repair


def check_tensors(
    query: torch.Tensor,
    key: torch.Tensor | None,
    value: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    cache: PagedCache,
    batch: PagedBatch,
) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Returns the exact chunk, if there is one."""
    if query.dim() != 3 or not query.shape[1] or query.shape[1] % cache.kv_heads:
        raise ValueError(
            f"query must be [tokens, heads, dim] with a multiple of {cache.kv_heads} heads, not {list(query.shape)}"
        )
    heads, tokens = query.shape[1], batch.num_tokens
    for name, rows in ("query", query), ("out", out):
        check_rows(name, rows, tokens, heads, cache.head_size, cache.device)
    check_no_stray_rows(batch, query=query, key=key, value=value)
    if lse is not None and not (
        lse.shape == query.shape[:2] and lse.dtype == torch.float32 and lse.is_contiguous() and lse.device == out.device
    ):
        raise ValueError(f"lse must be contiguous float32 {list(query.shape[:2])} on {cache.device}")
    if key is None and value is None:
        return None
    if key is None or value is None:
        raise ValueError("give both key and value, or neither")
    for name, rows in ("key", key), ("value", value):
        check_rows(name, rows, tokens, cache.kv_heads, cache.head_size, cache.device)
        if rows.dtype != query.dtype:
            raise ValueError(f"{name} is {rows.dtype}, but query is {query.dtype}")
    return key, value


def make_scoring(
    query: torch.Tensor,
    scale: float | None,
    window: int | None,
    soft_cap: float | None,
    sinks: torch.Tensor | None,
    slopes: torch.Tensor | None = None,
) -> Scoring:
    _, heads, head_size = query.shape
    check_positive("scale", scale)
    check_positive("soft_cap", soft_cap)
    if sinks is not None and not (
        sinks.shape == (heads,) and sinks.is_floating_point() and sinks.is_contiguous() and sinks.device == query.device
    ):
        raise ValueError(f"sinks must be contiguous floating-point [{heads}] on {query.device}")
    if slopes is not None and not (
        (slopes.shape, slopes.dtype, slopes.device) == ((heads,), torch.float32, query.device)
        and slopes.is_contiguous()
    ):
        raise ValueError(f"alibi_slopes must be contiguous float32 [{heads}] on {query.device}")
    return Scoring(scale or head_size**-0.5, window_reach(window), soft_cap, sinks, slopes)
