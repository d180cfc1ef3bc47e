"""From the pages' scores to a tile's selected pages, as in sparse/reference.py, with no sort."""

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.kernels import ranking
from fp4_backend.common.kernels.launch import follow_previous_kernel
from fp4_backend.common.kernels.ranking import FEW_AT_ONCE, MANY_AT_ONCE
from fp4_backend.sparse import sparsity
from fp4_backend.sparse.kernels.budget import KEPT_PAGES, Chooser, Requests, read_chooser, scoring_rows

_LATE_PAGES = tl.constexpr(triton.next_power_of_2(sparsity.RECENT_PAGES + 2))  # drafts may cross into a new page


@triton.jit(
    do_not_specialize=["first_tile", "table_stride", "most_pages", "fixed_share", "dense_below", "slots"],
    do_not_specialize_on_alignment=["tiles", "query_offsets", "kv_lens", "page_table"],
)
def top_pages_kernel(
    scores: tl.tensor,
    tiles: tl.tensor | None,
    first_tile: tl.tensor,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    most_pages: tl.tensor,
    fixed_share: tl.tensor,
    dense_below: tl.tensor,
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
    requests = Requests(query_offsets, kv_lens, page_table, table_stride, most_pages, fixed_share, dense_below)
    chooser = read_chooser(tiles, number, requests)
    selected += (number * tl.num_programs(1) + kv_head).to(tl.int64) * slots
    pages = None if tiles is not None else page_table + chooser.request.to(tl.int64) * table_stride
    if chooser.tokens > 0:  # the scoring may still run, but nothing before it
        _fill_other_slots(selected, slots, pages, chooser, kv_lens)
    follow_previous_kernel(DEPENDENT_LAUNCH)
    if chooser.tokens == 0:
        return

    first_page = (tl.program_id(0) * tl.num_programs(1) + kv_head).to(tl.int64) * most_pages
    ranks += first_page
    scores += first_page * ROWS
    if chooser.old + KEPT_PAGES <= FEW_AT_ONCE:
        _select(selected, slots, pages, ranks, scores, chooser, GROUP, ROWS, FEW_AT_ONCE)
    else:
        _select(selected, slots, pages, ranks, scores, chooser, GROUP, ROWS, MANY_AT_ONCE)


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
def _select(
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
        active = scoring_rows(chooser, tl.arange(0, ROWS), GROUP)[1]
        ranking.rank_by_scores(ranks, scores, chooser.old + KEPT_PAGES, active, ROWS, PAGES)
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
