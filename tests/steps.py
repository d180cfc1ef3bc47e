"""Drives a cache through steps, as an engine would, and compares kernels with the reference."""

from dataclasses import dataclass, fields, replace

import pytest
import torch

from fp4_backend import (
    LatentCache,
    PagedBatch,
    PagedCache,
    RingIndex,
    paged_append,
    paged_attention,
    plan_prefill,
    plan_ring,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# On a GPU, "auto" decodes with the Gluon kernel. On the CPU it is the reference itself.
KERNELS = ["triton", pytest.param("auto", marks=pytest.mark.gpu)]


def moved(value, device):
    """A copy of a tensor, or of a dataclass's tensors, on a device."""
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if isinstance(value, PagedCache | LatentCache | RingIndex | PagedBatch):
        return replace(value, **{field.name: moved(getattr(value, field.name), device) for field in fields(value)})
    return value


@dataclass
class Step:
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    cache: PagedCache
    batch: PagedBatch

    def attend(self, kernels="auto", device="cpu", exact=True, planned=False, **scoring):
        """The output and the log-sum-exp. The defaults give the reference's."""
        arguments = {"key": self.key, "value": self.value, **scoring} if exact else scoring
        query = moved(self.query, device)
        out = query.new_full((*query.shape[:2], self.cache.value_size), torch.nan)
        lse = torch.full(query.shape[:2], torch.nan, device=device)
        arguments = {name: moved(value, device) for name, value in arguments.items()}
        cache, batch = moved(self.cache, device), moved(self.batch, device)
        if planned:
            layer = query.shape[1], cache.kv_heads, cache.head_size
            options = {"window": scoring.get("window"), "exact_chunks": exact, "kernels": kernels}
            arguments["prefill_plan"] = plan_prefill(batch, *layer, **options, balance=planned != "plain grid")
        paged_attention(query, cache, batch, out=out, lse=lse, kernels=kernels, **arguments)
        return out.cpu().float(), lse.cpu()

    def check(self, kernels, **options):
        out, lse = self.attend(kernels, DEVICE, **options)
        expected, expected_lse = self.attend(**options)
        assert_rows_close(out, expected, 2e-2 if self.query.dtype == torch.bfloat16 else 6e-3)
        # A lone key's score has all of the error of unpacking it to the query's type.
        tolerance = 1e-2 if self.query.dtype == torch.bfloat16 and options.get("window") == 1 else 5e-3
        torch.testing.assert_close(lse, expected_lse, atol=tolerance, rtol=1e-3)


def assert_rows_close(actual, expected, tolerance):
    """Every head of every token, so that one wrong row cannot hide among right ones."""
    actual, expected = actual.cpu().double(), expected.cpu().double()
    error = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-15)
    assert error.max() < tolerance


class Sequences:
    """Requests on shuffled pages of a CPU cache that starts as 0xFF, and so reads as NaN.

    `head_size` may be a pair, of keys and of values.
    """

    def __init__(
        self,
        max_lens,
        heads=4,
        kv_heads=2,
        head_size=64,
        dtype=torch.bfloat16,
        ring_tokens=32,
        plain=False,
        sparse=False,
        residual_planes=None,
    ):
        self.heads, self.dtype = heads, dtype
        head_size, value_size = head_size if isinstance(head_size, tuple) else (head_size, head_size)
        width = -(-max(max_lens) // 64)
        self.table = torch.randperm(len(max_lens) * width).int().view(-1, width)
        ring = RingIndex.allocate(len(max_lens), ring_tokens=ring_tokens)
        # Unless `plain`, rows are smoothed and keys refitted, as in the engine.
        recipe = {"refit_keys": False} if plain else {"smoothing": 2 ** (torch.rand(kv_heads, head_size) - 0.5)}
        if not plain:
            recipe["value_smoothing"] = recipe["smoothing"].flip(0, 1)[:, :value_size] ** 2
        recipe["summaries"] = sparse
        recipe["residual_planes"] = residual_planes
        self.cache = PagedCache.allocate(self.table.numel(), kv_heads, head_size, ring, value_size=value_size, **recipe)
        self.cache.pages.fill_(0xFF)
        self.cache.residuals.fill_(0xFF)
        if sparse:
            self.cache.summaries.fill_(0xFF)
        self.lens = [0] * len(max_lens)
        shape = (len(max_lens), width * 64, kv_heads, head_size)
        # Keys share a component, for the anchor, and rows and groups differ in size, for the scales.
        sizes = torch.rand(2, *shape[:3], 1).add(0.5) * torch.rand(2, *shape[:3], head_size // 16).add(
            0.2
        ).repeat_interleave(16, -1)
        self.keys = (torch.randn(shape) * sizes[0] + torch.randn(kv_heads, head_size)).to(dtype)
        self.values = (torch.randn(shape) * sizes[1])[..., :value_size].to(dtype)

    def prepare(self, query_lens):
        """The next step, not yet planned or appended."""
        spans = [slice(length, length + queries) for length, queries in zip(self.lens, query_lens, strict=True)]
        self.lens = [span.stop for span in spans]
        key, value = (
            torch.cat([x[request, span] for request, span in enumerate(spans)]) for x in (self.keys, self.values)
        )
        query = torch.randn(len(key), self.heads, self.cache.head_size).to(self.dtype)
        return Step(query, key, value, self.cache, PagedBatch.from_lengths(query_lens, self.lens, self.table))

    def step(self, query_lens):
        step = self.prepare(query_lens)
        plan_ring(self.cache.ring, step.batch)
        paged_append(step.key, step.value, self.cache, step.batch)
        return step


def step_after_prefix(query_lens, kv_lens, **shape):
    sequences = Sequences(kv_lens, **shape)
    sequences.step([length - queries for length, queries in zip(kv_lens, query_lens, strict=True)])
    return sequences.step(query_lens)
