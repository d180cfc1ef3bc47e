"""The tuned kernel that scores a decode's pages, against the reference's reading of the summaries."""

from dataclasses import replace

import pytest
import torch

from fp4_backend import slow_channels
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.device import describe
from fp4_backend.common.kernels.rows import as_rows
from fp4_backend.sparse import reference
from fp4_backend.sparse.kernels.budget import Requests
from fp4_backend.sparse.kernels.page_scores import PageScoring
from fp4_backend.sparse.kernels.summaries import SummaryArgs
from fp4_backend.sparse.sparsity import Sparsity

pytestmark = pytest.mark.gpu
KV_HEADS, PAGES, SCALE = 2, 300, 0.2


def random_summaries(channels):
    codes = torch.randint(256, (PAGES, KV_HEADS, 32 * channels), dtype=torch.uint8)
    lows, steps = 30 + torch.randn(PAGES, KV_HEADS, channels), torch.rand(PAGES, KV_HEADS, channels)
    return torch.cat([codes, lows.half().view(torch.uint8), steps.half().view(torch.uint8)], -1)


@pytest.mark.parametrize(("head_size", "group"), [(64, 1), (128, 4), (128, 16), (256, 8)])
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
def test_every_full_page_of_a_sparse_request_is_scored(head_size, group, multiprocessors, cached):
    from fp4_backend.sparse.kernels.decode_scores import score_decodes

    rule, channels, first = Sparsity(0.25, 512), slow_channels(head_size), 1
    stored, cached = random_summaries(len(channels)), [5_000] * first + cached
    width = max(cached) // PAGE_TOKENS + 1
    table = torch.randint(PAGES, (len(cached), width), dtype=torch.int32)
    query = torch.randn(len(cached), KV_HEADS * group, head_size).bfloat16()
    offsets, kv_lens = torch.arange(len(cached) + 1).int().cuda(), torch.tensor(cached).int().cuda() + 1
    requests = Requests(offsets, kv_lens, table.cuda(), width, width, rule.fixed_share, rule.dense_below)
    scores = torch.full((len(cached) - first, KV_HEADS, width, group), torch.nan, dtype=torch.float16, device="cuda")
    page_scoring = PageScoring(
        as_rows(query.cuda()), SummaryArgs(stored.cuda(), *stored.stride()[:2], channels.cuda()), SCALE
    )
    score_decodes(
        scores, first, requests, page_scoring, group, replace(describe(scores.device), multiprocessors=multiprocessors)
    )

    keys, scoring_rows = reference.read(stored), query.float().unflatten(1, (KV_HEADS, group))[..., channels] * SCALE
    for request, found in enumerate(scores.float().cpu(), first):
        full = cached[request] // PAGE_TOKENS if cached[request] >= rule.dense_below else 0
        assert found[:, full:].isnan().all()
        expected = torch.einsum("hgc,phkc->hpgk", scoring_rows[request], keys[table[request, :full]]).amax(-1)
        # A rank depends on the differences between a row's scores alone.
        torch.testing.assert_close(found[:, :full].diff(dim=1), expected.diff(dim=1), atol=0.1, rtol=0)
