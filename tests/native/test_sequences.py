"""`fp4_attention` as users call it: on the GPU where there is one, else by the reference."""

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

import fp4_backend
from fp4_backend import fp4_attention
from fp4_backend.common.device import DeviceInfo
from tests.steps import DEVICE


def draw(queries=50, keys=300, heads=4, kv_heads=2, head_size=64, batch=2, dtype=torch.bfloat16):
    shapes = (queries, heads), (keys, kv_heads), (keys, kv_heads)
    return [torch.randn(batch, *shape, head_size).to(DEVICE, dtype) for shape in shapes]


def exact(q, k, v, causal=False):
    seen = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool).tril(k.shape[1] - causal * q.shape[1])
    rows = (tensor.cpu().float().transpose(1, 2) for tensor in (q, k, v))
    return scaled_dot_product_attention(*rows, seen, enable_gqa=True).transpose(1, 2)


def error(out, expected):
    return ((out.cpu() - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_full_repair_is_within_two_percent_with_the_natural_log_sum_exp(causal, dtype):
    q, k, v = draw(dtype=dtype)
    out, lse = fp4_attention(q, k + 3, v, causal=causal, repair=1, return_lse=True)
    assert (out.shape, out.dtype, lse.dtype) == (q.shape, dtype, torch.float32)
    assert error(out, exact(q, k + 3, v, causal)) < 0.02
    last = torch.einsum("bhd,bkhd->bhk", q[:, -1].float(), (k + 3).float().repeat_interleave(2, 2)) / 8
    torch.testing.assert_close(lse[:, -1], last.logsumexp(-1), atol=0.01, rtol=0)


@pytest.mark.parametrize("outliers", ["biased", "stretched"])
def test_smoothing_tames_outlier_keys(outliers):
    q, k, v = draw(dtype=torch.float32)
    channels = torch.zeros(64, device=DEVICE).index_fill(0, torch.tensor([3, 40], device=DEVICE), 1)
    q, k = (q, k + 50 * channels) if outliers == "biased" else (q / 16**channels, k * 16**channels)
    smoothed, plain = (error(fp4_attention(q, k, v, repair=0, smooth_k=on), exact(q, k, v)) for on in (True, False))
    assert smoothed < 0.2 < 0.3 < plain


def test_each_head_gets_its_own_budget_and_a_group_its_largest():
    q, k, v = draw()
    out, expected = fp4_attention(q, k, v, repair=[0, 1]), exact(q, k, v)
    assert error(out[:, :, 2:], expected[:, :, 2:]) < 0.02 < 0.1 < error(out[:, :, :2], expected[:, :, :2])
    assert torch.equal(out, fp4_attention(q, k, v, repair=torch.tensor([0, 0, 0.5, 1])))


def test_sequences_are_apart_and_padding_and_keyless_queries_give_zeros():
    q, k, v = draw(batch=1)
    offsets = {"cu_seqlens": torch.tensor([0, 30, 35, 45], device=DEVICE), "cu_seqlens_k": torch.tensor([0, 7, 7, 290])}
    out, lse = fp4_attention(q, k, v, return_lse=True, **offsets)
    assert torch.equal(out[:, 35:45], fp4_attention(q[:, 35:45], k[:, 7:290], v[:, 7:290]))
    for empty in slice(30, 35), slice(45, 50):
        assert not out[:, empty].any()
        assert lse[:, empty].isneginf().all()
    assert fp4_attention(*draw(queries=0)).shape == (2, 0, 4, 64)
    assert not fp4_attention(*draw(keys=0)).any()


@pytest.mark.parametrize(("offset", "found"), [(40, True), (37, False)])
def test_a_needle_is_repaired_only_where_a_key_is_sampled_but_is_recalled_anywhere(offset, found):
    q, k, v = draw(queries=16, keys=2048, heads=1, kv_heads=1, batch=1)
    q[..., 0], k[..., 0] = 8, -(torch.arange(2048, device=DEVICE) // 128)[:, None] / 4
    k[0, 9 * 128 + offset, 0, 0] = 14
    expected = exact(q, k, v)
    assert error(v[:, [9 * 128 + offset] * 16], expected) < 0.02
    missed = error(fp4_attention(q, k, v, repair=0.25), expected)
    assert missed < 0.02 if found else 0.02 < missed < 0.15


def test_it_is_an_operator_that_compiles_whole_for_any_length():
    def layer(q, k, v):
        out, lse = fp4_backend.fp4_attention(q * 2, k, v, causal=True, repair=[0.25, 0.5], return_lse=True)
        return out.float() + lse[..., None]

    compiled = torch.compile(
        layer, fullgraph=True, dynamic=True, backend="inductor" if DEVICE == "cuda" else "aot_eager"
    )
    torch.testing.assert_close(compiled(*(tensors := draw(20, 140))), layer(*tensors))
    with torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(compiled(*(tensors := draw(33, 70))), layer(*tensors))
    arguments = *tensors, None, None, True, None, [0.25], 4, [0.0], 2, True, "auto"
    assert set(torch.library.opcheck(torch.ops.fp4_backend.fp4_attention, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("shape", "options", "message"),
    [
        ({"head_size": 256}, {}, r"head sizes \(64, 128\), not 256"),
        ({"heads": 3}, {}, "positive multiple of k's, not 3 and 2"),
        ({"dtype": torch.float64}, {}, "bfloat16, float16 or float32"),
        ({"keys": 20}, {"causal": True}, "more queries than keys"),
        *(({}, {"repair": share}, "repair must be a share from 0 to 1") for share in (-1, 2, True, "1", float("nan"))),
        ({}, {"pv_repair": [0, 0, 0]}, "pv_repair has 3 shares"),
        ({}, {"terms": 1}, "terms must be 2, 3 or 4"),
        ({}, {"scale": float("inf")}, "scale must be positive and finite"),
        ({}, {"kernels": "gluon"}, "valid values: 'auto', 'triton'"),
        ({}, {"cu_seqlens": torch.tensor([0, 50])}, "the batch must be 1"),
        ({"batch": 1}, {"cu_seqlens": torch.tensor([0, 50])}, "give cu_seqlens_k too"),
        ({"batch": 1}, {"cu_seqlens_k": torch.tensor([0, 50])}, "cu_seqlens_k needs cu_seqlens"),
        ({"batch": 1}, {"cu_seqlens": [0, 50]}, "must be an int32 or int64 tensor, not list"),
        *(
            ({"batch": 1, "keys": 50}, {"cu_seqlens": torch.tensor(ends)}, "start at 0, never decrease and stay within")
            for ends in ([1, 50], [0, 30, 20], [0, 51])
        ),
    ],
)
def test_bad_arguments_are_refused_with_a_remedy(shape, options, message):
    with pytest.raises(ValueError, match=message):
        fp4_attention(*draw(**shape), **options)


def test_a_gpu_before_hopper_is_refused(monkeypatch):
    monkeypatch.setattr("fp4_backend.common.device.describe", lambda _: DeviceInfo("A100", (8, 0), 108, 163 << 10))
    with pytest.raises(ValueError, match=r"sm_90 \(Hopper\) or later, not A100"):
        fp4_attention(*draw())
