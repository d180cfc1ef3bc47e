"""Selecting pages for each tile of queries and KV head: one launch scores them, and one picks."""

import torch
import triton

from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import as_rows
from fp4_backend.sparse.kernels.budget import Requests
from fp4_backend.sparse.kernels.page_scores import Voting, score_pages
from fp4_backend.sparse.kernels.summaries import summary_args
from fp4_backend.sparse.kernels.top_pages import page_picks_kernel
from fp4_backend.sparse.plan import Slice, SparseDecodes, SparsePlan, sparse_settings
from fp4_backend.sparse.sparsity import VOTING_ROWS

_DRAFT_ROWS = 16

_pick = Relauncher(page_picks_kernel)


def select_for_decodes(params: AttentionParams, plan: SparsePlan, decodes: SparseDecodes) -> torch.Tensor:
    """A page table for each request and KV head. Entries past a request's kept length are left unwritten."""
    query, cache = params.query, params.cache
    short, group = plan.batch.short, plan.layer.group
    tables = query.new_empty(len(short.requests), cache.kv_heads, decodes.most_pages, dtype=torch.int32)
    widths = triton.next_power_of_2(group), _DRAFT_ROWS
    rows = next((width for width in widths if width >= short.max_query_len * group), VOTING_ROWS)
    _select(tables, None, rows, decodes.most_cached, params, plan)
    return tables


def select_for_slice(params: AttentionParams, plan: SparsePlan, part: Slice) -> torch.Tensor:
    """The old pages of each tile and KV head, numbered within the request, in order and padded with -1."""
    query, cache = params.query, params.cache
    picked = query.new_empty(part.tiles.shape[0], cache.kv_heads, part.most_picks, dtype=torch.int32)
    _select(picked, part.tiles, VOTING_ROWS, part.most_cached, params, plan)
    return picked


def _select(
    picked: torch.Tensor,
    tiles: torch.Tensor | None,
    rows: int,
    most_cached: int,
    params: AttentionParams,
    plan: SparsePlan,
) -> None:
    query, _, cache, _, scoring, _, _, device, kernels = params
    (num_tiles, kv_heads, slots), pages = picked.shape, max(most_cached // PAGE_TOKENS, 1)
    batch, rule, group = plan.batch, plan.sparsity, plan.layer.group
    together = min(max(sparse_settings().score_bytes // (kv_heads * pages * (2 * rows + 1)), 1), num_tiles)
    scores = query.new_empty(together, kv_heads, pages, rows, dtype=torch.float16)
    ranks = query.new_empty(together, kv_heads, pages, dtype=torch.uint8)
    table = batch.page_table, batch.page_table.stride(0)
    requests = Requests(batch.query_offsets, batch.kv_lens, *table, pages, rule.share_parts, rule.dense_below)
    voting = Voting(as_rows(query), summary_args(cache), scoring.base_2_scale)
    for first in range(0, num_tiles, together):
        some = scores[: num_tiles - first]
        if kernels.decode == "gluon" and tiles is None and rows <= _DRAFT_ROWS:
            from fp4_backend.sparse.kernels.decode_scores import score_decodes

            score_decodes(some, first, requests, voting, group, device)
        else:
            score_pages(some, tiles, first, requests, voting, group, device)
        _pick(
            some.shape[:2],
            query.device,
            scores,
            tiles,
            first,
            *requests,
            ranks,
            picked,
            slots,
            GROUP=group,
            ROWS=rows,
            DEPENDENT_LAUNCH=device.has_dependent_launch,
            num_warps=8,
            launch_pdl=device.has_dependent_launch,
        )
