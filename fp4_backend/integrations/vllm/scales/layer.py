"""One layer's smoothing scales: measured on the probe, or for keys read from a calibration file."""

from pathlib import Path

import torch

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.names import VllmConfig
from fp4_backend.integrations.vllm.per_engine import once_per_engine
from fp4_backend.integrations.vllm.scales.checkpoint import checkpoint_folder
from fp4_backend.options import Options
from fp4_backend.smoothing.calibration import REMEDY, Calibration, checkpoint_digest
from fp4_backend.smoothing.meter import Meter, Powers
from fp4_backend.smoothing.scales import Rope, balance, first_local_head, level


class LayerSmoothing:
    """The scales change in place, since captured graphs read them, and only while no page depends on them."""

    def __init__(self, options: Options, kv_heads: int, head_size: int, stored_size: int, device: torch.device) -> None:
        self.kv_heads, self.head_size = kv_heads, head_size
        self.key_scales: torch.Tensor | None = None
        self.value_scales: torch.Tensor | None = None
        self.source = "off"  # or "pending", "weights", "calibration"
        if options.smoothing != "off":
            self.key_scales, self.value_scales = torch.ones(
                2, kv_heads, stored_size, dtype=torch.float32, device=device
            )
            self.source = "pending"
        self.rope = Rope.describe(head_size)
        self.calibrated: torch.Tensor | None = None
        self.meter = Meter(kv_heads)
        self.sequence_tokens = 0  # of the sequence that is being measured

    def observe(self, **sides: torch.Tensor | None) -> None:
        """A step may be padded, and a draft model's later steps are shorter than the sequence."""
        for side, rows in sides.items():
            if rows is not None and len(rows) >= self.sequence_tokens > 1:
                self.meter.add(side, rows[: self.sequence_tokens])

    def reset(self) -> None:
        """Layers that share a cache read it during the probe, so what they measure must not depend on old scales."""
        self.meter, self.source = Meter(self.kv_heads), "pending"
        self._write(self.key_scales, self.calibrated)
        self._write(self.value_scales, None)
        if self.calibrated is not None:
            self.source = "calibration"

    def balance(self, powers: Powers) -> torch.Tensor:
        return balance(self.rope.pool(powers["queries"]), self.rope.pool(powers["keys"]))

    def adopt(self, powers: Powers) -> None:
        if self.calibrated is None:
            self._write(self.key_scales, self.balance(powers))
            self.source = "weights"
        if "values" in powers:
            self._write(self.value_scales, level(powers["values"]))

    def calibrate(self, config: VllmConfig, file: Path, layer_name: str) -> None:
        calibration = _checked_calibration(config, file)
        scales = calibration.scales.get(layer_name)
        if scales is None and config.speculative_config is not None:
            return  # a draft model's layer
        rank, ranks = names.get_tensor_model_parallel_rank(), names.get_tensor_model_parallel_world_size()
        if scales is None or scales.shape[1] != self.head_size or not 1 <= len(scales) / self.kv_heads <= ranks:
            problem = f"the calibration file {str(file)!r} has no scales that fit {layer_name}"
            raise ValueError(f"{problem}; {REMEDY}, with these engine arguments")
        first = first_local_head(len(scales), self.kv_heads, rank, ranks)
        self.calibrated = scales[first : first + self.kv_heads]
        self.reset()

    def _write(self, target: torch.Tensor | None, scales: torch.Tensor | None) -> None:
        if target is not None and scales is None:
            target.fill_(1)
        elif target is not None and scales is not None:
            target[:, : scales.shape[1]] = scales.to(target.device)


@once_per_engine
def _checked_calibration(config: VllmConfig, file: Path) -> Calibration:
    calibration = Calibration.load(file)
    if calibration.checkpoint != checkpoint_digest(checkpoint_folder(config)):
        problem = f"the calibration file {str(file)!r} is for {calibration.model!r}, whose weights differ from these"
        raise ValueError(f"{problem}; {REMEDY}")
    return calibration
