"""One layer's scales in a worker: measured on its steps, or read from a file for its rank's heads."""

from pathlib import Path

from fp4_backend.integrations.shared.scales import MeteredScales
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.names import VllmConfig
from fp4_backend.integrations.vllm.per_engine import once_per_engine
from fp4_backend.integrations.vllm.scales.checkpoint import checkpoint_folder
from fp4_backend.smoothing.calibration import REMEDY, Calibration
from fp4_backend.smoothing.scales import first_local_head


class LayerSmoothing(MeteredScales):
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
