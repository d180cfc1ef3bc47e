"""Real SGLang servers with fp4_stream, beside its default backend in BF16 and FP8. They all start together.

    python benchmarks/sglang_checks.py [MODEL] [--checks drift decode soak] [--logs FOLDER]

drift: how far a trained model's log-probabilities move from BF16's, behind radix hits.
decode: the time between tokens for a shape with random weights, and the bytes that a token takes.
soak: mixed traffic through the OpenAI routes, with cancellations and a cache too small for it.

Each result is a line of JSON, printed as soon as it is known. It exits with 1 if a request or a server fails.
"""

import argparse
import json
import os
import random
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

from soak import CLIENTS, KINDS, ask, write_documents

from fp4_backend.bench.serve.models import DEFAULT_MODEL, MODELS
from fp4_backend.bench.traffic import figures, sglang_load
from fp4_backend.bench.traffic.points import Point
from fp4_backend.bench.traffic.server import Server, ServerError, as_flags, serving
from fp4_backend.bench.traffic.sglang import BACKENDS, SglangServer
from fp4_backend.bench.traffic.workloads import Workload

CACHES = {name: BACKENDS[name][1] for name in ("fp4", "bf16", "fp8")}
CACHES["xqa-fp8"] = CACHES["fp8"] | {"prefill_attention_backend": "fa3", "decode_attention_backend": "trtllm_mha"}
SHARED = {"mem_fraction_static": 0.99, "enable_metrics": True, "sampling_backend": "pytorch", "grammar_backend": "none"}
TRAINED = {"max_total_tokens": 25600, "max_running_requests": 48, "context_length": 4096, "chunked_prefill_size": 2048}
TRAINED |= {"cuda_graph_bs_decode": [1, 4, 16, 48], "cuda_graph_bs_prefill": [64, 256]}
RANDOM = {"load_format": "dummy", "skip_tokenizer_init": True, "incremental_streaming_output": True}
RANDOM |= {"disable_prefill_cuda_graph": True, "skip_server_warmup": True}
SCORED_TOKENS, REPLY = 64, 128


def drift(servers: dict[str, Server], arguments: argparse.Namespace) -> dict[str, Any]:
    """The text is Python's own documentation. Each piece is scored behind all earlier ones, which the cache holds."""
    texts = [topics[name][: 5 * arguments.drift_tokens] for name in ("types", "execmodel", "compound")]
    documents = [servers["fp4"].post("tokenize", prompt=text)["tokens"][: arguments.drift_tokens] for text in texts]

    def score(server: Server) -> tuple[list[float], int]:
        found, hits = [], 0
        for tokens in documents:
            for start in range(0, len(tokens) - SCORED_TOKENS + 1, SCORED_TOKENS):
                request = {"input_ids": tokens[: start + SCORED_TOKENS], "sampling_params": {"max_new_tokens": 1}}
                answer = server.post("generate", **request, return_logprob=True, logprob_start_len=start)["meta_info"]
                found += [entry[0] for entry in answer["input_token_logprobs"][1:] if start]
                hits += answer["cached_tokens"]
        return found, hits

    with ThreadPoolExecutor() as pool:
        scores = dict(zip(servers, pool.map(score, servers.values()), strict=True))
    exact = scores["bf16"][0]
    question = [{"role": "user", "content": "What is the capital of France?"}]
    answer = servers["fp4"].post("v1/chat/completions", messages=question, temperature=0, max_tokens=8)
    return {
        "answer": answer["choices"][0]["message"]["content"],
        "radix_hit_tokens": scores["fp4"][1],
        "mean_logprob_error": {
            cache: statistics.fmean(abs(ours - theirs) for ours, theirs in zip(found, exact, strict=True))
            for cache, (found, _) in scores.items()
        },
    }


def decode(servers: dict[str, Server], arguments: argparse.Namespace) -> dict[str, Any]:
    """The histories are cached first, so that all requests decode together."""
    sizes = {"history": arguments.context, "clients": arguments.batch, "prompt": 1, "reply": REPLY}
    workload = Workload(**sizes, spread=0.0, request_seconds=1.0)
    point, found = Point("decode", workload, None, arguments.batch, 1, 1000), {}
    sglang_load.send(servers, point, point.warm_up().requests(), 600)
    for cache, server in servers.items():
        requests = point.requests()
        summary = figures.summarize(sglang_load.send({cache: server}, point, requests, 600)[cache], requests)
        with server.open("server_info") as response:
            memory = json.load(response)["internal_states"][0]["memory_usage"]
        found[cache] = {name: summary[name] for name in ("median_itl_ms", "median_tpot_ms", "errors")}
        found[cache]["token_bytes"] = round(memory["kvcache"] * 2**30 / memory["token_capacity"])
    return found | {"errors": [error for result in found.values() for error in result["errors"]]}


