"""Checking the model that vLLM has built. Its code may choose another backend, or wrap ours."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.placement import Obstacle, obstacle_of
from fp4_backend.integrations.vllm.refusals import refusal, refuse
from fp4_backend.integrations.vllm.selection import is_ours, named_backends
from fp4_backend.options import BACKEND_NAME


def check_model(config: Any, model: nn.Module) -> None:
    modules: list[Any] = list(model.modules())
    layers = [module for module in modules if keeps_keys(module)]
    reasons = [reason for layer in layers if is_served(layer) for reason in _layer_refusals(layer)]
    if any(map(is_served, layers)):
        writers = [module for module in modules if any(getattr(module, on, 0) is True for on in names.OWN_CACHE_WRITES)]
        reasons += [refusal(f"{type(module).__name__}, whose own code writes the cache") for module in writers]
    # A draft model is built after its target. A pipeline's stages are checked together, once all have loaded.
    by_name = config.compilation_config.static_forward_context
    built = [layer for layer in by_name.values() if keeps_keys(layer)]
    read = [by_name.get(layer.kv_sharing_target_layer_name) for layer in layers if not is_served(layer)]
    if any(map(is_served, filter(None, read))):
        reasons.append(refusal("stock layers that read an FP4 cache", "give both layers the same backend"))
    if config.parallel_config.pipeline_parallel_size == 1 and not any(map(is_served, built)):
        reasons += refusals_without_layers(why_stock(config, layer) for layer in built)
    elif config.model_config.is_hybrid:
        what = "stock layers in a hybrid, since vLLM would pad every page to their size: {}"
        reasons += [refusal(what.format(each.cause), each.remedy) for each in filter(None, map(obstacle_of, built))]
    refuse(reasons)


def refusals_without_layers(obstacles: Iterable[Obstacle | None]) -> list[str]:
    """For an engine in which no layer is ours. `obstacles` are those of its layers."""
    return [refusal(f"{each.cause}, and no other layer is left for it", each.remedy) for each in obstacles if each]


def why_stock(config: Any, layer: Any) -> Obstacle | None:
    """None where the command itself gave the layer to its backend."""
    backend = layer.get_attn_backend().get_name()
    if obstacle := obstacle_of(layer):
        return obstacle
    if is_ours(config.attention_config.backend) and backend not in named_backends(config).values():
        return Obstacle(f"layers that the model's own code gives to {backend}")
    return None


def keeps_keys(layer: Any) -> bool:
    """State-space layers keep a state, and encoders nothing."""
    if not isinstance(layer, names.AttentionLayerBase) or getattr(layer, "attn_type", None) in names.UNCACHED_LAYERS:
        return False
    return not layer.get_attn_backend().is_ssm()


def is_served(layer: Any) -> bool:
    return layer.get_attn_backend().get_name() == BACKEND_NAME


def _layer_refusals(layer: Any) -> list[str]:
    """Only vLLM's plain and chunked layers are computed. A subclass may add to them, but not change what they do."""
    kind, backend = type(layer), layer.get_attn_backend()
    dense = names.ChunkedLocalAttention if isinstance(layer, names.ChunkedLocalAttention) else names.Attention
    plain = names.MLAAttention if backend.is_mla() else dense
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
