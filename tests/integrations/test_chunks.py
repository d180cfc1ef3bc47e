"""Chunked local attention as a batch of chunks."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch
from fp4_backend.integrations.vllm.chunks import LocalChunks
from fp4_backend.layer import AttentionLayer
from fp4_backend.planner import StepPlanner
from tests.models import HAS_GPU

DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
PAGES = 7  # a request's, which is no whole number of chunks
LENGTHS = st.tuples(st.sampled_from([0, 1, 1, 4, 70, 200]), st.sampled_from([0, 61, 63, 64, 127, 128, 130, 248]))


def batch_of(requests):
    """Each is its queries and its cached tokens. One with no queries is padding."""
    table = torch.randperm(len(requests) * PAGES, dtype=torch.int32).view(-1, PAGES).to(DEVICE)
    kv_lens = [queries and queries + cached for queries, cached in requests]
    return PagedBatch.from_lengths([queries for queries, _ in requests], kv_lens, table)


def visible_slots(batch, chunk_size=1 << 30):
    """For each query, in order."""
    table, offsets = batch.page_table.tolist(), batch.query_offsets.tolist()
    return [
        [
            row[key // PAGE_TOKENS] * PAGE_TOKENS + key % PAGE_TOKENS
            for key in range(query - query % chunk_size, query + 1)
        ]
        for row, start, stop, kv_len in zip(table, offsets, offsets[1:], batch.kv_lens.tolist(), strict=False)
        for query in range(kv_len - (stop - start), kv_len)
    ]


@given(st.lists(LENGTHS, min_size=1, max_size=4), st.sampled_from([64, 128, 512]), st.booleans())
def test_each_query_sees_its_own_chunk_up_to_itself(requests, size, host_knows_lengths):
    batch = batch_of(requests)
    cut = LocalChunks(size, len(requests), DEVICE).cut(batch, host_knows_lengths=host_knows_lengths)
    assert visible_slots(cut) == visible_slots(batch, size)
    assert len(cut.short.requests) <= len(requests)
    assert cut.max_kv_len >= cut.kv_lens.max()


def test_lone_queries_are_cut_into_the_same_buffers():
    chunks = LocalChunks(128, 4, DEVICE)
    captured = chunks.cut(batch_of([(1, 0), (1, 0), (1, 0)]), host_knows_lengths=False)
    later = batch_of([(1, 128), (1, 447), (1, 5)])
    chunks.cut(later, host_knows_lengths=False)
    assert captured.kv_lens.tolist() == [1, 64, 6]
    assert visible_slots(captured) == visible_slots(later, 128)


def test_rejected_drafts_do_not_move_the_edge():
    """The host still counts them."""
    batch = batch_of([(4, 61)])
    batch.host_lengths.kv_lens[0] += 3
    assert LocalChunks(64, 2, DEVICE).cut(batch, host_knows_lengths=False).kv_lens.tolist() == [64, 1]


@pytest.mark.parametrize("preset", ["default", "accurate", "sparse", "native"])
@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_every_preset_attends_to_chunks(preset, kernels):
    """A prompt across an edge, drafts across the next, which are more requests than the layer has, and a decode."""
    options = {"preset": preset, "kernels": kernels, "dense_below": 0}
    layer = AttentionLayer(2, 1, 64, max_requests=1, window=64, options=options, device=DEVICE)
    planner, chunks = StepPlanner([layer]), LocalChunks(64, 1, DEVICE)
    cache, table = layer.allocate_cache(3, planner.ring), torch.tensor([[2, 0, 1]], device=DEVICE)
    query, key, value = (torch.randn(131, heads, 64, device=DEVICE).bfloat16() for heads in (2, 1, 1))
    chunk = torch.arange(131, device=DEVICE) // 64
    mask = (chunk[:, None] == chunk).tril()
    by_head = (rows.float().transpose(0, 1) for rows in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(*by_head, mask).transpose(0, 1)
    for start, stop in (0, 126), (126, 130), (130, 131):
        batch = PagedBatch.from_lengths([stop - start], [stop], table)
        planner.plan_rings(batch)
        step = planner.plan_attention(chunks.cut(batch, host_knows_lengths=True))
        found = layer(*(rows[start:stop].clone() for rows in (query, key, value)), cache, step)
        assert (found - expected[start:stop]).norm() < 0.15 * expected[start:stop].norm()
