"""How positions turn a layer's channels. A short probe cannot show it for the pairs that turn slowly."""

import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from fp4_backend.integrations.vllm.parents import parent_of
from fp4_backend.smoothing.scales import Rope


def find_rope(layer: nn.Module, text_config: Any, head_size: int) -> Rope:
    """vLLM's own models hold a rotary layer beside the attention layer. For Transformers', the configuration tells."""
    block = parent_of(layer) or layer
    child: Any
    for child in block.children():
        if all(hasattr(child, name) for name in ("rotary_dim", "is_neox_style", "base")):
            rotary_size = min(child.rotary_dim, head_size)
            return Rope.describe(head_size, rotary_size, child.base, interleaved=not child.is_neox_style)
    settings = getattr(text_config, "rope_parameters", None)
    if not settings:
        return Rope.describe(head_size)
    settings = next((nested for nested in settings.values() if isinstance(nested, Mapping)), settings)
    rotary_size = int(head_size * min(settings.get("partial_rotary_factor") or 1, 1)) // 2 * 2
    turn = getattr(sys.modules[type(block).__module__], "rotate_half", None)
    interleaved = turn is not None and abs(turn(torch.arange(4, device="cpu"))[0].item()) == 1
    return Rope.describe(head_size, rotary_size, settings.get("rope_theta") or 1e4, interleaved=interleaved)
