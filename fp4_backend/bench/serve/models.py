"""The shapes of some public models, which vLLM can fill with random weights."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fp4_backend.options import replace_file

DEFAULT_MODEL = "llama-3.1-8b"

_LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "rms_norm_eps": 1e-5, "dtype": "bfloat16"}
_LLAMA_3 = _LLAMA | {
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
MODELS: dict[str, dict[str, Any]] = {
    DEFAULT_MODEL: _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "llama-3.2-1b": {
        **_LLAMA_3,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "qwen3-8b": {
        "architectures": ["Qwen3ForCausalLM"],
        "model_type": "qwen3",
        "hidden_size": 4096,
        "intermediate_size": 12288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "max_position_embeddings": 40960,
        "rope_theta": 1000000.0,
        "rms_norm_eps": 1e-6,
        "dtype": "bfloat16",
    },
    # One GPU's eighth of DeepSeek-V3's attention and dense MLP, in 12 layers with no experts.
    "deepseek-v3-slice": {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "hidden_size": 7168,
        "intermediate_size": 2304,
        "num_hidden_layers": 12,
        "first_k_dense_replace": 12,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": 1536,
        "kv_lora_rank": 512,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "vocab_size": 16160,
        "max_position_embeddings": 163840,
        "dtype": "bfloat16",
    },
    "smollm2-135m": {
        **_LLAMA,
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "rope_theta": 100000.0,
        "tie_word_embeddings": True,
    },
}


@contextmanager
def loadable(model: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Where vLLM finds the model, and how it loads it."""
    if model.lower() not in MODELS:
        yield model, {}
        return
    from vllm import envs

    # The same in every run, since vLLM keys its compiled graphs by the model's path.
    folder = Path(envs.VLLM_CACHE_ROOT, "fp4_backend", model.lower())
    folder.mkdir(parents=True, exist_ok=True)
    replace_file(folder / "config.json", json.dumps(MODELS[model.lower()]).encode())  # another run may be reading it
    yield str(folder), {"load_format": "dummy"}
