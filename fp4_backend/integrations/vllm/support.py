"""What the backend refuses, each with its cause and remedy. vLLM does not check most of it."""

import re
from collections.abc import Mapping
from dataclasses import fields
from difflib import get_close_matches
from typing import Any

from fp4_backend.cache.tensors import MAX_RING_ROWS
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.shared.limits import MAX_DRAFT_TOKENS, head_refusals, with_room_for_drafts
from fp4_backend.integrations.shared.refusals import USE_ANOTHER_BACKEND, refusal
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.mla.support import latent_kind_refusals, latent_model_refusals
from fp4_backend.integrations.vllm.names import VllmConfig
from fp4_backend.integrations.vllm.per_engine import once_per_engine
from fp4_backend.integrations.vllm.placement import WINDOWS, Traits, obstacle_in
from fp4_backend.integrations.vllm.selection import is_ours
from fp4_backend.options import BACKEND_NAME, MAX_SHORT_QUERIES, OPTIONS_KEY, Options
from fp4_backend.smoothing.calibration import Calibration

# By vLLM's name for each: what it is, and the remedy.
_UNSUPPORTED_FEATURES = {
    "use_batch_invariant": ("batch-invariant mode", "unset VLLM_BATCH_INVARIANT"),
    "use_pcp": ("prefill context parallelism (PCP)", "leave out --prefill-context-parallel-size"),
    "use_non_causal": (
        "non-causal attention, as in DFlash drafts and diffusion models",
        "use a causal method, such as EAGLE or n-grams",
    ),
    "use_adaptive_verification": ("adaptive verification of drafts", "leave out enable_adaptive_verification"),
    "use_rswa": ("a sliding window that keeps the prompt in view (R-SWA)", USE_ANOTHER_BACKEND),
}


def layer_refusals(layer: Mapping[str, Any]) -> list[str]:
    """Fuller reasons than vLLM's, for the arguments of `validate_configuration` that users meet most."""
    reasons = latent_kind_refusals(layer) if layer["use_mla"] else []
    if not layer["use_mla"] and (obstacle := obstacle_in(Traits(layer["head_size"]))):
        reasons.append(refusal(*obstacle))
    if layer["attn_type"] == "encoder_decoder":
        reasons.append(refusal("the cross attention of encoder-decoder models"))
    if layer["dtype"].itemsize != 2:
        reasons.append(refusal(f"models in {layer['dtype']}", "pass --dtype bfloat16 or --dtype float16"))
    if layer.get("use_dcp") and not layer["use_mla"]:
        reasons.append(
            refusal("decode context parallelism (DCP) without MLA", "leave out --decode-context-parallel-size")
        )
    return reasons + [refusal(*words) for feature, words in _UNSUPPORTED_FEATURES.items() if layer.get(feature)]


def engine_refusals(config: VllmConfig) -> list[str]:
    """All that the configuration shows, with no weights and no GPU."""
    from fp4_backend.integrations.vllm.connectors import connector_refusals

    reasons, options = _misplaced_options(config.additional_config), Options()
    try:
        options = _given_options(config)
        if options.calibration_file:
            Calibration.load(options.calibration_file)
    except ValueError as error:
        reasons.append(str(error))
    if config.model_config.attn_type in (*names.UNCACHED_LAYERS, "attention_free"):
        return reasons
    for model in _served_models(config):
        reasons += _model_refusals(config, model, options)
    return reasons + _setting_refusals(config, options) + connector_refusals(config, options)


def _misplaced_options(extra: object) -> list[str]:
    """vLLM lets any key through, so our options under a wrong one would do nothing."""
    reasons, ours = [], OPTIONS_KEY.replace("_", "")
    for key in extra if isinstance(extra, Mapping) else ():
        letters = re.sub(r"[\W_]", "", str(key).lower())
        is_near = letters.startswith("fp4") or get_close_matches(letters, [ours], cutoff=0.85)
        if key != OPTIONS_KEY and (is_near or key in {option.name for option in fields(Options)}):
            example = f'{{"{OPTIONS_KEY}": {{"preset": "accurate"}}}}'
            reasons.append(f"additional_config has the key {key!r}; {BACKEND_NAME} reads its options as in {example}")
    return reasons


