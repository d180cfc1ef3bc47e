"""`bench native`. Without a GPU, PyTorch stands in for the peers and a table for the clock."""

import json
from functools import partial
from types import SimpleNamespace

import pytest

from fp4_backend.bench import prefill
from fp4_backend.cli import main
from fp4_backend.common.device import DeviceInfo

COMMAND = ["bench", "native", "--heads", "2", "--kv-heads", "1", "--head-size", "64", "--peers", "fa-bf16"]
TIMES = {"fp4": 12, "fa-bf16": 10, "native 0": 4, "native 1/4": 5, "native 1": 20}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, pretend_hopper):
    def record(call, inputs, calls):
        return SimpleNamespace(microseconds=partial(call, inputs[-1]))

    monkeypatch.setattr(prefill, "Recording", record)
    monkeypatch.setattr(prefill, "time_in_shuffled_turns", lambda runners, _: {one: TIMES[one[0]] for one in runners})
    monkeypatch.setattr(prefill, "bench_shape", partial(prefill.bench_shape, device="cpu"))
    monkeypatch.setattr("fp4_backend.bench.native.describe", lambda _: DeviceInfo("H200", (9, 0), 132, 227 << 10))


def test_it_times_the_preset_beside_the_default_and_says_that_hopper_emulates(tmp_path, capsys):
    assert main([*COMMAND, "--shapes", "1x40@500", "--json", str(tmp_path / "a.json")]) == 0
    out, err = capsys.readouterr()
    assert "H200 emulates FP4 products" in err
    assert [line.split()[-2] for line in out.splitlines() if "native" in line] == ["2.50x", "2.00x"]
    report = json.loads((tmp_path / "a.json").read_text())
    assert (report["report"], report["shares"], report["terms"], report["emulated"]) == (
        "bench native",
        [0, 0.25],
        3,
        True,
    )
    assert set(report["results"][0]["contenders"]) == set(TIMES) - {"native 1"}


def test_the_timed_calls_repair_their_share(tmp_path):
    assert main([*COMMAND, "--shapes", "1x200", "--shares", "1", "--json", str(tmp_path / "a.json")]) == 0
    found = json.loads((tmp_path / "a.json").read_text())["results"][0]["contenders"]
    assert found["fp4"]["relative_error"] < 0.005 < found["native 1"]["relative_error"] < 0.03
    assert 0.08 < found["native 0"]["relative_error"] < 0.2


def test_a_head_size_without_a_kernel_is_refused_first(capsys):
    assert main([*COMMAND, "--shapes", "1x200", "--head-size", "256"]) == 1
    assert "takes head sizes (64, 128), not 256" in capsys.readouterr().err
