"""Checks of a batch and its tensors against a cache. Only CPU tensors have their contents read."""

import torch

from fp4_backend.cache import formats
from fp4_backend.cache.params import AttentionParams
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.checks import (
    check_batch,
    check_no_stray_rows,
    check_rows,
)
from fp4_backend.common.device import choose_kernels, device_for
from fp4_backend.common.scoring import make_scoring
from fp4_backend.options import Kernels


def check_pages(batch: PagedBatch, pages: torch.Tensor, *, writes: bool = False) -> None:
    use = batch.page_use or (_read_back(batch, writes).page_use if batch.kv_lens.is_cpu else None)
    if use is None:
        return
    if use.highest >= len(pages):
        raise ValueError(f"page_table names page {use.highest}, but the cache has {len(pages)}")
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
    for name, rows, size in ("query", query, cache.head_size), ("out", out, cache.value_size):
        check_rows(name, rows, tokens, heads, size, cache.device)
    check_no_stray_rows(batch, query=query, key=key, value=value)
    if lse is not None and not (
        lse.shape == query.shape[:2] and lse.dtype == torch.float32 and lse.is_contiguous() and lse.device == out.device
    ):
        raise ValueError(f"lse must be contiguous float32 {list(query.shape[:2])} on {cache.device}")
    if key is None and value is None:
        return None
    if key is None or value is None:
        raise ValueError("give both key and value, or neither")
    for name, rows, size in ("key", key, cache.head_size), ("value", value, cache.value_size):
        check_rows(name, rows, tokens, cache.kv_heads, size, cache.device)
        if rows.dtype != query.dtype:
            raise ValueError(f"{name} is {rows.dtype}, but query is {query.dtype}")
    return key, value


def checked_params(
    query: torch.Tensor,
    key: torch.Tensor | None,
    value: torch.Tensor | None,
    cache: PagedCache,
    batch: PagedBatch,
    *,
    scale: float | None,
    soft_cap: float | None,
    sinks: torch.Tensor | None,
    out: torch.Tensor | None,
    lse: torch.Tensor | None,
    kernels: Kernels,
    window: int | None = None,
    slopes: torch.Tensor | None = None,
) -> AttentionParams:
    """For an operation that is given everything in each call."""
    gpu = device_for(cache.device, kernels)
    choice = choose_kernels(gpu, kernels)
    check_batch(batch, cache.device)
    check_pages(batch, cache.pages)
    out = query.new_empty(*query.shape[:2], cache.value_size) if out is None else out
    chunk = check_tensors(query, key, value, out, lse, cache, batch)
    scoring = make_scoring(query.shape[1], cache.head_size, query.device, scale, window, soft_cap, sinks, slopes)
    return AttentionParams(query, chunk, cache, batch, scoring, out, lse, gpu, choice)


def check_heads(heads: int, kv_heads: int, head_size: int, sizes: tuple[int, ...] = formats.HEAD_SIZES) -> None:
    formats.check_head_size(head_size, sizes)
    if heads < 1 or kv_heads < 1 or heads % kv_heads:
        raise ValueError(f"heads must be a positive multiple of kv_heads, not {heads} and {kv_heads}")
