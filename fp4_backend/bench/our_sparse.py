"""Sparse attention as the contenders of `bench sparse`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from fp4_backend.bench.contender import Entry
from fp4_backend.bench.ours import copy_of, filled_cache
from fp4_backend.bench.race import relative_error
from fp4_backend.bench.timing import copies_to_overflow_l2
from fp4_backend.bench.workload import Workload
from fp4_backend.cache import formats
from fp4_backend.cache.ops import plan_ring
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.paged import paged_append, paged_attention
from fp4_backend.sparse.kernels.prefill import choose_pass
from fp4_backend.sparse.ops import plan_sparse, slow_channels, sparse_attention
from fp4_backend.sparse.plan import SparsePlan
from fp4_backend.sparse.sparsity import Sparsity

_QUERY_GAIN = 6


def with_decisive_queries(work: Workload) -> Workload:
    """Plain Gaussian queries vote almost evenly. Ties go to recent pages, which all tiles would then share in L2."""
    query = work.query.clone()
    query[..., slow_channels(work.heads.size).to(query.device)] *= _QUERY_GAIN
    return replace(work, query=query)


def passes_taken(plan: SparsePlan) -> list[str]:
    """By any of a prefill's slices."""
    slices = plan.prefills.slices if plan.prefills else []
    return sorted({choose_pass(part, plan.sparsity.prefill_pass) for part in slices})


class OurSparse:
    """A filled cache with summaries, in copies that overflow L2 at the lowest share, and the calls of a step on it."""

    def __init__(self, work: Workload, sparsities: Sequence[Sparsity]) -> None:
        self.work = work
        self.key, self.value = work.rows_at(work.batch.slots)
        cache = filled_cache(work, slow_channels(work.heads.size))
        copies = copies_to_overflow_l2(min(map(self.bytes_read, sparsities)))
        self.caches = [copy_of(cache) for _ in range(copies)]

    def tokens_read(self, sparsity: Sparsity) -> int:
        """By one tile of each request."""
        old, picks = sparsity.budget(np.subtract(self.work.lengths, self.work.query_lens))
        return sum(self.work.lengths) - int((old - picks).sum()) * PAGE_TOKENS

    def bytes_read(self, sparsity: Sparsity) -> int:
        """At least. A request that skips pages reads all its summaries."""
        heads, cached = self.work.heads, np.subtract(self.work.lengths, self.work.query_lens)
        old, picks = sparsity.budget(cached)
        summaries = int(old[picks < old].sum()) * formats.summary_bytes(heads.size)
        return (self.tokens_read(sparsity) * formats.token_bytes(heads.size) + summaries) * heads.kv

    def plan(self, sparsity: Sparsity) -> SparsePlan:
        heads = self.work.heads
        return plan_sparse(self.work.batch, heads.query, heads.kv, heads.size, sparsity)

    def make_plans(self, sparsity: Sparsity, cache: PagedCache) -> None:
        plan_ring(cache.ring, self.work.batch)
        self.plan(sparsity)

    def entry(self, plan: SparsePlan, *, append: bool) -> Entry:
        call = partial(self._append_and_attend if append else self.attend, plan)
        return Entry({"default": call}, self.caches, self.bytes_read(plan.sparsity))

    def attend(self, plan: SparsePlan, cache: PagedCache) -> torch.Tensor:
        return self._run(sparse_attention, cache, plan)

    def full_share_error(self, sparsity: Sparsity) -> float:
        """How far this pass is from dense attention on the same cache, once it skips nothing."""
        cache = self.caches[-1]
        dense = self._run(paged_attention, cache, self.work.batch).clone()
        self.work.out.fill_(torch.nan)
        return relative_error(self.attend(self.plan(replace(sparsity, share=1.0)), cache), dense)

    def _append_and_attend(self, plan: SparsePlan, cache: PagedCache) -> torch.Tensor:
        paged_append(self.key, self.value, cache, self.work.batch)
        return self.attend(plan, cache)

    def _run(self, attention: Callable[..., torch.Tensor], *arguments: Any) -> torch.Tensor:
        work = self.work
        scoring = {"soft_cap": work.attention.soft_cap, "sinks": work.sinks}
        return attention(work.query, *arguments, key=self.key, value=self.value, out=work.out, **scoring)
