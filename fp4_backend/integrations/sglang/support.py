"""What the backend refuses in SGLang, each with its cause and remedy."""

from collections.abc import Iterator
from typing import Any

from fp4_backend.cache.formats import HEAD_SIZES
from fp4_backend.cache.tensors import MAX_RING_ROWS
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.sglang import names
from fp4_backend.integrations.sglang.settings import NAME, given_options
from fp4_backend.integrations.shared.limits import MAX_DRAFT_TOKENS, latent_refusals, latent_size_refusals
from fp4_backend.integrations.shared.refusals import refusal
from fp4_backend.options import MAX_SHORT_QUERIES, Options

_MOVES_TOKENS = "moves single tokens of the cache"
_OWN_LAYOUT = "lays the cache out itself"
# By SGLang's argument: what it does that stands in the way.
_SWITCHES = {
    "enable_hierarchical_cache": _MOVES_TOKENS,
    "enable_lmcache": _MOVES_TOKENS,
    "enable_flexkv": _MOVES_TOKENS,
    "enable_unified_cache_external_linker": _MOVES_TOKENS,
    "enable_hisparse": _MOVES_TOKENS,
    "enable_unified_memory": _OWN_LAYOUT,
    "enable_page_major_kv_layout": _OWN_LAYOUT,
    "enable_kv_cache_sharding": _OWN_LAYOUT,
    "prefill_only_disable_kv_cache": "keeps no cache",
    "enable_nvidia_megakernel": "reads the cache itself",
    "enable_two_batch_overlap": "runs two steps at once",
    "enable_pdmux": "runs two steps at once",
    "enable_prefill_cp": "splits a request among GPUs",
    "enable_deterministic_inference": "needs results that do not depend on the batch",
    "enable_mis": "needs a mask of its own",
    "dllm_algorithm": "attends both ways",
    "enable_torch_compile": "would trace the kernels' launches",
    "enable_multi_layer_eagle": "plans its drafts in its own way",
    "speculative_adaptive": "changes the number of drafts while serving",
    "speculative_draft_window_size": "keeps a cache of its own",
    "use_ray": "starts workers without plugins",
}
_SIZES = {"pp_size": "pipeline", "attn_dp_size": "attention data", "dcp_size": "context", "attn_cp_size": "context"}
_VARIABLES = (
    "SGLANG_ENABLE_POST_CAPTURE_KV_SIZING",
    "SGLANG_ENABLE_OVERLAP_PLAN_STREAM",
    "SGLANG_ENABLE_METADATA_GLUE_GRAPH",
)
_CHAINS = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE")  # the drafts of NGRAM branch at any breadth


def is_latent(model: Any) -> bool:
    return model.attention_arch == names.AttentionArch.MLA


def refusals(settings: Any, model: Any) -> list[str]:
    """All that SGLang's arguments and its `ModelConfig` show."""
    reasons, options = [], Options()
    try:
        options = given_options()
    except ValueError as error:
        reasons.append(str(error))
    if options.calibration_file:
        reasons.append(refusal("calibration files in SGLang", 'set smoothing to "weights"'))
    return [*reasons, *_of_settings(settings), *_of_drafts(settings, options), *model_refusals(model, options)]


def resolved_refusals(settings: Any) -> Iterator[str]:
    if settings.page_size != PAGE_TOKENS:
        yield refusal(f"pages of {settings.page_size} tokens, which SGLang chooses for this model")
    if settings.cuda_graph_config.prefill.backend == "full":
        yield refusal("full CUDA graphs of prompts", "pass --cuda-graph-backend-prefill breakable")


def _flag(argument: str) -> str:
    return f"--{argument.replace('_', '-')}"


