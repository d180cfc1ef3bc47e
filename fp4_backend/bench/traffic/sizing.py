"""Sharing one GPU among servers: the memory of each cache, and what it holds."""

from typing import Any

import torch

from fp4_backend.integrations.vllm.tools import local

_GIB = 1 << 30
_WORKING_BYTES = 6 * _GIB  # a server's CUDA context, activations, graphs and workspaces, and our recent residuals
_CPU_CACHE_BYTES = _GIB // 4


def cache_bytes(asked: int | None, config: Any, servers: int, is_built_in: bool) -> int:
    """By default, the whole GiB that an equal share of the GPU leaves. Only a built-in shape's weights are known."""
    if not local.uses_gpu():
        return asked or _CPU_CACHE_BYTES
    share = torch.cuda.mem_get_info()[0] // servers
    room = max(0, share - _WORKING_BYTES - (_weight_bytes(config) if is_built_in else 0)) // _GIB * _GIB
    if not room:
        raise ValueError(f"{servers} servers do not fit on this GPU together; name fewer --backends or presets")
    if not asked and not is_built_in:
        raise ValueError(f"give --cache-memory: at most {room // _GIB} GiB less the model's weights on one GPU")
    if asked and asked > room:
        raise ValueError(f"{servers} such caches do not fit on this GPU; lower --cache-memory to {room // _GIB}")
    return asked or room


def plain_tokens(cache_bytes: int, config: Any, ranks: int) -> int:
    """What a 16-bit cache holds, with that much memory on each of `ranks` tensor-parallel GPUs."""
    rows = 1 if config.use_mla else 2 * max(1, config.get_total_num_kv_heads() // ranks)
    return cache_bytes // (2 * rows * config.get_head_size() * config.get_total_num_hidden_layers())


def _weight_bytes(config: Any) -> int:
    """Of a dense model in 16 bits. For MLA, it counts too many."""
    shape = config.hf_text_config
    heads = 2 * (shape.num_attention_heads + config.get_total_num_kv_heads())
    layers = shape.num_hidden_layers * (heads * config.get_head_size() + 3 * shape.intermediate_size)
    return 2 * shape.hidden_size * (layers + shape.vocab_size * (2 - shape.tie_word_embeddings))
