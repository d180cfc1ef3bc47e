"""`doctor`, `plan` and `bench traffic` where SGLang is installed."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from fp4_backend.bench.serve.models import DEFAULT_MODEL, MODELS
from tests.models import engine_environment, run_command

pytestmark = [pytest.mark.engine, pytest.mark.skipif(not find_spec("sglang"), reason="needs SGLang")]

WORKLOAD = "[turns]\nhistory = 128\nhistories = 1\nprompt = 8\nreply = 4\nrates = [4]\n"


def test_doctor_finds_the_plugin_and_what_hides_it():
    command = [sys.executable, "-m", "fp4_backend", "doctor", "--engine", "sglang"]
    for plugins, verdict in ("fp4_backend,fp4_backend_cpu", "Nothing to fix."), ("another", "leaves the backend out"):
        environment = engine_environment(SGLANG_PLUGINS=plugins)
        assert verdict in subprocess.run(command, env=environment, capture_output=True, text=True).stdout


def test_plan_gives_the_capacity_or_the_refusals(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODELS[DEFAULT_MODEL]))
    command = "plan", tmp_path, "--engine", "sglang", "--gpu", "H200"
    assert run_command(*command, "--json", tmp_path / "plan.json").returncode == 0
    plan = json.loads((tmp_path / "plan.json").read_text())
    assert plan["memory"]["weights"] == pytest.approx(2 * 8.03e9, rel=0.001)
    assert 3.2 < plan["tokens"]["fp4"] / plan["tokens"]["bf16"] < 512 / 154
    refused = run_command(*command, "--pp-size", "2")
    assert refused.returncode == 1
    assert "Fix: FP4_STREAM does not support pipeline parallelism" in refused.stdout


def test_traffic_gives_each_server_the_same_memory_and_requests(tmp_path):
    (tmp_path / "own.toml").write_text(WORKLOAD)
    small = {"json_model_override_args": '{"num_hidden_layers": 1}', "context_length": 512, "max_running_requests": 8}
    flags = "--workloads", tmp_path / "own.toml", "--seconds", 1, "--cache-memory", 1 / 256, "--backends", "fp4", "bf16"
    flags += "--engine-args", json.dumps(small), "--json", tmp_path / "traffic.json"
    process = run_command("bench", "traffic", "smollm2-135m", "--engine", "sglang", *flags)
    assert process.returncode == 0, process.stdout + process.stderr
    (point,) = json.loads((tmp_path / "traffic.json").read_text())["points"]
    ours, stock = point["servers"]["fp4"], point["servers"]["bf16"]
    assert ours["cache_tokens"] / stock["cache_tokens"] == pytest.approx(3.2, abs=0.02)
    assert (ours["failed"], stock["failed"], point["requests"]) == (0, 0, 4)
    assert ours["cached_share"] > 0.9
    assert point["against_best_peer"]["fp4"]["median_ttft_ms"]["peer"] == "bf16"
