"""Cache capacity, prefill and decode through vLLM, for Llama-3.1-8B's shape with random weights."""

import argparse
import json
import random
import tempfile
import time
from functools import partial
from pathlib import Path

from engines import BACKENDS, measure_each

LLAMA_3_1_8B = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
    "torch_dtype": "bfloat16",
}
SETTLING_STEPS, TIMED_STEPS = 8, 128


def measure(model: str, requests: int, context: int, backend: str) -> dict[str, float]:
    import torch
    from vllm import LLM, SamplingParams

    llm = LLM(model, load_format="dummy", skip_tokenizer_init=True, **BACKENDS[backend])
    engine, rng = llm.llm_engine, random.Random(0)

    def prompt() -> dict[str, list[int]]:
        return {"prompt_token_ids": [rng.randrange(1000, 100_000) for _ in range(context)]}

    def now() -> float:
        torch.cuda.synchronize()
        return time.perf_counter()

    llm.generate([prompt(), prompt()], SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
    for request in range(requests):
        engine.add_request(str(request), prompt(), SamplingParams(temperature=0, max_tokens=4096, ignore_eos=True))
    started, answering = now(), set()
    while len(answering) < requests:
        answering.update(output.request_id for output in engine.step())
    prefill_seconds = now() - started

    for _ in range(SETTLING_STEPS):
        engine.step()
    started = now()
    tokens = sum(len(engine.step()) for _ in range(TIMED_STEPS))
    decode_seconds = now() - started
    if tokens != requests * TIMED_STEPS:
        raise RuntimeError(f"{backend} did not decode all {requests} requests in every step; pass fewer --requests")
    cache = engine.vllm_config.cache_config
    return {
        "cache_tokens": cache.num_gpu_blocks * cache.block_size,
        "prefill_tokens_per_second": requests * context / prefill_seconds,
        "decode_step_ms": decode_seconds / TIMED_STEPS * 1e3,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=["fp4", "bf16", "flashinfer-fp8"])
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--context", type=int, default=8192)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as model:
        Path(model, "config.json").write_text(json.dumps(LLAMA_3_1_8B))
        run = partial(measure, model, arguments.requests, arguments.context)
        print(json.dumps(measure_each(run, arguments.backends, together=False), indent=2))


if __name__ == "__main__":
    main()
