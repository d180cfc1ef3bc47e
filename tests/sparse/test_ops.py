"""The sparse functions on CPU tensors: what they select, and what they refuse."""

from dataclasses import replace

import pytest
import torch

from fp4_backend import SparseBuffers, Sparsity, plan_sparse, sparse_attention
from fp4_backend.cache.formats import HEAD_SIZES, PageFormat
from fp4_backend.cache.reference.quantize import rotate_keys
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.options import Options
from fp4_backend.sparse import reference
from fp4_backend.sparse.ops import sparse_workspace_bytes
from tests.sparse.steps import attend_sparsely
from tests.steps import DEVICE, Sequences, assert_rows_close, moved, step_after_prefix


def pages_read(queries, sparsity, needles, shift=0):
    """[query, head, page]. A page's values are one direction of their own, so an output tells which were read."""
    sequences = Sequences([44 * 64], sparse=True, plain=True)
    sequences.keys.normal_(std=0.3)
    sequences.values[0] = torch.eye(64)[:44].repeat_interleave(64, 0)[:, None]
    sought = 2 * torch.randn(len(needles), 64).sign().scatter(1, torch.arange(16, 64).expand(len(needles), -1), 0)
    sought = sought.roll(shift, 1)
    for direction, (position, _, head) in zip(sought, needles, strict=True):
        sequences.keys[0, position, head // 2] = direction
    sequences.step([37 * 64 + 5])
    step = sequences.step([queries])
    step.query *= 0.1
    for direction, (_, token, head) in zip(sought, needles, strict=True):
        step.query[token, head] = direction / 2
    return attend_sparsely(step, sparsity)[0][..., :44] > 0


@pytest.mark.parametrize("shift", [0, 24, 48])
def test_a_decode_reads_the_first_page_the_latest_and_each_heads_needle_in_any_channels(shift):
    read = pages_read(1, Sparsity(0.125, 0), [(700, 0, 0), (1301, 0, 1), (64, 0, 2), (2239, 0, 3)], shift)
    assert read[0, 0].nonzero().flatten().tolist() == [0, 10, 20, 35, 36, 37]
    assert read[0, 3].nonzero().flatten().tolist() == [0, 1, 34, 35, 36, 37]


@pytest.mark.parametrize(("token", "head"), [(32, 0), (33, 1), (62, 0), (63, 0)])
def test_any_row_of_a_prefills_tile_finds_its_needle(token, head):
    read = pages_read(262, Sparsity(0.1, 0), [(700, token, head), (1301, 261, 0)])
    assert read[0, 1].nonzero().flatten().tolist() == [0, 10, 35, 36, 37]
    assert read[261, 1].nonzero().flatten().tolist() == [0, 20, *range(35, 42)]


def test_a_short_chunk_reads_every_page():
    assert pages_read(255, Sparsity(0.1, 0), [])[..., :38].all()


@pytest.mark.parametrize(("dense_below", "pages"), [(0, 5), (20 * 64, 21), (37 * 64 + 6, 38)])
def test_a_request_reads_at_least_the_tokens_below_which_it_is_dense(dense_below, pages):
    assert pages_read(1, Sparsity(0.1, dense_below), []).sum(-1).tolist() == [[pages] * 4]


def test_selecting_every_page_equals_dense_attention():
    step = step_after_prefix([1, 80], [500, 700], sparse=True)
    assert_rows_close(attend_sparsely(step, Sparsity(1, 0, min_chunk=1))[0], step.attend()[0], 1e-6)


@pytest.mark.parametrize("head_size", HEAD_SIZES[:3])
def test_a_summary_keeps_most_of_what_tells_a_pages_keys_apart(head_size):
    """One bit leaves 1 - 2 / pi of a Gaussian's variance, whatever the keys share."""
    sequences = Sequences([64], head_size=head_size, sparse=True, plain=True)
    sequences.keys.normal_().add_(20 * torch.randn(head_size))
    sequences.step([64])
    keys = rotate_keys(sequences.keys[0], None).transpose(0, 1)
    assert (reference.read(sequences.cache.summaries[0]) - keys).square().mean() < 0.4
    pages = PageFormat(head_size, summaries=True)
    assert pages.token_bytes * PAGE_TOKENS == pages.page_bytes + pages.summary_bytes


def test_the_bytes_of_a_summary():
    summary = torch.zeros(PageFormat(64, summaries=True).summary_bytes, dtype=torch.uint8)
    summary[36:38] = torch.tensor([0x21, 0x80])  # the word of token 1 and dims 8 to 11
    summary[512:] = torch.tensor([10.0] * 64 + [0.5] * 32 + [2.0] * 32, dtype=torch.float16).view(torch.uint8)
    expected = torch.tensor([9.5] * 32 + [8.0] * 32)[:, None].repeat(1, 64)
    expected[[1, 17, 49], [8, 9, 11]] = torch.tensor([10.5, 10.5, 12])
    assert torch.equal(reference.read(summary), expected)


def test_the_workspace_stays_under_512_mib():
    assert sparse_workspace_bytes() < 512 << 20


def test_only_the_sparse_preset_is_sparse():
    assert Sparsity.from_options(Options()) is None
    assert Sparsity.from_options(Options.parse({"preset": "Sparse"})) == Sparsity(0.1875, 4096)


def test_a_stored_preset_that_chooses_a_pass_still_opens(tmp_path):
    (path := tmp_path / "mine.toml").write_text(
        'version = 1\nsparse_share = 0.25\ndense_below = 9\nsparse_pass = "keys"'
    )
    assert Sparsity.from_options(Options.parse({"preset": path})) == Sparsity(0.25, 9)


def test_mistakes_are_refused_with_their_remedy():
    step, sparsity = step_after_prefix([1, 1], [9, 9], sparse=True), Sparsity(0.5)
    plan = plan_sparse(step.batch, 4, 2, 64, sparsity, exact_chunks=False)
    dense = replace(step.cache, summaries=None)
    refusals = {
        "no page summaries; allocate it with": lambda: sparse_attention(step.query, dense, plan),
        "other heads or exact_chunks": lambda: sparse_attention(step.query[:, :2], step.cache, plan),
        "up to 64 heads a KV head": lambda: plan_sparse(step.batch, 128, 1, 64, sparsity),
        "buffers.kept_lens": lambda: plan_sparse(step.batch, 4, 2, 64, sparsity, buffers=SparseBuffers.allocate(1)),
        "a summary for each page": lambda: replace(step.cache, summaries=step.cache.summaries[:1]),
        "above 0 and up to 1": lambda: Sparsity(12.5),
        "call paged_attention": lambda: Sparsity("off"),
        "min_chunk must be": lambda: Sparsity(0.5, min_chunk=0),
    }
    for message, mistake in refusals.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def test_a_prefill_kernel_needs_the_lengths_on_the_host():
    batch = replace(moved(step_after_prefix([20], [30]).batch, DEVICE), host_lengths=None)
    with pytest.raises(ValueError, match="pass host_kv_lens"):
        plan_sparse(batch, 4, 2, 64, Sparsity(0.5), kernels="triton")
