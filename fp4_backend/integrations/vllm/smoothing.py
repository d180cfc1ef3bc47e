"""Where a layer's smoothing scales come from: its weights, a calibration file, or nowhere."""

from functools import cache
from pathlib import Path

import torch
from huggingface_hub import try_to_load_from_cache
from torch import nn

from fp4_backend.config import BACKEND_NAME, OPTIONS_KEY, Options
from fp4_backend.integrations.vllm import connectors, names, support
from fp4_backend.integrations.vllm.announce import logger
from fp4_backend.integrations.vllm.names import VllmConfig
from fp4_backend.integrations.vllm.parents import parent_of
from fp4_backend.integrations.vllm.per_engine import once_per_engine
from fp4_backend.integrations.vllm.weights import (
    LayerShape,
    UnreadableWeightsError,
    find_rope,
    latent_scales_from_weights,
    scales_from_weights,
)
from fp4_backend.smoothing.calibration import REMEDY, Calibration, checkpoint_digest

_CHECKPOINT_FILES = ("model.safetensors.index.json", "model.safetensors", "consolidated.safetensors")


class LayerSmoothing:
    """The scales are set once, by the first real weights, since cached keys depend on them."""

    unreadable = (
        "%s cannot read the Q and K weights (%s), so keys are not smoothed and outliers cost accuracy. "
        f'Run `fp4-backend calibrate MODEL`, and set the {OPTIONS_KEY} option "smoothing" to the file that it writes.'
    )

    def __init__(self, config: VllmConfig, options: Options) -> None:
        self.config, self.options = config, options
        self.scales: torch.Tensor | None = None
        self.source = "off"  # or "pending", "weights", "unreadable", "calibration"
        # A damaged file is refused before the weights load.
        self.calibration = _load_calibration(config, options.calibration_file) if options.calibration_file else None

    def settle(self, layer_name: str, shape: LayerShape) -> None:
        block = parent_of(self.config.compilation_config.static_forward_context[layer_name])
        self.settle_from(block, shape, layer_name)

    def settle_from(self, block: nn.Module | None, shape: LayerShape, layer_name: str = "") -> None:
        """`block` holds the layer's projections. Only a calibration file needs the name."""
        if self.options.smoothing == "off" or self.source not in ("off", "pending"):
            return
        first_load = self.scales is None
        if self.scales is None:
            stored_size = shape.head_size + shape.padding
            self.scales = torch.ones(shape.kv_heads, stored_size, dtype=torch.float32, device=shape.device)
        scales = self.scales[:, : shape.head_size]
        if (measured := self._from_calibration(layer_name, shape)) is not None:
            self.source = "calibration"
            scales.copy_(measured)
            logger.info_once("%s smooths keys with %s.", BACKEND_NAME, self.options.smoothing)
        elif first_load and self.config.load_config.load_format == "dummy":
            self.source = "pending"  # a trainer may send the real weights later
        else:
            self._set_from_weights(scales, block, shape)
            if self.config.kv_transfer_config is not None:
                _agree_among_ranks(scales, connectors.ranks_with_one_cache(self.config))
        # Another engine, or this one later, could smooth otherwise under the same options.
        if self.source in ("pending", "unreadable") and connectors.pages_leave_the_engine(self.config):
            what = "sharing pages through a connector when the weights that smooth them are dummies or unreadable"
            raise ValueError(support.refusal(what, 'set the option "smoothing" to "off" or to a calibration file'))

    def _from_calibration(self, layer_name: str, shape: LayerShape) -> torch.Tensor | None:
        if self.calibration is None:
            return None
        config, drafting = self.config, self.config.speculative_config
        model = drafting.target_model_config if drafting else config.model_config
        refusal = f"the calibration file {self.options.smoothing!r}"
        if self.calibration.checkpoint != digest_of(model.model, model.revision, config.load_config.download_dir):
            raise ValueError(f"{refusal} is for {self.calibration.model!r}, whose weights differ from these; {REMEDY}")
        measured = self.calibration.scales.get(layer_name)
        if measured is None and drafting:
            return None  # a draft model's layer
        heads = range(shape.kv_heads, shape.kv_heads * shape.ranks + 1)
        if measured is None or measured.shape[1] != shape.head_size or len(measured) not in heads:
            raise ValueError(f"{refusal} has no scales that fit {layer_name}; {REMEDY}, with these engine arguments")
        return shape.local(measured, shape.kv_heads)

    def _set_from_weights(self, scales: torch.Tensor, block: nn.Module | None, shape: LayerShape) -> None:
        try:
            if block is None:
                raise UnreadableWeightsError("no module holds the attention layer")
            if self.config.offload_config.prefetch.offload_group_size:
                raise UnreadableWeightsError("they are offloaded")
            scales.copy_(self._read_weights(block, shape))
        except (ValueError, TypeError, RuntimeError, AttributeError, AssertionError) as error:  # any model's code ran
            self.source = "unreadable"
            logger.warning_once(self.unreadable, BACKEND_NAME, str(error))
        else:
            self.source = "weights"
            logger.info_once("%s smooths keys with scales from the model's weights.", BACKEND_NAME)

    def _read_weights(self, block: nn.Module, shape: LayerShape) -> torch.Tensor:
        rope = find_rope(block, self.config.model_config.hf_text_config, shape.head_size)
        return scales_from_weights(block, shape, rope)


class LatentSmoothing(LayerSmoothing):
    unreadable = "%s cannot read the latent's projections (%s), so it is not smoothed and outliers cost accuracy."

    def _read_weights(self, block: nn.Module, shape: LayerShape) -> torch.Tensor:
        return latent_scales_from_weights(block, shape)


def _agree_among_ranks(scales: torch.Tensor, copies: int) -> None:
    """Ranks that hold one KV head each saw other queries. They take the geometric mean of their scales."""
    group = names.get_tp_group()
    if min(copies, group.world_size) > 1:
        logs = [torch.empty_like(scales, device="cpu") for _ in range(group.world_size)]
        torch.distributed.all_gather(logs, scales.log().cpu(), group.cpu_group)
        scales.copy_(torch.stack(logs).split(copies)[group.rank_in_group // copies].mean(0).exp())


@once_per_engine
def _load_calibration(config: VllmConfig, path: Path) -> Calibration:
    return Calibration.load(path)


@cache
def digest_of(model: str, revision: str | None, download_dir: str | None) -> str:
    """Of a folder, or of a hub model that vLLM has downloaded."""
    if Path(model).is_dir():
        return checkpoint_digest(Path(model))
    for name in _CHECKPOINT_FILES:
        if isinstance(file := try_to_load_from_cache(model, name, download_dir, revision), str):
            return checkpoint_digest(Path(file).parent)
    raise ValueError(f"calibration files need a safetensors checkpoint on this machine, and {model!r} has none")
