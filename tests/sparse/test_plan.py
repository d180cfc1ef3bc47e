import math
from itertools import accumulate

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend import PagedBatch, Sparsity
from fp4_backend.common.batch import HostLengths, Span
from fp4_backend.sparse.counters import PageCounters
from fp4_backend.sparse.plan import Layer, cut_into_slices, make_slice, sparse_settings

sparsities = st.builds(Sparsity, st.sampled_from([2**-10, 0.125, 0.1875, 1]), st.sampled_from([0, 4096, 100_000]))


@settings(max_examples=200)
@given(sparsity=sparsities, cached=st.integers(0, 1 << 20), longer=st.integers(0, 1 << 20))
def test_a_request_keeps_its_share_and_fits_any_longer_ones_buffers(sparsity, cached, longer):
    full, (old, num_selected) = cached // 64, sparsity.budget(cached)
    wanted = min(max(math.ceil(sparsity.share * full), 4, sparsity.dense_below // 64), full)
    assert full - old + num_selected == wanted
    assert num_selected == old or cached >= sparsity.dense_below
    assert num_selected <= sparsity.max_selected(cached + longer)


@settings(max_examples=100)
@given(
    requests=st.lists(st.tuples(st.sampled_from([0, 9, 255, 256, 2048, 20_000]), st.integers(0, 1 << 20)), min_size=1),
    layer=st.sampled_from([Layer(32, 8, 128), Layer(128, 8, 128), Layer(9, 3, 64), Layer(32, 32, 256)]),
    sparsity=sparsities,
)
def test_slices_hold_each_sparse_query_once_and_fit_the_memory(requests, layer, sparsity):
    queries, cached = np.array(requests).T
    starts, sizes = [0, *accumulate(queries.tolist())], sparse_settings()
    span = Span(range(len(requests)), range(starts[-1]), queries.max())
    covered = np.zeros(starts[-1], int)
    for pieces in cut_into_slices(span, HostLengths(queries, queries + cached), layer, sparsity, sizes):
        query_slice = make_slice(pieces, layer, sparsity, torch.zeros(len(requests), 1, dtype=torch.int32))
        assert query_slice.tiles[query_slice.first_tiles[:-1], 1].tolist() == [each.tokens.start for each in pieces]
        for request, first, tokens, _ in query_slice.tiles.tolist():
            assert (first - starts[request]) % layer.tile_tokens == 0
            assert tokens == min(layer.tile_tokens, starts[request + 1] - first)
            covered[first : first + tokens] += 1
        assert len(query_slice.tokens) * layer.partial_bytes <= sizes.partial_bytes
        numbers = 2 * len(query_slice.tiles) * query_slice.max_selected + len(query_slice.block_pages)
        assert 4 * numbers * layer.kv_heads <= sizes.selection_bytes
    assert np.array_equal(covered, np.repeat((cached >= max(sparsity.dense_below, 256)) & (queries >= 256), queries))


def test_the_counters_weigh_pages_by_their_queries():
    batch = PagedBatch.from_lengths([1, 300, 256, 10], [6401, 940, 6656, 6410], torch.zeros(4, 104, dtype=torch.int32))
    counters = PageCounters()
    assert counters.shares() == {}
    counters.add(batch, Sparsity(0.25, 1024))
    assert counters.shares() == {"decode": 0.25, "prefill": (3000 + 256 * 25 + 1000) / (3000 + 256 * 100 + 1000)}
