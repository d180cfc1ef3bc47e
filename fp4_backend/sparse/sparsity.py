"""Which pages sparse attention may skip, and which queries select together.

Of the pages that were full before a step, a request always reads the first and the most recent,
and so all that follows them. The old pages lie in between, and it selects among those.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.selection import SHARE_UNIT, fixed_share
from fp4_backend.options import DENSE_BELOW, Options, SparsePass, check_choice

RECENT_PAGES = 2  # they cover the ring, so an old page never has residuals
KEPT_PAGES = 1 + RECENT_PAGES
SCORING_ROWS = 64  # at most, of a tile's queries times the heads of their group
MAX_SCORE = 2.0**15  # page scores are kept in FP16


class Budget(NamedTuple):
    """Old pages are the request's pages 1 to `old`."""

    old: np.ndarray
    num_selected: np.ndarray


@dataclass(frozen=True)
class Sparsity:
    """The options `sparse_share`, `dense_below` and `sparse_pass`."""

    share: float
    dense_below: int = DENSE_BELOW
    prefill_pass: SparsePass = "auto"

    def __post_init__(self) -> None:
        check_choice("sparse_share", self.share)
        if isinstance(self.share, str):
            raise ValueError("share must be a number; for dense attention, call paged_attention")
        check_choice("dense_below", self.dense_below)
        check_choice("sparse_pass", self.prefill_pass)

    @classmethod
    def from_options(cls, options: Options) -> Self | None:
        share = options.sparse_share
        return None if share == "off" else cls(share, options.dense_below, options.sparse_pass)

    @property
    def fixed_share(self) -> int:
        return fixed_share(self.share)

    def budget(self, cached_tokens: np.ndarray | int) -> Budget:
        """For requests that had this many tokens before the step."""
        full = np.asarray(cached_tokens, np.int64) // PAGE_TOKENS
        old = np.maximum(full - KEPT_PAGES, 0)
        num_selected = np.minimum(np.maximum(-(-full * self.fixed_share // SHARE_UNIT) - KEPT_PAGES, 1), old)
        return Budget(old, np.where(cached_tokens < self.dense_below, old, num_selected))

    def max_selected(self, most_cached: int) -> int:
        """Of any request with up to this many. One just short of `dense_below` may select more than a longer one."""
        return int(self.budget(np.array([most_cached, min(most_cached, self.dense_below - 1)])).num_selected.max())


def tile_rows(head_size: int) -> int:
    """The queries, times the heads of their group, that share a selection in a prefill."""
    return 128 if head_size <= 128 else 64


def scoring_stride(tokens: int, group: int) -> int:
    """The distance between the queries that score pages, counted back from a tile's last."""
    return -(-tokens // (SCORING_ROWS // group))
