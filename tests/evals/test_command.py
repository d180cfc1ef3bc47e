"""`calibrate` and `eval` through the real engine, against Transformers.

The model is the real one's first layers, with keys stretched 64 times.
"""

import json
import math
import shlex

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from benchmarks.outlier_models import stretch
from fp4_backend.cache.formats import PageFormat
from fp4_backend.evals.inputs import python_reference
from fp4_backend.evals.lookup import Lookup
from fp4_backend.integrations.vllm.tools.peers import LOW_BIT_CACHES
from fp4_backend.smoothing.calibration import Calibration
from fp4_backend.smoothing.meter import Meter
from fp4_backend.smoothing.scales import Rope, balance
from tests.models import HAS_GPU, MODEL, run_command

pytestmark = pytest.mark.engine

LAYERS, SAMPLES, LENGTH = 4, 3, 96
ENGINE = {"enforce_eager": True, "gpu_memory_utilization": 0.05, "kv_cache_memory_bytes": 1 << 28}
BOTH_PRESETS = {"preset": "accurate", "native_prefill": True}  # one engine instead of two
TASKS = ["perplexity", "replies", "lookup", "keys", "gsm8k"]
CHAT = [{"role": "user", "content": "Name a colour."}, {"role": "assistant", "content": "Blue is a colour."}]


class Attention:
    """Stands in for Transformers' attention, to see its inputs or round them."""

    def __init__(self, fp8=False):
        self.fp8, self.powers = fp8, []

    def __call__(self, module, query, key, value, mask, scaling, **_):
        meter = Meter(key.shape[1])
        for queries, keys in zip(query.transpose(1, 2), key.transpose(1, 2), strict=True):
            meter.add("queries", queries)
            meter.add("keys", keys)
        self.powers.append(torch.stack(list(meter.powers().values())))
        if self.fp8:
            key, value = (x.clamp(-448, 448).to(torch.float8_e4m3fn).float() for x in (key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, is_causal=True, scale=scaling, enable_gqa=True).transpose(1, 2), None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("eval")
    model = AutoModelForCausalLM.from_pretrained(MODEL, num_hidden_layers=LAYERS)
    stretch(model)
    stretch(model)
    model.save_pretrained(folder / "my model")
    AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / "my model")
    return folder


@pytest.fixture(scope="module")
def transformers(folder):
    model = AutoModelForCausalLM.from_pretrained(folder / "my model", dtype=torch.float32)

    @torch.no_grad()
    def log_probs(tokens, attention):
        AttentionInterface.register("stand_in", attention)
        model.set_attn_implementation("stand_in")
        return model(torch.tensor(tokens)).logits[:, :-1].log_softmax(-1)

    return log_probs


@pytest.fixture(scope="module")
def prose(model):
    return torch.tensor(model.encode(python_reference()[:9000])[: SAMPLES * LENGTH]).view(SAMPLES, -1).tolist()


@pytest.fixture(scope="module")
def calibrated(folder):
    file, sizes = folder / "my scales.safetensors", ("--samples", SAMPLES, "--length", LENGTH)
    engine = {name: value for name, value in ENGINE.items() if name != "enforce_eager"}
    process = run_command("calibrate", folder / "my model", "-o", file, *sizes, "--engine-args", json.dumps(engine))
    assert file.exists(), process.stderr[-5000:]
    return file, process.stdout


@pytest.fixture(scope="module")
def evaluated(folder):
    (folder / "problems.jsonl").write_text('{"question": "What is 2 + 2?", "answer": 4}\n' * 2)
    (folder / "off.toml").write_text('smoothing = "off"')
    (folder / "log.json").write_text(json.dumps([{"text": python_reference()[:9000]}, {"messages": CHAT}]))
    sizes = f"--samples {SAMPLES} --length {LENGTH} --lookup-lengths 256 --lookup-samples 2 --max-tokens 4"
    process = run_command(
        *("eval", folder / "my model", *sizes.split(), "--gsm8k", folder / "problems.jsonl", "--parallel"),
        *("--tasks", *TASKS, "--text", folder / "log.json"),
        *("--options", "{}", "--preset", folder / "off.toml", "--options", json.dumps(BOTH_PRESETS)),
        *("--json", folder / "report.json", "--plot", folder / "plot.png", "--max-kl-ratio", "2"),
        *("--engine-args", json.dumps(ENGINE)),
    )
    assert (folder / "report.json").exists(), process.stderr[-5000:]
    return process, json.loads((folder / "report.json").read_text())


def figure(evaluated, task, cache, metric):
    return evaluated[1]["tasks"][task]["figures"][cache][metric]["value"]


def test_calibration_measures_what_transformers_computes(calibrated, transformers, prose):
    file, printed = calibrated
    transformers(prose, attention := Attention())
    scales = Calibration.load(file).scales
    assert len(scales) == LAYERS
    for layer, powers in enumerate(attention.powers):
        expected = balance(*Rope.describe(64, 64).pool(powers))
        torch.testing.assert_close(scales[f"model.layers.{layer}.self_attn.attn"], expected, atol=0, rtol=0.03)
    assert json.loads(shlex.split(printed.splitlines()[-1])[-1]) == {"fp4_backend": {"smoothing": str(file)}}


