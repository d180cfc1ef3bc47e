"""Selecting pages for each tile of queries and KV head: one launch scores them, and one takes the best."""

from collections.abc import Callable
from functools import partial

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.kernels import ranking
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.ranking import FEW_AT_ONCE, MANY_AT_ONCE
from fp4_backend.options import MAX_SHORT_QUERIES
from fp4_backend.sparse import sparsity
from fp4_backend.sparse.kernels.budget import KEPT_PAGES, Chooser, Requests, read_chooser, row_tokens
from fp4_backend.sparse.kernels.key_scores import quantized_row_bytes, score_by_keys
from fp4_backend.sparse.kernels.sign_scores import score_by_signs
from fp4_backend.sparse.plan import Slice, SparseDecodes, SparsePlan, sparse_settings
from fp4_backend.sparse.sparsity import tile_rows

_DRAFT_ROWS = 16

_LATE_PAGES = tl.constexpr(triton.next_power_of_2(sparsity.RECENT_PAGES + 2))  # drafts may cross into a new page


def select_for_decodes(params: AttentionParams, plan: SparsePlan, decodes: SparseDecodes) -> torch.Tensor:
    """A page table for each request and KV head. Entries past a request's kept length are left unwritten."""
    query, cache = params.query, params.cache
    short, group = plan.batch.short, plan.layer.group
    tables = query.new_empty(len(short.requests), cache.kv_heads, decodes.most_pages, dtype=torch.int32)
    widths = triton.next_power_of_2(group), _DRAFT_ROWS, triton.next_power_of_2(MAX_SHORT_QUERIES * group)
    rows = next(width for width in widths if width >= short.max_query_len * group)
    score = score_by_signs
    if params.kernels.decode == "gluon":
        from fp4_backend.sparse.kernels.tuned_sign_scores import score_by_signs as score
    _select(tables, None, score, rows, decodes.most_cached, params, plan)
    return tables


def select_for_slice(params: AttentionParams, plan: SparsePlan, query_slice: Slice) -> torch.Tensor:
    """The old pages of each tile and KV head, numbered within the request, in order and padded with -1."""
    query, cache = params.query, params.cache
    selected = query.new_empty(query_slice.tiles.shape[0], cache.kv_heads, query_slice.max_selected, dtype=torch.int32)
    score = partial(score_by_keys, query_slice)
    _select(selected, query_slice.tiles, score, tile_rows(cache.head_size), query_slice.most_cached, params, plan)
    return selected


