"""Requests that share pages, as under an engine's prefix cache, served in cascades and by the reference."""

from dataclasses import fields

import torch

import fp4_backend as fp4
from tests.mla.steps import SCALE, halves
from tests.steps import DEVICE, assert_rows_close

REQUESTS, WIDTH, PAGES = 24, 24, 400


class Request:
    def __init__(self, parent=None, pages=0):
        """It hits so many of its parent's pages."""
        self.pages, self.length = parent.pages[:pages] if parent else [], 64 * pages


class Traffic:
    """The reference writes every page, so that the kernels under test only attend."""

    def __init__(self, kernels, latent=False, heads=(4, 2, 64), **settings):
        self.latent, self.free = latent, torch.randperm(PAGES).tolist()
        self.shape = (heads[0], 576, 1) if latent else (heads[0], heads[2], heads[1])
        if latent:
            settings = {"scale": SCALE, "smoothing": 2 ** torch.rand(512), "mean": torch.randn(512) / 2}
        else:
            settings |= {"smoothing": 2 ** torch.rand(heads[1:])}
            settings |= {"value_smoothing": 2 ** torch.rand(heads[1], settings.get("value_size", heads[2]))}

        def make(device, kernels):
            moved = {name: each.to(device) if torch.is_tensor(each) else each for name, each in settings.items()}
            kind, sizes = (fp4.LatentAttentionLayer, heads[:1]) if latent else (fp4.AttentionLayer, heads)
            layer = kind(*sizes, max_requests=REQUESTS, device=device, options={"kernels": kernels}, **moved)
            planner = fp4.StepPlanner([layer])
            return layer, planner, layer.allocate_cache(PAGES, planner.ring)

        self.layer, self.planner, self.cache = make(DEVICE, kernels)
        self.reference, self.reference_planner, self.reference_cache = make("cpu", "auto")
        self.reference_cache.pages.fill_(0xFF)  # which reads as NaN

    def prefill(self, tokens, parent=None, pages=0):
        request = Request(parent, pages)
        self.write([request], [tokens])
        return request

    def group(self, size, parent, pages):
        return [self.prefill(33 + 7 * member, parent, pages) for member in range(size)]

    def write(self, requests, query_lens):
        """The step's batch, and its keys and values."""
        table = torch.zeros(len(requests), WIDTH, dtype=torch.int32)
        for row, request, queries in zip(table, requests, query_lens, strict=True):
            request.length += queries
            request.pages += [self.free.pop() for _ in range(-(-request.length // 64) - len(request.pages))]
            row[: len(request.pages)] = torch.tensor(request.pages)
        batch = fp4.PagedBatch.from_lengths(query_lens, [request.length for request in requests], table)
        rows = torch.randn(2, batch.num_tokens, self.shape[2], self.shape[1]).bfloat16()
        rows = halves(rows[0, :, 0]) if self.latent else (rows[0], rows[1, ..., : self.layer.value_size])
        self.reference_planner.plan_rings(batch)
        self.reference.append(*rows, self.reference_cache, batch.slots)
        return batch, rows

    def step(self, requests, query_lens):
        """The next step's batch on DEVICE, its queries, keys and values there, and the reference's results."""
        batch, rows = self.write(requests, query_lens)
        query = torch.randn(batch.num_tokens, *self.shape[:2]).bfloat16()
        plan = self.reference_planner.plan_attention(batch)
        expected = self.attend((query, *rows), plan, self.reference, self.reference_cache)
        self.cache.pages.copy_(self.reference_cache.pages)
        self.cache.residuals.copy_(self.reference_cache.residuals)
        for field in fields(fp4.RingIndex):
            getattr(self.cache.ring, field.name).copy_(getattr(self.reference_cache.ring, field.name))
        batch = fp4.PagedBatch.from_lengths(query_lens, batch.kv_lens.tolist(), batch.page_table.to(DEVICE))
        return batch, [each.to(DEVICE) for each in (query, *rows)], expected

    def attend(self, given, plan, layer=None, cache=None):
        (query, *rows), layer, cache = given, layer or self.layer, cache or self.cache
        lse = torch.full(query.shape[:2], torch.nan, device=query.device)
        if self.latent:
            return layer(halves(query), None, None, cache, plan, lse=lse), lse
        return layer(query, *rows, cache, plan, lse=lse, appended=True), lse

    def check(self, requests, query_lens):
        """Serves a step in a cascade, and gives the pages that each request read with its group."""
        batch, given, expected = self.step(requests, query_lens)
        plan = self.planner.plan_attention(batch, share_prefixes=True)
        assert_results_close(self.attend(given, plan), expected)
        return shared_pages(plan)


def assert_results_close(found, expected):
    assert_rows_close(found[0], expected[0], 2e-2)
    torch.testing.assert_close(found[1].cpu(), expected[1], atol=1e-2, rtol=1e-3)


def shared_pages(step):
    (plans,) = step.plans.values()
    if plans.cascade is None:
        return None
    groups, prefixes, _ = plans.cascade.cascade
    return ((step.kv_lens[: prefixes.num_requests] - groups.suffix_lens[: prefixes.num_requests]) // 64).tolist()
