"""`bench decode --mla` and `bench fused-a`. Without a GPU, PyTorch stands in for peers and a counter for the clock."""

import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fp4_backend.bench import fused_a, latent_decode
from fp4_backend.bench.labels import GEMM_PEERS, MLA_PEERS
from fp4_backend.bench.shapes import Shape
from fp4_backend.cli import main
from fp4_backend.integrations.vllm import names
from fp4_backend.mla.reference import attend


def flashmla(query, cache, table, lengths, value_size, *, softmax_scale, causal, **_):
    assert (value_size, causal) == (512, True)
    rows = (cache.float()[pages].flatten(0, 2)[:length] for pages, length in zip(table, lengths, strict=True))
    return torch.stack([attend(own.float(), seen, softmax_scale) for own, seen in zip(query, rows, strict=True)]), None


def vllm_gemm(out, rows, weight, dependent_launch):
    if weight.shape[1] != 32:
        raise RuntimeError("unsupported shape")
    torch.mm(rows, weight, out=out)


@pytest.fixture
def on_the_cpu(monkeypatch, pretend_hopper):
    for module, clock in (fused_a, "time_in_turns"), (latent_decode, "time_in_shuffled_turns"):
        monkeypatch.setattr(
            module, "Recording", lambda call, inputs, **_: SimpleNamespace(microseconds=partial(call, inputs[0]))
        )
        monkeypatch.setattr(module, clock, lambda named, *_: {name: 1.0 + at for at, name in enumerate(named)})
    monkeypatch.setattr(latent_decode, "bench_shape", partial(latent_decode.bench_shape, device="cpu"))
    monkeypatch.setattr(fused_a, "draw_weight", partial(fused_a.draw_weight, device="cpu"))
    monkeypatch.setattr(fused_a, "why_matmul", lambda weight: None)
    stand_ins = {
        "flash_mla_with_kvcache": flashmla,
        "get_mla_metadata": lambda: (None, None),
        "dsv3_fused_a_gemm": vllm_gemm,
    }
    for name, stand_in in stand_ins.items():
        monkeypatch.setitem(vars(names), name, stand_in)


@pytest.mark.usefixtures("on_the_cpu")
def test_ours_and_its_peer_decode_the_same_latents(tmp_path, capsys):
    flags = ["--heads", "4", "--queries", "2", "--shapes", "1x200+2x40", "--peers", "flashmla-bf16"]
    assert main(["bench", "decode", "--mla", *flags, "--json", str(tmp_path / "report.json")]) == 0
    (result,) = json.loads((tmp_path / "report.json").read_text())["results"]
    ours, peer = result["contenders"]["fp4"], result["contenders"]["flashmla-bf16"]
    assert peer["relative_error"] < 1e-5 < ours["relative_error"] < 0.12
    assert ours["terabytes_per_second"] * 1e6 == pytest.approx(280 * 372)
    assert "4.0 4.00x" in capsys.readouterr().out


@pytest.mark.usefixtures("on_the_cpu")
def test_a_peer_that_lacks_a_shape_is_skipped_with_its_reason(tmp_path, capsys):
    flags = ["--shapes", "32x256", "48X256", "--tokens", "3", "--peers", "cublas", "vllm", "--after-norm"]
    assert main(["bench", "fused-a", *flags, "--json", str(tmp_path / "report.json")]) == 0
    both, without = json.loads((tmp_path / "report.json").read_text())["results"]
    assert list(both["contenders"]) == ["fp4", "fp4-waiting", "cublas", "vllm"]
    assert all(0 < found["relative_error"] < 3e-3 for found in both["contenders"].values())
    assert "unsupported shape" in without["skipped"]["vllm"]
    assert "vLLM: " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--mla", "--window", "128"], "--window does not apply to --mla"),
        (["--mla", "--peers", "fa-bf16"], "choose --peers from flashmla-bf16"),
        (["--peers", "flashmla-bf16"], "choose --peers from fa-bf16"),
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
    decoded = latent_decode.bench_shape(Shape.parse("2x700+1x70"), 16, 2)
    multiplied = fused_a.bench_gemm(fused_a.draw_weight(2112, 7168), 3, GEMM_PEERS)
    hopper = torch.cuda.get_device_capability() == (9, 0)
    for result, peers in (decoded, MLA_PEERS), (multiplied, GEMM_PEERS):
        assert set(result.contenders) >= set(peers if hopper else ())
        for name, found in result.contenders.items():
            assert found.relative_error < (0.12 if name == "fp4" or "fp8" in name else 5e-3)
