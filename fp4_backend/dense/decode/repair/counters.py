"""Counting the tiles that decodes repair, for an engine's metrics."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from fp4_backend.cache.formats import TILE_TOKENS
from fp4_backend.common.batch import PagedBatch
from fp4_backend.dense.decode.repair.plan import budget


@dataclass
class RepairCounters:
    """The old tiles that decodes saw, and those that they repaired."""

    old: int = 0
    repaired: int = 0

    def add(self, batch: PagedBatch, share: float, ring_tokens: int, window: int) -> None:
        """By the host's lengths, so it never waits for the GPU. A batch without them is left out."""
        if batch.host_lengths is None or not batch.short.tokens:
            return
        queries, kv_lens = (lengths[: batch.short.requests.stop] for lengths in batch.host_lengths)
        first_seen = np.maximum(kv_lens - queries - window + 1, 0)
        old = np.maximum(-(-(kv_lens - ring_tokens) // TILE_TOKENS) - first_seen // TILE_TOKENS, 0)[queries > 0]
        self.old += int(old.sum())
        self.repaired += int(_budgets(1 << int(old.max()).bit_length(), share)[old].sum())


@cache
def _budgets(count: int, share: float) -> np.ndarray:
    return np.array([budget(old_tiles, share) for old_tiles in range(count)])
