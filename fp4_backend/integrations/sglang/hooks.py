"""What changes in a scheduler's process when the backend is ours. docs/contributing.md lists every patch."""

import logging
from functools import cache
from importlib import import_module
from typing import Any

from fp4_backend.integrations.sglang import latent, names
from fp4_backend.integrations.sglang.backend import Fp4Backend, Fp4DraftBackends
from fp4_backend.integrations.sglang.model import layers_of
from fp4_backend.integrations.sglang.pools import POOLS
from fp4_backend.integrations.sglang.probe import Probe
from fp4_backend.integrations.sglang.settings import NAME
from fp4_backend.integrations.shared.descriptions import describe_layers, describe_options
from fp4_backend.integrations.shared.patching import patch
from fp4_backend.options import BACKEND_NAME

logger = logging.getLogger(__name__)


@cache
def install() -> None:
    names.register_attention_backend(NAME)(Fp4Backend)
    patch(names.KVCacheConfigurator, "_resolve_kv_pool_class", _pool_class)
    patch(names.KVCacheConfigurator, "_profile_available_bytes", _available_bytes)
    patch(names.DraftBackendFactory, "_create_backend", _draft_backend)
    patch(names.Scheduler, "get_next_batch_to_run", _next_batch)
    for method in "record_weight_version_after_update", "end_weight_update":
        patch(names.SchedulerWeightUpdaterManager, method, _weights_updated)
    names.AttentionBackendRegistry.register(NAME, latent.choose_method)
    names.DeepseekMHAForwardMixin._set_mla_kv_buffer = latent.write_cache
    names.DeepseekMHAForwardMixin._get_mla_kv_buffer = latent.read_cache
    patch(import_module(names.FUSED_A_MODULE), "dsv3_fused_a_gemm", latent.project)


def start_serving(scheduler: Any) -> None:
    layers = layers_of(scheduler.tp_worker.model_runner)
    options = layers.options
    pages, kernels = describe_layers([layer.description for layer in layers.owners.values()])
    logger.info(
        f"{BACKEND_NAME}: preset {options.preset}; {pages} ({2 * layers.shrinkage:.2f}x BF16's tokens); "
        f"a ring of {options.ring_tokens} tokens for each of {layers.max_requests} requests; {kernels}."
    )
    for note in describe_options(options):
        logger.info("%s %s.", BACKEND_NAME, note)
    scheduler.fp4_probe = Probe(scheduler)
    scheduler.fp4_probe.run()


def _pool_class(resolve: Any, configurator: Any, *, kind: str, default: type) -> type:
    return POOLS.get(kind) or resolve(configurator, kind=kind, default=default)


def _available_bytes(profile: Any, configurator: Any, *arguments: Any) -> int:
    """SGLang divides the result by what a token takes in its own cache, wherever it sizes a pool."""
    layers, schedule = layers_of(configurator), names.get_schedule()  # their rings now count as used
    longest = configurator.model_config.context_len
    step_tokens = schedule.chunked_prefill_size if (schedule.chunked_prefill_size or 0) > 0 else longest
    workspace = max(layer.workspace_bytes(step_tokens, longest) for layer in layers.by_module.values())
    free = max(profile(configurator, *arguments) - workspace, 0)
    return int(free * layers.shrinkage * configurator.kv_cache_dtype.itemsize)


def _draft_backend(create: Any, factory: Any, use: str, _: Any, message: str, stamps_children: bool = False) -> Any:
    runner = factory.draft_model_runner
    backend = Fp4DraftBackends(runner, factory.speculative_num_steps) if stamps_children else Fp4Backend(runner)
    return create(factory, use, {NAME: lambda: (NAME, backend)}, message, stamps_children)


def _next_batch(choose: Any, scheduler: Any, *arguments: Any, **keywords: Any) -> Any:
    scheduler.fp4_probe.run_if_due()
    return choose(scheduler, *arguments, **keywords)


def _weights_updated(call: Any, updater: Any, *arguments: Any) -> Any:
    updater.scheduler.fp4_probe.is_due = True
    return call(updater, *arguments)
