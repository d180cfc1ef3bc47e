"""How positions turn a layer's channels."""

from typing import Any

from torch import nn

from fp4_backend.integrations.shared.scales import rope_in
from fp4_backend.integrations.vllm.parents import parent_of
from fp4_backend.smoothing.scales import Rope


def find_rope(layer: nn.Module, text_config: Any, head_size: int) -> Rope:
    return rope_in(parent_of(layer) or layer, text_config, head_size)
