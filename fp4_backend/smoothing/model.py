"""What smoothing reads from a model itself: how positions turn its channels, and whether its weights have changed."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from fp4_backend.smoothing.scales import Rope

_SAMPLED_BYTES = 1 << 15  # of each parameter: one or more from every row of an attention projection


def configured_rope(block: nn.Module, text_config: Any, head_size: int) -> Rope:
    """Of an attention block in Transformers' code. A short probe cannot show it for the pairs that turn slowly."""
    settings = getattr(text_config, "rope_parameters", None)
    if not settings:
        return Rope.describe(head_size)
    settings = next((nested for nested in settings.values() if isinstance(nested, Mapping)), settings)
    rotary_size = int(head_size * min(settings.get("partial_rotary_factor") or 1, 1)) // 2 * 2
    turn = getattr(sys.modules[type(block).__module__], "rotate_half", None)
    interleaved = turn is not None and abs(turn(torch.arange(4, device="cpu"))[0].item()) == 1
    return Rope.describe(head_size, rotary_size, interleaved=interleaved)


def sample_weights(models: Iterable[nn.Module]) -> torch.Tensor:
    """Of raw storage, so that it needs to know no layout or quantisation."""
    samples: dict[torch.device, list[torch.Tensor]] = {torch.device("cpu"): [torch.empty(0, dtype=torch.uint8)]}
    for model in models:
        for weight in (parameter.data for parameter in model.parameters()):
            if type(weight) is torch.Tensor and not weight.is_meta and weight.numel():
                first = int(weight.storage_offset()) * weight.itemsize
                stored = weight.new_empty(0, dtype=torch.uint8).set_(weight.untyped_storage())[first:][: weight.nbytes]
                samples.setdefault(weight.device, []).append(stored[:: len(stored) // _SAMPLED_BYTES | 1])
    return torch.cat([torch.cat(parts).cpu() for parts in samples.values()])
