"""Selecting pages for each tile of queries and KV head: one launch scores them, and one picks."""

import torch
import triton

from fp4_backend.cache import PagedCache
from fp4_backend.device import DeviceInfo
from fp4_backend.formats import PAGE_TOKENS, SUMMARY_RATIO
from fp4_backend.kernels.triton.launch import Relauncher
from fp4_backend.kernels.triton.page_picks import page_picks_kernel
from fp4_backend.kernels.triton.page_scores import page_scores_kernel
from fp4_backend.kernels.triton.rows import as_rows
from fp4_backend.kernels.triton.summaries import summary_args
from fp4_backend.metadata.scoring import Scoring
from fp4_backend.metadata.sparse_plan import Slice, SparseDecodes, SparsePlan
from fp4_backend.metadata.sparsity import VOTING_ROWS
from fp4_backend.tuning import sparse_settings

_PROGRAMS_PER_MULTIPROCESSOR = 6
_DRAFT_ROWS = 16
_MIN_RUNS = 4  # so that one long request among many short ones is still shared out
_MIN_RUN_PAGES = 32

_score, _pick = Relauncher(page_scores_kernel), Relauncher(page_picks_kernel)


def select_for_decodes(
    query: torch.Tensor,
    cache: PagedCache,
    plan: SparsePlan,
    decodes: SparseDecodes,
    scoring: Scoring,
    device: DeviceInfo,
) -> torch.Tensor:
    """A page table for each request and KV head. Entries past a request's kept length are left unwritten."""
    short, group = plan.batch.short, plan.layer.group
    tables = query.new_empty(len(short.requests), cache.kv_heads, decodes.most_pages, dtype=torch.int32)
    widths = triton.next_power_of_2(group), _DRAFT_ROWS
    rows = next((width for width in widths if width >= short.max_query_len * group), VOTING_ROWS)
    _select(tables, None, rows, decodes.most_cached, query, cache, plan, scoring, device)
    return tables


def select_for_slice(
    query: torch.Tensor, cache: PagedCache, plan: SparsePlan, part: Slice, scoring: Scoring, device: DeviceInfo
) -> torch.Tensor:
    """The old pages of each tile and KV head, numbered within the request, in order and padded with -1."""
    picked = query.new_empty(part.tiles.shape[0], cache.kv_heads, part.most_picks, dtype=torch.int32)
    _select(picked, part.tiles, VOTING_ROWS, part.most_cached, query, cache, plan, scoring, device)
    return picked


def _select(
    picked: torch.Tensor,
    tiles: torch.Tensor | None,
    rows: int,
    most_cached: int,
    query: torch.Tensor,
    cache: PagedCache,
    plan: SparsePlan,
    scoring: Scoring,
    device: DeviceInfo,
) -> None:
    (num_tiles, kv_heads, slots), pages = picked.shape, max(most_cached // PAGE_TOKENS, 1)
    batch, rule, sizes = plan.batch, plan.sparsity, {"GROUP": plan.layer.group, "ROWS": rows}
    together = min(max(sparse_settings().score_bytes // (kv_heads * pages * (2 * rows + 1)), 1), num_tiles)
    scores = query.new_empty(together, kv_heads, pages, rows, dtype=torch.float16)
    ranks = query.new_empty(together, kv_heads, pages, dtype=torch.uint8)
    requests = batch.query_offsets, batch.kv_lens, batch.page_table, batch.page_table.stride(0)
    for first in range(0, num_tiles, together):
        grid = min(together, num_tiles - first), kv_heads
        runs = max(device.multiprocessors * _PROGRAMS_PER_MULTIPROCESSOR // (grid[0] * kv_heads), _MIN_RUNS)
        shared = scores, tiles, first, *requests, pages, rule.share_parts, rule.dense_below
        _score(
            (*grid, min(runs, -(-pages // _MIN_RUN_PAGES))),
            query.device,
            *shared,
            as_rows(query),
            summary_args(cache),
            scoring.base_2_scale,
            **sizes,
            CHANNELS=cache.head_size // SUMMARY_RATIO,
            PAGES=8 if cache.head_size <= 128 else 4,
            num_warps=4,  # each takes whole pages, so they exchange nothing
        )
        _pick(grid, query.device, *shared, ranks, picked, slots, **sizes, num_warps=8)