def _of_settings(settings: Any) -> Iterator[str]:
    for argument, cause in _SWITCHES.items():
        if getattr(settings, argument):
            yield refusal(f"{_flag(argument)}, which {cause}", "leave it out")
    for argument, kind in _SIZES.items():
        if (getattr(settings, argument) or 1) > 1:
            yield refusal(f"{kind} parallelism in SGLang ({_flag(argument)})", "use --tp-size or --dp-size")
    for variable in _VARIABLES:
        if getattr(names.envs, variable).get():
            yield refusal(variable, "unset it")
    others = {getattr(settings, f"{use}_attention_backend") for use in ("prefill", "decode", "speculative_draft")}
    unsupported = {
        refusal("another attention backend beside it", f"pass --attention-backend {NAME}, and no other"): (
            settings.attention_backend != NAME or others - {None, NAME}
        ),
        refusal("separate prefill and decode servers in SGLang", "leave out --disaggregation-mode"): (
            settings.disaggregation_mode != "null"
        ),
        refusal("--moe-a2a-backend, which pads a batch", "leave it out"): settings.moe_a2a_backend != "none",
        refusal("--kv-canary, which reads the cache itself", "leave it out"): settings.kv_canary != "none",
        refusal(f"--device {settings.device}", "use an NVIDIA GPU"): settings.device not in ("cuda", "cpu"),
        refusal(f"--max-running-requests {settings.max_running_requests}", f"pass at most {MAX_RING_ROWS}"): (
            (settings.max_running_requests or 0) > MAX_RING_ROWS
        ),
    }
    yield from (reason for reason, applies in unsupported.items() if applies)


def _of_drafts(settings: Any, options: Options) -> Iterator[str]:
    if not (algorithm := settings.speculative_algorithm):
        return
    if algorithm.upper() not in _CHAINS:
        yield refusal(f"{algorithm} drafts", f"use one of {', '.join(_CHAINS)}")
    elif (settings.speculative_eagle_topk or 1) > 1:
        yield refusal("trees of drafts", "pass --speculative-eagle-topk 1, with --speculative-num-steps")
    most = MAX_DRAFT_TOKENS if options.sparse_share == "off" else MAX_SHORT_QUERIES - 1
    if (steps := settings.speculative_num_steps or 0) > most:
        yield refusal(f"--speculative-num-steps {steps} with this preset", f"pass at most {most}")


def model_refusals(model: Any, options: Options) -> Iterator[str]:
    config = model.hf_config
    own_sparsity = names.is_deepseek_dsa, names.is_deepseek_v4, names.is_minimax_sparse
    unsupported = {
        "the cross attention of encoder-decoder models": model.is_encoder_decoder,
        "hybrids with Mamba or linear attention in SGLang": names.mambaish_config(model),
        "a model's own sparse attention in SGLang": any(has(config) for has in own_sparsity),
        "chunked local attention in SGLang": model.attention_chunk_size,
        "MLA with sliding windows": is_latent(model) and model.is_hybrid_swa,
        f"head size {model.head_dim}, only up to {HEAD_SIZES[-1]}": (
            not is_latent(model) and model.head_dim > HEAD_SIZES[-1]
        ),
    }
    yield from (refusal(what) for what, applies in unsupported.items() if applies)
    if model.dtype.itemsize != 2:
        yield refusal(f"models in {model.dtype}", "pass --dtype bfloat16 or --dtype float16")
    if is_latent(model):
        yield from latent_refusals(options) + latent_size_refusals(model.kv_lora_rank, model.qk_rope_head_dim)
        if options.dequantize_fused_a:
            yield refusal("dequantize_fused_a in SGLang", "leave the option out")


def module_refusals(module: Any) -> list[str]:
    """Of a built `RadixAttention` in a dense model."""
    head_size, value_size = module.qk_head_dim, module.v_head_dim
    unsupported = {
        "attention that is not causal": module.is_cross_attention or module.attn_type != names.AttentionType.DECODER,
        "a temperature that depends on the position": module.xai_temperature_len > 0,
        f"the position encoding {module.pos_encoding_mode}": module.pos_encoding_mode != "NONE",
        f"the score cap {module.logit_capping_method}": module.logit_cap and module.logit_capping_method != "tanh",
        f"head size {head_size}, only up to {HEAD_SIZES[-1]}": head_size > HEAD_SIZES[-1],
        f"V heads of {value_size} beside K heads of {head_size}": value_size > head_size,
    }
    return [refusal(what) for what, applies in unsupported.items() if applies]
