"""Wrappers around vLLM, which has no extension point for these. Other backends pass through.

They import what they need when they run, so that loading the plugin loads no kernels. docs/contributing.md lists
every patch.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any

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


def patch(owner: type, method: str, around: Callable[..., Any], *, static: bool = False) -> None:
    original = getattr(owner, method)

    @wraps(original)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return around(original, *arguments, **keywords)

    setattr(owner, method, staticmethod(patched) if static else patched)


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