def soak(servers: dict[str, Server], arguments: argparse.Namespace) -> dict[str, Any]:
    server, rng, recalled, errors = servers["fp4"], random.Random(0), [], []
    documents = write_documents(max(arguments.requests // 8, 2), arguments.sentences, rng)

    def send(number: int) -> None:
        own = random.Random(number)
        (kind,) = own.choices([*KINDS], [*KINDS.values()])
        try:
            recalled.append(ask(server, own.choice(documents), kind, number))
        except (ServerError, OSError, ValueError) as error:
            errors.append(f"{kind}: {error}"[:300])

    with ThreadPoolExecutor(CLIENTS) as pool:
        for done, _ in enumerate(pool.map(send, range(arguments.requests)), 1):
            if not done % 250:
                print(f"soak: {done} requests, {len(errors)} errors", file=sys.stderr, flush=True)
    return {
        "requests": arguments.requests,
        "errors": errors[:3],
        "recall": statistics.fmean([each for each in recalled if each is not None] or [0]),
        "radix_hit_tokens": server.counter("prompt_tokens_cached"),
        "retractions": server.counter("num_preemptions"),
    }


CHECKS = {"drift": drift, "decode": decode, "soak": soak}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument(
        "--caches", nargs="+", choices=CACHES, default=list(CACHES)[:3], help="drift needs the first two"
    )
    parser.add_argument("--stock-backend", help="in place of SGLang's default")
    parser.add_argument("--shape", choices=MODELS, default=DEFAULT_MODEL)
    parser.add_argument("--layers", type=int, help="fewer than the shape's, where three servers would not fit")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--drift-tokens", type=int, default=1536, help="of each of three texts")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--sentences", type=int, default=320, help="the most in a prompt, of about nine tokens each")
    parser.add_argument("--logs", type=Path, default=Path())
    arguments = parser.parse_args()
    environment = {"SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0", **os.environ}
    launched, failed = time.monotonic(), False
    with ExitStack() as stack:

        def start(name: str, model: str, settings: dict[str, Any], caches: list[str]) -> dict[str, Server]:
            servers = {}
            for cache in caches:
                flags = as_flags(SHARED | settings | {"attention_backend": arguments.stock_backend} | CACHES[cache])
                log = arguments.logs / f"{name}-{cache}.log"
                servers[cache] = stack.enter_context(serving(model, flags, log, environment, SglangServer))
            return servers

        fleets = {}
        if {"drift", "soak"} & set(arguments.checks):
            caches = arguments.caches if "drift" in arguments.checks else ["fp4"]
            fleets["drift"] = fleets["soak"] = start("trained", arguments.model, TRAINED, caches)
        if "decode" in arguments.checks:
            shape, folder = MODELS[arguments.shape], stack.enter_context(TemporaryDirectory())
            layers = {"num_hidden_layers": arguments.layers or shape["num_hidden_layers"]}
            Path(folder, "config.json").write_text(json.dumps(shape | layers))
            longest, batch = arguments.context + 2 * REPLY, arguments.batch
            sizes = {
                "context_length": longest,
                "max_total_tokens": (batch + 1) * longest,
                "max_running_requests": batch,
            }
            fleets["decode"] = start(
                "random", folder, RANDOM | sizes | {"cuda_graph_bs_decode": [batch]}, arguments.caches
            )
        for check in arguments.checks:
            try:
                result = CHECKS[check](
                    {name: each.wait_until_ready() for name, each in fleets[check].items()}, arguments
                )
            except (ServerError, OSError) as error:
                result = {"errors": [str(error)[-1500:]]}
            failed |= bool(result.get("errors"))
            print(json.dumps({"check": check, "at_second": round(time.monotonic() - launched), **result}), flush=True)
    return failed


if __name__ == "__main__":
    sys.exit(main())