def _served_models(config: VllmConfig) -> list[Any]:
    """Those of which every attention layer is ours. vLLM asks about other layers as it builds them."""
    attention, drafting = config.attention_config, config.speculative_config
    by_default = is_ours(attention.backend) and not attention.backend_per_kind
    models = [config.model_config] if by_default else []
    if drafting is not None and drafting.draft_model_config is not None:
        draft_is_ours = by_default if drafting.attention_backend is None else is_ours(drafting.attention_backend)
        models += [drafting.draft_model_config] if draft_is_ours else []
    return models


def _model_refusals(config: VllmConfig, model: Any, options: Options) -> list[str]:
    parallel, drafting = config.parallel_config, config.speculative_config
    projects_context = drafting is not None and drafting.speculator_config.projects_context_kv
    layer = {
        "head_size": model.get_head_size() if model.use_mla else _smallest_head_size(config),
        "dtype": model.dtype,
        "attn_type": model.attn_type,
        "use_mla": model.use_mla,
        "use_sparse": getattr(model.hf_text_config, "index_topk", None),
        "use_mm_prefix": model.is_mm_prefix_lm,
        "use_rswa": model.rswa_window,
        "use_non_causal": config.attention_config.use_non_causal or model.is_diffusion or projects_context,
        "use_batch_invariant": names.envs.VLLM_BATCH_INVARIANT,
        "use_dcp": parallel.decode_context_parallel_size > 1,
        "use_pcp": parallel.prefill_context_parallel_size > 1,
        "use_adaptive_verification": drafting is not None and drafting.enable_adaptive_verification,
    }
    reasons = layer_refusals(layer | {"has_sliding_window": False, "has_sink": False})
    if (chunk := model.attention_chunk_size or 0) % PAGE_TOKENS:  # a stock layer would have our blocks, and fail too
        reasons.append(refusal(f"local attention in chunks of {chunk}, only multiples of {PAGE_TOKENS}"))
    if not model.use_mla:
        group = model.get_num_attention_heads(parallel) // model.get_num_kv_heads(parallel)
        return reasons + head_refusals(options, group, model.uses_alibi)
    return reasons + latent_model_refusals(config, model, options)


def _smallest_head_size(config: VllmConfig) -> int:
    """Layers with heads that are too large stay with a stock backend, so one that fits is enough."""
    shapes = [model.model_arch_config for model in _served_models(config)]
    return min(shape[layer].head_size for shape in shapes for layer in range(max(shape.total_num_hidden_layers, 1)))


def _setting_refusals(config: VllmConfig, options: Options) -> list[str]:
    cache, most_requests, drafts = (
        config.cache_config,
        config.scheduler_config.max_num_seqs,
        config.num_speculative_tokens,
    )
    # Beside the drafts, a step has the last token; a draft model's first has a correction too.
    most_sparse_drafts = MAX_SHORT_QUERIES - 1 - getattr(config.speculative_config, "max_num_new_slots_for_drafting", 0)
    skipped = cache.kv_cache_dtype_skip_layers
    unknown = [entry for entry in skipped if not re.fullmatch(f"0|[1-9][0-9]*|{WINDOWS}", entry)]
    unsupported = {
        refusal(
            f"{unknown} in --kv-cache-dtype-skip-layers", f"give layer numbers or {WINDOWS}, with spaces between"
        ): (unknown),
        refusal("--kv-cache-dtype-skip-layers for MLA", "leave it out"): skipped and config.model_config.use_mla,
        refusal("--kv-sharing-fast-prefill", "leave it out"): cache.kv_sharing_fast_prefill,
        refusal(
            "--monokernel, whose kernels read the cache themselves", "leave it out"
        ): config.kernel_config.monokernel,
        refusal("micro-batching", "leave out --enable-dbo and --ubatch-size"): config.parallel_config.use_ubatching,
        refusal(f"--max-num-seqs {most_requests}", f"pass at most {MAX_RING_ROWS}"): most_requests > MAX_RING_ROWS,
        refusal(f"{drafts} speculative tokens", f"use at most {MAX_DRAFT_TOKENS}"): drafts > MAX_DRAFT_TOKENS,
        refusal(f"sparse attention with {drafts} speculative tokens", f"use at most {most_sparse_drafts}"): (
            drafts > most_sparse_drafts and options.sparse_share != "off"
        ),
    }
    return [reason for reason, applies in unsupported.items() if applies]


def engine_options(config: VllmConfig) -> Options:
    return with_room_for_drafts(_given_options(config), config.num_speculative_tokens)


@once_per_engine
def _given_options(config: VllmConfig) -> Options:
    extra = config.additional_config
    return Options.parse(extra.get(OPTIONS_KEY, {}) if isinstance(extra, Mapping) else {})
