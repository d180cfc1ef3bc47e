"""Context parallelism: ranks take turns at holding runs of a request's tokens, and each attends to its own."""

from dataclasses import dataclass

import torch

from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch, PageUse, Span


@dataclass(frozen=True)
class Shard:
    """The tokens whose position // `run` % `ranks` is `rank`. They fill its pages without gaps."""

    rank: int = 0
    ranks: int = 1
    run: int = 1

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.ranks:
            raise ValueError(f"rank must be from 0 to {self.ranks - 1}, not {self.rank}")
        if not self.fits_pages(self.run):
            raise ValueError(f"run must be a divisor or a multiple of {PAGE_TOKENS}, not {self.run}")

    @staticmethod
    def fits_pages(run: int) -> bool:
        return run > 0 and not (PAGE_TOKENS % run and run % PAGE_TOKENS)

    def count(self, lengths: torch.Tensor) -> torch.Tensor:
        """How many it holds of a request's first tokens."""
        turn = self.ranks * self.run
        return lengths // turn * self.run + (lengths % turn - self.rank * self.run).clamp(0, self.run)

    def writes(self, batch: PagedBatch) -> PagedBatch:
        """For `plan_ring`: the step without other shards' tokens, whose slots are negative. Spans become bounds."""
        requests, slots = batch.num_requests, batch.slots[: batch.num_tokens]
        before = torch.nn.functional.pad((slots >= 0).cumsum(0, dtype=torch.int32), (1, 0))
        offsets = before[batch.query_offsets[: requests + 1]]
        own_first = slots[(slots < 0).byte().argsort(stable=True)]
        kv_lens = self.count(batch.kv_lens[:requests])
        return PagedBatch(
            offsets, kv_lens, batch.page_table, own_first, batch.decodes, batch.prefills, batch.max_kv_len
        )


WHOLE = Shard()


class ShardReads:
    """Makes each query a request of its own, since a shard's last tokens do not align with a request's queries.

    The buffers outlast a step, so a captured graph replays with the latest.
    """

    def __init__(self, shard: Shard, max_queries: int, max_kv_len: int, device: torch.device | str) -> None:
        self.shard = shard
        self.offsets = torch.arange(max_queries + 1, dtype=torch.int32, device=device)
        self.kv_lens = self.offsets.new_zeros(max_queries)
        self.slots = torch.full_like(self.kv_lens, -1, dtype=torch.int64)
        self.page_table = self.offsets.new_zeros(
            max_queries, int(shard.count(torch.tensor(max_kv_len))) // PAGE_TOKENS + 1
        )

    def of(self, batch: PagedBatch, queries: int) -> PagedBatch:
        """For `latent_decode`. `queries` counts a graph's padding too, which reads nothing."""
        if queries > len(self.kv_lens):
            raise ValueError(f"{queries} queries do not fit buffers for {len(self.kv_lens)}")
        ends, token = batch.query_offsets[1 : batch.num_requests + 1], self.offsets[:queries]
        request = torch.searchsorted(ends, token, right=True).clamp_max(len(ends) - 1)
        later = ends[request] - 1 - token
        self.kv_lens[:queries] = self.shard.count((batch.kv_lens[request] - later) * (later >= 0))
        width = min(self.page_table.shape[1], batch.page_table.shape[1])
        self.page_table[:queries, :width] = batch.page_table[request, :width]
        decodes, none = (
            Span(range(queries), range(queries), 1),
            Span(range(queries, queries), range(queries, queries), 0),
        )
        unread = PageUse(-1, None)  # or the checks of a CPU batch would refuse a query with no token in this shard
        return PagedBatch(
            self.offsets, self.kv_lens, self.page_table, self.slots, decodes, none, batch.max_kv_len, unread
        )
