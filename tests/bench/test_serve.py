"""`bench serve`, on a scheduler small enough to read."""

import json
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig

from fp4_backend.bench.serve import engines
from fp4_backend.bench.serve.capacity import SPARE_STEPS, Capacity
from fp4_backend.bench.serve.models import MODELS, loadable
from fp4_backend.bench.serve.report import EngineResult, ShapeResult
from fp4_backend.bench.serve.timing import SETTLING_STEPS, EngineTimer
from fp4_backend.bench.shapes import EngineShape
from fp4_backend.cli import main
from fp4_backend.integrations.vllm.tools import local
from fp4_backend.integrations.vllm.tools.peers import LOW_BIT_CACHES
from fp4_backend.options import Options
from tests.pipes import closed_pipe

MEASURED = EngineResult(4096, {"2x64": ShapeResult(2, 64, 5.0, 400.0, 1000.0)})


class ToyEngine:
    """First come, first served, with chunked prefill. A request that finds no block waits."""

    def __init__(self, capacity, blocks=None):
        self.capacity, self.blocks = capacity, blocks or capacity.blocks
        self.requests, self.starved = {}, False
        self.vllm_config = SimpleNamespace(
            cache_config=SimpleNamespace(
                kv_cache_size_tokens=capacity.blocks * capacity.block_tokens, block_size=capacity.block_tokens
            ),
            scheduler_config=SimpleNamespace(
                max_num_batched_tokens=capacity.step_tokens, max_num_seqs=capacity.max_requests
            ),
            model_config=SimpleNamespace(max_model_len=capacity.max_length, get_vocab_size=lambda: 100),
        )

    def add_request(self, name, prompt, sampling=None):
        self.requests[name] = SimpleNamespace(prompt=len(prompt["prompt_token_ids"]), cached=0)

    def abort_request(self, names):
        self.requests = {name: request for name, request in self.requests.items() if name not in names}

    def step(self):
        budget, outputs = self.capacity.step_tokens, []
        for name, request in self.requests.items():
            tokens = min(budget, max(1, request.prompt - request.cached))
            request.cached += tokens
            if sum(-(-other.cached // self.capacity.block_tokens) for other in self.requests.values()) >= self.blocks:
                request.cached, self.starved = request.cached - tokens, True
            elif tokens and request.cached >= request.prompt:
                outputs.append(SimpleNamespace(request_id=name, finished=request.cached >= self.capacity.max_length))
            budget -= tokens
        return outputs


def starves(capacity, requests, context, steps):
    engine = ToyEngine(capacity)
    for name in range(requests):
        engine.add_request(name, {"prompt_token_ids": range(context)})
    while len(engine.step()) < requests and not engine.starved:
        pass
    for _ in range(steps):
        engine.step()
    return engine.starved


@given(st.integers(30, 200), st.sampled_from([16, 64]), st.integers(300, 900), st.integers(50, 400))
def test_a_full_batch_fits_and_one_more_request_does_not(blocks, block_tokens, step_tokens, context):
    capacity = Capacity(blocks, block_tokens, step_tokens, max_requests=256, max_length=10_000)
    requests = capacity.most_requests(context, 20)
    assert requests > 0
    assert not starves(capacity, requests, context, 20 + SPARE_STEPS)
    assert starves(capacity, requests + 1, context, 20 + SPARE_STEPS + 1)


@pytest.mark.parametrize(
    ("capacity", "requests", "limit"),
    [
        (Capacity(51, 16, 128, 64, 1000), 6, "cache"),
        (Capacity(999, 16, 128, 5, 1000), 5, "max_num_seqs"),
        (Capacity(999, 16, 7, 64, 1000), 7, "max_num_batched_tokens"),
        (Capacity(999, 16, 128, 64, 100 + SETTLING_STEPS + 2 + SPARE_STEPS + 1), 2, "max_model_len"),
    ],
)
def test_a_full_shape_says_what_limited_it_and_a_larger_one_is_skipped(capacity, requests, limit):
    engine = ToyEngine(capacity)
    result = EngineTimer(engine, steps=2).time_shapes([EngineShape(requests + 1, 100), EngineShape(None, 100)])
    full = result.shapes["fullx100"]
    assert (full.requests, full.limited_by, list(result.skipped)) == (requests, limit, [f"{requests + 1}x100"])
    assert full.decode_tokens_per_second * full.decode_step_ms == pytest.approx(1000 * requests)
    assert (engine.requests, engine.starved) == ({}, False)


def test_steps_that_leave_a_request_out_are_never_reported():
    engine = ToyEngine(Capacity(100, 16, 512, 64, 1000), blocks=50)
    result = EngineTimer(engine, steps=20).time_shapes([EngineShape(6, 112), EngineShape(2, 112)])
    assert "of 6 requests" in result.skipped["6x112"]
    assert list(result.shapes) == ["2x112"]
    overrated = ToyEngine(Capacity(55, 16, 512, 64, 1000), blocks=50)
    assert EngineTimer(overrated, steps=20).time_shapes([EngineShape(None, 112)]).shapes["fullx112"].requests == 5


def test_engines_start_with_no_more_than_the_shapes_need():
    fixed, full = EngineShape(20, 8192), EngineShape(None, 16384)
    assert engines.engine_defaults([fixed], 128, 9000) == {"max_model_len": 9000, "max_cudagraph_capture_size": 32}
    assert engines.engine_defaults([fixed, full], 128, 131072) == {"max_model_len": 20736}
    assert engines.engine_defaults([EngineShape(2000, 64)], 128, 512) == {"max_model_len": 512, "max_num_seqs": 2000}
    with pytest.raises(ValueError, match="fullx16k and 140 generated tokens are beyond the model's 16384"):
        engines.engine_defaults([fixed, full], 128, 16384)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("llama-3.1-8b", 8.03), ("llama-3.2-1b", 1.236), ("qwen3-8b", 8.19), ("smollm2-135m", 0.1345)],
)
def test_built_in_shapes_have_their_models_size(name, billions):
    config = AutoConfig.for_model(**MODELS[name])
    heads = 2 * (config.num_attention_heads + config.num_key_value_heads)
    layers = config.num_hidden_layers * (heads * config.head_dim + 3 * config.intermediate_size)
    embeddings = config.vocab_size * (2 - config.tie_word_embeddings)
    assert (layers + embeddings) * config.hidden_size / 1e9 == pytest.approx(billions, rel=1e-3)


