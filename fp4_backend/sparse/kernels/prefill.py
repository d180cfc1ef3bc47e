"""Adding a slice's selected pages to the result that the dense prefill left for its other keys."""

import math

import torch

from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.csr.kernels import block_csr
from fp4_backend.common.csr.table import Selections
from fp4_backend.common.kernels.combine import allocate_partials, combine
from fp4_backend.sparse.kernels.query_pass import query_pass
from fp4_backend.sparse.kernels.selection import select_for_slice
from fp4_backend.sparse.plan import Slice, SparsePlan, sparse_settings

_PROGRAMS_PER_MULTIPROCESSOR = 2
_MIN_SPLIT_PAGES = 4
_MAX_SPLITS = 64


def add_selected_pages(params: AttentionParams, plan: SparsePlan, query_slice: Slice) -> None:
    query, _, cache, _, scoring, out, lse, gpu, kernels = params
    assert lse is not None
    selected = select_for_slice(params, plan, query_slice)
    lengths, blocks = (query_slice.cu_seqlens, query_slice.kv_lens), query_slice.block_pages.shape[0]
    csr = block_csr(
        Selections(
            selected[None], None, query_slice.max_selected, *lengths, PAGE_TOKENS, plan.layer.tile_tokens, blocks
        )
    )
    splits = min(
        gpu.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR // (selected.shape[0] * cache.kv_heads),
        query_slice.max_selected // _MIN_SPLIT_PAGES,
        sparse_settings().partial_bytes // (len(query_slice.tokens) * plan.layer.partial_bytes),
        _MAX_SPLITS,
    )

    # The first split continues from the dense result, which holds the sinks' share already.
    tokens = slice(query_slice.tokens.start, query_slice.tokens.stop)
    partials = allocate_partials((len(query_slice.tokens), query.shape[1], max(splits, 1)), query)
    partials.outputs[:, :, 0] = out[tokens]
    torch.mul(lse[tokens], math.log2(math.e), out=partials.log_sums[:, :, 0])
    partials.log_sums[:, :, 1:] = -math.inf
    query_pass(query, cache, query_slice, selected, csr, scoring, partials, gpu, kernels.tuned_prefill)
    combine(partials, tokens.start, None, out, lse, gpu)
