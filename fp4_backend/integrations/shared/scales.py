"""Smoothing scales that are measured on an engine's own steps."""

from collections.abc import Mapping
from logging import Logger
from typing import Any

import torch
from torch import nn

from fp4_backend.options import BACKEND_NAME, Options
from fp4_backend.smoothing.layer import LayerScales
from fp4_backend.smoothing.meter import Meter, Powers, are_finite, pool_ranks
from fp4_backend.smoothing.model import configured_rope
from fp4_backend.smoothing.scales import Rope


class MeteredScales(LayerScales):
    def __init__(
        self, options: Options, kv_heads: int, head_size: int, stored_sizes: tuple[int, int], device: torch.device
    ) -> None:
        super().__init__(options, kv_heads, head_size, stored_sizes, device)
        self.meter = Meter(kv_heads)
        self.sequence_tokens = 0  # of the sequence that is being measured

    def observe(self, **sides: torch.Tensor | None) -> None:
        """A step may be padded, and a draft model's later steps are shorter than the sequence."""
        for side, rows in sides.items():
            if rows is not None and len(rows) >= self.sequence_tokens > 1:
                self.meter.add(side, rows[: self.sequence_tokens])

    def reset(self) -> None:
        """Layers that share a cache read it during the probe, so what they measure must not depend on old scales."""
        self.meter = Meter(self.kv_heads)
        super().reset()


class _LatentMeter(Meter):
    def add(self, side: str, rows: torch.Tensor) -> None:
        super().add(side, rows)
        if side == "keys":
            self._seen["means"].append(rows[1:].float().mean(0))


class LatentSmoothing(MeteredScales):
    """An MLA layer's scales, and the mean of its latents, which the probe measures with them."""

    def __init__(self, options: Options, size: int, device: torch.device) -> None:
        super().__init__(options, 1, size, (size, size), device)
        self.meter = _LatentMeter(1)
        self.scales = None if self.key_scales is None else self.key_scales[0]
        self.mean = None if self.scales is None else torch.zeros_like(self.scales)

    def observe_latents(self, latents: torch.Tensor, up_projection: Any) -> None:
        """The latent is both key and value. A channel's weight in either is its column of the up-projection."""
        if self.sequence_tokens:
            units = torch.eye(self.head_size, dtype=latents.dtype, device=latents.device)
            columns = up_projection.quant_method.apply(up_projection, units, None)
            weights = columns.float().square().mean(1).sqrt().expand(len(latents), 1, -1)
            self.observe(queries=weights, keys=latents[:, None])

    def reset(self) -> None:
        super().reset()
        self.meter = _LatentMeter(1)
        if self.mean is not None:
            self.mean.zero_()

    def adopt(self, powers: Powers) -> None:
        super().adopt(powers)
        if self.mean is not None:
            self.mean.copy_(powers["means"][0])


def rope_in(block: nn.Module, text_config: Any, head_size: int) -> Rope:
    """An engine's own models hold a rotary layer beside the attention layer. For others, the configuration tells."""
    child: Any
    for child in block.children():
        if all(hasattr(child, name) for name in ("rotary_dim", "is_neox_style")):
            rotary_size = min(child.rotary_dim, head_size)
            return Rope.describe(head_size, rotary_size, interleaved=not child.is_neox_style)
    return configured_rope(block, text_config, head_size)


def pooled_powers(layers: Mapping[str, MeteredScales], group: Any) -> dict[str, Powers]:
    """Of the layers whose measurement can be used. They are the same however many ranks share a KV head."""
    own = {name: powers for name, scales in layers.items() if "keys" in (powers := scales.meter.powers())}
    ranks = of_all_ranks(own, group)
    pooled = {name: pool_ranks(own[name], [rank[name] for rank in ranks if name in rank]) for name in own}
    return {name: powers for name, powers in pooled.items() if are_finite(powers)}


def adopt_measured(layers: Mapping[str, MeteredScales], usable: Mapping[str, Powers], logger: Logger) -> None:
    for name, powers in usable.items():
        layers[name].adopt(powers)
    if missed := [name for name in layers if name not in usable]:
        logger.warning(
            "%s leaves %d layers unsmoothed, such as %s: the probe's keys did not reach them, or were not finite.",
            BACKEND_NAME,
            len(missed),
            missed[0],
        )


def of_all_ranks(value: Any, group: Any) -> list[Any]:
    """`group` is the engine's, of tensor parallelism."""
    values = [value] * group.world_size
    if group.world_size > 1:
        torch.distributed.all_gather_object(values, value, group.cpu_group)
    return values
