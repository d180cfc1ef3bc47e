"""What the backend refuses of MLA models."""

from collections.abc import Mapping
from typing import Any

from packaging.version import Version

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.refusals import refusal
from fp4_backend.mla.formats import LATENT_SIZE, ROPE_SIZE, ROW_SIZE
from fp4_backend.options import Options


def latent_kind_refusals(layer: Mapping[str, Any]) -> list[str]:
    unsupported = {
        "sparse MLA, as in DeepSeek-V3.2": layer["use_sparse"],
        "MLA with sliding windows or sinks": layer["has_sliding_window"] or layer["has_sink"],
        f"MLA with {layer['head_size']} dims a token, only {LATENT_SIZE} + {ROPE_SIZE}": layer["head_size"] != ROW_SIZE,
    }
    return [refusal(what) for what, applies in unsupported.items() if applies]


def latent_layer_refusals(layer: Mapping[str, Any], block: object) -> list[str]:
    """For the arguments of an MLA layer's implementation, and the module that holds its projections."""
    sizes = layer["kv_lora_rank"], layer["qk_rope_head_dim"]
    unsupported = {
        f"{type(block).__name__}, whose own code writes the MLA cache": isinstance(block, names.AttentionLayerBase),
        "MLA with {} + {} dims a token, only {} + {}".format(*sizes, LATENT_SIZE, ROPE_SIZE): (
            sizes != (LATENT_SIZE, ROPE_SIZE)
        ),
        "MLA layers that share a cache": layer["kv_sharing_target_layer_name"] is not None,
    }
    return [refusal(what) for what, applies in unsupported.items() if applies]


def latent_model_refusals(model: Any, options: Options) -> list[str]:
    reasons = []
    if options.goes_beyond_dense:
        reasons.append(refusal("sparse attention, repair or all-FP4 prefill for MLA", "use the default preset"))
    if options.calibration_file:
        reasons.append(refusal("calibration files for MLA", 'set smoothing to "weights"'))
    if model.is_hybrid and Version(names.installed_version("vllm") or "0").release < (0, 36):
        reasons.append(refusal("MLA hybrids on vLLM 0.35, which sizes their blocks for 16 bits", "upgrade vLLM"))
    return reasons
