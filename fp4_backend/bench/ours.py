"""FP4_STREAM as a contender: filled caches, and the calls that an engine makes on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from fp4_backend import (
    LatentCache,
    PagedBatch,
    PagedCache,
    RingIndex,
    SparsePlan,
    Sparsity,
    latent_append,
    latent_decode,
    paged_append,
    paged_attention,
    plan_decode,
    plan_latent_decode,
    plan_prefill,
    plan_ring,
    plan_sparse,
    sparse_attention,
)
from fp4_backend.bench.harness.race import Entry, relative_error
from fp4_backend.bench.harness.timing import copies_to_overflow_l2
from fp4_backend.bench.workload import MLA_SCALE, LatentWorkload, Workload, halves
from fp4_backend.cache.formats import PageFormat
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.options import Options
from fp4_backend.sparse.sparsity import Budget


class Copy(NamedTuple):
    cache: Any  # a PagedCache or a LatentCache, which holds the context and this step's tokens
    rows: tuple[torch.Tensor, torch.Tensor]  # this step's keys and values, or its latents and RoPE keys


@dataclass(frozen=True)
class Step:
    """One layer's calls in a step."""

    batch: PagedBatch
    copies: Sequence[Copy]
    bytes_read: int
    append: Callable[..., object]
    make_plan: Callable[..., Any]
    run: Callable[[Any, Copy], torch.Tensor]  # attention by a plan
    plan: Any  # kept alive, since graphs read its memory

    def attend(self, copy: Copy) -> torch.Tensor:
        return self.run(self.plan, copy)

    def append_and_attend(self, copy: Copy) -> torch.Tensor:
        self.append(*copy.rows, copy.cache, self.batch)
        return self.attend(copy)

    def make_plans(self, copy: Copy) -> None:
        plan_ring(copy.cache.ring, self.batch)
        self.make_plan()

    def entry(self, *, append: bool = False) -> Entry:
        return Entry({"default": self.append_and_attend if append else self.attend}, self.copies, self.bytes_read)


def decode_step(work: Workload, options: Options | None = None) -> Step:
    options, heads = options or Options(), work.heads
    repair = None if options.repair_share == "off" else options.repair_share
    bytes_read = work.rows_read * heads.pages.token_bytes
    if repair:  # a selected tile is read again, with its residuals
        whole = replace(heads.pages, residual_planes=options.stored_planes).token_bytes
        bytes_read += round(repair * work.rows_read * whole)

    def run(plan: Any, copy: Copy) -> torch.Tensor:
        return _attend_densely(work, work.batch, copy, plan=plan, repair=repair)

    rows, cache = work.rows_at(work.batch.slots), _filled_cache(work, residual_planes=options.stored_planes)
    copies = [Copy(_copy_of(cache), rows) for _ in range(copies_to_overflow_l2(bytes_read))]
    make_plan = partial(plan_decode, work.batch, heads.query, heads.kv, heads.size, window=work.attention.window)
    return Step(work.batch, copies, bytes_read, paged_append, make_plan, run, make_plan())


def prefill_step(work: Workload) -> Step:
    """The new keys and values are read in BF16, so each copy has its own."""
    heads, cache = work.heads, _filled_cache(work)
    new_rows = len(work.query) * heads.kv
    bytes_read = (work.rows_read - new_rows) * heads.pages.token_bytes + new_rows * 2 * heads.dims
    copies = [
        Copy(_copy_of(cache) if index else cache, work.rows_at(work.batch.slots))
        for index in range(work.prefill_copies(bytes_read))
    ]
    make_plan = partial(plan_prefill, work.batch, heads.query, heads.kv, heads.size, window=work.attention.window)
    run = partial(_prefill, work, work.batch)
    return Step(work.batch, copies, bytes_read, paged_append, make_plan, run, make_plan())


def streamed(work: Workload, prefill: Step) -> Step:
    """Without the host's lengths, the call before the capture compiles the kernel that is captured."""
    return replace(prefill, run=partial(_prefill, work, replace(work.batch, host_lengths=None)), plan=None)


def sparse_steps(work: Workload, sparsities: Sequence[Sparsity]) -> list[Step]:
    """They share a cache with summaries, in copies that overflow L2 at the lowest share."""
    heads, sizes = work.heads, [_sparse_bytes_read(work, sparsity) for sparsity in sparsities]
    rows, cache = work.rows_at(work.batch.slots), _filled_cache(work, summaries=True)
    copies = [Copy(_copy_of(cache), rows) for _ in range(copies_to_overflow_l2(min(sizes)))]

    def run(plan: SparsePlan, copy: Copy) -> torch.Tensor:
        return _attend(sparse_attention, work, copy, plan)

    planners = [partial(plan_sparse, work.batch, heads.query, heads.kv, heads.size, each) for each in sparsities]
    return [
        Step(work.batch, copies, bytes_read, paged_append, make_plan, run, make_plan())
        for bytes_read, make_plan in zip(sizes, planners, strict=True)
    ]


