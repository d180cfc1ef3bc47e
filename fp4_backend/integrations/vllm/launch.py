"""Making an existing launch command work with the flag added, or refusing it whole."""

from collections.abc import Callable
from typing import Any

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.shared.refusals import refuse
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.selection import is_ours, selects_backend


def create_config(arguments: Any, create: Callable[[], Any]) -> Any:
    """`arguments` are vLLM's `EngineArgs`, which `create` reads. The caller gets them back as they were."""
    cache_type, block = arguments.kv_cache_dtype, arguments.block_size
    is_main = is_ours(arguments.attention_backend or arguments.attention_config.backend)
    if is_main:
        arguments.kv_cache_dtype = "auto"
        arguments.block_size = block + -block % PAGE_TOKENS if (block or 0) > 0 else block
    try:
        config = create()
    finally:
        arguments.kv_cache_dtype, arguments.block_size = cache_type, block
    if selects_backend(config):
        from fp4_backend.integrations.vllm import announce, support
        from fp4_backend.integrations.vllm.mla.support import choose_generic_code

        refuse(support.engine_refusals(config))
        choose_generic_code(config.model_config)
        if is_main:
            _provide_for_stock_layers(config, cache_type)
            announce.announce_changes(cache_type, block, config.cache_config.block_size)
    return config


def _provide_for_stock_layers(config: Any, cache_type: str) -> None:
    """They keep an FP8 cache that the command asked for. Their pages pack beside ours only in blocks of one page."""
    from fp4_backend.integrations.vllm.placement import model_obstacle

    cache, obstacle = config.cache_config, model_obstacle(config)
    if recipe := names.cache_recipe(cache_type):
        cache.sliding_window_cache_dtype = recipe[1]
    if obstacle and cache_type.startswith("fp8"):
        cache.cache_dtype = cache_type
    if obstacle or recipe or cache.kv_cache_dtype_skip_layers:
        cache.block_size = PAGE_TOKENS
