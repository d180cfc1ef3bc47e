import pytest
import torch

from fp4_backend import AttentionLayer, PagedBatch, StepPlanner
from fp4_backend.cache.ops import widen_heads
from fp4_backend.common.device import KernelChoice
from fp4_backend.common.scoring import Scoring
from fp4_backend.dense.reference import attend
from tests.steps import DEVICE, KERNELS, assert_rows_close


@pytest.mark.parametrize(("head_size", "stored_size"), [(40, 64), (80, 128), (96, 128), (120, 128), (192, 256)])
@pytest.mark.parametrize("tokens", [1, 37])
def test_sliced_heads_are_copied_with_zeros_behind_them(head_size, stored_size, tokens):
    fused = torch.randn(tokens, 5, head_size, device=DEVICE).bfloat16()
    query, key, value = fused.split([3, 1, 1], 1)
    expected = torch.nn.functional.pad(fused, (0, stored_size - head_size))
    kernels = KernelChoice("triton", "triton")
    assert torch.equal(torch.cat(widen_heads(query, key, value, head_size, kernels), 1), expected)
    expected[:, 4, 24:] = 0
    assert torch.equal(torch.cat(widen_heads(query, key, value[..., :24], 24, kernels), 1), expected)
    alone, *chunk = widen_heads(query, None, None, head_size, kernels)
    assert chunk == [None, None]
    assert torch.equal(alone, expected[:, :3])


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("head_size", "value_size"), [(80, 80), (96, 96), (96, 48), (160, 128)])
def test_padded_heads_attend_as_they_would_unpadded(kernels, head_size, value_size):
    query, key, value = torch.randn(30, 8, head_size, device=DEVICE).bfloat16().split([4, 2, 2], 1)
    rows, settings = (query, key, value[..., :value_size]), {"value_size": value_size, "options": {"kernels": kernels}}
    expected, _ = attend(*(part.float() for part in rows), Scoring(head_size**-0.5))
    layer = AttentionLayer(4, 2, head_size, max_requests=1, device=DEVICE, **settings)
    planner = StepPlanner([layer])
    cache = layer.allocate_cache(1, planner.ring)
    for tokens in slice(0, 29), slice(29, 30):
        query, key, value = (part[tokens] for part in rows)
        batch = PagedBatch.from_lengths([len(query)], [tokens.stop], torch.zeros(1, 1, device=DEVICE).int())
        assert_rows_close(layer(query, key, value, cache, planner.plan(batch)), expected[tokens], 0.03)
