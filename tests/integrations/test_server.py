"""`vllm serve`, as a user starts it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.models import HAS_GPU, MODEL, buried_fact, engine_environment

pytestmark = pytest.mark.engine

SHARE_THE_GPU = ["--kv-cache-memory-bytes", str(2 << 30), "--gpu-memory-utilization", "0.05", "--max-num-seqs", "32"]
OURS = ["--attention-backend", "FP4_STREAM", *(["--jit-monitor-mode", "error"] if HAS_GPU else [])]


class Server:
    def __init__(self, process, port, log):
        self.process, self.address, self.log = process, f"http://127.0.0.1:{port}", log

    def wait_until_ready(self):
        deadline = time.monotonic() + 500
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urllib.request.urlopen(f"{self.address}/health", timeout=5):
                return self
            time.sleep(1)
        pytest.fail(f"the server did not start:\n{self.log.read_text()[-6000:]}")

    def post(self, route, **body):
        data = json.dumps({"model": MODEL, "temperature": 0, **body}).encode()
        request = urllib.request.Request(f"{self.address}/v1/{route}", data, {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request, timeout=200) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            pytest.fail(f"{error}:\n{self.log.read_text()[-6000:]}")

    def chat(self, text):
        answer = self.post("chat/completions", messages=[{"role": "user", "content": text}], max_tokens=8)
        return answer["choices"][0]["message"]["content"]

    def complete(self, prompt, max_tokens=6):
        answer = self.post("completions", prompt=prompt, max_tokens=max_tokens)
        return answer["choices"][0]["text"], answer["usage"]


@contextmanager
def serving(log, *flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", MODEL, "--host", "127.0.0.1"]
    command += ["--port", str(port), "--enable-prompt-tokens-details", *flags, *(SHARE_THE_GPU if HAS_GPU else [])]
    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=engine_environment(), stdout=output, stderr=subprocess.STDOUT, start_new_session=True
        )
    try:
        yield Server(process, port, log)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    variants = {"plain": OURS}
    if HAS_GPU:
        drafts = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_max": 3}
        variants["chunked"] = [*OURS, "--max-num-batched-tokens", "200"]
        variants["speculative"] = ["--attention-backend", "FP4_STREAM", "--speculative-config", json.dumps(drafts)]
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
        started = {name: stack.enter_context(serving(logs / f"{name}.log", *flags)) for name, flags in variants.items()}
        yield lambda name: started[name].wait_until_ready()


def test_the_flag_alone_serves_a_chat_request(servers):
    server = servers("plain")
    assert server.chat("What is the capital of France?") == "The capital of France is Paris."
    assert f"{'gluon' if HAS_GPU else 'reference'} decode" in server.log.read_text()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "variant",
    ["plain", "chunked", "speculative", "sparse", "sparse speculative", "accurate", "accurate speculative", "native"],
)
@pytest.mark.parametrize("code", [48213, 90577])
def test_recalls_a_fact_3000_tokens_back_as_flash_attention_does(servers, variant, code):
    prompt = buried_fact(code, sentences=380)
    expected, _ = servers("stock").complete(prompt)
    fresh, usage = servers(variant).complete(prompt)
    again, usage_again = servers(variant).complete(prompt)
    assert usage["prompt_tokens"] > 3000
    assert usage_again["prompt_tokens_details"]["cached_tokens"] > 2900
    assert fresh == again == expected == f" {code}"


@pytest.mark.gpu
def test_counts_on_through_accepted_and_rejected_drafts(servers):
    numbers = [f" {number}," for number in range(100, 180)]
    counted, _ = servers("speculative").complete("".join(numbers[:40]), max_tokens=5 * 40)
    assert counted == "".join(numbers[40:])


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["plain", "chunked", "sparse", "accurate", "native"])
def test_mixed_traffic_keeps_each_fact_and_compiles_nothing(servers, variant):
    codes = {10007 + 1831 * request: 1 + 37 * request % 120 for request in range(48)}
    server = servers(variant)
    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(lambda code: server.complete(buried_fact(code, codes[code]))[0], codes))
    assert answers == [f" {code}" for code in codes]
