"""What the backend refuses of MLA models."""

from collections.abc import Mapping
from typing import Any

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.shared.limits import MLA_SIZES, latent_refusals, latent_size_refusals
from fp4_backend.integrations.shared.refusals import refusal
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.mla import kimi
from fp4_backend.mla.formats import LATENT_SIZES, ROPE_SIZE
from fp4_backend.mla.shards import Shard
from fp4_backend.options import Options


def latent_kind_refusals(layer: Mapping[str, Any]) -> list[str]:
    size = layer["head_size"]
    unsupported = {
        "sparse MLA with decode context parallelism (DCP)": layer["use_sparse"] and layer.get("use_dcp"),
        "MLA with sliding windows or sinks": layer["has_sliding_window"] or layer["has_sink"],
        f"MLA with {size} dims a token, only {MLA_SIZES}": size - ROPE_SIZE not in LATENT_SIZES,
    }
    images = [refusal("MLA with image tokens that attend both ways", "pass --language-model-only")]
    return [refusal(what) for what, applies in unsupported.items() if applies] + images * layer["use_mm_prefix"]


def latent_layer_refusals(layer: Mapping[str, Any], block: object) -> list[str]:
    """For the arguments of an MLA layer's implementation, and the module that holds its projections."""
    unsupported = {
        f"{type(block).__name__}, whose own code writes the MLA cache": (
            isinstance(block, names.AttentionLayerBase) and not kimi.is_kimis(block)
        ),
        "MLA layers that share a cache": layer["kv_sharing_target_layer_name"] is not None,
    }
    sizes = latent_size_refusals(layer["kv_lora_rank"], layer["qk_rope_head_dim"])
    return [refusal(what) for what, applies in unsupported.items() if applies] + sizes


def latent_model_refusals(config: Any, model: Any, options: Options) -> list[str]:
    reasons = _shard_refusals(config) if config.parallel_config.decode_context_parallel_size > 1 else []
    if is_sparse(model) and model.architecture not in names.GENERIC_SPARSE_MLA:
        reasons.append(refusal(f"the sparse MLA of {model.architecture}, only DeepSeek-V3.2's and GLM-5's"))
    reasons += latent_refusals(options)
    if options.calibration_file:
        reasons.append(refusal("calibration files for MLA", 'set smoothing to "weights"'))
    if model.is_hybrid and names.is_older_than("0.36"):
        reasons.append(refusal("MLA hybrids on vLLM 0.35, which sizes their blocks for 16 bits", "upgrade vLLM"))
    return reasons


def choose_generic_code(model: Any) -> None:
    """On a GPU, vLLM's default code for sparse MLA fuses the cache write into a norm."""
    if is_sparse(model) and model.architecture in names.GENERIC_SPARSE_MLA:
        model.model_class_overrides = names.GENERIC_SPARSE_MLA | model.model_class_overrides


def is_sparse(model: Any) -> bool:
    return bool(getattr(model.hf_text_config, "index_topk", None))


def _shard_refusals(config: Any) -> list[str]:
    from fp4_backend.integrations.vllm.connectors import pages_leave_the_engine  # it imports this module

    run = config.parallel_config.cp_kv_cache_interleave_size
    unsupported = {
        refusal(f"--cp-kv-cache-interleave-size {run}", f"pass a divisor or a multiple of {PAGE_TOKENS}"): (
            not Shard.fits_pages(run)
        ),
        refusal(
            "decode context parallelism with a connector whose pages leave the engine", "leave out one of the two"
        ): pages_leave_the_engine(config),
    }
    return [reason for reason, applies in unsupported.items() if applies]
