import pytest
import torch

from fp4_backend import PagedBatch, PagedCache, RingIndex, paged_append, paged_attention, plan_ring
from fp4_backend.cache.ops import widen_heads
from fp4_backend.common.scoring import Scoring
from fp4_backend.dense.reference import attend
from tests.steps import DEVICE, KERNELS, assert_rows_close


@pytest.mark.parametrize(("head_size", "stored_size"), [(40, 64), (80, 128), (96, 128), (120, 128), (192, 256)])
@pytest.mark.parametrize("tokens", [1, 37])
def test_sliced_heads_are_copied_with_zeros_behind_them(head_size, stored_size, tokens):
    fused = torch.randn(tokens, 5, head_size, device=DEVICE).bfloat16()
    query, key, value = fused.split([3, 1, 1], 1)
    expected = torch.nn.functional.pad(fused, (0, stored_size - head_size))
    wide_query, chunk = widen_heads(query, (key, value), kernels="triton")
    assert torch.equal(torch.cat([wide_query, *chunk], 1), expected)
    alone, chunk = widen_heads(query, None, kernels="triton")
    assert chunk is None
    assert torch.equal(alone, expected[:, :3])


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("head_size", [80, 96])
def test_padded_heads_attend_as_they_would_unpadded(kernels, head_size):
    rows = torch.randn(30, 8, head_size, device=DEVICE).bfloat16().split([4, 2, 2], 1)
    expected, _ = attend(*(part.float() for part in rows), Scoring(head_size**-0.5))
    cache = PagedCache.allocate(1, 2, 128, RingIndex.allocate(1, device=DEVICE))
    for tokens in slice(0, 29), slice(29, 30):
        query, (key, value) = widen_heads(rows[0][tokens], (rows[1][tokens], rows[2][tokens]), kernels=kernels)
        batch = PagedBatch.from_lengths([len(query)], [tokens.stop], torch.zeros(1, 1, device=DEVICE).int())
        plan_ring(cache.ring, batch, kernels=kernels)
        paged_append(key, value, cache, batch, kernels=kernels)
        out = paged_attention(query, cache, batch, key=key, value=value, scale=head_size**-0.5, kernels=kernels)
        assert_rows_close(out[..., :head_size], expected[tokens], 0.03)
