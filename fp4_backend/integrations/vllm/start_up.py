"""What the engine's core does for FP4_STREAM around the creation of its cache."""

from collections.abc import Callable
from typing import Any

from fp4_backend.integrations.shared.descriptions import LayerDescription
from fp4_backend.integrations.shared.refusals import refuse
from fp4_backend.integrations.vllm import announce, hybrids, packing, support
from fp4_backend.integrations.vllm.announce import StockLayer
from fp4_backend.integrations.vllm.built_model import check_model, is_served, keeps_keys, refusals_without_layers
from fp4_backend.integrations.vllm.capacity import gain_over_16_bits
from fp4_backend.integrations.vllm.placement import obstacle_of
from fp4_backend.integrations.vllm.runner import patch_runner
from fp4_backend.integrations.vllm.scales.keeper import ScaleKeeper


def start_engine(config: Any, executor: Any, create_cache: Callable[[], Any]) -> tuple[Any, ScaleKeeper | None]:
    """Returns vLLM's description of the cache, and the keeper of the scales if there are any."""
    refuse(support.engine_refusals(config))  # a caller may have made the configuration without `EngineArgs`
    workers = executor.collective_rpc(_survey)
    refuse([refusal for refusal, _ in workers if refusal])
    layers = {name: description for _, found in workers for name, description in found.items()}
    ours = {name: layer for name, layer in layers.items() if isinstance(layer, LayerDescription)}
    stock = {name: layer for name, layer in layers.items() if isinstance(layer, StockLayer)}
    if not ours:
        refuse(refusals_without_layers(layer.obstacle for layer in stock.values() if layer.obstacle))
    hybrids.refine_prefix_hits(config, executor)
    executor.collective_rpc(patch_runner)
    cache = create_cache()
    options = support.engine_options(config)
    gain = gain_over_16_bits(config, cache.kv_cache_groups, ours.keys()) if ours else 1
    announce.announce_engine(options, list(ours.values()), stock, gain, config.model_config.max_model_len)
    if ours and stock:
        announce.warn_of_padding(packing.used_share(config, cache.kv_cache_groups))
    return cache, ScaleKeeper(config, executor) if ours and options.smoothing != "off" else None


def _survey(worker: Any) -> tuple[str, dict[str, LayerDescription | StockLayer]]:
    """Checks again, as some loaders build a model in their own way, and a draft's layers change as they load."""
    config = worker.vllm_config
    try:
        for model in worker.get_model(), worker.get_draft_model():
            if model is not None:
                check_model(config, model)
    except ValueError as refusal:
        return str(refusal), {}
    layers = config.compilation_config.static_forward_context
    return "", {name: _describe(layer) for name, layer in layers.items() if keeps_keys(layer)}


def _describe(layer: Any) -> LayerDescription | StockLayer:
    if is_served(layer):
        return layer.impl.description
    cache_type = getattr(layer, "kv_cache_dtype", "auto")
    return StockLayer(layer.get_attn_backend().get_name(), cache_type, obstacle_of(layer))
