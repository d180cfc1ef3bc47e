"""Chunked local attention (Llama 4), where a query sees only its own chunk: each chunk becomes a request."""

from dataclasses import replace

import numpy as np
import torch

from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch, Span
from fp4_backend.common.device import upload


class LocalChunks:
    """A step of lone queries is cut on the device, into buffers that outlast it, so a captured graph replays it."""

    def __init__(self, size: int, max_requests: int, device: torch.device) -> None:
        self.size, self.max_requests = size, max_requests
        self.pages = torch.arange(size // PAGE_TOKENS, device=device)
        self.kv_lens = torch.zeros(max_requests, dtype=torch.int32, device=device)
        self.page_table = torch.zeros(max_requests, len(self.pages), dtype=torch.int32, device=device)

    def cut(self, batch: PagedBatch, *, host_knows_lengths: bool) -> PagedBatch:
        """A step with longer requests waits for the GPU, unless the batch's `host_lengths` are exact."""
        if batch.prefills.max_query_len <= 1:
            return self._cut_lone_queries(batch)
        assert batch.host_lengths is not None
        query_lens, kv_lens = batch.host_lengths
        if not host_knows_lengths:
            kv_lens = np.maximum(batch.kv_lens[: batch.num_requests].cpu().numpy(), query_lens)
        return self._cut_at_edges(batch, query_lens, kv_lens)

    def _cut_lone_queries(self, batch: PagedBatch) -> PagedBatch:
        count = batch.num_requests
        chunks = (batch.kv_lens[:count] - 1).clamp_min(0) // self.size
        kv_lens = torch.sub(batch.kv_lens[:count], chunks, alpha=self.size, out=self.kv_lens[:count])
        table = torch.gather(batch.page_table[:count], 1, self._columns(batch, chunks), out=self.page_table[:count])
        longest = min(batch.max_kv_len, self.size)
        return replace(batch, kv_lens=kv_lens, page_table=table, max_kv_len=longest, host_lengths=None)

    def _cut_at_edges(self, batch: PagedBatch, query_lens: np.ndarray, kv_lens: np.ndarray) -> PagedBatch:
        first_queries = kv_lens - query_lens
        first_chunks = first_queries // self.size
        counts = np.maximum(kv_lens - 1, first_queries) // self.size - first_chunks + 1
        requests = np.repeat(np.arange(len(counts)), counts)
        chunks = first_chunks[requests] + np.arange(len(requests)) - (counts.cumsum() - counts)[requests]
        starts = chunks * self.size
        stops = np.minimum(starts + self.size, kv_lens[requests])
        offsets = np.append(0, (stops - np.maximum(starts, first_queries[requests])).cumsum())

        on_host = [torch.from_numpy(vector).int() for vector in (offsets, stops - starts, requests, chunks)]
        query_offsets, lens, rows, numbers = (upload(vector.numpy(), self.pages.device) for vector in on_host)
        table = batch.page_table[rows[:, None], self._columns(batch, numbers)]
        cut = PagedBatch.from_offsets(
            on_host[0], query_offsets, lens, table, batch.slots, int(on_host[1].max()), host_kv_lens=on_host[1]
        )
        return cut if len(cut.short.requests) <= self.max_requests else _as_prefills(cut)

    def _columns(self, batch: PagedBatch, chunks: torch.Tensor) -> torch.Tensor:
        return self.pages.add(chunks[:, None], alpha=len(self.pages)).clamp_max(batch.page_table.shape[1] - 1)


def _as_prefills(batch: PagedBatch) -> PagedBatch:
    """A decode's plan has room for `max_requests`, which drafts across an edge can exceed."""
    everything = Span(range(batch.num_requests), range(batch.num_tokens), max(batch.prefills.max_query_len, 1))
    return replace(batch, decodes=Span(range(0), range(0), 1), prefills=everything, drafts=None)
