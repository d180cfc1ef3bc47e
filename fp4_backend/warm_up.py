"""Compiling, ahead of time, every kernel that a layer can launch."""

from dataclasses import replace
from itertools import product
from typing import Any

import torch

from fp4_backend.cache.ops import plan_ring
from fp4_backend.cache.tensors import PagedCache, RingIndex
from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch, Span
from fp4_backend.dense.prefill.ops import forget_prefill_plans
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.formats import LATENT_SIZE, ROW_SIZE
from fp4_backend.mla.ops import gather_latents, latent_append, latent_decode
from fp4_backend.native.ops import plan_native
from fp4_backend.native.plan import Recipe
from fp4_backend.options import MAX_SHORT_QUERIES, SPARSE_PASSES, Kernels, ResidualPlanes
from fp4_backend.paged import append_to_slots, paged_append, paged_attention
from fp4_backend.sparse.ops import plan_sparse, sparse_attention
from fp4_backend.sparse.sparsity import Sparsity

# Query lengths, and bounds on the KV length, that between them reach each tiling and each combine.
_QUERY_LENS = (1, 2, MAX_SHORT_QUERIES, PAGE_TOKENS)
_KV_BOUNDS = (PAGE_TOKENS, 16 * PAGE_TOKENS, 1 << 20)
_PAGES_TO_CUT = 32  # a prefix that is unpacked, and long enough for its tasks to be cut
_PAGES_TO_SPLIT = (8, 128)  # prefixes whose picks leave few partial results, and many
_EVERY_PAGE = Sparsity(1, dense_below=_KV_BOUNDS[-1])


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
    alibi_slopes: torch.Tensor | None = None,
    kernels: Kernels = "auto",
    smoothing: torch.Tensor | None = None,
    value_smoothing: torch.Tensor | None = None,
    refit_keys: bool = True,
    summary_channels: torch.Tensor | None = None,
    residual_planes: ResidualPlanes | None = None,
    native: Recipe | None = None,
) -> None:
    """Run tiny steps on a scratch cache, with `ring` as a scratch index of the real one's size.

    With `summary_channels`, the kernels are those of sparse attention. With `native`, prefills are all-FP4.
    """
    from fp4_backend.cache.kernels.append import MANY_VALUES

    device = ring.page_rows.device
    sections: dict[str, Any] = {"summary_channels": summary_channels, "residual_planes": residual_planes}
    recipe: dict[str, Any] = {"smoothing": smoothing, "value_smoothing": value_smoothing, "refit_keys": refit_keys}
    cache = PagedCache.allocate(1, kv_heads, head_size, ring, **recipe, **sections)
    tokens = PAGE_TOKENS if residual_planes is None else max(PAGE_TOKENS, 2 * ring.rows)
    query = torch.zeros(tokens, heads, head_size, dtype=dtype, device=device)
    key = torch.zeros(tokens, kv_heads, head_size, dtype=dtype, device=device)
    table = torch.zeros(1, _KV_BOUNDS[-1] // PAGE_TOKENS, dtype=torch.int32, device=device)

    def attend(batch: PagedBatch, sparsity: Sparsity = _EVERY_PAGE) -> None:
        queries, chunk = query[: batch.num_tokens], key[: batch.num_tokens] if exact_chunks else None
        layer: dict[str, Any] = {"key": chunk, "value": chunk, "soft_cap": soft_cap, "sinks": sinks}
        if native is not None and batch.host_lengths is not None:
            heads_of_layer = heads, kv_heads, head_size
            layer["prefill_plan"] = plan_native(
                batch, *heads_of_layer, native, exact_chunks=exact_chunks, kernels=kernels
            )
        if summary_channels is None:
            paged_attention(queries, cache, batch, **layer, alibi_slopes=alibi_slopes, kernels=kernels)
        else:
            plan = plan_sparse(batch, heads, kv_heads, head_size, sparsity, exact_chunks=exact_chunks, kernels=kernels)
            sparse_attention(queries, cache, plan, **layer)

    for query_len in _QUERY_LENS:
        batch = PagedBatch.from_lengths([query_len], [query_len], table)
        plan_ring(ring, batch, kernels=kernels)
        paged_append(key[:query_len], key[:query_len], cache, batch, kernels=kernels)
        attend(batch)
        for bound in _KV_BOUNDS:
            lengths = None if summary_channels is None else batch.host_lengths  # a sparse step always has them
            attend(replace(batch, max_kv_len=bound, drafts=None, host_lengths=lengths))
            attend(replace(batch, max_kv_len=bound))

    attend(PagedBatch.from_lengths([PAGE_TOKENS], [_PAGES_TO_CUT * PAGE_TOKENS], table))
    if residual_planes is not None:  # the fullest batch selects its tiles by another variant
        for query_lens in [1] * ring.rows, [2] * ring.rows:
            attend(PagedBatch.from_lengths(query_lens, query_lens, table[:, :1].expand(ring.rows, 1)))
    if summary_channels is not None:
        for way, pages in product(SPARSE_PASSES, _PAGES_TO_SPLIT):
            batch = PagedBatch.from_lengths([1], [pages * PAGE_TOKENS], table)
            as_prefill = replace(batch, decodes=Span(range(0), range(0), 1), prefills=batch.decodes, drafts=None)
            attend(as_prefill, Sparsity(1, 0, way))
    forget_prefill_plans()  # an engine may discard the memory that it loaded weights in
    many = key.new_zeros(-(-MANY_VALUES // (kv_heads * head_size)), kv_heads, head_size)
    append_to_slots(many, many, cache, torch.full((len(many),), -1, device=device), kernels=kernels)


def warm_up_latent(
    heads: int, dtype: torch.dtype, ring: RingIndex, *, smoothing: torch.Tensor | None = None, kernels: Kernels = "auto"
) -> None:
    """`warm_up` for an MLA layer."""
    device, cache = ring.page_rows.device, LatentCache.allocate(2, ring, smoothing=smoothing)
    table = torch.arange(ring.rows, dtype=torch.int32, device=device)[:, None] % 2  # two requests have tokens
    # Query lengths reach each width of the kernel, and numbers of requests each combine.
    for queries, requests in product([1 << power for power in range(ring.depth.bit_length())], (1, ring.rows)):
        lengths = [queries] * min(requests, 2) + [0] * (requests - 2)
        batch = PagedBatch.from_lengths(lengths, lengths, table[:requests])
        rows = torch.zeros(batch.num_tokens, heads, ROW_SIZE, dtype=dtype, device=device)
        latent, rope = rows[..., :LATENT_SIZE], rows[..., LATENT_SIZE:]
        plan_ring(ring, batch, kernels=kernels)
        latent_append(latent[:, 0], rope[:, 0], cache, batch, kernels=kernels)
        latent_decode(latent, rope, cache, batch, scale=1, kernels=kernels)
    gather_latents(cache, table, table[0], batch.query_offsets, rows[:, 0], kernels=kernels)
