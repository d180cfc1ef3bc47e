"""The latent format: its bytes, its error, and the checks of its operations."""

import hashlib
import re

import pytest
import torch

from fp4_backend import (
    LatentCache,
    LatentShares,
    PagedBatch,
    RingIndex,
    gather_latents,
    latent_append,
    latent_decode,
    plan_latent_decode,
)
from fp4_backend.mla import formats, reference
from fp4_backend.mla.formats import LatentFormat
from tests.mla.steps import SCALE, LatentSequences, halves, latent_step

CPU = torch.device("cpu")


def errors_after_caching(rows, recent=False, mean=None):
    """Of the latents and of the RoPE keys, for each token."""
    sequences = LatentSequences([len(rows)], plain=True)
    sequences.rows, sequences.cache = rows[None], LatentCache.allocate(4, sequences.cache.ring, mean=mean)
    step = sequences.step([len(rows)])
    restored = reference.read(step.cache, step.batch.slots, torch.full((len(rows),), recent))
    pairs = zip(halves(restored), halves(rows.float()), strict=True)
    return [(ours - exact).norm(dim=1) / exact.norm(dim=1) for ours, exact in pairs]


@pytest.mark.parametrize(("size", "in_page", "in_ring"), [(512, 372, 292), (256, 220, 148)])
def test_every_byte_of_a_page_and_a_ring_row_has_one_owner(size, in_page, in_ring):
    latents = LatentFormat(size)
    assert (latents.page_bytes, latents.ring_bytes(32)) == (64 * in_page, 32 * in_ring)
    page = latents.page_offsets(CPU)
    anchor = latents.anchor_start * 64 + 2 * latents.anchor_places(CPU)
    owned = torch.cat([part.flatten() for part in (page.codes, page.scales, page.terms, page.rope, anchor, anchor + 1)])
    assert owned.sort().values.tolist() == list(range(latents.page_bytes))
    for depth in 32, 64:
        ring = latents.ring_offsets(depth, CPU)
        owned = torch.cat([part.flatten() for part in (ring.codes, ring.scales, ring.terms)])
        assert owned.sort().values.tolist() == list(range(latents.ring_bytes(depth)))


