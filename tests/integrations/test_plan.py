"""`fp4-backend plan`, beside the engines that it describes."""

import json
import os
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from fp4_backend.integrations.vllm.tools.planning import gpus
from fp4_backend.integrations.vllm.tools.planning.report import Plan
from tests.integrations.features import scenarios
from tests.integrations.features.checkpoints import save_config, save_mla_model
from tests.models import engine_environment

ROOT = Path(__file__).parents[2]
LIMITS = {"max_model_len": 4096, "max_num_seqs": 4, "max_num_batched_tokens": 100, "kv_cache_memory_bytes": 1 << 26}
SIZED = [word for name, value in LIMITS.items() for word in (f"--{name}", str(value))]
KINDS = ["dense", "windowed", "hybrid", "mla"]
TEXTS = ["a b", "$(touch made)", "it's", "two\nlines\x1b[2J", "é\\", "*"]
LISTED = tomllib.loads((ROOT / "benchmarks/support_table.toml").read_text())["models"]
DRAFTS = {"method": "draft_model", "model": "dense", "num_speculative_tokens": 2}
COMMANDS = {kind: [kind, *SIZED] for kind in KINDS} | {
    "8B": ["8B", "--gpu", "h200", "--max-num-batched-tokens", "16384", "--max-model-len", "20k"],
    "two ranks": ["dense", *SIZED, "-tp", "2"],
    "sixteen GPUs": ["dense", *SIZED, "-tp", "4", "-pp", "2", "-dp", "2"],
    "drafts": ["dense", *SIZED, "--speculative-config", json.dumps(DRAFTS)],
    "accurate": ["dense", *SIZED, "--additional-config.fp4_backend.preset", "accurate"],
    "AWQ": ["awq", *SIZED],
    "FP8 as it loads": ["dense", *SIZED, "--quantization", "fp8"],
    "recipe": ["--config", "recipe.yaml", *SIZED, "--reasoning-parser", "qwen3", "--enable-sleep-mode"],
    "texts": ["dense", *SIZED, "--attention_backend=FLASH_ATTN", "--api-key=opensesame", "--served-model-name", *TEXTS],
    "refused": [
        "own mask",
        "--kv-sharing-fast-prefill",
        "--additional-config",
        '{"fp4_backend": {"preset": "accurate"}}',
    ],
    "images without a tokenizer": ["images", "--gpu", "H200", "--max-model-len", "32k"],
    "too long": ["dense", *SIZED, "--kv-cache-memory-bytes", "1M"],
    "fitted": ["dense", *SIZED, "--kv-cache-memory-bytes", "1M", "--max-model-len", "auto"],
    "too heavy": ["8B", "--gpu", "H100", "--gpu-memory-utilization", "0.2"],
    "too few states": ["hybrid", *SIZED, "--gpu", "H100", "--max-num-seqs", "8192", "--max-num-batched-tokens", "8192"],
    "bad flag": ["dense", "--hf-tokn", "x", "--api-key", "opensesame"],
    "bad ranks": ["dense", "-tp", "3"],
    "no folder": ["./none"],
    "no model": ["--max-model-len", "100"],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, long = tmp_path_factory.mktemp("models"), {"max_position_embeddings": 4096}
    save_config(folder / "dense", "mistral", sliding_window=None, **long)
    save_config(folder / "windowed", "gemma3_text", **long)
    large_states = dict.fromkeys(["hidden_size", "conv_dim", "block_dim"], 42 * 64) | {"num_attention_heads": 42}
    save_config(folder / "hybrid", "lfm2", conv_L_cache=7, **large_states, **long)  # vLLM's kernel takes no wider
    save_mla_model(folder / "mla", **long)
    save_config(folder / "own mask", "hrm_text")
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}
    save_config(folder / "awq", "mistral", sliding_window=None, quantization_config=awq, **long)
    for short, name in ("8B", "Llama 3.1 8B"), ("images", "Gemma 4 31B"):
        (folder / short).mkdir()
        (folder / short / "config.json").write_text(json.dumps(LISTED[name]["config"] | {"dtype": "bfloat16"}))
    (folder / "recipe.yaml").write_text(
        "model: dense\nattention-backend: FP4_STREAM\nkv-cache-dtype: fp8\nblock-size: 16\n"
        "additional-config: {fp4_backend: {smoothing: off}}\n"
    )
    return folder


