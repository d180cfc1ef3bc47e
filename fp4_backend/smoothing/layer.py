"""One layer's smoothing scales: measured on the probe, or for keys read from a calibration file."""

import torch

from fp4_backend.options import Options
from fp4_backend.smoothing.meter import Powers
from fp4_backend.smoothing.scales import Rope, balance, level


class LayerScales:
    """The scales change in place, since captured graphs read them, and only while no page depends on them."""

    def __init__(
        self, options: Options, kv_heads: int, head_size: int, stored_sizes: tuple[int, int], device: torch.device
    ) -> None:
        """`stored_sizes` are those of keys and values in the cache."""
        self.kv_heads, self.head_size = kv_heads, head_size
        self.key_scales: torch.Tensor | None = None
        self.value_scales: torch.Tensor | None = None
        self.source = "off"  # or "pending", "weights", "calibration"
        if options.smoothing != "off":
            self.key_scales, self.value_scales = (
                torch.ones(kv_heads, size, dtype=torch.float32, device=device) for size in stored_sizes
            )
            self.source = "pending"
        self.rope = Rope.describe(head_size)
        self.calibrated: torch.Tensor | None = None

    def reset(self) -> None:
        """To the `calibrated` scales, and to 1 where there are none."""
        self._write(self.key_scales, self.calibrated)
        self._write(self.value_scales, None)
        self.source = "pending" if self.calibrated is None else "calibration"

    def balance(self, powers: Powers) -> torch.Tensor:
        return balance(self.rope.pool(powers["queries"]), self.rope.pool(powers["keys"]))

    def adopt(self, powers: Powers) -> None:
        if self.calibrated is None:
            self._write(self.key_scales, self.balance(powers))
            self.source = "weights"
        if "values" in powers:
            self._write(self.value_scales, level(powers["values"]))

    def _write(self, target: torch.Tensor | None, scales: torch.Tensor | None) -> None:
        """The channels of the padding stay at 1."""
        if target is not None and scales is not None:
            target[:, : scales.shape[1]] = scales.to(target.device)
        elif target is not None:
            target.fill_(1)
