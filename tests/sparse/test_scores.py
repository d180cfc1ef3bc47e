"""The kernels that score a decode's pages, against the reference's reading of the summaries."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

from fp4_backend import PagedBatch, PagedCache, RingIndex
from fp4_backend.cache.params import AttentionParams
from fp4_backend.cache.reference.quantize import rotate_queries
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.device import describe
from fp4_backend.common.scoring import make_scoring
from fp4_backend.sparse import reference
from fp4_backend.sparse.kernels.budget import Requests
from fp4_backend.sparse.sparsity import Sparsity
from tests.steps import DEVICE, moved

KV_HEADS, PAGES = 2, 40
LAYERS = pytest.mark.parametrize(("head_size", "group"), [(64, 1), (128, 4), (128, 16), (128, 64), (256, 8)])


def random_cache(head_size):
    """Its keys share far more than tells them apart."""
    scales = torch.rand(KV_HEADS, head_size) + 0.5
    cache = PagedCache.allocate(PAGES, KV_HEADS, head_size, RingIndex.allocate(1), smoothing=scales, summaries=True)
    signs = torch.randint(256, (PAGES, KV_HEADS, 8 * head_size), dtype=torch.uint8)
    terms = torch.cat([300 + torch.randn(PAGES, KV_HEADS, head_size), torch.rand(PAGES, KV_HEADS, PAGE_TOKENS)], -1)
    return replace(cache, summaries=torch.cat([signs, terms.half().view(torch.uint8)], -1))


def check_scores(module, head_size, group, multiprocessors, cached):
    rule, cache, first, cached = Sparsity(0.25, 512), random_cache(head_size), 1, [5_000, *cached]
    width = max(cached) // PAGE_TOKENS + 1
    table = torch.randint(PAGES, (len(cached), width), dtype=torch.int32)
    query = torch.randn(len(cached), KV_HEADS * group, head_size).bfloat16()
    batch = PagedBatch.from_lengths([1] * len(cached), [tokens + 1 for tokens in cached], table.to(DEVICE))
    requests = Requests(
        batch.query_offsets, batch.kv_lens, batch.page_table, width, width, rule.fixed_share, rule.dense_below
    )
    scores = torch.full((len(cached) - first, KV_HEADS, width, group), torch.nan, dtype=torch.float16, device=DEVICE)
    scoring = make_scoring(KV_HEADS * group, head_size, scores.device, None, None, None, None)
    gpu = replace(describe(scores.device), multiprocessors=multiprocessors)
    params = AttentionParams(query.to(DEVICE), None, moved(cache, DEVICE), batch, scoring, None, None, gpu, None)
    import_module(f"fp4_backend.sparse.kernels.{module}").score_by_signs(scores, first, requests, params)

    keys = reference.read(cache.summaries)
    rows = rotate_queries(query, cache.smoothing).unflatten(1, (KV_HEADS, group)) * scoring.args.scale
    for request, found in enumerate(scores.float().cpu(), first):
        full = cached[request] // PAGE_TOKENS if cached[request] >= rule.dense_below else 0
        assert found[:, full:].isnan().all()
        expected = torch.einsum("hgd,phkd->hpgk", rows[request], keys).amax(-1)[:, table[request, :full]]
        # A rank depends on the differences between a row's scores alone.
        tolerance = 0.05 if module == "sign_scores" else 0.15  # the tuned kernel's queries have 8 bits
        torch.testing.assert_close(found[:, :full].diff(dim=1), expected.diff(dim=1), atol=tolerance, rtol=0)


@LAYERS
def test_the_portable_kernel_scores_every_full_page_of_a_sparse_request(head_size, group):
    check_scores("sign_scores", head_size, group, 1, [600, 100])


@pytest.mark.gpu
@LAYERS
@pytest.mark.parametrize(
    ("multiprocessors", "cached"),
    [
        (1, [130_000, 100, 9_000]),
        (132, [130_000, 100, 9_000]),
        (132, [300, 2_000, 700] * 45 + [40_000]),
        (132, [9] * 3),
    ],
    ids=["long runs", "short runs", "many requests", "all dense"],
)
def test_the_tuned_kernel_scores_every_full_page_of_a_sparse_request(head_size, group, multiprocessors, cached):
    check_scores("tuned_sign_scores", head_size, group, multiprocessors, cached)
