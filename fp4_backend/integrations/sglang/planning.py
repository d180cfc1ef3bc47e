"""`fp4-backend plan` for SGLang: its own verdict on the arguments, and an estimate of what fits."""

import os
import re
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from fp4_backend.cache.formats import PageFormat
from fp4_backend.integrations.sglang import names
from fp4_backend.integrations.sglang.settings import NAME, given_options
from fp4_backend.integrations.sglang.support import is_latent
from fp4_backend.mla.formats import LatentFormat
from fp4_backend.options import CPU_MODE_VARIABLE, Options

CACHES = ("fp4", "fp8", "bf16")
_LEAST_BITS = {4: "awq|gptq|fp4|int4|w4", 8: "8|compressed"}  # by the name of a quantisation


def token_bytes(model: Any, cache: str, options: Options, ranks: int = 1) -> int:
    """In one layer, on one of `ranks` GPUs. `model` is SGLang's `ModelConfig`."""
    if is_latent(model):
        heads, values = 1, model.kv_lora_rank + model.qk_rope_head_dim
    else:
        heads, values = model.get_num_kv_heads(ranks), model.head_dim + model.v_head_dim
    if cache != "fp4":
        return heads * values * (1 if cache == "fp8" else 2)
    if is_latent(model):
        return heads * LatentFormat(model.kv_lora_rank).token_bytes
    return heads * PageFormat.for_heads(model.head_dim, options, model.v_head_dim).token_bytes


def make_plan(flags: Sequence[str], gpu: str, memory: int) -> dict[str, Any]:
    """The fields of a `Plan`. It leaves this process unfit to run an engine."""
    if problem := names.version_problem():
        raise ValueError(problem)
    os.environ[CPU_MODE_VARIABLE] = "1"  # the one platform that needs no GPU
    warnings.simplefilter("ignore", UserWarning)  # of the GPU that its modules miss
    names.load_plugins()
    names.current_platform.get_device_total_memory = lambda *_: memory
    names.current_platform.apply_server_args_defaults = lambda _: None
    arguments = names.prepare_server_args(["--device", "cuda", *flags, "--attention-backend", NAME])
    try:
        arguments.resolve_once()
        arguments.check_server_args()
    except (ValueError, AssertionError, OSError) as error:  # SGLang refuses in all three ways
        return {"problems": str(error).splitlines() or [type(error).__name__], "gpu": gpu}
    settings, config = names.resolving_view(arguments), names.model_config_of(arguments)
    plan = {"supported": True, "gpu": gpu, "notes": ["SGLang checks the layers themselves as it loads them."]}
    try:
        weights = _weight_bytes(config) // settings.tp_size
    except Exception as error:  # a model's own code fails in its own way
        return plan | {"notes": [f"The size of the weights is unknown, and so what fits: {error}"]}
    return plan | _capacity(settings, config, memory, weights)


def _capacity(settings: Any, model: Any, memory: int, weights: int) -> dict[str, Any]:
    options, static = given_options(), int(memory * settings.mem_fraction_static)
    layers = weighted_layers = model.num_attention_layers
    if model.is_hybrid_swa and not settings.disable_hybrid_swa_memory and model.full_attention_layer_ids:
        weighted_layers -= (1 - settings.swa_full_tokens_ratio) * len(model.swa_attention_layer_ids)
    recent_tokens = settings.max_running_requests * options.ring_tokens
    ring = recent_tokens * layers * token_bytes(model, "fp4", Options(), settings.tp_size)
    if static <= weights + ring:
        problem = f"about {weights / 2**30:.1f} GiB of weights a GPU leave no room for a cache"
        return {"supported": False, "problems": [f"{problem}; raise --tp-size, or name a larger --gpu"]}
    tokens = {}
    for cache in CACHES:
        room = static - weights - ring * (cache == "fp4")
        fitting = int(room / (weighted_layers * token_bytes(model, cache, options, settings.tp_size)))
        tokens[cache] = min(fitting, settings.max_total_tokens or fitting)
    sizes = {"cache": static - weights - ring, "ring": ring, "weights": weights}
    return {
        "tokens": tokens,
        "requests": {cache: count / model.context_len for cache, count in tokens.items()},
        "max_model_len": dict.fromkeys(CACHES, model.context_len),
        "estimated": True,
        "memory": sizes | {"activations_and_graphs": memory - static},
    }


def _weight_bytes(model: Any) -> int:
    """Of Transformers' model without its data. A quantisation leaves the embeddings in 16 bits."""
    from transformers import AutoModelForCausalLM

    with torch.device("meta"):
        built = AutoModelForCausalLM.from_config(model.hf_text_config, trust_remote_code=False)
    bits = next((bits for bits, kinds in _LEAST_BITS.items() if re.search(kinds, model.quantization or "")), 16)
    sizes = (weight.numel() * (bits if ".layers." in name else 16) for name, weight in built.named_parameters())
    return sum(sizes) // 8
