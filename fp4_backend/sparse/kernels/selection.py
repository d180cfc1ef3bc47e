"""Selecting pages for each tile of queries and KV head: one launch scores them, and one takes the best."""

import torch
import triton

from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import as_rows
from fp4_backend.sparse.kernels.budget import Requests
from fp4_backend.sparse.kernels.page_scores import PageScoring, score_pages
from fp4_backend.sparse.kernels.summaries import summary_args
from fp4_backend.sparse.kernels.top_pages import top_pages_kernel
from fp4_backend.sparse.plan import Slice, SparseDecodes, SparsePlan, sparse_settings
from fp4_backend.sparse.sparsity import SCORING_ROWS

_DRAFT_ROWS = 16

_launch = Relauncher(top_pages_kernel)


def select_for_decodes(params: AttentionParams, plan: SparsePlan, decodes: SparseDecodes) -> torch.Tensor:
    """A page table for each request and KV head. Entries past a request's kept length are left unwritten."""
    query, cache = params.query, params.cache
    short, group = plan.batch.short, plan.layer.group
    tables = query.new_empty(len(short.requests), cache.kv_heads, decodes.most_pages, dtype=torch.int32)
    widths = triton.next_power_of_2(group), _DRAFT_ROWS
    rows = next((width for width in widths if width >= short.max_query_len * group), SCORING_ROWS)
    _select(tables, None, rows, decodes.most_cached, params, plan)
    return tables


def select_for_slice(params: AttentionParams, plan: SparsePlan, query_slice: Slice) -> torch.Tensor:
    """The old pages of each tile and KV head, numbered within the request, in order and padded with -1."""
    query, cache = params.query, params.cache
    selected = query.new_empty(query_slice.tiles.shape[0], cache.kv_heads, query_slice.max_selected, dtype=torch.int32)
    _select(selected, query_slice.tiles, SCORING_ROWS, query_slice.most_cached, params, plan)
    return selected


def _select(
    selected: torch.Tensor,
    tiles: torch.Tensor | None,
    rows: int,
    most_cached: int,
    params: AttentionParams,
    plan: SparsePlan,
) -> None:
    query, _, cache, _, scoring, _, _, gpu, kernels = params
    (num_tiles, kv_heads, slots), pages = selected.shape, max(most_cached // PAGE_TOKENS, 1)
    batch, rule, group = plan.batch, plan.sparsity, plan.layer.group
    together = min(max(sparse_settings().score_bytes // (kv_heads * pages * (2 * rows + 1)), 1), num_tiles)
    scores = query.new_empty(together, kv_heads, pages, rows, dtype=torch.float16)
    ranks = query.new_empty(together, kv_heads, pages, dtype=torch.uint8)
    table = batch.page_table, batch.page_table.stride(0)
    requests = Requests(batch.query_offsets, batch.kv_lens, *table, pages, rule.fixed_share, rule.dense_below)
    page_scoring = PageScoring(as_rows(query), summary_args(cache), scoring.base_2_scale)
    for first in range(0, num_tiles, together):
        some = scores[: num_tiles - first]
        if kernels.decode == "gluon" and tiles is None and rows <= _DRAFT_ROWS:
            from fp4_backend.sparse.kernels.decode_scores import score_decodes

            score_decodes(some, first, requests, page_scoring, group, gpu)
        else:
            score_pages(some, tiles, first, requests, page_scoring, group, gpu)
        _launch(
            some.shape[:2],
            query.device,
            scores,
            tiles,
            first,
            *requests,
            ranks,
            selected,
            slots,
            GROUP=group,
            ROWS=rows,
            DEPENDENT_LAUNCH=gpu.has_dependent_launch,
            num_warps=8,
            launch_pdl=gpu.has_dependent_launch,
        )
