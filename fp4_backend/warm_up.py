"""Compiling, ahead of time, every kernel that a layer can launch."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fp4_backend.cache.ops import plan_ring
from fp4_backend.cache.params import AttentionParams
from fp4_backend.cache.tensors import RingIndex
from fp4_backend.common.background import compile_kernels_of
from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch, Span
from fp4_backend.common.tuning import tuning_table
from fp4_backend.dense.cascade import attend_in_cascade
from fp4_backend.dense.lookahead.ops import LookaheadPlan, look_ahead
from fp4_backend.dense.prefill.ops import forget_prefill_plans
from fp4_backend.dense.routing import plan_prefill
from fp4_backend.layer import AttentionLayer, append
from fp4_backend.native.ops import plan_native
from fp4_backend.options import MAX_SHORT_QUERIES, PrefillBits
from fp4_backend.paged import paged_append, paged_attention
from fp4_backend.sparse.ops import plan_sparse, sparse_attention
from fp4_backend.sparse.sparsity import Sparsity

# Query lengths that between them reach each kernel's rows.
_QUERY_LENS = (1, 2, 4, MAX_SHORT_QUERIES, 16, 32, PAGE_TOKENS, 2 * PAGE_TOKENS)
_MOST_TOKENS = 1 << 20
_PAGES_TO_CUT = 32  # a prefix that is unpacked, and long enough for its tasks to be cut
_UNPACKING_QUERIES = _PAGES_TO_CUT * PAGE_TOKENS // 4  # too many, behind so short a prefix, for the wide kernel
_PAGES_TO_SPLIT = (8, 128)  # prefixes whose selected pages leave few partial results, and many
_EVERY_PAGE = Sparsity(1, dense_below=_MOST_TOKENS)


def warm_up(layer: AttentionLayer, dtype: torch.dtype) -> None:
    """Start compiling, in the background. `await_kernels` waits for the end."""
    compile_kernels_of(partial(_run_tiny_steps, layer, dtype))


def _run_tiny_steps(layer: AttentionLayer, dtype: torch.dtype) -> None:
    """On a scratch cache. The separate operations can reach kernels that so small a plan would not."""
    from fp4_backend.cache.kernels.append import MANY_VALUES

    heads, kv_heads, head_size, window, exact_chunks, layer_sparsity, native, kernels, *_ = layer.kind
    device, scoring, residual_planes = layer.device, layer.scoring, layer.options.stored_planes
    ring = RingIndex.allocate(layer.max_requests, ring_tokens=layer.options.ring_tokens, device=device)
    cache = layer.allocate_cache(1, ring)
    cache = replace(cache, residuals=torch.zeros_like(cache.residuals))
    tokens = _UNPACKING_QUERIES if residual_planes is None else max(_UNPACKING_QUERIES, 2 * ring.rows)
    # The last quarter of a request that is long enough for 8 bits is too much for the wide kernel.
    long_chunk = tuning_table()["prefill"]["eight_bit_keys"] // 4 if layer.kind.prefill_bits == 8 else 0
    tokens = max(tokens, long_chunk)
    query = torch.zeros(tokens, heads, head_size, dtype=dtype, device=device)
    key = torch.zeros(tokens, kv_heads, head_size, dtype=dtype, device=device)
    value, out = (rows[..., : cache.value_size].contiguous() for rows in (key, query))
    lse = torch.zeros(tokens, heads, dtype=torch.float32, device=device)
    table = torch.zeros(1, _MOST_TOKENS // PAGE_TOKENS, dtype=torch.int32, device=device)

    def attend(batch: PagedBatch, sparsity: Sparsity = _EVERY_PAGE, bits: PrefillBits = 16) -> None:
        queries = query[: batch.num_tokens]
        given: dict[str, Any] = {"soft_cap": scoring.soft_cap, "sinks": scoring.sinks}
        if exact_chunks:
            given |= {"key": key[: batch.num_tokens], "value": value[: batch.num_tokens]}
        if layer.both_ways:
            given["lse"] = lse[: batch.num_tokens]
        if native is not None and batch.host_lengths is not None:
            heads_of_layer = heads, kv_heads, head_size
            given["prefill_plan"] = plan_native(
                batch, *heads_of_layer, native, window=window, exact_chunks=exact_chunks, kernels=kernels
            )
        if bits == 8:
            given["prefill_plan"] = plan_prefill(
                batch, heads, kv_heads, head_size, window=window, exact_chunks=exact_chunks, bits=8, kernels=kernels
            )
        if layer_sparsity is None:
            paged_attention(queries, cache, batch, **given, window=window, alibi_slopes=scoring.slopes, kernels=kernels)
        else:
            plan = plan_sparse(batch, heads, kv_heads, head_size, sparsity, exact_chunks=exact_chunks, kernels=kernels)
            sparse_attention(queries, cache, plan, **given)

    batch = PagedBatch.from_lengths([1], [1], table)
    plan_ring(ring, batch, kernels=kernels)
    paged_append(key[:1], value[:1], cache, batch, kernels=kernels)
    for query_len in _QUERY_LENS:
        batch = PagedBatch.from_lengths([query_len], [query_len], table)
        attend(batch)
        attend(replace(batch, max_kv_len=_MOST_TOKENS))
        attend(replace(batch, drafts=None))

    attend(PagedBatch.from_lengths([_UNPACKING_QUERIES], [_PAGES_TO_CUT * PAGE_TOKENS], table))
    if long_chunk:
        attend(PagedBatch.from_lengths([long_chunk], [4 * long_chunk], table), bits=8)
    if residual_planes is not None:  # the fullest batch selects its tiles by another variant
        for query_lens in [1] * ring.rows, [2] * ring.rows:
            attend(PagedBatch.from_lengths(query_lens, query_lens, table[:, :1].expand(ring.rows, 1)))
    if layer_sparsity is not None:
        for pages in _PAGES_TO_SPLIT:
            batch = PagedBatch.from_lengths([1], [pages * PAGE_TOKENS], table)
            as_prefill = replace(batch, decodes=Span(range(0), range(0), 1), prefills=batch.decodes, drafts=None)
            attend(as_prefill, Sparsity(1, 0, min_chunk=1))
    if cascades := layer.make_cascade_planner():
        requests = min(layer.max_requests, cascades.wide.rows)
        for query_len in _QUERY_LENS[: _QUERY_LENS.index(MAX_SHORT_QUERIES) + 1]:
            lengths = [query_len] * requests
            batch = PagedBatch.from_lengths(lengths, lengths, table[:, :1].expand(requests, 1))
            if cascade := cascades.plan(batch):
                chunk = (key, value) if exact_chunks else None
                params = AttentionParams(query, chunk, cache, batch, scoring, out, None, layer.gpu, layer.kernels)
                attend_in_cascade(params, cascade)
    if layer.both_ways:
        batch = PagedBatch.from_lengths([2], [2], table)
        params = AttentionParams(query, (key, value), cache, batch, scoring, out, lse, layer.gpu, layer.kernels)
        look_ahead(params, LookaheadPlan([range(2)], batch.query_offsets[None]))
    forget_prefill_plans()  # their kernel has not run
    many = key.new_zeros(-(-MANY_VALUES // (kv_heads * head_size)), kv_heads, head_size)
    slots = torch.full((len(many),), -1, device=device)
    append(many, many[..., : cache.value_size], cache, slots, layer.gpu, layer.kernels, quarantine=False)
