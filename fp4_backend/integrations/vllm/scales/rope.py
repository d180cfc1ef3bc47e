"""How positions turn a layer's channels."""

from typing import Any

from torch import nn

from fp4_backend.integrations.vllm.parents import parent_of
from fp4_backend.smoothing.model import configured_rope
from fp4_backend.smoothing.scales import Rope


def find_rope(layer: nn.Module, text_config: Any, head_size: int) -> Rope:
    """vLLM's own models hold a rotary layer beside the attention layer. For Transformers', the configuration tells."""
    block = parent_of(layer) or layer
    child: Any
    for child in block.children():
        if all(hasattr(child, name) for name in ("rotary_dim", "is_neox_style")):
            rotary_size = min(child.rotary_dim, head_size)
            return Rope.describe(head_size, rotary_size, interleaved=not child.is_neox_style)
    return configured_rope(block, text_config, head_size)