def _select(
    selected: torch.Tensor,
    tiles: torch.Tensor | None,
    score: Callable[[torch.Tensor, int, Requests, AttentionParams], None],
    rows: int,
    most_cached: int,
    params: AttentionParams,
    plan: SparsePlan,
) -> None:
    """`score` fills FP16 [tile from the given one, KV head, page, row], in base 2."""
    query, gpu = params.query, params.gpu
    (num_tiles, kv_heads, slots), pages = selected.shape, max(most_cached // PAGE_TOKENS, 1)
    batch, rule, group = plan.batch, plan.sparsity, plan.layer.group
    tile_bytes = kv_heads * (pages * (2 * rows + 1) + rows * quantized_row_bytes(query.shape[2]))
    together = min(max(sparse_settings().score_bytes // tile_bytes, 1), num_tiles)
    scores = query.new_empty(together, kv_heads, pages, rows, dtype=torch.float16)
    ranks = query.new_empty(together, kv_heads, pages, dtype=torch.uint8)
    table = batch.page_table, batch.page_table.stride(0)
    requests = Requests(batch.query_offsets, batch.kv_lens, *table, pages, rule.fixed_share, rule.dense_below)
    for first in range(0, num_tiles, together):
        some = scores[: num_tiles - first]
        score(some, first, requests, params)
        _launch(
            some.shape[:2],
            query.device,
            scores,
            tiles,
            first,
            requests,
            ranks,
            selected,
            slots,
            GROUP=group,
            ROWS=rows,
            DEPENDENT_LAUNCH=gpu.has_dependent_launch,
            num_warps=8,
            launch_pdl=gpu.has_dependent_launch,
        )


@triton.jit(do_not_specialize=["first_tile", "requests", "slots"], do_not_specialize_on_alignment=["tiles"])
def top_pages_kernel(
    scores: tl.tensor,
    tiles: tl.tensor | None,
    first_tile: tl.tensor,
    requests: Requests,
    ranks: tl.tensor,
    selected: tl.tensor,
    slots: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The grid is (tile, KV head), and `selected` is [tile, KV head, slot].

    A prefill's tile gets the numbers of its old pages, in order, and then -1. A decode, which has
    no `tiles`, gets a page table of all that it reads.
    """
    kv_head, number = tl.program_id(1), first_tile + tl.program_id(0)
    chooser = read_chooser(tiles, number, requests)
    selected += (number * tl.num_programs(1) + kv_head).to(tl.int64) * slots
    pages = None if tiles is not None else requests.page_table + chooser.request.to(tl.int64) * requests.table_stride
    if chooser.tokens > 0:  # the scoring may still run, but nothing before it
        _fill_other_slots(selected, slots, pages, chooser, requests.kv_lens)
    follow_previous_kernel(DEPENDENT_LAUNCH)
    if chooser.tokens == 0:
        return

    first_page = (tl.program_id(0) * tl.num_programs(1) + kv_head).to(tl.int64) * requests.most_pages
    ranks += first_page
    scores += first_page * ROWS
    if chooser.old + KEPT_PAGES <= FEW_AT_ONCE:
        _take_best(selected, slots, pages, ranks, scores, chooser, GROUP, ROWS, FEW_AT_ONCE)
    else:
        _take_best(selected, slots, pages, ranks, scores, chooser, GROUP, ROWS, MANY_AT_ONCE)


@triton.jit
def _fill_other_slots(
    selected: tl.tensor, slots: tl.tensor, pages: tl.tensor | None, chooser: Chooser, kv_lens: tl.tensor
) -> None:
    if pages is None:
        for first in range(chooser.num_selected, slots, FEW_AT_ONCE):
            unused = first + tl.arange(0, FEW_AT_ONCE)
            tl.store(selected + unused, -1, unused < slots)
    else:
        late = 1 + tl.arange(0, _LATE_PAGES)
        exists = (chooser.old + late) * PAGE < tl.load(kv_lens + chooser.request)
        tl.store(selected + chooser.num_selected + late, tl.load(pages + chooser.old + late, exists), exists)
        tl.store(selected, tl.load(pages))


@triton.jit
def _take_best(
    selected: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor | None,
    ranks: tl.tensor,
    scores: tl.tensor,
    chooser: Chooser,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    chooses, cutoff = chooser.num_selected < chooser.old, ranking.every_rank()
    if chooses:
        active = row_tokens(chooser, tl.arange(0, ROWS), GROUP)[1]
        scored = chooser.old + (1 if pages is None else KEPT_PAGES)  # a prefill's first score stands for all kept keys
        ranking.rank_by_scores(ranks, scores, scored, active, ROWS, PAGES)
        tl.debug_barrier()
        cutoff = ranking.find_cutoff(ranks, 1, chooser.old + 1, chooser.num_selected, PAGES)

    for first in range(1, chooser.old + 1, PAGES):
        page = first + tl.arange(0, PAGES)
        is_old = page <= chooser.old
        entry = page if pages is None else tl.load(pages + page, is_old)
        rank = tl.load(ranks + page, is_old & chooses, 0).to(tl.int32)
        chosen, so_far = ranking.select(cutoff, rank, is_old)
        slot = so_far - (1 if pages is None else 0)
        tl.store(selected + slot, entry, chosen & (slot < slots))
        if first + PAGES <= chooser.old:
            cutoff = ranking.advance(cutoff, rank, is_old)


_launch = Relauncher(top_pages_kernel)
