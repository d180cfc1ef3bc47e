"""A ragged batch of decode and prefill requests over paged keys and values."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from fp4_backend.common.replay import Replays
from fp4_backend.options import MAX_SHORT_QUERIES

PAGE_TOKENS = 64

_DECODES_PER_DRAFT = 16  # beyond this, a few short prompts would slow every decode by widening the kernel


@dataclass(frozen=True)
class Span:
    """Consecutive requests of a batch that one launch serves."""

    requests: range
    tokens: range
    max_query_len: int


class HostLengths(NamedTuple):
    """What the host knows of each request."""

    query_lens: np.ndarray
    kv_lens: np.ndarray  # upper bounds


class PageUse(NamedTuple):
    """What the host knows of a page table that it has read."""

    highest: int  # -1 if no page is in use
    written_twice: int | None  # a page that two requests write, or one request at two places


@dataclass(frozen=True)
class PagedBatch:
    """Request `r` owns tokens `query_offsets[r]:query_offsets[r + 1]`, the last of its `kv_lens[r]`.

    The tensors live on the cache's device and are never read by the host, so a captured CUDA graph
    may be replayed after they change in place. Padding requests come last, with no queries and a
    length of 0.
    """

    query_offsets: torch.Tensor  # [requests + 1] int32
    kv_lens: torch.Tensor  # [requests] int32, this step's tokens included
    page_table: torch.Tensor  # [requests, pages] int32
    slots: torch.Tensor  # [tokens] int64; negative for padding
    decodes: Span  # the leading requests that have one query each
    prefills: Span  # all others
    max_kv_len: int  # an upper bound, which only guides how work is split
    page_use: PageUse | None = None  # of a batch from `from_lengths`, which has no padding
    drafts: Span | None = None  # the leading prefills that are short enough for the decode kernel
    host_lengths: HostLengths | None = None  # prefills are planned from these

    @classmethod
    def from_offsets(
        cls,
        host_query_offsets: torch.Tensor,
        query_offsets: torch.Tensor,
        kv_lens: torch.Tensor,
        page_table: torch.Tensor,
        slots: torch.Tensor,
        max_kv_len: int,
        *,
        host_kv_lens: torch.Tensor | None = None,
    ) -> Self:
        """Wrap an engine's device buffers, given a CPU copy of the query offsets. Never syncs.

        The fast prefill needs `host_kv_lens` too: a CPU copy of `kv_lens`, or upper bounds on them.
        """
        offsets = _host_vector("host_query_offsets", host_query_offsets, 1)
        query_lens = offsets[1:] - offsets[:-1]
        if offsets[0] or query_lens.min(initial=0) < 0:
            raise ValueError("host_query_offsets must start at 0 and never fall")

        def leading(chosen: np.ndarray) -> int:
            return len(chosen) if chosen.all() else int(chosen.argmin())

        def span(start: int, stop: int) -> Span:
            tokens = range(int(offsets[start]), int(offsets[stop]))
            return Span(range(start, stop), tokens, int(query_lens[start:stop].max(initial=0)))

        split = leading(query_lens == 1)
        decodes, prefills = Span(range(split), range(split), 1), span(split, len(query_lens))
        drafts = span(split, leading(query_lens <= MAX_SHORT_QUERIES))
        if drafts.max_query_len > 1 and len(drafts.requests) * _DECODES_PER_DRAFT < split:
            drafts = span(split, split)
        known = None if host_kv_lens is None else _host_lengths(query_lens, host_kv_lens)
        return cls(
            query_offsets, kv_lens, page_table, slots, decodes, prefills, max_kv_len, drafts=drafts, host_lengths=known
        )

    @classmethod
    def from_lengths(cls, query_lens: Sequence[int], kv_lens: Sequence[int], page_table: torch.Tensor) -> Self:
        """A batch on the device of `page_table`. List requests of up to 8 queries first, for the fastest kernel."""
        _check_lengths(query_lens, kv_lens, page_table)
        device, table = page_table.device, page_table.cpu().int().contiguous()
        offsets = torch.tensor([0, *accumulate(query_lens)], dtype=torch.int32, device="cpu")
        lens = torch.tensor(kv_lens, dtype=torch.int32, device="cpu")
        in_use = table[torch.arange(table.shape[1], device="cpu") * PAGE_TOKENS < lens[:, None]]
        if (in_use < 0).any():
            raise ValueError("page_table has a negative page within a request's kv_len")
        request = torch.repeat_interleave(offsets.diff())
        position = torch.arange(len(request), device="cpu") + (lens - offsets[1:])[request]
        slots = table[request, position // PAGE_TOKENS].long() * PAGE_TOKENS + position % PAGE_TOKENS
        on_device = offsets.to(device), lens.to(device), table.to(device), slots.to(device)
        batch = cls.from_offsets(offsets, *on_device, max(kv_lens, default=0), host_kv_lens=lens)
        entered = (position % PAGE_TOKENS == 0) | (position == (lens - offsets.diff())[request])
        written, times = (slots[entered] // PAGE_TOKENS).unique(return_counts=True)
        twice = next(iter(written[times > 1].tolist()), None)
        return replace(batch, page_use=PageUse(int(in_use.numpy().max(initial=-1)), twice))

    @property
    def short(self) -> Span:
        """What the decode kernel takes: the decodes and the drafts, and so a captured step's padding too."""
        if self.drafts is None or self.drafts.requests.start != self.prefills.requests.start:
            return self.decodes
        return Span(range(self.drafts.requests.stop), range(self.drafts.tokens.stop), max(self.drafts.max_query_len, 1))

    @property
    def long(self) -> Span:
        short = self.short
        requests, tokens = range(short.requests.stop, self.num_requests), range(short.tokens.stop, self.num_tokens)
        return Span(requests, tokens, self.prefills.max_query_len)

    def only_short(self, kv_lens: torch.Tensor, max_kv_len: int) -> "PagedBatch":
        """The requests of `short` alone, with other lengths."""
        short, split = self.short, self.decodes.requests.stop
        drafts = Span(range(split, short.requests.stop), range(split, short.tokens.stop), short.max_query_len)
        tensors = self.query_offsets, kv_lens, self.page_table, self.slots
        return PagedBatch(*tensors, self.decodes, drafts, max_kv_len, drafts=drafts)

    @property
    def num_requests(self) -> int:
        return self.prefills.requests.stop

    @property
    def num_tokens(self) -> int:
        return self.prefills.tokens.stop


