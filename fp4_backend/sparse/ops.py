"""One step of sparse attention: plan once, then attend in each layer. The append is the dense one."""

from dataclasses import replace

import numpy as np
import torch

from fp4_backend.cache.checks import check_heads, checked_params
from fp4_backend.cache.params import AttentionParams
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch
from fp4_backend.common.checks import check_batch, check_vector
from fp4_backend.common.device import choose_kernels, device_for, is_capturing
from fp4_backend.common.scoring import allocate_lse
from fp4_backend.dense.ops import attend_to_decodes, attend_to_prefills
from fp4_backend.dense.routing import plan_decode, plan_prefill
from fp4_backend.options import Kernels
from fp4_backend.sparse import reference
from fp4_backend.sparse.plan import (
    Layer,
    SparseBuffers,
    SparseDecodes,
    SparsePlan,
    SparsePrefills,
    cut_into_slices,
    make_slice,
    shorten_prefills,
    sparse_settings,
)
from fp4_backend.sparse.sparsity import KEPT_PAGES, MAX_GROUP, Sparsity


def plan_sparse(
    batch: PagedBatch,
    heads: int,
    kv_heads: int,
    head_size: int,
    sparsity: Sparsity,
    *,
    exact_chunks: bool = True,
    buffers: SparseBuffers | None = None,
    kernels: Kernels = "auto",
) -> SparsePlan:
    """Plan a step once for all layers of this shape, when the batch's tensors are final. Never syncs.

    `exact_chunks` says whether attention will be given `key` and `value`. Give `buffers` to plan
    outside a CUDA graph that attends. A graph may hold requests of up to 8 queries only.
    """
    device = batch.kv_lens.device
    gpu = device_for(device, kernels)
    check_batch(batch, device)
    check_heads(heads, kv_heads, head_size)
    if heads // kv_heads > MAX_GROUP:
        raise ValueError(f"sparse attention takes up to {MAX_GROUP} heads a KV head, not {heads // kv_heads}")
    if buffers is not None:
        check_vector("buffers.kept_lens", buffers.kept_lens, torch.int32, len(batch.short.requests), device)
    plan = SparsePlan(batch, Layer(heads, kv_heads, head_size), sparsity, exact_chunks, kernels)
    if choose_kernels(gpu, kernels).general == "reference":
        return plan
    decodes = _plan_decodes(plan, buffers) if batch.short.tokens else None
    return replace(plan, decodes=decodes, prefills=_plan_prefills(plan) if batch.long.tokens else None)


def sparse_attention(
    query: torch.Tensor,
    cache: PagedCache,
    plan: SparsePlan,
    *,
    key: torch.Tensor | None = None,
    value: torch.Tensor | None = None,
    scale: float | None = None,
    soft_cap: float | None = None,
    sinks: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
) -> torch.Tensor:
    """`paged_attention` on the plan's batch, over the pages that each tile of queries and KV head selects."""
    if cache.summaries is None:
        raise ValueError("this cache has no page summaries; allocate it with summaries=True")
    params = checked_params(
        query,
        key,
        value,
        cache,
        plan.batch,
        scale=scale,
        soft_cap=soft_cap,
        sinks=sinks,
        out=out,
        lse=lse,
        kernels=plan.kernels,
    )
    if (plan.layer, plan.exact_chunks) != ((query.shape[1], cache.kv_heads, cache.head_size), params.exact_chunks):
        raise ValueError("plan was made for other heads or exact_chunks; call plan_sparse for this layer")
    attend_sparsely(params, plan)
    return params.out


def attend_sparsely(params: AttentionParams, plan: SparsePlan) -> None:
    """The dense kernels do most of it, on batches that are shortened by the pages that are skipped."""
    if params.kernels.general == "reference":
        reference.sparse_attention(params, plan)
    if (decodes := plan.decodes) is not None:
        from fp4_backend.sparse.kernels.selection import select_for_decodes

        tables = select_for_decodes(params, plan, decodes)
        attend_to_decodes(params._replace(batch=decodes.shortened), decodes.plan, head_tables=tables)
    if (prefills := plan.prefills) is not None:
        from fp4_backend.sparse.kernels.prefill import add_selected_pages

        query, lse = params.query, params.lse
        _refuse_capture(query.device)
        lse = allocate_lse(query) if lse is None else lse
        params = params._replace(lse=lse).keeping_query()
        attend_to_prefills(params._replace(batch=prefills.shortened), prefills.plan)
        for query_slice in prefills.slices:
            add_selected_pages(params, plan, query_slice)


def sparse_workspace_bytes() -> int:
    """The most that a layer allocates beside the dense kernels' own, which is freed by then."""
    sizes = sparse_settings()
    return sizes.selection_bytes + max(sizes.score_bytes, sizes.partial_bytes + sizes.round_bytes)


def _plan_decodes(plan: SparsePlan, buffers: SparseBuffers | None) -> SparseDecodes:
    from fp4_backend.sparse.kernels.budget import shorten_decodes

    batch, width = plan.batch, plan.batch.page_table.shape[1]
    kept_lens = batch.kv_lens.new_empty(len(batch.short.requests)) if buffers is None else buffers.kept_lens
    shorten_decodes(kept_lens, batch, plan.sparsity)
    # Beside its full pages, a request has an unfilled one, and its drafts may cross into another.
    most_pages = min(plan.sparsity.max_selected(width * PAGE_TOKENS) + KEPT_PAGES + 2, width)
    shortened = batch.only_short(kept_lens, min(batch.max_kv_len, most_pages * PAGE_TOKENS))
    tasks = None if buffers is None else buffers.tasks
    decode_plan = plan_decode(shortened, *plan.layer, tasks=tasks, kernels=plan.kernels)
    return SparseDecodes(shortened, decode_plan, width * PAGE_TOKENS, most_pages)


def _plan_prefills(plan: SparsePlan) -> SparsePrefills:
    batch = plan.batch
    if batch.host_lengths is None:
        raise ValueError("a sparse prefill needs the lengths on the host; pass host_kv_lens to PagedBatch.from_offsets")
    _refuse_capture(batch.kv_lens.device)
    cuts = list(cut_into_slices(batch.long, batch.host_lengths, plan.layer, plan.sparsity, sparse_settings()))
    slices = [make_slice(pieces, plan.layer, plan.sparsity, batch.page_table) for pieces in cuts]
    shortened = shorten_prefills(batch, np.unique([piece.request for pieces in cuts for piece in pieces]))
    dense_plan = plan_prefill(shortened, *plan.layer, exact_chunks=plan.exact_chunks, kernels=plan.kernels)
    return SparsePrefills(shortened, dense_plan, slices)


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise ValueError("a sparse prefill cannot be captured in a CUDA graph; capture steps of up to 8 queries only")
