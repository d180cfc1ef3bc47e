"""What the backend refuses, each with its cause and remedy. vLLM does not check most of it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from fp4_backend.cache import MAX_RING_ROWS
from fp4_backend.config import BACKEND_NAME, MAX_SHORT_QUERIES, OPTIONS_KEY, RING_DEPTHS, Options
from fp4_backend.formats import HEAD_SIZES, PAGE_TOKENS
from fp4_backend.integrations.vllm.names import AttentionLayerBase, VllmConfig, resolve_kv_cache_dtype_string
from fp4_backend.integrations.vllm.per_engine import once_per_engine
from fp4_backend.latent_format import LATENT_SIZE, ROPE_SIZE, ROW_SIZE
from fp4_backend.metadata.sparsity import VOTING_ROWS

USE_ANOTHER_BACKEND = "serve this model with another --attention-backend"
# By vLLM's name for each: what it is, and the remedy.
_UNSUPPORTED_FEATURES = {
    "use_batch_invariant": ("batch-invariant mode", "unset VLLM_BATCH_INVARIANT"),
    "use_mm_prefix": (
        "multimodal tokens that attend both ways",
        f"pass --language-model-only for text alone, or {USE_ANOTHER_BACKEND}",
    ),
    "use_dcp": ("decode context parallelism (DCP)", "leave out --decode-context-parallel-size"),
    "use_pcp": ("prefill context parallelism (PCP)", "leave out --prefill-context-parallel-size"),
    "use_non_causal": ("non-causal attention, as in DFlash drafts", "use a causal method, such as EAGLE or n-grams"),
    "use_adaptive_verification": ("adaptive verification of drafts", "leave out enable_adaptive_verification"),
}
_RECENT_TOKENS = 16  # the ring keeps at least these, however many drafts are rejected
_MAX_DRAFT_TOKENS = RING_DEPTHS[-1] - _RECENT_TOKENS


def refusal(what: str, remedy: str = USE_ANOTHER_BACKEND) -> str:
    return f"{BACKEND_NAME} does not support {what}; {remedy}"


def sparse_refusal(what: str) -> str:
    return refusal(f"sparse attention for {what}", 'use the default preset, or set sparse_share to "off"')


def check_alibi_layer(options: Options) -> None:
    if _goes_beyond_dense(options):
        raise ValueError(refusal("sparse attention, repair or all-FP4 prefill with ALiBi", "use the default preset"))


def check_sparse_layer(heads: int, kv_heads: int) -> None:
    if heads // kv_heads > VOTING_ROWS:
        raise ValueError(sparse_refusal(f"more than {VOTING_ROWS} query heads on one KV head"))


def layer_refusals(layer: Mapping[str, Any]) -> list[str]:
    """Fuller reasons than vLLM's, for the arguments of `validate_configuration` that users meet most."""
    reasons = []
    if layer["use_mla"]:
        reasons += _latent_refusals(layer)
    elif layer["head_size"] > HEAD_SIZES[-1]:
        reasons.append(refusal(f"head size {layer['head_size']}, only up to {HEAD_SIZES[-1]}"))
    if layer["attn_type"] == "encoder_decoder":
        reasons.append(refusal("the cross attention of encoder-decoder models"))
    if layer["dtype"].itemsize != 2:
        reasons.append(refusal(f"models in {layer['dtype']}", "pass --dtype bfloat16 or --dtype float16"))
    if layer["block_size"] and layer["block_size"] % PAGE_TOKENS:
        remedy = f"leave it out, or pass a multiple of {PAGE_TOKENS}"
        reasons.append(refusal(f"--block-size {layer['block_size']}", remedy))
    return reasons + [refusal(*words) for feature, words in _UNSUPPORTED_FEATURES.items() if layer.get(feature)]


def _latent_refusals(layer: Mapping[str, Any]) -> list[str]:
    unsupported = {
        "sparse MLA, as in DeepSeek-V3.2": layer["use_sparse"],
        "MLA with sliding windows or sinks": layer["has_sliding_window"] or layer["has_sink"],
        f"MLA with {layer['head_size']} dims a token, only {LATENT_SIZE} + {ROPE_SIZE}": layer["head_size"] != ROW_SIZE,
    }
    return [refusal(what) for what, applies in unsupported.items() if applies]


