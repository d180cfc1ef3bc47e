import json
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from fp4_backend.bench.harness import timing
from fp4_backend.bench.harness.benchmark import Benchmark
from fp4_backend.cli import main
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools import doctor
from tests.bench import stand_ins


@pytest.fixture
def pretend_hopper(monkeypatch):
    """With 1 GiB free, no L2, and PyTorch for FlashAttention."""
    machine = doctor.describe_installation()
    monkeypatch.setattr(doctor, "describe_installation", lambda: machine)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda *_: SimpleNamespace(L2_cache_size=0))
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 30, 1 << 30))
    kernels = {
        "flash_attn_varlen_func": stand_ins.flash_attention,
        "get_scheduler_metadata": stand_ins.scheduler_metadata,
        "reshape_and_cache_flash": stand_ins.write_to_cache,
        "triton_reshape_and_cache_flash_diffkv": stand_ins.write_to_joint_cache,
        "scaled_fp8_quant": stand_ins.cast_to_fp8,
    }
    for name, stand_in in kernels.items():
        monkeypatch.setitem(vars(names), name, stand_in)


@pytest.fixture
def clock(monkeypatch, pretend_hopper):
    """Races run on the CPU. The nth recording takes n microseconds, unless a test sets `time_of`."""
    clock = SimpleNamespace(time_of=None, methods=[])

    def record(call, inputs, calls):
        return SimpleNamespace(microseconds=partial(call, inputs[-1]))

    def medians(method, recordings):
        clock.methods.append(method)
        for (_, setting), recording in recordings.items():
            if setting in ("with append", "plans", "uniform"):  # the others ran for their check
                recording.microseconds()
        return {runner: clock.time_of(*runner) if clock.time_of else nth for nth, runner in enumerate(recordings, 1)}

    monkeypatch.setattr(Benchmark, "device", "cpu")
    monkeypatch.setattr(timing, "Recording", record)
    monkeypatch.setattr(timing, "QueuedCalls", record)
    monkeypatch.setattr(timing.Method, "medians", medians)
    return clock


@pytest.fixture
def report_of(tmp_path):
    """Runs a benchmark's command, and returns its JSON report."""

    def run(*words, status=0):
        assert main(["bench", *map(str, words), "--json", str(tmp_path / "report.json")]) == status
        return json.loads((tmp_path / "report.json").read_text())

    return run
