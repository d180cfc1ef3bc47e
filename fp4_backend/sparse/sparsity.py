"""Which pages sparse attention may skip, and which queries select together.

Of the pages that were full before a step, a request always reads the first and the most recent,
and so all that follows them. The old pages lie in between, and it selects among those.
"""

from dataclasses import KW_ONLY, dataclass
from typing import NamedTuple, Self

import numpy as np

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.selection import SHARE_UNIT, fixed_share
from fp4_backend.options import DENSE_BELOW, Options, check_choice

RECENT_PAGES = 2  # they cover the ring, so an old page never has residuals
MIN_CHUNK = 256
KEPT_PAGES = 1 + RECENT_PAGES
MAX_GROUP = 64  # query heads on a KV head, which must fit a tile
MAX_SCORE = 2.0**15  # page scores are kept in FP16


class Budget(NamedTuple):
    """Old pages are the request's pages 1 to `old`."""

    old: np.ndarray
    num_selected: np.ndarray


@dataclass(frozen=True)
class Sparsity:
    """The options `sparse_share` and `dense_below`. A prefill of fewer than `min_chunk` tokens reads every page.

    Scoring would cost so short a chunk about what it saves, and it is often the question about the prefix.
    """

    share: float
    dense_below: int = DENSE_BELOW
    _: KW_ONLY
    min_chunk: int = MIN_CHUNK

    def __post_init__(self) -> None:
        check_choice("sparse_share", self.share)
        if isinstance(self.share, str):
            raise ValueError("share must be a number; for dense attention, call paged_attention")
        check_choice("dense_below", self.dense_below)
        if type(self.min_chunk) is not int or self.min_chunk < 1:
            raise ValueError(f"min_chunk must be a whole number of at least 1, not {self.min_chunk!r}")

    @classmethod
    def from_options(cls, options: Options) -> Self | None:
        share = options.sparse_share
        return None if share == "off" else cls(share, options.dense_below)

    @property
    def fixed_share(self) -> int:
        return fixed_share(self.share)

    def budget(self, cached_tokens: np.ndarray | int, chunk_tokens: np.ndarray | int | None = None) -> Budget:
        """For requests that had this many tokens before the step. Without `chunk_tokens`, they are decodes."""
        full = np.asarray(cached_tokens, np.int64) // PAGE_TOKENS
        old = np.maximum(full - KEPT_PAGES, 0)
        wanted = np.maximum(-(-full * self.fixed_share // SHARE_UNIT), self.dense_below // PAGE_TOKENS)
        is_short = False if chunk_tokens is None else chunk_tokens < self.min_chunk
        return Budget(old, np.where(is_short, old, np.minimum(np.maximum(wanted - KEPT_PAGES, 1), old)))

    def max_selected(self, most_cached: int) -> int:
        """Of any request with up to this many tokens."""
        return int(self.budget(most_cached).num_selected)


def tile_rows(head_size: int) -> int:
    """The queries, times the heads of their group, that share a selection in a prefill."""
    return 128 if head_size <= 128 else 64
