"""`bench native`. Without a GPU, PyTorch stands in for the peers and a table for the clock."""

import pytest

from fp4_backend.cli import main
from fp4_backend.common.device import DeviceInfo

COMMAND = ["native", "--heads", "2", "--kv-heads", "1", "--head-size", "64", "--peers", "fa-bf16"]
TIMES = {"fp4": 12, "fa-bf16": 10, "native 0": 4, "native 1/4": 5, "native 1": 20}


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch, clock):
    clock.time_of = lambda name, setting: TIMES[name]
    monkeypatch.setattr("fp4_backend.bench.native.describe", lambda _: DeviceInfo("H200", (9, 0), 132, 227 << 10))


def test_it_times_the_preset_beside_the_default_and_says_that_hopper_emulates(report_of, capsys):
    report = report_of(*COMMAND, "--shapes", "1x40@500")
    out, err = capsys.readouterr()
    assert "H200 emulates FP4 products" in err
    assert [line.split()[-2] for line in out.splitlines() if "native" in line] == ["2.50x", "2.00x"]
    assert (report["shares"], report["terms"], report["emulated"]) == ([0, 0.25], 3, True)
    assert set(report["results"][0]["contenders"]) == set(TIMES) - {"native 1"}


def test_the_timed_calls_repair_their_share(report_of):
    found = report_of(*COMMAND, "--shapes", "1x200", "--shares", "1")["results"][0]["contenders"]
    assert found["fp4"]["relative_error"] < 0.005 < found["native 1"]["relative_error"] < 0.03
    assert 0.08 < found["native 0"]["relative_error"] < 0.2


def test_a_head_size_without_a_kernel_is_refused_first(capsys):
    assert main(["bench", *COMMAND, "--shapes", "1x200", "--head-size", "256"]) == 1
    assert "takes head sizes (64, 128), not 256" in capsys.readouterr().err
