"""FP4_STREAM as a contender, called as the engine calls it."""

from dataclasses import replace

import torch

from fp4_backend.bench.timing import copies_to_overflow_l2
from fp4_backend.bench.workload import Heads, Workload
from fp4_backend.cache import formats
from fp4_backend.cache.ops import plan_ring
from fp4_backend.cache.tensors import PagedCache, RingIndex
from fp4_backend.dense.decode.ops import plan_decode
from fp4_backend.options import Options, ResidualPlanes
from fp4_backend.paged import paged_append, paged_attention


def served_cache(
    num_pages: int,
    heads: Heads,
    requests: int,
    device: torch.device | str = "cuda",
    summary_channels: torch.Tensor | None = None,
    residual_planes: ResidualPlanes | None = None,
) -> PagedCache:
    """With the work that the default preset does. Gaussian rows have no outliers, so their scales are 1."""
    ring, scales = RingIndex.allocate(requests, device=device), torch.ones(heads.kv, heads.size, device=device)
    return PagedCache.allocate(
        num_pages,
        heads.kv,
        heads.size,
        ring,
        smoothing=scales,
        value_smoothing=scales.clone(),
        summary_channels=summary_channels,
        residual_planes=residual_planes,
    )


def filled_cache(
    work: Workload, summary_channels: torch.Tensor | None = None, residual_planes: ResidualPlanes | None = None
) -> PagedCache:
    """It holds the context and this step's tokens."""
    cache = served_cache(
        len(work.pages), work.heads, len(work.lengths), work.query.device, summary_channels, residual_planes
    )
    for step in work.earlier, work.batch:
        plan_ring(cache.ring, step)
        paged_append(*work.rows_at(step.slots), cache, step)
    return cache


def copy_of(cache: PagedCache) -> PagedCache:
    """As in vLLM, each summary lies behind its page."""
    if cache.summaries is None:
        return replace(cache, pages=cache.pages.clone(), residuals=cache.residuals.clone())
    pages, summaries = torch.cat([cache.pages, cache.summaries], 2).tensor_split([cache.pages.shape[2]], 2)
    return replace(cache, pages=pages, residuals=cache.residuals.clone(), summaries=summaries)


class OurStep:
    """A filled cache, in copies that overflow L2, and the calls of one step on it."""

    def __init__(self, work: Workload, options: Options | None = None) -> None:
        options = options or Options()
        self.repair = None if options.repair_share == "off" else options.repair_share
        self.batch, self.heads, self.attention = work.batch, work.heads, work.attention
        self.query, self.sinks, self.out = work.query, work.sinks, work.out
        self.key, self.value = work.rows_at(work.batch.slots)
        cache = filled_cache(work, residual_planes=options.stored_planes)
        self.plan = plan_decode(
            self.batch, self.heads.query, self.heads.kv, self.heads.size, window=self.attention.window
        )
        self.bytes_read = work.rows_read * formats.token_bytes(work.heads.size)
        if self.repair:  # a picked tile is read again, with its residuals
            whole = formats.token_bytes(work.heads.size, residual_planes=options.stored_planes)
            self.bytes_read += round(self.repair * work.rows_read * whole)
        self.caches = [copy_of(cache) for _ in range(copies_to_overflow_l2(self.bytes_read))]

    def make_plans(self, cache: PagedCache) -> None:
        plan_ring(cache.ring, self.batch)
        plan_decode(self.batch, self.heads.query, self.heads.kv, self.heads.size, window=self.attention.window)

    def attend(self, cache: PagedCache) -> torch.Tensor:
        return paged_attention(
            self.query,
            cache,
            self.batch,
            key=self.key,
            value=self.value,
            window=self.attention.window,
            soft_cap=self.attention.soft_cap,
            sinks=self.sinks,
            out=self.out,
            plan=self.plan,
            repair=self.repair,
        )

    def append_and_attend(self, cache: PagedCache) -> torch.Tensor:
        paged_append(self.key, self.value, cache, self.batch)
        return self.attend(cache)
