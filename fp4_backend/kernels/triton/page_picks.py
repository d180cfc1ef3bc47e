"""From the pages' scores to a tile's picks, as reference/selection.py makes them, with no sort."""

import triton
import triton.language as tl

from fp4_backend.kernels.triton.dependent_launch import follow_previous_kernel
from fp4_backend.kernels.triton.layout import PAGE
from fp4_backend.kernels.triton.page_budget import KEPT_PAGES, Chooser, Requests, read_chooser, voters
from fp4_backend.kernels.triton.softmax import NO_SCORE_YET, log_and_inverse
from fp4_backend.metadata import sparsity

_RANKS = tl.constexpr(sparsity.RANKS)
_RANKS_PER_DOUBLING = tl.constexpr(sparsity.RANKS_PER_DOUBLING)
_FEWEST_VOTES = tl.constexpr(2.0**-100)  # far below the lowest rank
_SCORES_AT_ONCE = tl.constexpr(8192)
_FEW_PAGES, _MANY_PAGES = tl.constexpr(512), tl.constexpr(2048)  # taken at once, in a short request and a long one
_LATE_PAGES = tl.constexpr(triton.next_power_of_2(sparsity.RECENT_PAGES + 2))  # drafts may cross into a new page


@triton.jit(
    do_not_specialize=["first_tile", "table_stride", "most_pages", "share_parts", "dense_below", "slots"],
    do_not_specialize_on_alignment=["tiles", "query_offsets", "kv_lens", "page_table"],
)
def page_picks_kernel(
    scores: tl.tensor,
    tiles: tl.tensor | None,
    first_tile: tl.tensor,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    most_pages: tl.tensor,
    share_parts: tl.tensor,
    dense_below: tl.tensor,
    ranks: tl.tensor,
    picked: tl.tensor,
    slots: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """The grid is (tile, KV head), and `picked` is [tile, KV head, slot].

    A prefill's tile gets the numbers of its old pages, in order, and then -1. A decode, which has
    no `tiles`, gets a page table of all that it reads.
    """
    kv_head, number = tl.program_id(1), first_tile + tl.program_id(0)
    requests = Requests(query_offsets, kv_lens, page_table, table_stride, most_pages, share_parts, dense_below)
    chooser = read_chooser(tiles, number, requests)
    picked += (number * tl.num_programs(1) + kv_head).to(tl.int64) * slots
    pages = None if tiles is not None else page_table + chooser.request.to(tl.int64) * table_stride
    if chooser.tokens > 0:  # the scoring may still run, but nothing before it
        _fill_other_slots(picked, slots, pages, chooser, kv_lens)
    follow_previous_kernel(DEPENDENT_LAUNCH)
    if chooser.tokens == 0:
        return

    first_page = (tl.program_id(0) * tl.num_programs(1) + kv_head).to(tl.int64) * most_pages
    ranks += first_page
    scores += first_page * ROWS
    if chooser.old + KEPT_PAGES <= _FEW_PAGES:
        _pick(picked, slots, pages, ranks, scores, chooser, GROUP, ROWS, _FEW_PAGES)
    else:
        _pick(picked, slots, pages, ranks, scores, chooser, GROUP, ROWS, _MANY_PAGES)


@triton.jit
def _fill_other_slots(
    picked: tl.tensor, slots: tl.tensor, pages: tl.tensor | None, chooser: Chooser, kv_lens: tl.tensor
) -> None:
    if pages is None:
        for first in range(chooser.picks, slots, _FEW_PAGES):
            unused = first + tl.arange(0, _FEW_PAGES)
            tl.store(picked + unused, -1, unused < slots)
    else:
        late = 1 + tl.arange(0, _LATE_PAGES)
        exists = (chooser.old + late) * PAGE < tl.load(kv_lens + chooser.request)
        tl.store(picked + chooser.picks + late, tl.load(pages + chooser.old + late, exists), exists)
        tl.store(picked, tl.load(pages))


@triton.jit
def _pick(
    picked: tl.tensor,
    slots: tl.tensor,
    pages: tl.tensor | None,
    ranks: tl.tensor,
    scores: tl.tensor,
    chooser: Chooser,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    PAGES: tl.constexpr,
) -> None:
    chooses, lowest, ties_to_skip = chooser.picks < chooser.old, 0, 0
    if chooses:
        _rank_pages(ranks, scores, chooser, GROUP, ROWS, min(_SCORES_AT_ONCE // ROWS, PAGES))
        tl.debug_barrier()
        lowest, ties_to_skip = _lowest_picked_rank(ranks, chooser, PAGES)

    better_before, ties_before = 0, 0
    for first in range(1, chooser.old + 1, PAGES):
        page = first + tl.arange(0, PAGES)
        is_old = page <= chooser.old
        entry = page if pages is None else tl.load(pages + page, is_old)
        rank = tl.load(ranks + page, is_old & chooses, 0).to(tl.int32)
        better, tied = rank > lowest, is_old & (rank == lowest)
        both = better.to(tl.int32) | tied.to(tl.int32) << 16  # one scan counts the two
        counts = tl.cumsum(both, 0)
        ties_picked = ties_before + (counts >> 16) - ties_to_skip
        slot = better_before + (counts & 0xFFFF) + tl.maximum(ties_picked, 0) - (1 if pages is None else 0)
        tl.store(picked + slot, entry, (better | (tied & (ties_picked > 0))) & (slot < slots))
        if first + PAGES <= chooser.old:
            totals = tl.sum(both)
            better_before += totals & 0xFFFF
            ties_before += totals >> 16


@triton.jit
def _rank_pages(
    ranks: tl.tensor, scores: tl.tensor, chooser: Chooser, GROUP: tl.constexpr, ROWS: tl.constexpr, PAGES: tl.constexpr
) -> None:
    full, row = chooser.old + KEPT_PAGES, tl.arange(0, ROWS)
    votes = voters(chooser, row, GROUP)[1]
    top, totals = tl.full((ROWS,), NO_SCORE_YET, tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, full, PAGES):
        some = _load_scores(scores, first + tl.arange(0, PAGES), full, votes)
        new_top = tl.maximum(top, tl.max(some, 0))
        totals = totals * tl.exp2(top - new_top) + tl.sum(tl.exp2(some - new_top[None, :]), 0)
        top = new_top

    weights = tl.where(votes, 1 / (totals * tl.sum(votes.to(tl.float32))), 0.0)
    for first in range(0, full, PAGES):
        page = first + tl.arange(0, PAGES)
        shares = tl.sum(tl.exp2(_load_scores(scores, page, full, votes) - top[None, :]) * weights[None, :], 1)
        rank = log_and_inverse(tl.maximum(shares, _FEWEST_VOTES))[0] * _RANKS_PER_DOUBLING + _RANKS
        tl.store(ranks + page, tl.minimum(tl.maximum(rank, 0.0), _RANKS - 1).to(tl.int32), page < full)


@triton.jit
def _load_scores(scores: tl.tensor, page: tl.tensor, full: tl.tensor, votes: tl.tensor) -> tl.tensor:
    """Rows that do not vote are masked after the load, so that it stays wide."""
    ROWS: tl.constexpr = votes.shape[0]
    exists = (page < full)[:, None]
    some = tl.load(scores + page[:, None] * ROWS + tl.arange(0, ROWS)[None, :], exists, 0.0)
    return tl.where(exists & votes[None, :], some.to(tl.float32), NO_SCORE_YET)


@triton.jit
def _lowest_picked_rank(ranks: tl.tensor, chooser: Chooser, PAGES: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Also how many pages of that rank go unpicked."""
    counts = tl.zeros((_RANKS,), tl.int32)
    for first in range(1, chooser.old + 1, PAGES):
        page = first + tl.arange(0, PAGES)
        is_old = page <= chooser.old
        counts += tl.histogram(tl.load(ranks + page, is_old, 0).to(tl.int32), _RANKS, is_old)
    skipped = chooser.old - chooser.picks
    all_skipped = tl.cumsum(counts, 0) <= skipped
    return tl.sum(all_skipped.to(tl.int32)), skipped - tl.sum(tl.where(all_skipped, counts, 0))
