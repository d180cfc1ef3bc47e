"""Keeping a hybrid's prefix hits fine. Its block must hold a layer's state, so smaller pages make it longer."""

from collections.abc import Sequence
from typing import Any

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.announce import announce_match_unit
from fp4_backend.integrations.vllm.selection import is_ours


def refine_prefix_hits(config: Any, executor: Any) -> None:
    """Sets --prefix-match-unit, before the cache is made. Connectors and readers of KV events keep their hashes."""
    cache, has_readers = config.cache_config, config.kv_transfer_config or config.kv_events_config
    is_our_hybrid = config.model_config.is_hybrid and is_ours(config.attention_config.backend)
    if not (is_our_hybrid and cache.enable_prefix_caching) or cache.prefix_match_unit or has_readers:
        return
    if unit := match_unit([layer for worker in executor.get_kv_cache_layer_configs() for layer in worker.values()]):
        cache.prefix_match_unit = unit
        executor.collective_rpc(_set_match_unit, args=(unit,))
        announce_match_unit(unit)


def match_unit(layers: Sequence[Any]) -> int | None:
    """One that is no longer than a 16-bit cache's block, if vLLM takes any for these `KVCacheLayerConfig`s.

    It is the longest such, since a prompt may take one more step to stop at its last multiple.
    """
    managers, blocks = {layer.manager_cls for layer in layers}, {layer.spec.block_size for layer in layers}
    spec = next((layer.spec for layer in layers if isinstance(layer.spec, names.AttentionSpec)), None)
    if spec is None or managers != {names.FullAttentionManager, names.MambaManager}:
        return None
    stock_block = spec.block_size * spec.state_content_size_bytes // (2 * (spec.head_size + spec.head_size_v))
    units = range(PAGE_TOKENS, min(max(stock_block, PAGE_TOKENS) + 1, *blocks), PAGE_TOKENS)
    return max((unit for unit in units if not any(block % unit for block in blocks)), default=None)


def _set_match_unit(worker: Any, unit: int) -> None:
    worker.vllm_config.cache_config.prefix_match_unit = unit
