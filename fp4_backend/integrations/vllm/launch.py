"""Making an existing launch command work with the flag added, or refusing it whole."""

from collections.abc import Callable
from typing import Any

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.vllm.refusals import refuse
from fp4_backend.integrations.vllm.selection import is_ours, selects_backend


def create_config(arguments: Any, create: Callable[[], Any]) -> Any:
    """`arguments` are vLLM's `EngineArgs`, which `create` reads. The caller gets them back as they were."""
    given = arguments.kv_cache_dtype, arguments.block_size
    changes = _adapt(arguments) if is_ours(arguments.attention_backend or arguments.attention_config.backend) else []
    try:
        config = create()
    finally:
        arguments.kv_cache_dtype, arguments.block_size = given
    if selects_backend(config):
        from fp4_backend.integrations.vllm import announce, support

        refuse(support.engine_refusals(config))
        announce.announce_changes(changes)
    return config


def _adapt(arguments: Any) -> list[str]:
    changes = []
    if arguments.kv_cache_dtype != "auto":
        changes.append(f"replaces --kv-cache-dtype {arguments.kv_cache_dtype} with FP4")
        arguments.kv_cache_dtype = "auto"
    if (block := arguments.block_size or 0) > 0 and block % PAGE_TOKENS:
        arguments.block_size += -block % PAGE_TOKENS
        changes.append(f"raises --block-size from {block} to {arguments.block_size}")
    return changes
