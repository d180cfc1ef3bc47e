"""`bench decode --mla` and `bench fused-a`. Without a GPU, PyTorch stands in for peers and a counter for the clock."""

import pytest
import torch

from fp4_backend.bench import fused_a, mla
from fp4_backend.bench.labels import GEMM_PEERS, MLA_PEERS
from fp4_backend.bench.shapes import GemmShape, Shape
from fp4_backend.cli import main
from fp4_backend.integrations.vllm import names
from fp4_backend.mla.reference import attend


def flashmla(query, cache, table, lengths, value_size, *, softmax_scale, causal, **_):
    assert (value_size, causal) == (512, True)
    rows = (cache.float()[pages].flatten(0, 2)[:length] for pages, length in zip(table, lengths, strict=True))
    return torch.stack([attend(own.float(), seen, softmax_scale) for own, seen in zip(query, rows, strict=True)]), None


def sparse_flashmla(query, rows, slots, scale):
    lists = zip(query.float().split(1), slots[:, 0], strict=True)
    return (torch.cat([attend(own, rows[chosen[chosen >= 0], 0].float(), scale) for own, chosen in lists]),)


def sparse_flashmla_fp8(query, cache, *tables, softmax_scale, indices, **_):
    codes, scales, rope_keys = cache.flatten(0, 1).split([512, 16, 128], -1)
    latents = codes.view(torch.float8_e4m3fn).float() * scales.view(torch.float32).repeat_interleave(128, -1)
    rows, slots = torch.cat([latents, rope_keys.view(torch.bfloat16)], -1), indices.flatten(0, 1)[:, None]
    return sparse_flashmla(query.flatten(0, 1), rows, slots, softmax_scale)[0].unflatten(0, query.shape[:2]), None


def vllm_gemm(out, rows, weight, dependent_launch):
    if weight.shape[1] != 32:
        raise RuntimeError("unsupported shape")
    torch.mm(rows, weight, out=out)


@pytest.fixture
def on_the_cpu(monkeypatch, clock):
    monkeypatch.setattr(fused_a, "why_matmul", lambda weight: None)
    stand_ins = {
        "flash_mla_with_kvcache": flashmla,
        "get_mla_metadata": lambda: (None, None),
        "dsv3_fused_a_gemm": vllm_gemm,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setitem(vars(names), name, stand_in)


@pytest.mark.usefixtures("on_the_cpu")
def test_ours_and_its_peer_decode_the_same_latents(report_of, capsys):
    flags = ["--heads", "4", "--queries", "2", "--shapes", "1x200+2x40", "--peers", "flashmla-bf16"]
    (result,) = report_of("decode", "--mla", *flags)["results"]
    ours, peer = result["contenders"]["fp4"], result["contenders"]["flashmla-bf16"]
    assert peer["relative_error"] < 1e-5 < ours["relative_error"] < 0.12
    assert ours["terabytes_per_second"] * 1e6 == pytest.approx(280 * 372)
    assert "4.0 4.00x" in capsys.readouterr().out


@pytest.mark.usefixtures("on_the_cpu")
def test_ours_and_its_peers_read_the_same_lists(report_of, monkeypatch):
    monkeypatch.setitem(vars(names), "flash_mla_sparse_fwd", sparse_flashmla)
    monkeypatch.setitem(vars(names), "flash_mla_with_kvcache", sparse_flashmla_fp8)
    flags = ["--top-k", "64", "--heads", "4", "--queries", "2", "--shapes", "1x200+1x40"]
    (result,) = report_of("decode", "--mla", *flags, "--peers", "flashmla-bf16", "flashmla-fp8")["results"]
    errors = [result["contenders"][name]["relative_error"] for name in ("flashmla-bf16", "flashmla-fp8", "fp4")]
    assert errors[0] < 1e-5 < errors[1] < errors[2] < 0.12
    assert result["contenders"]["fp4"]["terabytes_per_second"] * 1e6 == pytest.approx((2 * 64 + 39 + 40) * 361)


@pytest.mark.usefixtures("on_the_cpu")
def test_a_peer_that_lacks_a_shape_is_skipped_with_its_reason(report_of, capsys):
    flags = ["--shapes", "32x256", "48X256", "--tokens", "3", "--peers", "cublas", "vllm", "--after-norm"]
    both, without = report_of("fused-a", *flags)["results"]
    assert list(both["contenders"]) == ["fp4", "fp4-waiting", "cublas", "vllm"]
    assert all(0 < found["relative_error"] < 3e-3 for found in both["contenders"].values())
    assert "unsupported shape" in without["skipped"]["vllm"]
    assert "vLLM: " in capsys.readouterr().err


@pytest.mark.usefixtures("clock")
def test_a_weight_that_our_kernel_would_not_take_is_refused_first(capsys):
    assert main(["bench", "fused-a", "--shapes", "33x255"]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert "33x255 would not run on our kernel" in err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mla", "--window", "128"], "--window does not apply to --mla"),
        (["--mla", "--peers", "fa-bf16"], "choose --peers from flashmla-bf16"),
        (["--peers", "flashmla-bf16"], "choose --peers from fa-bf16"),
        (["--top-k", "2k"], "add --mla"),
        (["--mla", "--queries", "9"], "--queries must be from 1 to 8"),
    ],
)
def test_flags_of_the_other_layer_are_refused(flags, message, capsys):
    assert main(["bench", "decode", *flags]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"), [(["--tokens", "17"], "at most 16"), (["--shapes", "7168"], "2112x7168")]
)
def test_bad_gemm_sizes_are_refused(flags, message, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "fused-a", *flags])
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_every_real_peer_computes_the_same():
    decoded = mla.MlaDecode(16, 2, MLA_PEERS).measure(Shape.parse("2x700+1x70"))
    sparse = mla.MlaDecode(16, 2, MLA_PEERS, 256).measure(Shape.parse("2x700+1x70"))
    multiplied = fused_a.FusedA(GEMM_PEERS).measure(GemmShape(2112, 7168, 3))
    hopper = torch.cuda.get_device_capability() == (9, 0)
    for result, peers in (decoded, MLA_PEERS), (sparse, MLA_PEERS), (multiplied, GEMM_PEERS):
        assert set(result["contenders"]) >= set(peers if hopper else ())
        for name, found in result["contenders"].items():
            assert found["relative_error"] < (0.12 if name == "fp4" or "fp8" in name else 5e-3)
