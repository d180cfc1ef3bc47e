"""FP4_BACKEND_CPU=1: the CUDA build of vLLM, running on a CPU without its compiled operations."""

import logging
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

import torch

from fp4_backend.cache import formats
from fp4_backend.integrations.shared.patching import replace_name
from fp4_backend.integrations.vllm import names, plugin
from fp4_backend.integrations.vllm.cpu import convolution, delta_net, experts, linear, sampling
from fp4_backend.integrations.vllm.names import CPU_BACKEND, CpuPlatform
from fp4_backend.mla import formats as latent_formats

_PLAIN_BACKEND_CLASS = f"{__package__}.attention.PlainBackend"
_MIN_CACHE_BYTES = 1 << 30
# vLLM's activation layers look these up when built, though they then run in PyTorch.
_ACTIVATIONS = (
    "fatrelu_and_mul",
    "gelu_and_mul",
    "gelu_fast",
    "gelu_new",
    "gelu_quick",
    "gelu_tanh",
    "gelu_tanh_and_mul",
    "mul_and_silu",
    "relu_squared",
    "silu_and_mul",
)


class Fp4CpuPlatform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        _define_missing_operations()

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        ours = plugin.backend_member()
        uncached = selected_backend is None and attn_selector_config.attn_type in names.UNCACHED_LAYERS
        if uncached or _is_plain(selected_backend):
            if attn_selector_config.use_mla:
                raise ValueError(f"FP4_BACKEND_CPU=1 runs MLA models only with {ours.name}; use a GPU for other caches")
            return _PLAIN_BACKEND_CLASS
        if selected_backend not in (None, ours):
            raise ValueError(f"FP4_BACKEND_CPU=1 runs only {ours.name} and {CPU_BACKEND}, not {selected_backend.name}")
        if reasons := ours.get_class().validate_configuration(device_capability=None, **attn_selector_config._asdict()):
            raise ValueError(". ".join(reasons))
        if attn_selector_config.use_mla:
            import_module(f"{__package__}.mla").install()
        return ".".join(ours.get_class().full_cls_name())

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: Any) -> None:
        vllm_config.compilation_config.mode = names.CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]
        vllm_config.kernel_config.enable_jit_warmup = False
        model, cache_config = vllm_config.model_config, vllm_config.cache_config
        if model is None:
            return
        model.enforce_eager = True
        if cache_config.kv_cache_memory_bytes is None:  # or vLLM takes nearly all of the RAM
            cache_config.kv_cache_memory_bytes = max(_MIN_CACHE_BYTES, _longest_request_bytes(vllm_config))

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        # The parent would start another process, schedule unlike a GPU, and fit the cache to its own kernels.
        kept = [
            (vllm_config.parallel_config, "distributed_executor_backend"),
            (vllm_config.cache_config, "block_size"),
            (vllm_config.cache_config, "enable_prefix_caching"),
            (vllm_config.cache_config, "mamba_ssm_cache_dtype"),
            (vllm_config.scheduler_config, "async_scheduling"),
            (vllm_config.scheduler_config, "enable_chunked_prefill"),
            (vllm_config.scheduler_config, "max_num_batched_tokens"),
        ]
        values = [getattr(*setting) for setting in kept]
        logging.getLogger(CpuPlatform.__module__).addFilter(_is_true_here)
        super().check_and_update_config(vllm_config)
        for setting, value in zip(kept, values, strict=True):
            setattr(*setting, value)

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        names.Platform.update_block_size_for_backend(vllm_config)  # as on a GPU

    @classmethod
    def register_triton_kernel_overrides(cls) -> None:
        """vLLM's kernels over the vocabulary crash the interpreter, or crawl in it.

        vLLM calls this before it builds layers, so the stand-in for their matrix product goes in here too.
        """
        replace_name(names.TOP_K_TOP_P_SWITCH, False)
        replace_name(names.CPU_TOP_K_TOP_P, names.apply_top_k_top_p_pytorch)  # vLLM's needs its build for CPUs
        for step in names.CPU_DELTA_NET:
            replace_name(step, delta_net.run_layer)
        replace_name(names.CPU_CONVOLUTION_PACKING, torch.clone)
        if linear.is_needed():
            replace_name(names.CPU_LINEAR, linear.linear)
        names.register_kernels(
            {
                names.GUMBEL_SAMPLE: sampling.gumbel_sample,
                names.TOKEN_LOGPROBS: sampling.token_logprobs,
                names.TOKEN_RANKS: sampling.token_ranks,
            }
        )


def _is_true_here(record: logging.LogRecord) -> bool:
    return not any(undone in str(record.msg) for undone in ("forcing chunked prefill", "Reset SSM cache type"))


def _is_plain(backend: Any) -> bool:
    return backend is not None and backend.name == CPU_BACKEND


def _longest_request_bytes(vllm_config: Any) -> int:
    model, parallel = vllm_config.model_config, vllm_config.parallel_config
    rows = model.get_num_layers(parallel) * model.get_num_kv_heads(parallel) * model.max_model_len
    plain, head_size = _is_plain(vllm_config.attention_config.backend), model.get_head_size()
    from fp4_backend.integrations.vllm import placement, support  # they need vLLM's config, which imports this platform

    if plain or placement.model_obstacle(vllm_config) or vllm_config.cache_config.kv_cache_dtype_skip_layers:
        return int(1.1 * rows * 4 * head_size)
    head_size = min(head_size, formats.HEAD_SIZES[-1])
    pages = formats.PageFormat(formats.padded_size(head_size))
    with suppress(ValueError):  # bad options are refused later, with all else
        pages = formats.PageFormat.for_heads(head_size, support.engine_options(vllm_config))
    return int(1.1 * rows * (latent_formats.LatentFormat().token_bytes if model.use_mla else pages.token_bytes))


@cache
def _define_missing_operations() -> torch.library.Library:
    """The cache keeps the library, and so its operations, alive."""
    library = torch.library.Library("_C", "FRAGMENT")
    library.define("init_cpu_memory_env(int[] nodes) -> ()")
    library.impl("init_cpu_memory_env", lambda nodes: None, "CompositeExplicitAutograd")
    experts.define(library)
    convolution.define(library)
    for name in _ACTIVATIONS:
        if not hasattr(torch.ops._C, name):
            library.define(f"{name}(Tensor! out, Tensor input) -> ()")
    return library