@pytest.mark.parametrize(("size", "in_row", "in_page"), [(512, 352, 361), (256, 208, 215)])
def test_a_token_major_page_keeps_each_tokens_bytes_in_its_own_row(size, in_row, in_page):
    latents = LatentFormat(size, token_major=True)
    page = latents.page_offsets(CPU)
    rows = torch.cat([page.codes, page.scales, page.rope], 1)
    assert (rows // in_row == torch.arange(64)[:, None]).all()
    owned = torch.cat([rows.flatten(), page.terms.flatten(), *latents.first_residual_offsets(CPU)])
    assert owned.sort().values.tolist() == list(range(len(owned)))
    assert 0 <= latents.page_bytes - len(owned) < 64
    assert latents.token_bytes == in_page


def test_a_token_major_pages_first_token_is_nearly_exact_as_a_sink_must_be():
    step = LatentSequences([128], plain=True, token_major=True).step([128])
    errors = (reference.read(step.cache, step.batch.slots) - step.rows).norm(dim=1) / step.rows.float().norm(dim=1)
    assert errors[[0, 64]].max() < 0.012 < 0.06 < errors[1:64].min()


@pytest.mark.parametrize(
    ("size", "token_major", "pinned"),
    [(512, False, "508c98d71f6e3b4b"), (256, False, "f1b99020dd21af03"), (512, True, "f50d45dcce2b1c75")],
)
def test_version_1_keeps_its_bytes(size, token_major, pinned):
    sequences = LatentSequences([64], plain=True, size=size, token_major=token_major)
    sequences.rows = (torch.arange(64 * (size + 64)) ** 2 % 251 - 120).view(1, 64, -1).bfloat16()
    digest = hashlib.sha256(sequences.step([64]).cache.pages.numpy().tobytes()).hexdigest()
    assert (formats.FORMAT_VERSION, digest[:16]) == (1, pinned)


@pytest.mark.parametrize("size", [1e-6, 1, 1e5])
def test_the_error_is_that_of_4_bits_and_far_less_for_rope_anchors_and_the_ring(size):
    rows = (torch.randn(128, 576) * size).bfloat16()
    latents, rope = errors_after_caching(rows)
    assert 0.07 < latents.mean() < 0.085
    assert latents[[0, 64]].max() < 2e-3
    assert rope.max() < 0.01
    assert errors_after_caching(rows, recent=True)[0][-32:].max() < 0.01


@pytest.mark.parametrize("ratio", [1e-3, 1e3])
def test_latents_and_rope_keys_of_very_different_size(ratio):
    rows = torch.randn(64, 576)
    rows[:, 512:] *= ratio
    latents, rope = errors_after_caching(rows.bfloat16())
    assert latents.max() < 0.095
    assert rope.max() < 0.012


def test_the_anchor_removes_a_shared_component_and_a_zero_one_does_no_harm():
    rows = (torch.randn(64, 576) + 10 * torch.randn(576)).bfloat16()
    assert errors_after_caching(rows)[0].max() < 0.015
    rows[0] = 0
    assert errors_after_caching(rows)[0][1:].max() < 0.095


def test_the_mean_removes_what_an_odd_first_token_hides_from_the_anchor():
    mean = 3 * torch.randn(576)
    rows = (torch.randn(64, 576) + mean).bfloat16()
    rows[0] = torch.randn(576)
    without, centred = (errors_after_caching(rows, mean=given)[0][1:].mean() for given in (None, mean[:512]))
    assert centred < 0.4 * without


@pytest.mark.parametrize("size", [256, 512])
def test_decoding_approaches_attention_to_the_exact_rows(size):
    sequences = LatentSequences([200], size=size)
    sequences.cache.mean.copy_(sequences.rows[0, :, :size].float().mean(0))
    step = sequences.step_after_prefix([3], [200])
    query, rows = step.query.float().transpose(0, 1), sequences.rows[0, :200].float()
    visible = torch.ones(200, 200, dtype=torch.bool).tril()[-3:]
    exact = torch.nn.functional.scaled_dot_product_attention(query, rows, rows[:, :size], visible, scale=SCALE)
    assert (step.decode() - exact.transpose(0, 1)).norm() < 0.08 * exact.norm()


def test_rejected_drafts_across_a_page_edge_leave_no_trace():
    clean = LatentSequences([70])
    torch.manual_seed(0)
    drafted = LatentSequences([70])
    for sequences in clean, drafted:
        sequences.step([62])
    kept, drafted.rows = drafted.rows, torch.randn_like(drafted.rows)
    drafted.step([5])
    drafted.rows, drafted.lens = kept, [62]
    expected, step = clean.step([8]), drafted.step([8])
    step.query = expected.query
    assert torch.equal(step.decode(), expected.decode())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda s: latent_append(s.rows, s.rows[:, 512:], s.cache, s.batch), "latent must have shape [2, 512]"),
        (lambda s: latent_append(*halves(s.rows.float()), s.cache, s.batch), "must be bfloat16 or float16"),
        (lambda s: latent_decode(*halves(s.query)[::-1], s.cache, s.batch, scale=1), "latent_query must have shape"),
        (lambda s: latent_decode(*halves(s.query), s.cache, s.batch, scale=0), "scale must be positive"),
        (lambda s: plan_latent_decode(s.batch, 0, s.cache.ring), "at least one head"),
        (
            lambda s: plan_latent_decode(s.batch, 4, s.cache.ring, shares=LatentShares.allocate(1)),
            "at least 2 requests",
        ),
        (
            lambda s: plan_latent_decode(PagedBatch.from_lengths([33], [40], s.batch.page_table[:1]), 4, s.cache.ring),
            "at most 32 queries a request, not 33",
        ),
        (
            lambda s: gather_latents(s.cache, s.batch.page_table, s.batch.kv_lens, s.batch.kv_lens, s.rows),
            "offsets must be contiguous torch.int32 [3]",
        ),
        (lambda s: LatentCache(s.cache.pages[:, 16:], s.cache.residuals, s.cache.ring), "pages must be uint8"),
        (lambda s: LatentCache(s.cache.pages, s.cache.residuals, RingIndex.allocate(3)), "residuals must be"),
        (lambda s: LatentCache.allocate(1, s.cache.ring, smoothing=torch.ones(576)), "float32 [512]"),
        (lambda s: LatentCache.allocate(1, s.cache.ring, latent_size=384), "256 or 512 dims, not 384"),
        (
            lambda s: LatentCache.allocate(1, s.cache.ring, mean=torch.ones(256)),
            "mean must be contiguous float32 [512]",
        ),
        (lambda s: LatentCache.allocate(1, s.cache.ring, mean=torch.full((512,), torch.nan)), "mean must be finite"),
        (lambda s: s.decode(lse=torch.empty(2, 3)), "lse must be contiguous float32 [2, 4]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        call(latent_step([1, 1], [5, 9]))