def check_latent_layer(config: VllmConfig, layer: Mapping[str, Any], block: object) -> None:
    """For the arguments of an MLA layer's implementation, and the module that holds its projections."""
    options = _given_options(config)
    if isinstance(block, AttentionLayerBase):
        raise ValueError(refusal(f"{type(block).__name__}, whose own code writes the MLA cache"))
    if (sizes := (layer["kv_lora_rank"], layer["qk_rope_head_dim"])) != (LATENT_SIZE, ROPE_SIZE):
        raise ValueError(refusal("MLA with {} + {} dims a token, only {} + {}".format(*sizes, LATENT_SIZE, ROPE_SIZE)))
    if layer["kv_sharing_target_layer_name"] is not None:
        raise ValueError(refusal("MLA layers that share a cache"))
    if _goes_beyond_dense(options):
        raise ValueError(refusal("sparse attention, repair or all-FP4 prefill for MLA", "use the default preset"))
    if options.calibration_file:
        raise ValueError(refusal("calibration files for MLA", 'set smoothing to "weights"'))


def _goes_beyond_dense(options: Options) -> bool:
    return options.sparse_share != "off" or options.repair_share != "off" or options.native_prefill


def check_engine(config: VllmConfig) -> None:
    cache, most_requests = config.cache_config, config.scheduler_config.max_num_seqs
    # Beside the drafts, a step has the last token; a draft model's first has a correction too.
    most_sparse_drafts = MAX_SHORT_QUERIES - 1 - getattr(config.speculative_config, "max_num_new_slots_for_drafting", 0)
    unsupported = [
        (
            cache.cache_dtype != "auto" and not checkpoint_sets_cache_dtype(config),
            refusal(f"--kv-cache-dtype {cache.cache_dtype}", "leave it out, as the cache is always FP4"),
        ),
        (
            cache.kv_cache_dtype_skip_layers,
            refusal("--kv-cache-dtype-skip-layers", "leave it out, as every layer's cache is FP4"),
        ),
        (cache.kv_sharing_fast_prefill, refusal("--kv-sharing-fast-prefill", "leave it out")),
        (config.parallel_config.use_ubatching, refusal("micro-batching", "leave out --enable-dbo and --ubatch-size")),
        (config.model_config.attention_chunk_size, refusal("chunked local attention")),
        (most_requests > MAX_RING_ROWS, refusal(f"--max-num-seqs {most_requests}", f"pass at most {MAX_RING_ROWS}")),
        (
            config.num_speculative_tokens > _MAX_DRAFT_TOKENS,
            refusal(f"{config.num_speculative_tokens} speculative tokens", f"use at most {_MAX_DRAFT_TOKENS}"),
        ),
        (
            config.num_speculative_tokens > most_sparse_drafts and _given_options(config).sparse_share != "off",
            refusal(
                f"sparse attention with {config.num_speculative_tokens} speculative tokens",
                f"use at most {most_sparse_drafts}",
            ),
        ),
    ]
    for applies, reason in unsupported:
        if applies:
            raise ValueError(reason)


def checkpoint_sets_cache_dtype(config: VllmConfig) -> bool:
    """Whether vLLM turned "auto" into a quantised type because the checkpoint names one."""
    declared = resolve_kv_cache_dtype_string("auto", config.model_config)
    if declared == "auto" and getattr(config.quant_config, "kv_cache_scheme", None) is not None:
        declared = "fp8"
    return declared != "auto" and declared == config.cache_config.cache_dtype


def engine_options(config: VllmConfig) -> Options:
    """The user's options, with the ring deepened where draft tokens need it."""
    options = _given_options(config)
    if options.ring_tokens < _RECENT_TOKENS + config.num_speculative_tokens:
        return replace(options, ring_tokens=RING_DEPTHS[-1])
    return options


@once_per_engine
def _given_options(config: VllmConfig) -> Options:
    extra = config.additional_config
    return Options.parse(extra.get(OPTIONS_KEY, {}) if isinstance(extra, Mapping) else {})
