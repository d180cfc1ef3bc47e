"""Counting the pages that sparse attention reads, for an evaluation or an engine's metrics."""

from dataclasses import dataclass, field

from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch
from fp4_backend.sparse.sparsity import Sparsity

PHASES = ("prefill", "decode")


@dataclass
class PageCounters:
    """By phase, the full cached pages that queries had behind them, and those that they read."""

    cached: dict[str, int] = field(default_factory=lambda: dict.fromkeys(PHASES, 0))
    read: dict[str, int] = field(default_factory=lambda: dict.fromkeys(PHASES, 0))

    def add(self, batch: PagedBatch, sparsity: Sparsity) -> None:
        """By the host's lengths, so it never waits for the GPU. A batch without them is left out."""
        if batch.host_lengths is None:
            return
        queries, kv_lens = batch.host_lengths
        before = kv_lens - queries
        full, (old, num_selected) = before // PAGE_TOKENS, sparsity.budget(before)
        for phase, span in zip(PHASES, (batch.long, batch.short), strict=True):
            self.cached[phase] += int((queries * full)[span.requests].sum())
            self.read[phase] += int((queries * (full - old + num_selected))[span.requests].sum())

    def shares(self) -> dict[str, float]:
        return {phase: self.read[phase] / pages for phase, pages in self.cached.items() if pages}
