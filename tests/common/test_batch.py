import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_backend import PagedBatch
from fp4_backend.common.batch import Span


@given(st.lists(st.tuples(st.sampled_from([0, 1, 1, 3, 100]), st.integers(0, 150)), max_size=6))
def test_offsets_slots_and_spans_of_any_batch(requests):
    query_lens, kv_lens = [queries for queries, _ in requests], [sum(request) for request in requests]
    table = torch.randperm(4 * len(requests)).view(-1, 4)
    batch = PagedBatch.from_lengths(query_lens, kv_lens, table)
    assert batch.query_offsets.diff().tolist() == query_lens
    assert batch.slots.tolist() == [
        table[request, position // 64] * 64 + position % 64
        for request, (queries, cached) in enumerate(requests)
        for position in range(cached, cached + queries)
    ]
    assert [*batch.decodes.requests, *batch.prefills.requests] == list(range(len(requests)))
    assert [*batch.decodes.tokens, *batch.prefills.tokens] == list(range(sum(query_lens)))
    assert all(query_lens[request] == 1 for request in batch.decodes.requests)
    assert [*batch.short.requests, *batch.long.requests] == list(range(len(requests)))
    assert [*batch.short.tokens, *batch.long.tokens] == list(range(sum(query_lens)))
    assert len(batch.short.requests) == [*query_lens, 100].index(100)
    for span in batch.short, batch.long:
        assert all(query_lens[request] <= span.max_query_len for request in span.requests)


@pytest.mark.parametrize(
    ("query_lens", "short"),
    [
        ([1] * 40 + [0], Span(range(41), range(40), 1)),
        ([4, 4, 0], Span(range(3), range(8), 4)),
        ([1] * 40 + [5], Span(range(40), range(40), 1)),
        ([8, 1, 9, 1], Span(range(2), range(9), 8)),
    ],
    ids=["padding", "padded drafts", "a lone short prompt", "a prefill ends it"],
)
def test_what_the_decode_kernel_takes(query_lens, short):
    assert PagedBatch.from_lengths(query_lens, query_lens, torch.zeros(len(query_lens), 1).int()).short == short


def test_an_engines_device_buffers_are_never_read():
    unreadable = torch.empty(8, device="meta")
    batch = PagedBatch.from_offsets(torch.tensor([0, 1, 2, 9, 10, 10]), *[unreadable] * 4, max_kv_len=99)
    assert batch.decodes == Span(range(2), range(2), 1)
    assert batch.prefills == Span(range(2, 5), range(2, 10), 7)


@pytest.mark.parametrize(
    ("query_lens", "kv_lens", "table", "message"),
    [
        ([5], [4], [[0]], "5 queries, so its kv_len cannot be 4"),
        ([1], [65], [[0]], "has room for 64"),
        ([1, 1], [1], [[0]], "one entry a request"),
        ([1], [1], [0], "page_table must be integer"),
        ([1], [70], [[0, -1]], "negative page"),
    ],
)
def test_impossible_batches_are_refused(query_lens, kv_lens, table, message):
    with pytest.raises(ValueError, match=message):
        PagedBatch.from_lengths(query_lens, kv_lens, torch.tensor(table))


def test_the_hosts_lengths_are_copied_and_checked():
    batch = PagedBatch.from_lengths([20, 1], [50, 9], torch.zeros(2, 1, dtype=torch.int32))
    tensors = batch.query_offsets, batch.query_offsets, batch.kv_lens, batch.page_table, batch.slots, 64
    bounds = torch.tensor([52, 9, 0])
    known = PagedBatch.from_offsets(*tensors, host_kv_lens=bounds).host_lengths
    bounds.zero_()
    assert [lens.tolist() for lens in known] == [[20, 1], [52, 9]]
    assert PagedBatch.from_offsets(*tensors).host_lengths is None
    for wrong in bounds[:1], bounds.float(), bounds.to("meta"):
        with pytest.raises(ValueError, match=r"host_kv_lens must be an integer vector on the CPU, of length 2"):
            PagedBatch.from_offsets(*tensors, host_kv_lens=wrong)
