"""Every name that is taken from vLLM's internals, resolved on first use.

vLLM moves these between releases. Keeping them in one table lets a test check them all, and lets
another version fail with a message instead of an ImportError. They resolve lazily because the
platform plugin loads while vLLM is still importing itself.
"""

from importlib import import_module
from typing import Any

from packaging.version import Version

from fp4_backend.integrations.shared.releases import installed_version, release_problem

SUPPORTED_RELEASES = ("0.35", "0.36")

_MLA = "vllm.model_executor.layers.attention.mla_attention"
_MANAGERS = "vllm.v1.core.single_type_kv_cache_manager"
PLANNING_MODULE = "vllm.v1.core.kv_cache_planning"
_TOP_K_TOP_P = "vllm.v1.sample.ops.topk_topp_sampler"
MODULES = {
    "AttentionBackend": "vllm.v1.attention.backend",
    "AttentionCGSupport": "vllm.v1.attention.backend",
    "AttentionImpl": "vllm.v1.attention.backend",
    "AttentionMetadataBuilder": "vllm.v1.attention.backend",
    "CommonAttentionMetadata": "vllm.v1.attention.backend",
    "AttentionSelectorConfig": "vllm.v1.attention.selector",
    "KVConnectorFactory": "vllm.distributed.kv_transfer.kv_connector.factory",
    "EngineArgs": "vllm.engine.arg_utils",
    "EngineCore": "vllm.v1.engine.core",
    "EngineCoreClient": "vllm.v1.engine.core_client",
    "BaseModelLoader": "vllm.model_executor.model_loader.base_loader",
    "NewRequestData": "vllm.v1.core.sched.output",
    "SchedulerOutput": "vllm.v1.core.sched.output",
    "Request": "vllm.v1.request",
    "_warmup_block_counter": "vllm.v1.worker.gpu.warmup",
    "BatchExecutionDescriptor": "vllm.v1.worker.gpu.cudagraph_utils",
    "CudaGraphManager": "vllm.v1.worker.gpu.cudagraph_utils",
    "ModelCudaGraphManager": "vllm.v1.worker.gpu.cudagraph_utils",
    "GPUModelRunner": "vllm.v1.worker.gpu.model_runner",
    "DefaultModelState": "vllm.v1.worker.gpu.model_states.default",
    "CUDAGraphMode": "vllm.config",
    "Attention": "vllm.model_executor.layers.attention.attention",
    "ChunkedLocalAttention": "vllm.model_executor.layers.attention.chunked_local_attention",
    "extract_layer_index": "vllm.model_executor.models.utils",
    "is_conv_state_dim_first": "vllm.model_executor.layers.mamba.mamba_utils",
    "MultipleOf": "vllm.v1.attention.backend",
    "Platform": "vllm.platforms.interface",
    "KVCacheGroup": "vllm.v1.kv_cache_interface",
    "FullAttentionManager": _MANAGERS,
    "MambaManager": _MANAGERS,
    "_bucket_layers": PLANNING_MODULE,
    "can_share_block_table": PLANNING_MODULE,
    "MLAAttention": _MLA,
    "AttentionSpec": "vllm.v1.kv_cache_interface",
    "MLAAttentionSpec": "vllm.v1.kv_cache_interface",
    "KVCacheLayout": "vllm.v1.kv_cache_interface",
    "KVQuantMode": "vllm.v1.kv_cache_interface",
    "envs": "vllm",
    "CacheDType": "vllm.config.cache",
    "CompilationMode": "vllm.config",
    "VllmConfig": "vllm.config",
    "get_current_vllm_config": "vllm.config",
    "set_current_vllm_config": "vllm.config",
    "VLLMClientError": "vllm.exceptions",
    "get_tensor_model_parallel_rank": "vllm.distributed",
    "get_tensor_model_parallel_world_size": "vllm.distributed",
    "get_tp_group": "vllm.distributed",
    "UnquantizedLinearMethod": "vllm.model_executor.layers.linear",
    "DequantLinearMethod": "vllm.model_executor.layers.quantization.dequant_linear",
    "AttentionLayerBase": "vllm.model_executor.layers.attention_layer_base",
    "MLACommonDecodeMetadata": _MLA,
    "MLACommonImpl": _MLA,
    "MLACommonMetadata": _MLA,
    "MLACommonMetadataBuilder": _MLA,
    "QueryLenSupport": _MLA,
    "accumulate_mla_context_chunk": _MLA,
    "init_mla_context_partial": _MLA,
    "reorg_kvcache": _MLA,
    "SparseMLAPrefillRoute": _MLA,
    "get_forward_context": "vllm.forward_context",
    "apply_top_k_top_p_pytorch": _TOP_K_TOP_P,
    "RequestOutputKind": "vllm.sampling_params",
    "cached_tokenizer_from_config": "vllm.tokenizers.registry",
    "init_logger": "vllm.logger",
    "resolve_obj_by_qualname": "vllm.utils.import_utils",
    "CpuPlatform": "vllm.platforms.cpu",
    "register_kernels": "vllm.triton_utils.dispatcher",
    "nvfp4_kv_cache_full_dim": "vllm.utils.torch_utils",
    "nvfp4_split_data_scale": "vllm.utils.torch_utils",
    # For `plan`.
    "AsyncEngineArgs": "vllm.engine.arg_utils",
    "FlexibleArgumentParser": "vllm.utils.argparse_utils",
    "make_arg_parser": "vllm.entrypoints.common.cli_args",
    "validate_parsed_serve_args": "vllm.entrypoints.common.cli_args",
    "ReasoningConfig": "vllm.config",
    "UsageContext": "vllm.usage.usage_lib",
    "DeviceCapability": "vllm.platforms.interface",
    "GroupCoordinator": "vllm.distributed.parallel_state",
    "_LazyRegisteredModel": "vllm.model_executor.models.registry",
    "_ModelInfo": "vllm.model_executor.models.registry",
    "set_default_torch_dtype": "vllm.utils.torch_utils",
    "init_workspace_manager": "vllm.v1.worker.workspace",
    "init_speculator": "vllm.v1.worker.gpu.spec_decode",
    "Executor": "vllm.v1.executor.abstract",
    "WorkerBase": "vllm.v1.worker.worker_base",
    # For the metrics.
    "StatLoggerManager": "vllm.v1.metrics.loggers",
}
# Importing these loads the CUDA driver.
GPU_MODULES = {
    "CudaPlatformBase": "vllm.platforms.cuda",
    "flash_attn_varlen_func": "vllm.vllm_flash_attn",
    "get_scheduler_metadata": "vllm.vllm_flash_attn",
    "merge_attn_states": "vllm.v1.attention.ops.merge_attn_states",
    "reshape_and_cache_flash": "vllm._custom_ops",
    "triton_reshape_and_cache_flash_diffkv": "vllm.v1.attention.ops.triton_reshape_and_cache_flash",
    "scaled_fp8_quant": "vllm._custom_ops",
}
MLA_PEER_MODULES = {
    "flash_mla_with_kvcache": "vllm.v1.attention.ops.flashmla",
    "flash_mla_with_kvcache_fp8": "vllm.v1.attention.ops.flashmla",
    "flash_mla_sparse_fwd": "vllm.v1.attention.ops.flashmla",
    "get_mla_metadata": "vllm.v1.attention.ops.flashmla",
    "get_mla_metadata_dense_fp8": "vllm.v1.attention.ops.flashmla",
    "dsv3_fused_a_gemm": "vllm._custom_ops",
    "init_fp8_linear_kernel": "vllm.model_executor.kernels.linear",
    "kFp8Dynamic128Sym": "vllm.model_executor.layers.quantization.utils.quant_utils",
    "kFp8Static128BlockSym": "vllm.model_executor.layers.quantization.utils.quant_utils",
}
# While this attribute of DeepSeek's fused down-projection is true, it bypasses its linear method.
FUSED_A_SWITCH = "_use_min_latency_gemm"
KIMI_ATTENTION = "vllm.models.kimi_k3.nvidia.mla.MultiHeadLatentAttention"
INDEXER_BACKEND = "DEEPSEEK_V32_INDEXER"
# By architecture, the code for sparse MLA that leaves the cache to the backend.
_DEEPSEEK = "vllm.model_executor.models.deepseek_v2"
GENERIC_SPARSE_MLA = {
    "DeepseekV32ForCausalLM": f"{_DEEPSEEK}:DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM": f"{_DEEPSEEK}:GlmMoeDsaForCausalLM",
    "DeepseekV32MTPModel": "vllm.model_executor.models.deepseek_mtp:DeepSeekMTP",
    "DeepSeekMTPModel": "vllm.model_executor.models.deepseek_mtp:DeepSeekMTP",
}
# While one of these attributes of a module is true, it writes keys and values in a stock backend's layout.
OWN_CACHE_WRITES = ("stores_kv", "fuse_kv_insert", "kv_cache_update_bypass")
# The fields of CommonAttentionMetadata that we read, or that do not change what attention computes.
KNOWN_METADATA = (
    *("query_start_loc", "query_start_loc_cpu", "seq_lens", "seq_lens_cpu_upper_bound", "block_table_tensor"),
    *("slot_mapping", "num_reqs", "num_actual_tokens", "max_query_len", "max_seq_len", "positions", "is_prefilling"),
    *("req_idx", "mamba_prefill_checkpoints", "_num_computed_tokens_cache", "_token_to_req_indices_cache"),
)
UNCACHED_LAYERS = ("encoder", "encoder_only")
# Resolved in any vLLM version, so that selecting the backend can report the mismatch.
REGISTRY_MODULE = "vllm.v1.attention.backends.registry"
LLM_MODULE = "vllm.entrypoints.llm"
# What the CPU mode replaces with PyTorch.
CPU_BACKEND = "CPU_ATTN"
CPU_LINEAR = "vllm.model_executor.layers.utils.cpu_unquantized_gemm"
_DELTA_NET = "vllm.model_executor.layers.mamba.ops.cpu.gdn_attention"
CPU_DELTA_NET = f"{_DELTA_NET}._cpu_gdn_attention_nonspec", f"{_DELTA_NET}._cpu_gdn_attention_spec_aware"
CPU_CONVOLUTION_PACKING = "vllm._cpu_ops.causal_conv1d_weight_pack"
GUMBEL_SAMPLE = "vllm.v1.worker.gpu.sample.gumbel.gumbel_sample"
TOKEN_LOGPROBS = "vllm.v1.worker.gpu.sample.logprob.compute_token_logprobs"
TOKEN_RANKS = "vllm.v1.worker.gpu.sample.logprob._ranks_kernel"
TOP_K_TOP_P_SWITCH = f"{_TOP_K_TOP_P}.HAS_TRITON"
CPU_TOP_K_TOP_P = f"{_TOP_K_TOP_P}.apply_top_k_top_p_cpu"
WEIGH_SHARD = "vllm.v1.attention.ops.dcp.correct_attn_out"
QUANTIZE_INDEX_QUERIES = f"{_DEEPSEEK}.per_token_group_quant_fp8"
INDEXER_BUILDER = "vllm.v1.attention.backends.mla.indexer.DeepseekV32IndexerMetadataBuilder"
SELECT_TOKENS = "vllm.model_executor.layers.sparse_attn_indexer.SparseAttnIndexer.forward_cpu"
# What vLLM hands us, or we replace, without importing it. tools/changes.py watches these too.
REACHED_INDIRECTLY = (
    *(f"vllm.config.{part}Config" for part in ("Attention", "Cache", "Load", "Model", "Parallel", "Speculative")),
    *(*CPU_DELTA_NET, CPU_LINEAR, CPU_TOP_K_TOP_P, GUMBEL_SAMPLE, TOKEN_LOGPROBS, TOKEN_RANKS),
    *(KIMI_ATTENTION, WEIGH_SHARD, INDEXER_BUILDER),
    f"{REGISTRY_MODULE}.AttentionBackendEnum",
    "vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata.compute_nixl_compatibility_hash",
    "vllm.distributed.kv_transfer.kv_connector.v1.offloading.config.build_offloading_config",
    "vllm.v1.attention.backends.utils.resolve_kv_cache_layout",
    f"{PLANNING_MODULE}._get_packed_kv_cache_groups",
    "vllm.v1.core.sched.scheduler.Scheduler",
    "vllm.v1.worker.gpu.kv_connector.ActiveKVConnector",
    "vllm.v1.worker.gpu.spec_decode.speculator_config.SpeculatorConfig",
    "vllm.v1.worker.gpu_worker.Worker",
)


def cache_recipe(cache_type: str) -> tuple[str, str] | None:
    """The types that it gives to full and to windowed layers. vLLM 0.35 has no recipes."""
    return getattr(import_module(MODULES["CacheDType"]), "KV_CACHE_DTYPE_RECIPES", {}).get(cache_type)


def is_older_than(release: str) -> bool:
    return Version(installed_version("vllm") or "0").release < Version(release).release


def version_problem() -> str | None:
    return release_problem("vLLM", installed_version("vllm"), SUPPORTED_RELEASES)


def __getattr__(name: str) -> Any:
    if not (module := MODULES.get(name) or GPU_MODULES.get(name) or MLA_PEER_MODULES.get(name)):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    if problem := version_problem():
        raise RuntimeError(problem)
    return globals().setdefault(name, getattr(import_module(module), name))  # the version takes a millisecond to read
