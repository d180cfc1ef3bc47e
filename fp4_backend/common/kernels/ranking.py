"""Finding the best of many pages or tiles with no sort: each gets a rank of one byte, and a histogram the cutoff."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.common.kernels.softmax import NO_SCORE_YET, log_and_inverse
from fp4_backend.common.selection import RANKS, RANKS_PER_DOUBLING

FEW_AT_ONCE, MANY_AT_ONCE = tl.constexpr(512), tl.constexpr(2048)  # in a short request, and in a long one
_RANKS = tl.constexpr(RANKS)
_RANKS_PER_DOUBLING = tl.constexpr(RANKS_PER_DOUBLING)
_MIN_SHARE = tl.constexpr(2.0**-100)  # far below the lowest rank
_SCORES_IN_A_WARP = tl.constexpr(1024)


class Cutoff(NamedTuple):
    """For a walk through the ranks in order. Of equal ranks, the later wins."""

    lowest: tl.tensor  # the lowest rank that is selected
    ties_to_skip: tl.tensor
    better_before: tl.tensor  # what the walk has passed
    ties_before: tl.tensor


@triton.jit
def rank_of(shares: tl.tensor) -> tl.tensor:
    """A NaN ranks lowest."""
    shares = tl.where(shares > _MIN_SHARE, shares, _MIN_SHARE)
    rank = log_and_inverse(shares)[0] * _RANKS_PER_DOUBLING + _RANKS
    return tl.minimum(tl.maximum(rank, 0.0), _RANKS - 1).to(tl.int32)


@triton.jit
def rank_by_scores(
    ranks: tl.tensor,
    scores: tl.tensor,
    count: tl.tensor,
    active: tl.tensor,
    rows: tl.tensor,
    AT_ONCE: tl.constexpr,
    WARPS: tl.constexpr = 8,
    gains: tl.tensor | None = None,
) -> None:
    """Of base-2 `scores` as [count, rows]. An item's share is its mean softmax weight over the `active` rows.

    `gains`, of at most 1, multiply the shares.
    """
    ROWS: tl.constexpr = active.shape[0]
    BLOCK: tl.constexpr = max(min(_SCORES_IN_A_WARP * WARPS // ROWS, AT_ONCE), 1)
    row_max, totals = tl.full((ROWS,), NO_SCORE_YET, tl.float32), tl.zeros((ROWS,), tl.float32)
    for first in range(0, count, BLOCK):
        some = _load_scores(scores, first + tl.arange(0, BLOCK), count, active, rows)
        new_max = tl.maximum(row_max, tl.max(some, 0))
        totals = totals * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(some - new_max[None, :]), 0)
        row_max = new_max

    weights = tl.where(active, 1 / (totals * tl.sum(active.to(tl.float32))), 0.0)
    for first in range(0, count, BLOCK):
        item = first + tl.arange(0, BLOCK)
        shares = tl.sum(
            tl.exp2(_load_scores(scores, item, count, active, rows) - row_max[None, :]) * weights[None, :], 1
        )
        if gains is not None:
            shares *= tl.load(gains + item, item < count, 0.0)
        tl.store(ranks + item, rank_of(shares), item < count)


@triton.jit
def every_rank() -> Cutoff:
    """Selects all, given ranks of 0."""
    none = tl.zeros((), tl.int32)
    return Cutoff(none, none, none, none)


@triton.jit
def find_cutoff(
    ranks: tl.tensor, start: tl.tensor, stop: tl.tensor, num_selected: tl.tensor, BLOCK: tl.constexpr
) -> Cutoff:
    counts = tl.zeros((_RANKS,), tl.int32)
    for first in range(start, stop, BLOCK):
        item = first + tl.arange(0, BLOCK)
        counts += tl.histogram(tl.load(ranks + item, item < stop, 0).to(tl.int32), _RANKS, item < stop)
    skipped = stop - start - num_selected
    all_skipped = tl.cumsum(counts, 0) <= skipped
    lowest = tl.sum(all_skipped.to(tl.int32))
    return Cutoff(lowest, skipped - tl.sum(tl.where(all_skipped, counts, 0)), lowest * 0, lowest * 0)


@triton.jit
def select(cutoff: Cutoff, rank: tl.tensor, real: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Which of the walk's next ranks are selected, and how many have been up to and including each."""
    better, tied = real & (rank > cutoff.lowest), real & (rank == cutoff.lowest)
    counts = tl.cumsum(_both(better, tied), 0)
    ties_selected = cutoff.ties_before + (counts >> 16) - cutoff.ties_to_skip
    return better | (tied & (ties_selected > 0)), cutoff.better_before + (counts & 0xFFFF) + tl.maximum(
        ties_selected, 0
    )


@triton.jit
def advance(cutoff: Cutoff, rank: tl.tensor, real: tl.tensor) -> Cutoff:
    counts = tl.sum(_both(real & (rank > cutoff.lowest), real & (rank == cutoff.lowest)))
    better_before, ties_before = cutoff.better_before + (counts & 0xFFFF), cutoff.ties_before + (counts >> 16)
    return Cutoff(cutoff.lowest, cutoff.ties_to_skip, better_before, ties_before)


@triton.jit
def _both(better: tl.tensor, tied: tl.tensor) -> tl.tensor:
    """One sum counts the two."""
    return better.to(tl.int32) | tied.to(tl.int32) << 16


@triton.jit
def _load_scores(scores: tl.tensor, item: tl.tensor, count: tl.tensor, active: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Inactive rows are masked after the load, so that it stays wide."""
    row = tl.arange(0, active.shape[0])[None, :]
    exists = (item < count)[:, None] & (row < rows)
    some = tl.load(scores + item[:, None] * rows + row, exists, 0.0)
    return tl.where(exists & active[None, :], some.to(tl.float32), NO_SCORE_YET)
