"""What a token takes in an engine's cache, and how many more fit than in a 16-bit one, over all of its layers."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import replace
from typing import Any

from fp4_backend.integrations.vllm import names

_STOCK_BLOCK_TOKENS = 16


def bytes_a_token(specs: Iterable[Any]) -> float:
    """In those of these layers that keep keys."""
    return sum(
        spec.unpadded_page_size_bytes / spec.block_size for spec in specs if isinstance(spec, names.AttentionSpec)
    )


def gain_over_16_bits(config: Any, groups: Sequence[Any], ours: Container[str]) -> float:
    """For requests of the longest length, as vLLM counts its cache's tokens. `ours` names the layers in FP4."""
    specs = {name: spec for group in groups for name, spec in group.kv_cache_specs.items()}
    token_bytes = {
        name: _stock_token_bytes(spec)
        if name in ours or type(spec) is names.AttentionSpec  # a stock layer may be in FP8
        else spec.unpadded_page_size_bytes / spec.block_size
        for name, spec in specs.items()
        if isinstance(spec, names.AttentionSpec)
    }
    # A hybrid's block is the shortest whose page holds a layer's state, and that state is padded to the page.
    states = [replace(specs[name], page_size_padded=None).page_size_bytes for name in specs.keys() - token_bytes]
    widest = max(token_bytes.values())
    state_block = -(-max(states, default=0) // int(_STOCK_BLOCK_TOKENS * widest)) * _STOCK_BLOCK_TOKENS

    used = stock = 0.0
    most_layers = max(len(group.kv_cache_specs) for group in groups)
    block_bytes = max(group.page_size_bytes for group in groups)
    for group in groups:
        blocks, layers = group.max_allocated_blocks_per_request(config), group.layer_names
        used += blocks * block_bytes
        if layers[0] not in token_bytes:
            stock += blocks * most_layers * state_block * widest
            continue
        block = state_block or _STOCK_BLOCK_TOKENS
        tokens = replace(group, block_size=block).max_allocated_blocks_per_request(config) * block
        # Packed groups hold unlike numbers of layers by design. Others are padded to the largest, in 16 bits too.
        padding = (
            1 if config.cache_config.get_resolved_kv_cache_layout().is_block_outermost else most_layers / len(layers)
        )
        stock += tokens * padding * sum(token_bytes[name] for name in layers)
    return stock / used


def _stock_token_bytes(spec: Any) -> int:
    return 2 * spec.num_kv_heads * (spec.head_size + spec.head_size_v)
