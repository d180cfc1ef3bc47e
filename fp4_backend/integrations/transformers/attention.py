"""Our entry in `AttentionInterface`. With an FP4Cache it hands the call to that, and otherwise it is exact."""

import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fp4_backend.common.checks import DTYPES
from fp4_backend.integrations.transformers.masks import Mask
from fp4_backend.integrations.transformers.refusals import IMPLEMENTATION, StandIn, refusal

# A model passes its own arguments on to attention. Any other tensor among them may be meant to change the scores.
_KNOWN_TENSORS = {"s_aux", "position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "logits_to_keep"}
_KNOWN_TENSORS |= {"labels", "shift_labels", "num_items_in_batch"}


@dataclass(eq=False)
class NewStates(StandIn):
    """What our caches' `update` returns, as both keys and values: the step's own, which attention will append."""

    misuse = str(refusal("this model, which computes with its cached keys itself, as MLA models do"))

    attend: Callable[["Call"], torch.Tensor]
    layer_index: int
    keys: torch.Tensor  # [batch, KV head, token, dim]
    values: torch.Tensor


class Call(NamedTuple):
    module: nn.Module
    query: torch.Tensor
    states: NewStates
    mask: Mask
    settings: dict[str, Any]

    @property
    def scoring(self) -> tuple[float | None, float | None]:
        return self.settings.get("scaling"), self.settings.get("softcap") or None


def attention(
    module: nn.Module, query: torch.Tensor, key: Any, value: Any, attention_mask: Any, **settings: Any
) -> tuple[torch.Tensor, None]:
    for name, setting in settings.items():
        if isinstance(setting, torch.Tensor) and name not in _KNOWN_TENSORS:
            raise refusal(f"the attention argument {name}")
    if settings.get("output_attentions"):
        raise refusal("output_attentions", 'use attn_implementation="eager", without FP4Cache')
    if isinstance(key, NewStates):
        call = Call(module, query, key, attention_mask, settings)
        _check(call, value)
        return key.attend(call), None
    if isinstance(attention_mask, Mask) and attention_mask.has_past:
        warnings.warn(f"{IMPLEMENTATION} is reading a cache that is not 4-bit; pass FP4Cache(model)", stacklevel=1)
    return exact_attention(module, query, key, value, attention_mask, settings), None


def exact_attention(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, settings: dict[str, Any]
) -> torch.Tensor:
    """By SDPA, or by the model's own function. SDPA lacks soft caps and sinks, and is causal unless it is told not."""
    eager = any(settings.get(name) is not None for name in ("softcap", "s_aux")) or not hasattr(module, "is_causal")
    forward = sys.modules[type(module).__module__].eager_attention_forward if eager else sdpa_attention_forward
    return forward(module, query, key, value, mask.matrix(eager) if isinstance(mask, Mask) else mask, **settings)[0]


def _check(call: Call, value: Any) -> None:
    module, query, states, mask, settings = call
    if value is not states:
        raise refusal("this model, whose attention reads other values than it caches")
    if not isinstance(mask, Mask):
        raise refusal("a prepared or 4D attention mask with FP4Cache", "pass a 2D mask of the padding, or none")
    if settings.get("is_causal") is False or not getattr(module, "is_causal", True):
        raise refusal("encoders or other attention that is not causal")
    if settings.get("dropout"):
        raise refusal("attention dropout with FP4Cache", "call model.eval()")
    if states.keys.shape[:3] != states.values.shape[:3] or states.keys.shape[3] < states.values.shape[3]:
        raise refusal("values that are larger than their keys, or of other heads or tokens")
    for rows in query, states.keys, states.values:
        if rows.dtype not in DTYPES:
            raise refusal(f"{rows.dtype} with FP4Cache", "load the model with dtype=torch.bfloat16 or torch.float16")
        if rows.requires_grad and torch.is_grad_enabled():
            raise refusal("gradients through FP4Cache", "call the model under torch.no_grad(), or without the cache")