@pytest.fixture(scope="module")
def plans(models):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = engine_environment(PYTHONPATH=path, HF_HUB_OFFLINE="1", CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, "-m", "tests.integrations.plan_runs"]
    runs = subprocess.run(
        command, input=json.dumps(COMMANDS), cwd=models, env=environment, capture_output=True, text=True
    )
    assert runs.returncode == 0, runs.stderr
    return json.loads(runs.stdout)


@pytest.mark.engine
class TestPlans:
    @pytest.mark.parametrize("kind", KINDS)
    def test_tokens_are_the_started_engines(self, plans, engines, models, kind):
        plan, engine = plans[kind], LIMITS | {"load_format": "dummy"}
        assert (plan["status"], plan["supported"], plan["problems"], plan["estimated"]) == (0, True, [], False)
        started = engines.run(scenarios.start, model=models / kind, engine=engine)
        assert plan["tokens"]["fp4"] == started["tokens"]
        assert plan["requests"]["fp4"] == pytest.approx(started["tokens"] / 4096, abs=0.01)
        assert plan["start_up"][-1].partition("; a ring")[0] in started["log"]
        assert plan["tokens"]["fp4"] > plan["tokens"]["fp8"] > plan["tokens"]["bf16"]

    @pytest.mark.parametrize(("kind", "cache", "dtype"), [("windowed", "fp8", "fp8"), ("hybrid", "bf16", "auto")])
    def test_peers_are_the_started_engines(self, plans, engines, models, kind, cache, dtype):
        """The CPU mode's stock backend has other blocks than a GPU's."""
        stock = {"attention_backend": scenarios.STOCK, "block_size": 16, "kv_cache_dtype": dtype}
        started = engines.run(scenarios.start, model=models / kind, engine=LIMITS | stock | {"load_format": "dummy"})
        assert plans[kind]["tokens"][cache] == pytest.approx(started["tokens"], rel=0.02)

    def test_a_named_gpu_gives_the_tokens_that_were_measured_on_it(self, plans):
        plan = plans["8B"]
        assert plan["tokens"] == pytest.approx({"fp4": 3_217_216, "fp8": 1_931_264, "bf16": 975_360}, rel=0.02)
        assert plan["memory"]["weights"] == pytest.approx(2 * 8.03e9, rel=0.005)
        assert plan["memory"]["ring"] == 1024 * 32 * 32 * 8 * 150
        assert plan["memory"]["workspace"] > 128 << 20
        assert sum(plan["memory"].values()) == gpus.GPUS["H200"].memory
        assert plan["estimated"]
        assert f"about {plan['tokens']['fp4']:,}" in plan["text"]

    @pytest.mark.parametrize(
        ("label", "times"),
        [("two ranks", 2), ("sixteen GPUs", 4), ("drafts", 0.5), ("accurate", 80 / 116), ("AWQ", 1), ("recipe", 1)],
    )
    def test_flags_change_what_fits(self, plans, label, times):
        assert plans[label]["problems"] == []
        assert plans[label]["tokens"]["fp4"] == pytest.approx(times * plans["dense"]["tokens"]["fp4"], rel=0.001)

    @pytest.mark.parametrize(("label", "bits"), [("AWQ", 4), ("FP8 as it loads", 8)])
    def test_quantised_weights_are_smaller(self, plans, label, bits):
        linear = 2 * 256 * (2 * 256 + 2 * 128 + 3 * 256)
        saved = plans["dense"]["memory"]["weights"] - plans[label]["memory"]["weights"]
        assert saved == pytest.approx(linear * (16 - bits) / 8, rel=0.02)

    def test_layers_are_named_by_backend(self, plans):
        assert plans["sixteen GPUs"]["layers"] == {"FP4_STREAM": [f"model.layers.{n}.self_attn.attn" for n in (0, 1)]}
        assert "4 of 4 attention layers" in plans["drafts"]["text"]
        assert "replaces --kv-cache-dtype fp8 with FP4" in plans["recipe"]["text"]

    def test_gemma_4_with_images_is_planned_without_a_tokenizer(self, plans):
        plan = plans["images without a tokenizer"]
        assert plan["problems"] == []
        assert plan["tokens"]["fp4"] > 2.9 * plan["tokens"]["bf16"] > 0  # 3.4, less the ring

    def test_a_shell_reads_the_command_as_it_was_given(self, plans, tmp_path):
        plan = plans["texts"]
        script = ["bash", "-c", f"""vllm() {{ printf '%s\\0' "$@"; }}; {plan["command"]}"""]
        ran = subprocess.run(script, cwd=tmp_path, env={"SECRET_1": "key"}, capture_output=True, text=True)
        given = ["serve", "dense", *SIZED, "--api-key=key", "--served-model-name", *TEXTS]
        assert ran.stdout.split("\0") == [*given, "--attention-backend", "FP4_STREAM", ""]
        assert not subprocess.run(script, cwd=tmp_path, env={}, capture_output=True).stdout
        assert not list(tmp_path.iterdir())
        assert plan["text"].endswith(f"Run:\n    {plan['command']}\n")
        assert "opensesame" not in json.dumps(plans)

    @pytest.mark.parametrize(
        ("label", "causes"),
        [
            ("refused", ["--kv-sharing-fast-prefill; leave it out", "have a mask or a cache of their own; serve"]),
            ("too long", ["cannot hold one request of 4,096 tokens; lower --max-model-len"]),
            ("too heavy", ["with 15.0 of weights, more than it gets of the H100's 79.6; raise --tensor-parallel-size"]),
            ("too few states", ["lower max_num_seqs to at most"]),
            ("bad flag", ["unrecognized arguments: --hf-tokn"]),
            ("bad ranks", ["must be divisible by tensor parallel size (3)"]),
            ("no folder", ["'./none' does not exist"]),
            ("no model", ["no model is named"]),
        ],
    )
    def test_every_problem_is_named(self, plans, label, causes):
        plan = plans[label]
        assert (plan["status"], plan["supported"], list(plan["tokens"])) == (1, False, ["fp4", "fp8", "bf16"])
        for problem, cause in zip(plan["problems"], causes, strict=True):
            assert cause in problem
            assert f"Fix: {problem}" in plan["text"]

    def test_a_request_that_does_not_fit_is_still_counted_and_the_remedy_works(self, plans):
        assert plans["too long"]["tokens"] == {"fp4": (1 << 20) // 320, "fp8": 2048, "bf16": 1024}
        assert plans["fitted"]["supported"]
        assert plans["fitted"]["max_model_len"]["fp4"] == 3200


@pytest.mark.parametrize("name", ["h100", "NVIDIA H100", "H100_80GB", " h-100 "])
def test_gpus_are_named_as_people_write_them(name):
    assert gpus.named(name) == gpus.GPUS["H100"]


def test_this_machines_gpu_is_the_first_visible_one(tmp_path, monkeypatch):
    tool = tmp_path / "nvidia-smi"
    tool.write_text('#!/bin/sh\n[ "$1" = --id=2 ] && echo "NVIDIA L40S, 46068, 8.9"\n')
    tool.chmod(0o700)
    for name, value in {"PATH": str(tmp_path), "FP4_BACKEND_CPU": "0", "CUDA_VISIBLE_DEVICES": "2,0"}.items():
        monkeypatch.setenv(name, value)
    assert gpus.on_this_machine()[:3] == ("NVIDIA L40S", 46068, (8, 9))
    for hidden in "", "7":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert gpus.on_this_machine() is None


def test_the_support_table_has_every_model_and_shows_stock_layers():
    script = runpy.run_path(str(ROOT / "benchmarks/support_table.py"))
    assert all(
        f"| {name} " in script["PAGE"].read_text() for name in tomllib.loads(script["MODELS"].read_text())["models"]
    )
    plan = Plan(True, tokens={"fp4": 3e6, "fp8": 2e6, "bf16": 1e6}, layers={"FP4_STREAM": "abc", "FLASH_ATTN": "d"})
    assert script["row"]("M", "", plan) == ["M", "", "3 of 4", "3.00 M", "3.00", "1.50", "FLASH_ATTN keeps 1"]
