"""tests/steps.py for an MLA model's cache."""

from dataclasses import dataclass

import torch

from fp4_backend import LatentCache, PagedBatch, RingIndex, latent_append, latent_decode, plan_ring
from tests.steps import DEVICE, assert_rows_close, moved

SCALE = 192**-0.5


def halves(rows):
    """The latent dims and the RoPE dims, as views."""
    return rows.tensor_split([rows.shape[-1] - 64], -1)


@dataclass
class LatentStep:
    query: torch.Tensor
    rows: torch.Tensor
    cache: LatentCache
    batch: PagedBatch

    def append(self, kernels="auto", device="cpu"):
        """A copy of the cache, with this step in it."""
        cache, batch = moved(self.cache, device), moved(self.batch, device)
        plan_ring(cache.ring, batch, kernels=kernels)
        latent_append(*halves(self.rows.to(device)), cache, batch, kernels=kernels)
        return moved(cache, "cpu")

    def decode(self, kernels="auto", device="cpu", scale=SCALE, lse=None):
        """The defaults give the reference's output."""
        query, cache, batch = (moved(value, device) for value in (self.query, self.cache, self.batch))
        out = torch.full_like(halves(query)[0], torch.nan)
        return latent_decode(*halves(query), cache, batch, scale=scale, out=out, lse=lse, kernels=kernels).cpu().float()

    def check(self, kernels, scale=SCALE):
        assert_rows_close(self.decode(kernels, DEVICE, scale), self.decode(scale=scale), 1.2e-2)


class LatentSequences:
    """Requests on shuffled pages of a CPU cache that starts as 0xFF, and so reads as NaN."""

    def __init__(self, max_lens, heads=4, dtype=torch.bfloat16, ring_tokens=32, plain=False, size=512, **form):
        self.heads, width = heads, -(-max(max_lens) // 64)
        self.table = torch.randperm(len(max_lens) * width).int().view(-1, width)
        ring = RingIndex.allocate(len(max_lens), ring_tokens=ring_tokens)
        statistics = {} if plain else {"smoothing": 2 ** torch.rand(size), "mean": torch.randn(size) / 2}
        self.cache = LatentCache.allocate(self.table.numel(), ring, latent_size=size, **statistics, **form)
        self.cache.pages.fill_(0xFF)
        self.cache.residuals.fill_(0xFF)
        self.lens, shape = [0] * len(max_lens), (len(max_lens), width * 64)
        # Rows share a component, for the anchor, and they and their blocks differ in size, for the scales.
        blocks = torch.rand(*shape, size // 64 + 1).add(0.2).repeat_interleave(64, -1)
        rows = torch.randn(*shape, size + 64) * blocks + torch.randn(size + 64) / 2
        self.rows = (rows * (torch.rand(*shape, 1) + 0.5)).to(dtype)

    def prepare(self, query_lens):
        """The next step, not yet planned or appended."""
        spans = [slice(length, length + queries) for length, queries in zip(self.lens, query_lens, strict=True)]
        self.lens = [span.stop for span in spans]
        rows = torch.cat([self.rows[request, span] for request, span in enumerate(spans)])
        query = torch.randn(len(rows), self.heads if max(query_lens) <= 64 else 0, rows.shape[1]).to(rows.dtype)
        return LatentStep(query, rows, self.cache, PagedBatch.from_lengths(query_lens, self.lens, self.table))

    def step(self, query_lens):
        step = self.prepare(query_lens)
        self.cache = step.cache = step.append()
        return step

    def step_after_prefix(self, query_lens, kv_lens):
        self.step([length - queries for length, queries in zip(kv_lens, query_lens, strict=True)])
        return self.step(query_lens)


def latent_step(query_lens, kv_lens, **shape):
    return LatentSequences(kv_lens, **shape).step_after_prefix(query_lens, kv_lens)
