"""The sparse functions on CPU tensors: what they select, and what they refuse."""

from dataclasses import replace

import pytest
import torch

from fp4_backend import PagedCache, RingIndex, SparseBuffers, Sparsity, plan_sparse, slow_channels, sparse_attention
from fp4_backend.cache.formats import HEAD_SIZES, PageFormat
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.options import Options
from fp4_backend.sparse import reference
from fp4_backend.sparse.ops import sparse_workspace_bytes
from tests.sparse.steps import attend_sparsely
from tests.steps import DEVICE, Sequences, assert_rows_close, moved, step_after_prefix


def pages_read(queries, sparsity, needles):
    """[query, head, page]. A page's values are one direction of their own, so an output tells which were read."""
    sequences, channels = Sequences([40 * 64], sparse=True, plain=True), slow_channels(64)
    sequences.keys.normal_(std=0.3)
    sequences.values[0] = torch.eye(64)[:40].repeat_interleave(64, 0)[:, None]
    sought = torch.zeros(len(needles), 64)
    sought[:, channels] = 2 * torch.randn(len(needles), 16).sign()
    for direction, (position, _, head) in zip(sought, needles, strict=True):
        sequences.keys[0, position, head // 2] = direction
    sequences.step([37 * 64 + 5])
    step = sequences.step([queries])
    step.query *= 0.1
    for direction, (_, token, head) in zip(sought, needles, strict=True):
        step.query[token, head] = direction / 2
    return attend_sparsely(step, sparsity)[0][..., :40] > 0


def test_a_decode_reads_the_first_page_the_latest_and_each_heads_needle():
    read = pages_read(1, Sparsity(0.125, 0), [(700, 0, 0), (1301, 0, 1), (64, 0, 2), (2239, 0, 3)])
    assert read[0, 0].nonzero().flatten().tolist() == [0, 10, 20, 35, 36, 37]
    assert read[0, 3].nonzero().flatten().tolist() == [0, 1, 34, 35, 36, 37]


def test_each_tile_of_a_prefill_finds_its_own_needle():
    read = pages_read(70, Sparsity(0.1, 0), [(700, 63, 0), (1301, 69, 0)])
    assert read[0, 1].nonzero().flatten().tolist() == [0, 10, 35, 36, 37]
    assert read[69, 1].nonzero().flatten().tolist() == [0, 20, 35, 36, 37, 38]


@pytest.mark.parametrize(("dense_below", "pages"), [(37 * 64 + 5, 5), (37 * 64 + 6, 38)])
def test_attention_is_dense_below_the_threshold(dense_below, pages):
    assert pages_read(1, Sparsity(0.1, dense_below), []).sum(-1).tolist() == [[pages] * 4]


def test_selecting_every_page_equals_dense_attention():
    step = step_after_prefix([1, 80], [500, 700], sparse=True)
    assert_rows_close(attend_sparsely(step, Sparsity(1, 0))[0], step.attend()[0], 1e-6)


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_a_summary_follows_the_models_keys_on_its_channels(head_size):
    sequences = Sequences([64], head_size=head_size, sparse=True)
    sequences.step([64])
    keys = sequences.keys[0][..., slow_channels(head_size)].transpose(0, 1).float()
    assert (reference.read(sequences.cache.summaries[0]) - keys).norm() < 0.12 * keys.norm()
    pages = PageFormat(head_size, summaries=True)
    assert pages.token_bytes * PAGE_TOKENS == pages.page_bytes + pages.summary_bytes


def test_the_bytes_of_a_summary():
    summary = torch.zeros(PageFormat(64, summaries=True).summary_bytes, dtype=torch.uint8)
    summary[36:38] = torch.tensor([0x21, 0xF3])  # the word of token 1 and channel 2
    summary[512:] = torch.tensor([10.0] * 16 + [0.5] * 16, dtype=torch.float16).view(torch.uint8)
    expected = torch.full((64, 16), 10.0)
    expected[1::16, 2] = torch.tensor([10.5, 11, 11.5, 17.5])
    assert torch.equal(reference.read(summary), expected)


def test_slow_channels_follow_the_layout_of_rope():
    assert slow_channels(64).tolist() == [*range(24, 32), *range(56, 64)]
    assert slow_channels(64, interleaved=True).tolist() == [*range(48, 64)]
    assert slow_channels(64, 56).tolist() == [*range(24, 28), *range(52, 64)]


def test_the_workspace_stays_under_512_mib():
    assert sparse_workspace_bytes() < 512 << 20


def test_only_the_sparse_preset_is_sparse():
    assert Sparsity.from_options(Options()) is None
    assert Sparsity.from_options(Options.parse({"preset": "Sparse", "sparse_pass": "KEYS"})) == Sparsity(
        0.1875, 4096, "keys"
    )


def test_mistakes_are_refused_with_their_remedy():
    step, sparsity, ring = step_after_prefix([1, 1], [9, 9], sparse=True), Sparsity(0.5), RingIndex.allocate(1)
    plan = plan_sparse(step.batch, 4, 2, 64, sparsity, exact_chunks=False)
    dense = replace(step.cache, summaries=None, summary_channels=None)
    refusals = {
        "no page summaries; allocate it with": lambda: sparse_attention(step.query, dense, plan),
        "other heads or exact_chunks": lambda: sparse_attention(step.query[:, :2], step.cache, plan),
        "up to 64 heads a KV head": lambda: plan_sparse(step.batch, 128, 1, 64, sparsity),
        "buffers.kept_lens": lambda: plan_sparse(step.batch, 4, 2, 64, sparsity, buffers=SparseBuffers.allocate(1)),
        "both summaries and summary_channels": lambda: replace(step.cache, summaries=None),
        "a summary for each page": lambda: replace(step.cache, summaries=step.cache.summaries[:1]),
        r"int32 \[16\]": lambda: PagedCache.allocate(1, 1, 64, ring, summary_channels=slow_channels(64)[:8]),
        "between 0 and 63": lambda: PagedCache.allocate(1, 1, 64, ring, summary_channels=slow_channels(64) + 1),
        "rotary_size must be even": lambda: slow_channels(64, 0),
        "above 0 and up to 1": lambda: Sparsity(12.5),
        "call paged_attention": lambda: Sparsity("off"),
        "'auto', 'queries', 'keys'": lambda: Sparsity(0.5, prefill_pass="kv"),
    }
    for message, mistake in refusals.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def test_a_prefill_kernel_needs_the_lengths_on_the_host():
    batch = replace(moved(step_after_prefix([20], [30]).batch, DEVICE), host_lengths=None)
    with pytest.raises(ValueError, match="pass host_kv_lens"):
        plan_sparse(batch, 4, 2, 64, Sparsity(0.5), kernels="triton")
