"""Checking the model that vLLM has built. Its code may choose another backend, or wrap ours."""

from collections import Counter
from typing import Any

from torch import nn

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.refusals import refusal, refuse
from fp4_backend.integrations.vllm.selection import is_ours, named_backends
from fp4_backend.options import BACKEND_NAME


def check_model(config: Any, model: nn.Module) -> None:
    modules: list[Any] = list(model.modules())
    layers = [module for module in modules if keeps_keys(module)]
    reasons = [reason for layer in layers if is_served(layer) for reason in _layer_refusals(layer)]
    if is_ours(config.attention_config.backend):
        chosen = Counter(layer.get_attn_backend().get_name() for layer in layers if not is_served(layer))
        for name in sorted(chosen.keys() - named_backends(config)):
            what = f"{type(model).__name__}, whose own code gives {chosen[name]} layers to the backend {name}"
            reasons.append(refusal(what))
    if any(map(is_served, layers)):
        writers = [module for module in modules if any(getattr(module, on, 0) is True for on in names.OWN_CACHE_WRITES)]
        reasons += [refusal(f"{type(module).__name__}, whose own code writes the cache") for module in writers]
    refuse(reasons)


def keeps_keys(layer: Any) -> bool:
    """State-space layers keep a state, and encoders nothing."""
    if not isinstance(layer, names.AttentionLayerBase) or getattr(layer, "attn_type", None) in names.UNCACHED_LAYERS:
        return False
    return not layer.get_attn_backend().is_ssm()


def is_served(layer: Any) -> bool:
    return layer.get_attn_backend().get_name() == BACKEND_NAME


def _layer_refusals(layer: Any) -> list[str]:
    """Only vLLM's two plain layers are computed. A subclass may add to them, but not change what they do."""
    kind, backend = type(layer), layer.get_attn_backend()
    plain = names.MLAAttention if backend.is_mla() else names.Attention
    added = [base for base in kind.__mro__ if base not in plain.__mro__]
    changed = any(hasattr(plain, name) and not name.startswith("__") for base in added for name in vars(base))
    wrapped = not all(
        part.__module__.startswith(__package__) for part in (backend.get_builder_cls(), backend.get_impl_cls())
    )
    if changed or wrapped or not isinstance(layer, plain):
        return [refusal(f"{kind.__name__} layers, which have a mask or a cache of their own")]
    unsupported = {
        f"V heads of {getattr(layer, 'head_size_v', None)} beside K heads of {layer.head_size}": (
            getattr(layer, "head_size_v", layer.head_size) != layer.head_size
        ),
        "drafts that attend both ways": getattr(layer, "non_causal_multi_token_decode", False),
        "a layer that is tied to another's cache after it is built": (
            layer.kv_sharing_target_layer_name != layer.impl.kv_sharing_target_layer_name
        ),
    }
    return [refusal(what) for what, applies in unsupported.items() if applies]
