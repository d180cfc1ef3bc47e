"""`vllm serve`, as a user starts it."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from prometheus_client.parser import text_string_to_metric_families

from fp4_backend.bench.traffic.server import serving
from tests.models import HAS_GPU, MODEL, buried_fact, engine_environment

pytestmark = pytest.mark.engine

SHARE_THE_GPU = ["--kv-cache-memory-bytes", str(2 << 30), "--gpu-memory-utilization", "0.05", "--max-num-seqs", "32"]
OURS = ["--attention-backend", "FP4_STREAM", *(["--jit-monitor-mode", "error"] if HAS_GPU else [])]


def chat(server, text):
    messages = [{"role": "user", "content": text}]
    answer = server.post("v1/chat/completions", messages=messages, temperature=0, max_tokens=8)
    return answer["choices"][0]["message"]["content"]


def complete(server, prompt, max_tokens=6):
    answer = server.post("v1/completions", prompt=prompt, temperature=0, max_tokens=max_tokens)
    return answer["choices"][0]["text"], answer["usage"]


def metrics(server):
    with server.open("metrics") as response:
        samples = [
            sample for family in text_string_to_metric_families(response.read().decode()) for sample in family.samples
        ]
    return {sample.name.removeprefix("vllm:fp4_"): sample for sample in samples if sample.name.startswith("vllm:fp4_")}


def start(log, flags):
    flags = ["--enable-prompt-tokens-details", *flags, *(SHARE_THE_GPU if HAS_GPU else [])]
    return serving(MODEL, flags, log, engine_environment())


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    variants = {"plain": OURS}
    if HAS_GPU:
        drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}
        variants["chunked"] = [*OURS, "--max-num-batched-tokens", "200"]
        variants["speculative"] = [*OURS, "--speculative-config", json.dumps(drafts)]
        sparse = ["--additional-config", json.dumps({"fp4_backend": {"sparse_share": 0.75, "dense_below": 512}})]
        variants["sparse"] = [*variants["chunked"], *sparse]
        variants["sparse speculative"] = [*variants["speculative"], *sparse]
        accurate, native = (
            ["--additional-config", json.dumps({"fp4_backend": {"preset": name}})] for name in ("accurate", "native")
        )
        variants["accurate"], variants["native"] = [*variants["chunked"], *accurate], [*variants["chunked"], *native]
        variants["accurate speculative"] = [*variants["speculative"], *accurate]
        variants["stock"] = ["--attention-backend", "FLASH_ATTN"]
    logs = tmp_path_factory.mktemp("servers")
    with ExitStack() as stack:
        started = {name: stack.enter_context(start(logs / f"{name}.log", flags)) for name, flags in variants.items()}
        yield lambda name: started[name].wait_until_ready()


def test_the_flag_alone_serves_a_chat_request(servers):
    server = servers("plain")
    assert chat(server, "What is the capital of France?") == "The capital of France is Paris."
    assert f"{'gluon' if HAS_GPU else 'reference'} decode" in server.log.read_text()


def test_metrics_name_the_cache(servers):
    server = servers("plain")
    assert metrics(server)["info"].labels == {"model_name": MODEL, "engine": "0", "preset": "default", "format": "1"}
    complete(server, "One, two,", max_tokens=2)
    found = {name: sample.value for name, sample in metrics(server).items()}
    assert found["bytes_per_token"] == 30 * 3 * 80
    assert found["non_finite_rows_total"] == found["pages_read_total"] == found["tiles_repaired_total"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "share", "bounds"),
    [("sparse", "pages_read", (0.7, 0.99)), ("accurate", "tiles_repaired", (0.06, 0.25))],
)
def test_metrics_count_the_steps_of_cuda_graphs(servers, variant, share, bounds):
    server, before = servers(variant), metrics(servers(variant))[f"{share}_total"].value
    for _ in range(2):
        complete(server, buried_fact(48213, sentences=380), max_tokens=20)
    found = {name: sample.value for name, sample in metrics(server).items()}
    assert found[f"{share}_total"] > before
    assert bounds[0] <= found[f"{share}_share"] <= bounds[1]
    assert found["non_finite_rows_total"] == 0


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variant",
    ["plain", "chunked", "speculative", "sparse", "sparse speculative", "accurate", "accurate speculative", "native"],
)
@pytest.mark.parametrize("code", [48213, 90577])
def test_recalls_a_fact_3000_tokens_back_as_flash_attention_does(servers, variant, code):
    prompt = buried_fact(code, sentences=380)
    expected, _ = complete(servers("stock"), prompt)
    fresh, usage = complete(servers(variant), prompt)
    again, usage_again = complete(servers(variant), prompt)
    assert usage["prompt_tokens"] > 3000
    assert usage_again["prompt_tokens_details"]["cached_tokens"] > 2900
    assert fresh == again == expected == f" {code}"


@pytest.mark.gpu
def test_counts_on_through_accepted_and_rejected_drafts(servers):
    numbers = [f" {number}," for number in range(100, 180)]
    counted, _ = complete(servers("speculative"), "".join(numbers[:40]), max_tokens=5 * 40)
    assert counted == "".join(numbers[40:])


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["plain", "chunked", "sparse", "accurate", "native"])
def test_mixed_traffic_keeps_each_fact_and_compiles_nothing(servers, variant):
    codes = {10007 + 1831 * request: 1 + 37 * request % 120 for request in range(48)}
    server = servers(variant)
    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(lambda code: complete(server, buried_fact(code, codes[code]))[0], codes))
    assert answers == [f" {code}" for code in codes]
