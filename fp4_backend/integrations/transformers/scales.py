"""A model's smoothing scales, from its probe and any calibration file."""

import re
import warnings
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

from fp4_backend.cache.formats import PageFormat
from fp4_backend.integrations.transformers.probe import Survey
from fp4_backend.options import Options
from fp4_backend.smoothing.calibration import REMEDY, Calibration
from fp4_backend.smoothing.layer import LayerScales
from fp4_backend.smoothing.meter import are_finite


def scales_for(model: Any, survey: Survey, options: Options) -> dict[int, LayerScales]:
    """By layer index."""
    file, found = options.calibration_file, {}
    if file and not survey.has_first_weights:
        warnings.warn(f"FP4Cache leaves {str(file)!r} out, since the model's weights have changed", stacklevel=1)
        file = None
    calibrated = _calibrated(model, file) if file else {}
    for index, spec in {spec.layer_index: spec for spec in reversed(survey.specs)}.items():
        sizes, pages = (spec.kv_heads, spec.head_size), PageFormat.for_heads(spec.head_size, options, spec.value_size)
        scales = found[index] = LayerScales(options, *sizes, pages.sizes, spec.device)
        if options.smoothing == "off":
            continue
        scales.rope, scales.calibrated = spec.rope, calibrated.get(index)
        if file and (scales.calibrated is None or scales.calibrated.shape != sizes):
            raise ValueError(f"the calibration file {str(file)!r} has no scales that fit layer {index}; {REMEDY}")
        scales.reset()
        if are_finite(survey.powers[index]):
            scales.adopt(survey.powers[index])
        else:
            warnings.warn(f"FP4Cache leaves layer {index} unsmoothed: the probe's keys were not finite", stacklevel=1)
    return found


def _calibrated(model: Any, file: Path) -> dict[int, torch.Tensor]:
    """A file has vLLM's names for the layers, which agree with Transformers' only in their numbers."""
    try:
        folder = Path(cached_file(model.name_or_path, "config.json", local_files_only=True)).parent
    except (OSError, ValueError):
        problem = f"a calibration file is checked against the checkpoint, and {model.name_or_path!r} is not to be found"
        raise ValueError(f"{problem}; load the model from a folder") from None
    named = Calibration.load_for(file, folder).scales
    return {int(number[0]): scales for name, scales in named.items() if (number := re.search(r"\b\d+\b", name))}
