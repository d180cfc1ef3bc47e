"""A decode step's time and the cache's size in Transformers, beside SDPA on DynamicCache, with random weights."""

import argparse
import json
import statistics
import time
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, DynamicCache

from fp4_backend.bench.serve.models import DEFAULT_MODEL, MODELS
from fp4_backend.cli.arguments import json_object, positive, token_count
from fp4_backend.integrations.transformers import FP4Cache

WARM_UP_STEPS = 3


def size_of(cache: Any) -> int:
    if isinstance(cache, FP4Cache):
        return cache.nbytes
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


@torch.inference_mode()
def measure(model: Any, cache: Any, requests: int, length: int, steps: int) -> dict[str, float]:
    """One prompt is prefilled, and its cache is copied for each request."""
    tokens = torch.randint(model.config.vocab_size, (1, length), device=model.device)
    model(tokens, cache=cache, logits_to_keep=1)
    cache.batch_repeat_interleave(requests)
    size, tokens, seconds = size_of(cache), tokens[:, -1:].repeat(requests, 1), []
    for _ in range(WARM_UP_STEPS + steps):
        start = time.perf_counter()
        tokens = model(tokens, cache=cache).logits.argmax(-1)
        tokens.tolist()  # `generate` too waits for each step
        seconds.append(time.perf_counter() - start)
    return {"cache_bytes": size, "step_ms": 1000 * statistics.median(seconds[WARM_UP_STEPS:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help=f"a model id or folder, or one of {', '.join(MODELS)}")
    parser.add_argument("--requests", type=positive, default=8)
    parser.add_argument("--length", type=token_count, default=32768)
    parser.add_argument("--steps", type=positive, default=32)
    parser.add_argument("--options", type=json_object, default={}, help="of FP4Cache, as JSON")
    arguments = parser.parse_args()
    shape = MODELS.get(arguments.model)
    config = AutoConfig.for_model(**shape) if shape else AutoConfig.from_pretrained(arguments.model)
    on_gpu = torch.cuda.is_available()
    with torch.device("cuda" if on_gpu else "cpu"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="fp4_stream").eval()
    sizes = arguments.requests, arguments.length, arguments.steps
    ours = measure(model, FP4Cache(model, arguments.options), *sizes)
    model.set_attn_implementation("sdpa")
    theirs = {"default": measure(model, DynamicCache(config=config), *sizes)}
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):  # the default may be cuDNN, which plans anew for every length
        theirs["flash"] = measure(model, DynamicCache(config=config), *sizes)
    shares = {name: ours[name] / min(each[name] for each in theirs.values()) for name in ours}
    device = torch.cuda.get_device_name() if on_gpu else "CPU"
    print(json.dumps({"device": device, "fp4_stream": ours, "sdpa": theirs, "ours_over_sdpa": shares}, indent=2))


if __name__ == "__main__":
    main()
