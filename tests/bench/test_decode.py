"""`bench decode`. Without a GPU, PyTorch stands in for FlashAttention and a counter for the clock."""

import signal

import pytest
import torch

from fp4_backend.bench import decode
from fp4_backend.bench.peers import flash_infer
from fp4_backend.bench.shapes import Shape
from fp4_backend.bench.workload import Attention, Heads, Workload
from fp4_backend.cli import main
from fp4_backend.integrations.vllm import names

HEADS = Heads(4, 2, 64)
LAYER = ["--heads", "4", "--kv-heads", "2", "--head-size", "64"]


@pytest.mark.usefixtures("clock")
@pytest.mark.parametrize("attention", [Attention(), Attention(queries=3, window=70, sinks=True, soft_cap=2.0)])
def test_ours_and_its_peer_get_the_same_work(attention):
    result = decode.Decode(HEADS, attention, ["fa-bf16", "fa-fp8"]).measure(Shape.parse("1x300+2x40"))
    errors = {name: found["relative_error"] for name, found in result["contenders"].items()}
    assert errors["fa-bf16"] == errors["fa-bf16-write"] == 0 < errors["fa-fp8"] < 0.1
    assert 0 < errors["fp4"] < 0.15
    seen, evenly = (72 + 80, 3 * 72) if attention.window else (380, 380)
    assert result["terabytes_per_second"] * result["attention_us"] * 1e6 == pytest.approx(seen * 2 * 80)
    assert result["share_of_uniform"] == pytest.approx(seen / evenly * result["uniform_us"] / result["attention_us"])
    assert (result["batch"], result["context"], result["tokens"], result["skipped"]) == (3, 127, 380, {})


def test_pages_are_shuffled_and_those_behind_the_window_are_given_up():
    table = Workload.draw([6400, 10], HEADS, Attention(window=1000), "cpu").batch.page_table
    held = table[table > 0].tolist()
    assert sorted(held) == list(range(1, 18)) != held
    assert table[0, 84:].all()


def test_the_mask_of_several_queries_is_causal():
    assert flash_infer.causal_bits(2, 3, torch.device("cpu")).tolist() == [[[1, 0], [3, 0], [7, 0]]] * 2


@pytest.mark.usefixtures("clock")
def test_the_command_reports_draws_and_outlives_its_peers(tmp_path, capsys, monkeypatch, report_of):
    def fail(work):
        raise RuntimeError("nvcc failed:\n" + "a long log\n" * 1000)

    monkeypatch.setitem(decode._ENTER, "xqa-fp8", fail)
    report = report_of("decode", "--shapes", "2x64", "3x8-100", *LAYER, "--plot", tmp_path / "a.svg")
    out, err = capsys.readouterr()
    assert err.count("XQA FP8: nvcc failed: a long log") == err.count("FI NVFP4: vLLM refuses") == 1
    header, uniform, ragged = out.splitlines()[2:5]
    assert len(header) == len(uniform) == len(ragged) <= 120
    assert " ".join(uniform.split()[-8:]) == "4.0 4.00x 16.0 8.00x 10.0 10.00x - -"
    assert all(set(row["skipped"]) == {"xqa-fp8", "nvfp4"} for row in report["results"])
    assert [row["share_of_uniform"] is None for row in report["results"]] == [True, False]
    picture = (tmp_path / "a.svg").read_text()
    assert all(text in picture for text in ("3x8-100", "Speed-up over FA BF16", "FA FP8"))


@pytest.mark.usefixtures("clock")
def test_ours_runs_alone_and_a_shape_too_large_is_refused_first(tmp_path, capsys):
    layer = [*LAYER, "--peers"]
    assert main(["bench", "decode", "--shapes", "1x8", *layer, "--plot", str(tmp_path / "a.svg")]) == 0
    assert "Speed-up" not in (tmp_path / "a.svg").read_text()
    assert capsys.readouterr().out.splitlines()[3].split()[-5:] == ["-"] * 5
    assert main(["bench", "decode", "--shapes", "1x8", "64x128k", *layer]) == 1
    assert capsys.readouterr() == (
        "",
        "fp4-backend: 64x128k does not fit this GPU's free memory; pass smaller --shapes\n",
    )


@pytest.mark.usefixtures("clock")
def test_a_signal_keeps_the_shapes_so_far_in_the_report_and_the_plot(tmp_path, monkeypatch, report_of):
    measure = decode.Decode.measure

    def measure_until_stopped(benchmark, shape):
        if str(shape) == "1x9":
            signal.raise_signal(signal.SIGTERM)
        return measure(benchmark, shape)

    monkeypatch.setattr(decode.Decode, "measure", measure_until_stopped)
    report = report_of("decode", "--shapes", "1x8", "1x9", *LAYER, "--peers", "--plot", tmp_path / "a.svg", status=143)
    assert [row["shape"] for row in report["results"]] == ["1x8"]
    assert "1x8" in (tmp_path / "a.svg").read_text()


@pytest.mark.usefixtures("clock")
def test_running_out_of_memory_names_the_shape(monkeypatch, capsys):
    def exhaust(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(decode, "decode_step", exhaust)
    assert main(["bench", "decode", "--shapes", "1x8", *LAYER, "--peers"]) == 1
    assert "1x8 does not fit this GPU's free memory" in capsys.readouterr().err


@pytest.mark.usefixtures("clock")
def test_repair_is_timed_with_the_bytes_that_it_reads_again(capsys, report_of):
    flags = ["--shapes", "1x320", *LAYER, "--peers", "fa-bf16", "--residual-planes", "both", "--repair", "1"]
    (result,) = report_of("decode", *flags)["results"]
    assert "FP4 repairs 1 of its tiles (both)" in capsys.readouterr().out
    assert result["relative_error"] < 0.02
    assert result["terabytes_per_second"] * result["attention_us"] * 1e6 == pytest.approx(320 * 2 * (80 + 152))


@pytest.mark.usefixtures("clock")
def test_smaller_values_are_timed_beside_the_peers_that_take_them(capsys, report_of):
    layer = ["--heads", "4", "--kv-heads", "2", "--head-size", "192", "--value-size", "128"]
    (result,) = report_of("decode", "--shapes", "1x320", *layer)["results"]
    assert "heads of size 192, values of 128" in capsys.readouterr().out
    assert set(result["skipped"]) == {"xqa-fp8", "nvfp4"}
    assert result["contenders"]["fa-bf16-write"]["relative_error"] == 0 < result["relative_error"] < 0.15
    assert result["terabytes_per_second"] * result["attention_us"] * 1e6 == pytest.approx(320 * 2 * 192)
    assert main(["bench", "decode", *layer, "--repair", "1/16"]) == 1
    assert "leave out --value-size" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("name", names.GPU_MODULES)
def test_every_borrowed_kernel_is_where_we_expect_it(name):
    assert getattr(names, name).__name__ == name


@pytest.mark.gpu
def test_on_a_gpu_ours_computes_what_flash_attention_does():
    benchmark = decode.Decode(Heads(4, 2, 128), Attention(), ["fa-bf16", "fa-fp8"])
    long, single = (benchmark.measure(Shape.parse(shape)) for shape in ("2x1024", "3x1"))
    assert (long["batch"], long["context"]) == (2, 1024)
    assert single["relative_error"] < 0.02 < long["relative_error"] < 0.15
    assert all(long["contenders"][name]["relative_error"] < 0.01 for name in ("fa-bf16", "fa-bf16-write"))
