"""Checking the model that vLLM has built. Its code may choose another backend, or wrap ours."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from torch import nn

from fp4_backend.integrations.shared.refusals import refusal, refuse
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.mla.kimi import WritesThroughBackend
from fp4_backend.integrations.vllm.placement import Obstacle, obstacle_of
from fp4_backend.integrations.vllm.selection import is_ours, named_backends
from fp4_backend.options import BACKEND_NAME


def check_model(config: Any, model: nn.Module) -> None:
    modules: list[Any] = list(model.modules())
    layers = [module for module in modules if keeps_keys(module)]
    reasons = [reason for layer in layers if is_served(layer) for reason in _layer_refusals(layer)]
    if is_ours(config.attention_config.backend):  # a model with a backend of its own tends to write all caches itself
        others = [layer for layer in layers if not is_served(layer) and not obstacle_of(layer)]
        chosen = Counter(layer.get_attn_backend().get_name() for layer in others)
        for name in sorted(chosen.keys() - named_backends(config).values()):
            what = f"{type(model).__name__}, whose own code gives {chosen[name]} layers to the backend {name}"
            reasons.append(refusal(what))
    if any(map(is_served, layers)):
        writers = [module for module in modules if any(getattr(module, on, 0) is True for on in names.OWN_CACHE_WRITES)]
        reasons += [refusal(f"{type(module).__name__}, whose own code writes the cache") for module in writers]
    refuse(reasons + _stock_layer_refusals(config))


def _stock_layer_refusals(config: Any) -> list[str]:
    """Over all layers so far, since a draft model is built after its target."""
    layers = {name: it for name, it in config.compilation_config.static_forward_context.items() if keeps_keys(it)}
    ours = {name for name, layer in layers.items() if is_served(layer)}
    obstacles = [obstacle for obstacle in map(obstacle_of, layers.values()) if obstacle]
    if not ours and config.parallel_config.pipeline_parallel_size == 1:  # stages are checked together later
        return refusals_without_layers(obstacles)
    if any(layers[name].kv_sharing_target_layer_name in ours for name in layers.keys() - ours):
        return [refusal("stock layers that read an FP4 cache", "give both layers the same backend")]
    what = "stock layers in a hybrid, since vLLM would pad every page to their size"
    return [refusal(f"{what}: {cause}", remedy) for cause, remedy in obstacles if config.model_config.is_hybrid]


def refusals_without_layers(obstacles: Iterable[Obstacle]) -> list[str]:
    """For an engine in which no layer is ours."""
    return [refusal(f"{cause}, and no other layer is left for it", remedy) for cause, remedy in obstacles]


def keeps_keys(layer: Any) -> bool:
    """State-space layers keep a state, sparse MLA's indexers an index, and encoders nothing."""
    if not isinstance(layer, names.AttentionLayerBase) or getattr(layer, "attn_type", None) in names.UNCACHED_LAYERS:
        return False
    return not layer.get_attn_backend().is_ssm() and layer.get_attn_backend().get_name() != names.INDEXER_BACKEND


def is_served(layer: Any) -> bool:
    return layer.get_attn_backend().get_name() == BACKEND_NAME


def _layer_refusals(layer: Any) -> list[str]:
    """Only vLLM's plain and chunked layers are computed. A subclass may add to them, but not change what they do."""
    kind, backend = type(layer), layer.get_attn_backend()
    dense = names.ChunkedLocalAttention if isinstance(layer, names.ChunkedLocalAttention) else names.Attention
    plain = names.MLAAttention if backend.is_mla() else dense
    plain = kind if isinstance(layer, WritesThroughBackend) else plain
    added = [base for base in kind.__mro__ if base not in plain.__mro__]
    changed = any(hasattr(plain, name) and not name.startswith("__") for base in added for name in vars(base))
    wrapped = not all(
        part.__module__.startswith(__package__) for part in (backend.get_builder_cls(), backend.get_impl_cls())
    )
    if changed or wrapped or not isinstance(layer, plain):
        return [refusal(f"{kind.__name__} layers, which have a mask or a cache of their own")]
    unsupported = {
        "drafts that attend both ways": getattr(layer, "non_causal_multi_token_decode", False),
        "a layer that is tied to another's cache after it is built": (
            layer.kv_sharing_target_layer_name != layer.impl.kv_sharing_target_layer_name
        ),
    }
    return [refusal(what) for what, applies in unsupported.items() if applies]