def test_a_shape_keeps_its_path_so_that_vllm_reuses_its_compiled_graphs(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path))
    config = tmp_path / "fp4_backend/qwen3-8b/config.json"
    for name in "qwen3-8b", "Qwen3-8B":
        with loadable(name) as found:
            assert found == (str(config.parent), {"load_format": "dummy"})
            assert json.loads(config.read_text()) == MODELS["qwen3-8b"]
        config.write_text("left by another release")
    assert list(config.parent.iterdir()) == [config]


def run_engines_with(run, monkeypatch, mla=False):
    model = SimpleNamespace(max_model_len=512, is_multimodal_model=False, use_mla=mla, dtype="bfloat16")
    monkeypatch.setattr(engines, "run_in_processes", run)
    monkeypatch.setattr(local, "uses_gpu", lambda: True)
    monkeypatch.setattr(local, "prepare", lambda *_: {})
    monkeypatch.setattr(local, "model_config", lambda *_: model)
    monkeypatch.setenv("VLLM_USE_FLASHINFER_SAMPLER", "0")


def test_presets_and_options_add_engines_of_ours(tmp_path, monkeypatch):
    report, started = tmp_path / "serve.json", {}

    def run(jobs, **_):
        ((label, job),) = jobs.items()
        started[label] = job.args[1]
        if "0.5" in label:
            return [(label, ValueError("it failed"))]
        return [(label, MEASURED)]

    run_engines_with(run, monkeypatch)
    command = ["bench", "serve", "any", "--shapes", "2x64", "--backends", "bf16", "fp4", "--json", str(report)]
    assert main([*command, "--preset", "sparse", "--engine-args", '{"additional_config": {"other": 1}}']) == 0
    assert list(started) == ["fp4", "fp4 preset=sparse", "bf16"]
    options = json.loads(report.read_text())["variants"]["fp4 preset=sparse"]
    assert Options.parse(options) == Options.parse({"preset": "sparse"})
    assert started["fp4 preset=sparse"] == started["fp4"] | {"additional_config": {"other": 1, "fp4_backend": options}}
    assert started["fp4"]["additional_config"] == {"other": 1}

    assert main([*command, "--options", '{"sparse_share": 0.5}']) == 1
    assert [engine["failure"] for engine in json.loads(report.read_text())["engines"].values()] == [
        None,
        "it failed",
        None,
    ]


