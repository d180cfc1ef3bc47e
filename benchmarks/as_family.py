"""Copies a trained Llama with heads of 64 into another architecture, so that the soak has a model that recalls facts.

mimo_v2_flash pads K heads to 192 dims and V heads to 128, and computes the same. llama4_text attends in chunks of
2,048 tokens, and computes the same within the first.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import pad
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

HEAD_SIZE, KEY_SIZE, VALUE_SIZE, CHUNK_TOKENS = 64, 192, 128, 2048
KEPT = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "rms_norm_eps"]
KEPT += ["num_key_value_heads", "max_position_embeddings", "bos_token_id", "eos_token_id"]

Weights = dict[str, torch.Tensor]


def change_heads(weights: Weights, projection: str, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """`change` takes [hidden, head, dim]."""
    for name in [name for name in weights if f".{projection}_proj." in name]:
        by_hidden = weights[name] if projection == "o" else weights[name].T
        changed = change(by_hidden.unflatten(1, (-1, HEAD_SIZE))).flatten(1)
        weights[name] = changed if projection == "o" else changed.T


def as_mimo(config: Any, weights: Weights) -> dict[str, Any]:
    change_heads(weights, "q", lambda heads: heads * (KEY_SIZE / HEAD_SIZE) ** 0.5)
    for projection, size in zip("qkvo", (KEY_SIZE, KEY_SIZE, VALUE_SIZE, VALUE_SIZE), strict=True):
        change_heads(weights, projection, lambda heads, size=size: pad(heads, (0, size - HEAD_SIZE)))
    layers = config.num_hidden_layers
    rope = {"rope_theta": config.rope_parameters["rope_theta"], "partial_rotary_factor": 0.334}
    return {
        **{"head_dim": KEY_SIZE, "v_head_dim": VALUE_SIZE, "attention_value_scale": 1.0},
        **{"layer_types": ["full_attention"] * layers, "mlp_layer_types": ["dense"] * layers},
        "rope_parameters": {"full_attention": {"rope_type": "default", **rope}},
        # The same again, as published checkpoints say it and vLLM reads it.
        **{"hybrid_layer_pattern": [0] * layers, "moe_layer_freq": [0] * layers, **rope},
        "layernorm_epsilon": config.rms_norm_eps,
    }


def as_llama_4(config: Any, weights: Weights) -> dict[str, Any]:
    for projection in "qk":  # RoPE pairs lie side by side
        change_heads(weights, projection, lambda heads: heads.unflatten(2, (2, -1)).transpose(2, 3))
    for name in [name for name in weights if ".mlp." in name]:
        weights[name.replace(".mlp.", ".feed_forward.")] = weights.pop(name)
    return {
        **{"head_dim": HEAD_SIZE, "rope_parameters": config.rope_parameters, "attention_chunk_size": CHUNK_TOKENS},
        **{"no_rope_layers": [1] * config.num_hidden_layers, "use_qk_norm": False, "attn_temperature_tuning": False},
        **{"moe_layers": [], "interleave_moe_layer_step": 0, "intermediate_size_mlp": config.intermediate_size},
    }


def main() -> None:
    families = {"mimo_v2_flash": as_mimo, "llama4_text": as_llama_4}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=families)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists; name a new folder")
    llama = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="float32")
    if (llama.config.model_type, getattr(llama.config, "head_dim", None)) != ("llama", HEAD_SIZE):
        parser.error(f"the model must be a Llama with heads of {HEAD_SIZE}, such as SmolLM2")
    weights, kept = llama.state_dict(), {name: getattr(llama.config, name) for name in KEPT}
    config = AutoConfig.for_model(arguments.family, **kept, **families[arguments.family](llama.config, weights))
    model = AutoModelForCausalLM.from_config(config)
    model.load_state_dict(weights)
    model.bfloat16().save_pretrained(arguments.folder)
    AutoTokenizer.from_pretrained(arguments.model).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
