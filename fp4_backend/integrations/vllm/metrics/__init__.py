"""Our entries in vLLM's /metrics. Workers count, the engine's core collects, and the front end publishes.

vLLM has no way to carry a plugin's figures between them, so ours ride in the statistics of a step.
"""

from functools import cache
from typing import Any

from fp4_backend.integrations.shared.patching import patch
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.selection import selects_backend

_KEY = "fp4_backend"  # in `kv_connector_stats`, whose values may be of any type


@cache
def install() -> None:
    for method in "step", "step_with_batch_queue":
        patch(names.EngineCore, method, _step)
    patch(names.StatLoggerManager, "__init__", _start_publishing)
    patch(names.StatLoggerManager, "record", _record)


def _step(step: Any, core: Any) -> Any:
    if core.model_executor.is_sleeping:  # an aborted request still makes a step, but the counts are unmapped
        return step(core)
    if not hasattr(core, "fp4_collector"):
        core.fp4_collector = _make_collector(core)
    outputs, executed = step(core)
    for output in outputs.values() if outputs and core.fp4_collector else ():
        if (stats := output.scheduler_stats) and (news := core.fp4_collector.collect()):
            stats.kv_connector_stats = {**(stats.kv_connector_stats or {}), _KEY: news}
    return outputs, executed


def _make_collector(core: Any) -> Any:
    """The Rust front end would not take our figures out again."""
    if not (selects_backend(core.vllm_config) and core.collect_stats) or names.envs.VLLM_USE_RUST_FRONTEND:
        return None
    from fp4_backend.integrations.vllm.metrics.collector import Collector

    return Collector(core.model_executor, core.scheduler)


def _start_publishing(start: Any, manager: Any, vllm_config: Any, *arguments: Any, **keywords: Any) -> None:
    start(manager, vllm_config, *arguments, **keywords)  # first, since it drops the metrics of earlier engines
    if selects_backend(vllm_config):
        from fp4_backend.integrations.vllm.metrics.publisher import Publisher

        manager.fp4_publisher = Publisher(vllm_config, manager.engine_indexes)


def _record(record: Any, manager: Any, scheduler_stats: Any, *arguments: Any, **keywords: Any) -> None:
    if scheduler_stats and _KEY in (carried := scheduler_stats.kv_connector_stats or {}):
        manager.fp4_publisher.publish(keywords.get("engine_idx") or 0, carried.pop(_KEY))
        scheduler_stats.kv_connector_stats = carried or None
    record(manager, scheduler_stats, *arguments, **keywords)
