"""Milliseconds to the first token of a lone short prompt, where the host's time shows, as JSON."""

import argparse
import json
import os
import time
from functools import partial
from multiprocessing import Manager
from statistics import median
from typing import Any

import numpy as np
from engines import BACKENDS, measure_each

from fp4_backend.bench.serve.models import DEFAULT_MODEL, MODELS, loadable
from fp4_backend.integrations.vllm.tools import local

SHAPES = (0, 128), (0, 512), (0, 1024), (0, 2048), (4096, 64), (4096, 512)  # cached tokens, new tokens
REPEATS = 15
START_SECONDS = 1800


def measure(folder: str, loading: dict[str, Any], all_started: Any, lock: Any, backend: str) -> dict[str, float]:
    """Engines start together, which saves minutes, and are timed one after another."""
    from vllm import LLM, SamplingParams

    memory = {"kv_cache_memory_bytes": 2 << 30, "gpu_memory_utilization": 0.2, "max_model_len": 8192}
    llm = LLM(folder, skip_tokenizer_init=True, **loading, **memory, **BACKENDS[backend])
    rng, one_token = np.random.default_rng(0), SamplingParams(temperature=0, max_tokens=1, detokenize=False)

    def milliseconds(prefix: list[int], new: int) -> float:
        prompt = {"prompt_token_ids": prefix + rng.integers(1000, 30000, new).tolist()}
        started = time.perf_counter()
        llm.generate(prompt, one_token, use_tqdm=False)
        return (time.perf_counter() - started) * 1e3

    all_started.wait(START_SECONDS)
    times = {}
    with lock:
        for cached, new in SHAPES:
            prefix = rng.integers(1000, 30000, cached).tolist()
            milliseconds(prefix, new)
            times[f"{new}@{cached}"] = median(milliseconds(prefix, new) for _ in range(REPEATS))
    all_started.wait(START_SECONDS)  # an engine that shuts down would disturb the one being timed
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default=DEFAULT_MODEL)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=["fp4", "bf16"])
    arguments = parser.parse_args()
    backends = list(dict.fromkeys(arguments.backends))
    local.prepare(arguments.model)
    os.environ.setdefault("VLLM_USE_FLASHINFER_SAMPLER", "0")  # greedy decoding would compile it and never call it
    with loadable(arguments.model) as (folder, loading), Manager() as shared:
        job = partial(measure, folder, loading, shared.Barrier(len(backends)), shared.Lock())
        print(json.dumps(measure_each(job, backends, together=True), indent=2))


if __name__ == "__main__":
    main()
