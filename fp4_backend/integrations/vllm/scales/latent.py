"""An MLA layer's smoothing scales, and the mean of its latents, which the probe measures with them."""

import torch

from fp4_backend.integrations.vllm.scales.layer import LayerSmoothing
from fp4_backend.options import Options
from fp4_backend.smoothing.meter import Meter, Powers


class _LatentMeter(Meter):
    def add(self, side: str, rows: torch.Tensor) -> None:
        super().add(side, rows)
        if side == "keys":
            self._seen["means"].append(rows[1:].float().mean(0))


class LatentSmoothing(LayerSmoothing):
    def __init__(self, options: Options, size: int, device: torch.device) -> None:
        super().__init__(options, 1, size, size, device)
        self.meter = _LatentMeter(1)
        self.scales = None if self.key_scales is None else self.key_scales[0]
        self.mean = None if self.scales is None else torch.zeros_like(self.scales)

    def reset(self) -> None:
        super().reset()
        self.meter = _LatentMeter(1)
        if self.mean is not None:
            self.mean.zero_()

    def adopt(self, powers: Powers) -> None:
        super().adopt(powers)
        if self.mean is not None:
            self.mean.copy_(powers["means"][0])
