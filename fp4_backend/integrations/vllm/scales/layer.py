"""One layer's scales in a worker: measured on its steps, or read from a file for its rank's heads."""

from pathlib import Path

import torch

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.names import VllmConfig
from fp4_backend.integrations.vllm.per_engine import once_per_engine
from fp4_backend.integrations.vllm.scales.checkpoint import checkpoint_folder
from fp4_backend.options import Options
from fp4_backend.smoothing.calibration import REMEDY, Calibration
from fp4_backend.smoothing.layer import LayerScales
from fp4_backend.smoothing.meter import Meter
from fp4_backend.smoothing.scales import first_local_head


class LayerSmoothing(LayerScales):
    def __init__(self, options: Options, kv_heads: int, head_size: int, stored_size: int, device: torch.device) -> None:
        super().__init__(options, kv_heads, head_size, stored_size, device)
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


@once_per_engine
def _checked_calibration(config: VllmConfig, file: Path) -> Calibration:
    return Calibration.load_for(file, checkpoint_folder(config))