def test_perplexity_is_that_of_transformers(evaluated, transformers, prose):
    expected = -transformers(prose, Attention()).gather(2, torch.tensor(prose)[:, 1:, None]).mean().item()
    for cache in "bf16", "fp4":
        assert math.log(figure(evaluated, "perplexity", cache, "perplexity")) == pytest.approx(expected, abs=0.03)


def test_a_replys_perplexity_is_that_of_transformers(evaluated, transformers, model):
    tokens = model.tokenizer.apply_chat_template(CHAT, return_dict=False)
    start = len(model.tokenizer.apply_chat_template(CHAT[:1], return_dict=False, add_generation_prompt=True))
    expected = -transformers([tokens], Attention())[0, range(start - 1, len(tokens) - 1), tokens[start:]].mean().item()
    assert math.log(figure(evaluated, "replies", "bf16", "perplexity")) == pytest.approx(expected, abs=0.1)
    assert figure(evaluated, "replies", "fp4", "kl") > 0


@pytest.mark.skipif(HAS_GPU, reason="on a GPU, FP8 attention rounds the queries too")
def test_fp8s_divergence_is_that_of_transformers(evaluated, transformers, prose, model):
    def divergence(tokens, scored=...):
        exact, rounded = (transformers(tokens, Attention(fp8))[scored] for fp8 in (False, True))
        return (exact.exp() * (exact - rounded)).sum(-1).flatten()

    asked = Lookup(model, model.encode(python_reference()[:9000])[:512], {256: 2}, seed=0, prefill=True).requests
    answers = [
        divergence([each.prefix.tokens + each.tokens], (0, [len(each.prefix.tokens) + at - 1 for at in each.scored]))
        for each in asked
    ]
    for task, factor, kl in ("perplexity", 1.5, divergence(prose)), ("lookup", 3, torch.cat(answers)):
        ratio = figure(evaluated, task, "fp8", "kl") / kl.mean().item()
        assert 1 / factor < ratio < factor  # in BF16, other values round up


def test_documents_come_from_the_prefix_cache_and_bytes_from_the_engine(evaluated):
    caches = evaluated[1]["caches"]
    assert all(0.5 < cache["prefix_hits"] <= 1 for cache in caches.values())  # only full blocks, of up to 128 tokens
    head_bytes = [caches[label]["token_bytes"] / (3 * LAYERS) for label in ("bf16", "fp8", "fp4")]
    assert head_bytes == [256, 128, PageFormat(64).token_bytes]


def test_smoothing_repairs_stretched_keys(evaluated):
    caches = evaluated[1]["caches"]
    assert [cache["smoothing"] for cache in caches.values()] == [[], [], ["weights"], ["off"], ["weights"]]
    _, fp8, weights, unsmoothed, _ = caches
    kl = {cache: figure(evaluated, "perplexity", cache, "kl") for cache in (fp8, weights, unsmoothed)}
    assert 0 < kl[weights] < min(kl[fp8], kl[unsmoothed] / 5)


def test_repair_and_a_native_prefill_are_reported(evaluated):
    label = "fp4 preset=accurate native_prefill=True"
    assert evaluated[1]["caches"][label]["options"]["repair_share"] == 0.0625
    assert 0 < figure(evaluated, "perplexity", label, "kl") < figure(evaluated, "perplexity", "fp8", "kl") / 2
    assert figure(evaluated, "lookup", label, "kl") > 0
    assert (
        f"In {label}, only replies, lookup, keys, gsm8k can show what the all-FP4 prefill loses." in evaluated[0].stdout
    )


def test_the_gate_sets_the_exit_status_and_everything_is_reported(evaluated, folder):
    process, report = evaluated
    unsmoothed = f"fp4 preset={folder / 'off.toml'}"
    beyond = [gate for gate in report["gates"] if gate["value"] > gate["limit"]]
    assert {gate["cache"] for gate in beyond if gate["task"] == "perplexity"} == {unsmoothed}
    assert "fp4" not in {gate["cache"] for gate in beyond}
    assert all("too few to judge" in gate["cause"] for gate in report["gates"])
    assert (process.returncode, report["passed"], report["report"], report["version"]) == (3, False, "eval", 1)
    assert list(report["tasks"]) == TASKS
    assert process.stdout.startswith("Verdict: This run has too little data")
    assert f"FAILED --max-kl-ratio 2: {unsmoothed}" in process.stdout
    assert "fp4: 100%" in process.stderr
    assert (folder / "plot.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.gpu
def test_low_bit_peers_run_or_say_why_not(folder):
    flags = f"--tasks perplexity lookup --samples 2 --length {LENGTH} --lookup-lengths 512 --peer low-bit --parallel"
    file = folder / "peers.json"
    process = run_command(
        "eval", folder / "my model", *flags.split(), "--json", file, "--engine-args", json.dumps(ENGINE)
    )
    assert process.returncode == 0, process.stderr[-5000:]
    report = json.loads(file.read_text())
    assert LOW_BIT_CACHES.keys() <= report["caches"].keys() | report["left_out"].keys()
    assert report["caches"]["triton-int4"]["token_bytes"] == 3 * LAYERS * (64 + 8)  # two FP32 scales
    assert report["tasks"]["lookup"]["figures"]["triton-int4"]["kl"]["value"] > 0