def test_the_command_saves_each_engine_and_outlives_a_peer(tmp_path, monkeypatch, capsys):
    report, started = tmp_path / "serve.json", {}
    rates = {"fp4": 600.0, "bf16": 200.0, "flashinfer-fp8": 400.0, "flashinfer-nvfp4": 500.0}

    def run(jobs, **_):
        ((label, job),) = jobs.items()
        assert list(json.loads(report.read_text())["engines"] if started else []) == list(started)
        started[label] = job.args[1]
        skipped = {"9x64": "secret is wrong"} if label == "bf16" else {}
        if label == "fp8":
            return [(label, ValueError("the fp8 engine failed: \x1b[2J with secret"))]
        return [(label, EngineResult(4096, {"2x64": ShapeResult(2, 64, 5.0, rates[label], 1000.0)}, skipped))]

    run_engines_with(run, monkeypatch)
    flags = ["--shapes", "2x64", "--cache-memory", "0.5", "--engine-args", '{"hf_token": "secret"}']
    assert main(["bench", "serve", "a\nb", *flags, "--json", str(report), "--backends", "fp8", *rates]) == 0

    assert list(started) == ["fp4", "bf16", "fp8", "flashinfer-fp8", "flashinfer-nvfp4"]
    assert {(given["kv_cache_memory_bytes"], given["enable_prefix_caching"]) for given in started.values()} == {
        (1 << 29, False)
    }
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"fp4 4,096 2 5.00 600 3.00x 1.50x 1,000 1.00x 1.00x", "fp8" + " -" * 9} <= set(lines)
    assert r"the fp8 engine failed: \x1b[2J with hidden" in lines
    assert any(line.startswith(r"a\nb on ") for line in lines)
    assert "secret" not in report.read_text()
    saved = json.loads(report.read_text())["engines"]
    assert saved["fp4"]["shapes"]["2x64"]["ratios"]["decode_tokens_per_second"] == {"bf16": 3, "best_fp8": 1.5}
    assert saved["fp8"]["failure"].startswith("the fp8 engine failed")


def test_a_closed_pipe_keeps_the_engine_that_was_measured(tmp_path, monkeypatch):
    run_engines_with(lambda jobs, **_: [(*jobs, MEASURED)], monkeypatch)
    with closed_pipe():
        assert main(["bench", "serve", "any", "--shapes", "2x64", "--json", str(tmp_path / "a.json")]) == 141
    assert list(json.loads((tmp_path / "a.json").read_text())["engines"]) == ["fp4"]


def test_low_bit_stands_for_vllms_own_caches_and_one_that_cannot_run_is_reported(monkeypatch, capsys):
    started = {}

    def run(jobs, **_):
        ((label, job),) = jobs.items()
        started[label] = job.args[1]["attention_backend"], job.args[1]["kv_cache_dtype"]
        return [(label, ValueError("no heads of 64") if "nvfp4" in label else MEASURED)]

    run_engines_with(run, monkeypatch)
    assert main(["bench", "serve", "any", "--shapes", "2x64", "--backends", "low-bit", "fp4"]) == 0
    assert started == {"fp4": ("FP4_STREAM", "auto"), **LOW_BIT_CACHES}
    assert "no heads of 64" in capsys.readouterr().out


def test_an_mla_models_peers_are_the_backends_that_vllm_chooses(monkeypatch):
    started = {}

    def run(jobs, **_):
        ((label, job),) = jobs.items()
        started[label] = job.args[1]["attention_backend"], job.args[1]["kv_cache_dtype"]
        return [(label, MEASURED)]

    run_engines_with(run, monkeypatch, mla=True)
    assert main(["bench", "serve", "any", "--shapes", "2x64"]) == 0
    assert started == {"fp4": ("FP4_STREAM", "auto"), "bf16": (None, "bfloat16"), "fp8": (None, "fp8")}