def sparse_tokens_read(work: Workload, sparsity: Sparsity) -> int:
    """By one tile of each request."""
    old, selected = _budget(work, sparsity)
    return sum(work.lengths) - int((old - selected).sum()) * PAGE_TOKENS


def full_share_error(work: Workload, sparse: Step) -> float:
    """How far this step is from dense attention on the same cache, once it skips nothing."""
    heads, copy = work.heads, sparse.copies[-1]
    dense = _attend_densely(work, work.batch, copy).clone()
    work.out.fill_(torch.nan)
    plan = plan_sparse(work.batch, heads.query, heads.kv, heads.size, replace(sparse.plan.sparsity, share=1.0))
    return relative_error(sparse.run(plan, copy), dense)


def latent_step(work: LatentWorkload, *, token_major: bool = False) -> Step:
    device, out = work.query.device, torch.empty_like(work.out)
    ring = RingIndex.allocate(len(work.lengths), device=device)
    smoothing = torch.ones(out.shape[2], device=device)
    cache = LatentCache.allocate(len(work.pages), ring, token_major=token_major, smoothing=smoothing)
    _fill(cache, work, latent_append)
    latent_query, rope_query = (half.contiguous() for half in halves(work.query))

    def run(plan: Any, copy: Copy) -> torch.Tensor:
        work.out = out
        return latent_decode(latent_query, rope_query, copy.cache, work.batch, scale=MLA_SCALE, out=out, plan=plan)

    rows, bytes_read = work.rows_at(work.batch.slots), sum(work.lengths) * cache.format.token_bytes
    copies = [Copy(_copy_of(cache), rows) for _ in range(copies_to_overflow_l2(bytes_read))]
    make_plan = partial(plan_latent_decode, work.batch, work.heads, ring)
    return Step(work.batch, copies, bytes_read, latent_append, make_plan, run, make_plan())


def _filled_cache(work: Workload, **extras: Any) -> PagedCache:
    """With the work that the default preset does. Gaussian rows have no outliers, so their scales are 1."""
    heads, device = work.heads, work.query.device
    ring, sizes = RingIndex.allocate(len(work.lengths), device=device), heads.pages.sizes
    extras["smoothing"], extras["value_smoothing"] = (torch.ones(heads.kv, size, device=device) for size in sizes)
    cache = PagedCache.allocate(len(work.pages), heads.kv, heads.size, ring, value_size=heads.value_size, **extras)
    _fill(cache, work, paged_append)
    return cache


def _fill(cache: PagedCache | LatentCache, work: Workload | LatentWorkload, append: Callable[..., object]) -> None:
    for batch in work.earlier, work.batch:
        plan_ring(cache.ring, batch)
        append(*work.rows_at(batch.slots), cache, batch)


def _copy_of(cache: PagedCache | LatentCache) -> PagedCache | LatentCache:
    """As in vLLM, each summary lies behind its page."""
    if isinstance(cache, LatentCache) or cache.summaries is None:
        return replace(cache, pages=cache.pages.clone(), residuals=cache.residuals.clone())
    pages, summaries = torch.cat([cache.pages, cache.summaries], 2).tensor_split([cache.pages.shape[2]], 2)
    return replace(cache, pages=pages, residuals=cache.residuals.clone(), summaries=summaries)


def _budget(work: Workload, sparsity: Sparsity) -> Budget:
    chunks = np.array(work.query_lens) if work.batch.long.tokens else None
    return sparsity.budget(np.subtract(work.lengths, work.query_lens), chunks)


def _sparse_bytes_read(work: Workload, sparsity: Sparsity) -> int:
    """At least. A request that skips pages reads all its summaries, or in a prefill more."""
    old, selected = _budget(work, sparsity)
    summaries = int(old[selected < old].sum()) * PageFormat(work.heads.size, summaries=True).summary_bytes
    return (sparse_tokens_read(work, sparsity) * PageFormat(work.heads.size).token_bytes + summaries) * work.heads.kv


def _prefill(work: Workload, batch: PagedBatch, plan: Any, copy: Copy) -> torch.Tensor:
    return _attend_densely(work, batch, copy, prefill_plan=plan)


def _attend_densely(work: Workload, batch: PagedBatch, copy: Copy, **plans: Any) -> torch.Tensor:
    return _attend(paged_attention, work, copy, batch, window=work.attention.window, **plans)


def _attend(attention: Callable[..., torch.Tensor], work: Workload, copy: Copy, step: Any, **own: Any) -> torch.Tensor:
    (key, value), scoring = copy.rows, {"soft_cap": work.attention.soft_cap, "sinks": work.sinks}
    return attention(work.query, copy.cache, step, key=key, value=value, out=work.out, **scoring, **own)
