"""Every name that is taken from SGLang's internals, resolved on first use. A test checks them all."""

from importlib import import_module
from typing import Any

from fp4_backend.integrations.shared.releases import installed_version, release_problem

SUPPORTED_RELEASES = ("0.5.23",)

_DEEPSEEK = "srt.models.deepseek_common"
_NAMES = {
    "kernels.ops.attention.flash_attention": "flash_attn_varlen_func",
    "srt.arg_groups.choices": "add_attention_backend_choices",
    "srt.arg_groups.overrides": "declare_resolution model_config_of resolving_view",
    "srt.arg_groups.resolution_hooks": "register_resolution_hook",
    "srt.configs.hybrid_arch": "mambaish_config",
    "srt.configs.model_config": "AttentionArch is_deepseek_dsa is_deepseek_v4 is_minimax_sparse",
    "srt.constants": "GPU_MEMORY_TYPE_KV_CACHE",
    "srt.environ": "envs",
    "srt.layers.attention.attention_registry": "register_attention_backend",
    "srt.layers.attention.base_attn_backend": "AttentionBackend",
    "srt.layers.radix_attention": "AttentionType RadixAttention",
    "srt.managers.schedule_batch": "Req ScheduleBatch",
    "srt.managers.scheduler": "Scheduler",
    "srt.managers.scheduler_components.weight_updater": "SchedulerWeightUpdaterManager",
    "srt.mem_cache.kv_cache_configurator": "KVCacheConfigurator",
    "srt.mem_cache.memory_pool": "MHATokenToKVPool MLATokenToKVPool",
    "srt.mem_cache.swa_memory_pool": "SWAKVPool",
    "srt.model_executor.forward_context": "get_attn_backend",
    f"{_DEEPSEEK}.attention_backend_handler": "AttentionBackendRegistry",
    f"{_DEEPSEEK}.attention_forward_methods": "AttnForwardMethod DeepseekMHAForwardMixin",
    "srt.platforms": "current_platform",
    "srt.platforms.cpu": "CpuSRTPlatform",
    "srt.platforms.interface": "PlatformCapabilities PlatformEnum",
    "srt.plugins": "load_plugins",
    "srt.plugins.hook_registry": "HookRegistry HookType",
    "srt.runtime_context": "attention_backends get_model get_parallel get_schedule get_serving get_spec",
    "srt.sampling.sampling_params": "SamplingParams",
    "srt.server_args": "ServerArgs prepare_server_args",
    "srt.speculative.draft_utils": "DraftBackendFactory",
    "srt.utils.hf_transformers_utils": "get_tokenizer",
}
MODULES = {name: f"sglang.{module}" for module, found in _NAMES.items() for name in found.split()}
SCHEDULER_START = f"{MODULES['Scheduler']}.Scheduler.__init__"
FUSED_A_MODULE = "sglang.kernels.ops.gemm.fused_a_gemm"
# What the CPU mode changes. With the switch on, the modules of drafts take Triton kernels, which a CPU can interpret.
TRITON_SWITCH = "_is_xpu"
DRAFT_MODULES = [f"sglang.kernels.ops.speculative.{each}" for each in ("cache_locs", "spec_tree")]
LOGITS_MODULE = "sglang.srt.layers.logits_processor"
ROPE_MODULE = "sglang.srt.layers.rotary_embedding.factory"


def version_problem() -> str | None:
    return release_problem("SGLang", installed_version("sglang"), SUPPORTED_RELEASES)


def __getattr__(name: str) -> Any:
    if name not in MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(import_module(MODULES[name]), name))
