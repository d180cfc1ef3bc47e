"""Wrappers around vLLM, which has no extension point for these. Other backends pass through.

They import what they need when they run, so that loading the plugin loads no kernels. docs/contributing.md lists
every patch.
"""

from functools import cache
from importlib import import_module
from typing import Any

from fp4_backend.integrations.shared.patching import patch
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.relay import raising_refusals, relaying_refusals
from fp4_backend.integrations.vllm.selection import selects_backend

_HEALTH_CHECK = "has_incomplete_weight_update"
_weight_accesses = 0


@cache
def install() -> None:
    patch(names.EngineArgs, "create_engine_config", _create_engine_config)
    patch(names.EngineCoreClient, "make_client", _make_client, static=True)
    patch(names.BaseModelLoader, "load_model", _load_model)
    patch(names.BaseModelLoader, "create_model", _create_model)
    for layer in names.Attention, names.ChunkedLocalAttention:
        patch(layer, "__init__", _build_layer)
    patch(names.Platform, "_align_heterogeneous_kv_block_size", _align_blocks, static=True)
    patch(import_module(names.EngineCore.__module__), "resolve_kv_cache_layout", _resolve_layout)
    patch(import_module(names.PLANNING_MODULE), "_get_packed_kv_cache_groups", _pack_groups)
    patch(names.KVConnectorFactory, "create_connector", _create_connector, static=True)
    patch(names.EngineCore, "_initialize_kv_caches", _initialize_kv_caches)
    for method in "step", "step_with_batch_queue":
        patch(names.EngineCore, method, _step)
    for method in "collective_rpc", "reset_prefix_cache", "wake_up":
        count_as_weight_access(names.EngineCore, method)


@cache
def count_as_weight_access(owner: type, method: str) -> None:
    patch(owner, method, _access_weights)


def weight_accesses() -> int:
    """How many calls in this process may have changed weights, or show that something else has."""
    return _weight_accesses


def _create_engine_config(create: Any, given: Any, *arguments: Any, **keywords: Any) -> Any:
    """It runs in the caller's process, before any engine starts."""
    from fp4_backend.integrations.vllm.launch import create_config

    return create_config(given, lambda: create(given, *arguments, **keywords))


def _make_client(
    make: Any, multiprocess_mode: bool, asyncio_mode: bool, vllm_config: Any, *rest: Any, **more: Any
) -> Any:
    with raising_refusals(selects_backend(vllm_config)):
        return make(multiprocess_mode, asyncio_mode, vllm_config, *rest, **more)


def _load_model(load: Any, *arguments: Any, **keywords: Any) -> Any:
    with relaying_refusals():
        return load(*arguments, **keywords)


def _create_model(create: Any, loader: Any, vllm_config: Any, *arguments: Any, **keywords: Any) -> Any:
    model = create(loader, vllm_config, *arguments, **keywords)
    if selects_backend(vllm_config):
        from fp4_backend.integrations.vllm.built_model import check_model

        check_model(vllm_config, model)
    return model


def _build_layer(build: Any, *arguments: Any, **keywords: Any) -> None:
    if not selects_backend(names.get_current_vllm_config()):
        return build(*arguments, **keywords)
    from fp4_backend.integrations.vllm.placement import build_layer

    return build_layer(build, *arguments, **keywords)


def _align_blocks(align: Any, config: Any, *arguments: Any) -> None:
    """It would size all pages by the first layer's backend."""
    if not selects_backend(config):
        align(config, *arguments)


def _resolve_layout(resolve: Any, config: Any, supported: Any, layers: Any) -> Any:
    if selects_backend(config):
        from fp4_backend.integrations.vllm.packing import choose_layout

        choose_layout(config, supported, layers)
    return resolve(config, supported, layers)


def _pack_groups(pack: Any, config: Any, layers: Any) -> Any:
    if not selects_backend(config):
        return pack(config, layers)
    from fp4_backend.integrations.vllm.packing import packed_groups

    return packed_groups(config, layers) or pack(config, layers)


def _create_connector(create: Any, config: Any, *arguments: Any, **keywords: Any) -> Any:
    if selects_backend(config):
        from fp4_backend.integrations.vllm.connectors import as_connectors_see

        config = as_connectors_see(config)
    return create(config, *arguments, **keywords)


def _initialize_kv_caches(initialize: Any, core: Any, config: Any) -> Any:
    if not selects_backend(config):
        return initialize(core, config)
    from fp4_backend.integrations.vllm.start_up import start_engine

    with relaying_refusals():
        cache_config, core.fp4_scale_keeper = start_engine(
            config, core.model_executor, lambda: initialize(core, config)
        )
    return cache_config


def _step(step: Any, core: Any) -> Any:
    keeper = getattr(core, "fp4_scale_keeper", None)
    return keeper.step(core, lambda: step(core)) if keeper else step(core)


def _access_weights(call: Any, owner: Any, *arguments: Any, **keywords: Any) -> Any:
    global _weight_accesses
    method = arguments[0] if arguments else None
    _weight_accesses += not (isinstance(method, str) and method == _HEALTH_CHECK)
    return call(owner, *arguments, **keywords)
