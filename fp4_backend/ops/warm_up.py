"""Compiling, ahead of time, every kernel that a layer can launch."""

from dataclasses import replace

import torch

from fp4_backend.cache import PagedCache, RingIndex
from fp4_backend.config import MAX_SHORT_QUERIES, Kernels
from fp4_backend.formats import PAGE_TOKENS
from fp4_backend.metadata.varlen import PagedBatch
from fp4_backend.ops.paged import append_to_slots, paged_append, paged_attention, plan_ring
from fp4_backend.ops.prefill import forget_prefill_plans

# Query lengths, and bounds on the KV length, that between them reach each tiling and each combine.
_QUERY_LENS = (1, 2, MAX_SHORT_QUERIES, PAGE_TOKENS)
_KV_BOUNDS = (PAGE_TOKENS, 16 * PAGE_TOKENS, 1 << 20)
_PAGES_TO_CUT = 32  # a prefix that is unpacked, and long enough for its tasks to be cut


def warm_up(
    heads: int,
    kv_heads: int,
    head_size: int,
    dtype: torch.dtype,
    ring: RingIndex,
    *,
    exact_chunks: bool = True,
    soft_cap: float | None = None,
    sinks: torch.Tensor | None = None,
    kernels: Kernels = "auto",
    smoothing: torch.Tensor | None = None,
    refit_keys: bool = False,
) -> None:
    """Run tiny steps on a scratch cache, with `ring` as a scratch index of the real one's size."""
    from fp4_backend.kernels.triton.append import MANY_VALUES

    device = ring.page_rows.device
    cache = PagedCache.allocate(1, kv_heads, head_size, ring, smoothing=smoothing, refit_keys=refit_keys)
    query = torch.zeros(PAGE_TOKENS, heads, head_size, dtype=dtype, device=device)
    key = torch.zeros(PAGE_TOKENS, kv_heads, head_size, dtype=dtype, device=device)
    chunk = key if exact_chunks else None
    table = torch.zeros(1, 1, dtype=torch.int32, device=device)

    def attend(batch: PagedBatch) -> None:
        paged_attention(query, cache, batch, key=chunk, value=chunk, soft_cap=soft_cap, sinks=sinks, kernels=kernels)

    for query_len in _QUERY_LENS:
        batch = PagedBatch.from_lengths([query_len], [query_len], table)
        plan_ring(ring, batch, kernels=kernels)
        paged_append(key, key, cache, batch, kernels=kernels)
        variants = [replace(batch, max_kv_len=bound, drafts=None, host_lengths=None) for bound in _KV_BOUNDS]
        for step in batch, *variants:
            attend(step)

    attend(PagedBatch.from_lengths([PAGE_TOKENS], [_PAGES_TO_CUT * PAGE_TOKENS], table.expand(1, _PAGES_TO_CUT)))
    forget_prefill_plans()  # an engine may discard the memory that it loaded weights in
    many = key.new_zeros(-(-MANY_VALUES // (kv_heads * head_size)), kv_heads, head_size)
    append_to_slots(many, many, cache, torch.full((len(many),), -1, device=device), kernels=kernels)