@dataclass(frozen=True)
class PlannedBatch(PagedBatch):
    """A batch, and what a `StepPlanner` made of it for each kind of layer."""

    plans: Mapping[Hashable, Any] = field(default_factory=dict)
    replays: Replays = field(default_factory=Replays, init=False, compare=False, repr=False)

    def plans_for(self, kind: Hashable) -> Any:
        if kind not in self.plans:
            raise ValueError("this step was planned for other layers; give this one to the StepPlanner too")
        return self.plans[kind]


def _host_lengths(query_lens: np.ndarray, kv_lens: torch.Tensor) -> HostLengths:
    """Copies, since an engine rewrites its buffers."""
    bounds = _host_vector("host_kv_lens", kv_lens, len(query_lens))[: len(query_lens)].astype(np.int64)
    if (too_short := bounds < query_lens).any():
        request = too_short.argmax()
        raise ValueError(
            f"request {request} has {query_lens[request]} queries, so its kv_len cannot be {bounds[request]}"
        )
    return HostLengths(query_lens.astype(np.int64), bounds)


def _host_vector(name: str, vector: torch.Tensor, least: int) -> np.ndarray:
    if not vector.is_cpu or vector.dim() != 1 or len(vector) < least or vector.is_floating_point():
        raise ValueError(f"{name} must be an integer vector on the CPU, of length {least} or more")
    return vector.numpy()


def _check_lengths(query_lens: Sequence[int], kv_lens: Sequence[int], page_table: torch.Tensor) -> None:
    if page_table.dim() != 2 or page_table.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"page_table must be integer [requests, pages], not {page_table.dtype} {page_table.shape}")
    if not len(query_lens) == len(kv_lens) == len(page_table):
        raise ValueError(
            f"query_lens, kv_lens and page_table must have one entry a request, "
            f"not {len(query_lens)}, {len(kv_lens)} and {len(page_table)}"
        )
    capacity = page_table.shape[1] * PAGE_TOKENS
    for request, (queries, length) in enumerate(zip(query_lens, kv_lens, strict=True)):
        if not 0 <= queries <= length:
            raise ValueError(f"request {request} has {queries} queries, so its kv_len cannot be {length}")
        if length > capacity:
            raise ValueError(f"request {request} has {length} tokens, but page_table has room for {capacity}")


def split_batch(batch: PagedBatch) -> tuple[Span, Span]:
    """The requests that are decoded, and the rest."""
    if (short := batch.short).tokens:
        return short, batch.long
    return batch.decodes, batch.prefills
