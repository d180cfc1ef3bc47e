"""vLLM's calls to an attention implementation, as those of an `AttentionLayer`."""

from typing import Any

import torch

from fp4_backend.cache import formats
from fp4_backend.common.batch import PlannedBatch
from fp4_backend.common.device import describe, is_capturing
from fp4_backend.integrations.shared.descriptions import describe_dense
from fp4_backend.integrations.shared.refusals import refusal, refuse
from fp4_backend.integrations.vllm import support
from fp4_backend.integrations.vllm.announce import announce_replaced_cache, logger
from fp4_backend.integrations.vllm.layers import LayerHolder
from fp4_backend.integrations.vllm.names import AttentionImpl, get_current_vllm_config, is_older_than
from fp4_backend.integrations.vllm.per_engine import is_first
from fp4_backend.integrations.vllm.placement import model_obstacle
from fp4_backend.integrations.vllm.scales.layer import LayerSmoothing
from fp4_backend.integrations.vllm.scales.rope import find_rope
from fp4_backend.layer import AttentionLayer
from fp4_backend.native.ops import check_support
from fp4_backend.options import BACKEND_NAME
from fp4_backend.warm_up import warm_up


class Fp4StreamImpl(LayerHolder, AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = "decoder",
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **other_features: Any,
    ) -> None:
        if attn_type != "decoder":
            raise ValueError(refusal(f"{attn_type} attention"))
        if requested := [name for name, setting in other_features.items() if setting is not None]:
            raise ValueError(refusal(f"the attention feature {requested[0]}"))
        config = self.config = get_current_vllm_config()

        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads or num_heads, head_size
        self.scale, self.sinks, self.kv_cache_dtype = float(scale), sinks, kv_cache_dtype
        self.window, self.soft_cap, self.slopes = sliding_window, logits_soft_cap or None, alibi_slopes
        self.options, self.device = support.engine_options(config), torch.device(config.device_config.device)
        refuse(support.head_refusals(self.options, num_heads // self.num_kv_heads, alibi_slopes is not None))
        if self.options.native_prefill:
            gpu = describe(self.device)
            check_support(formats.padded_size(head_size), gpu, "use the default preset, or set native_prefill to false")
            if gpu.is_gpu and not gpu.multiplies_fp4:
                logger.warning_once(
                    "%s emulates all-FP4 prefill on this GPU, which is slow; it needs Blackwell.", BACKEND_NAME
                )

        self.modules = config.compilation_config.static_forward_context
        target = self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.shares_with: Fp4StreamImpl | None = None if target is None else self.modules[target].impl
        if not model_obstacle(config):  # or the type may be the command's, kept for the stock layers
            announce_replaced_cache(kv_cache_dtype)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Runs before vLLM profiles memory, so the ring is counted. It runs again when weights are reloaded."""
        from fp4_backend.integrations.vllm.backend import with_pages

        if self.layer is not None:
            return
        name, module = next(entry for entry in self.modules.items() if getattr(entry[1], "impl", None) is self)
        # A chunk is a request to the kernels, which as a window stays dense and bounds the workspace.
        self.window = getattr(module, "attention_chunk_size", self.window)
        # A window's pages have space for summaries too, so that all are one size.
        module.attn_backend = with_pages(module.attn_backend, self.options, _unit_head_size(self.config))
        if self.shares_with is None:  # only the module knows the size of V
            sizes = formats.PageFormat.for_heads(self.head_size, self.options, module.head_size_v).sizes
            self.smoothing = LayerSmoothing(self.options, self.num_kv_heads, self.head_size, sizes, self.device)
            self.smoothing.rope = find_rope(module, self.config.model_config.hf_text_config, self.head_size)
            if self.options.calibration_file:
                self.smoothing.calibrate(self.config, self.options.calibration_file, name)
        else:
            self.shares_with.process_weights_after_loading(act_dtype)
            self.smoothing = self.shares_with.smoothing
        layer = self.layer = self._make_layer(module)
        self.description = describe_dense(layer)
        if layer.gpu.is_gpu and is_first(self.config, (layer.variant, act_dtype)):
            warm_up(layer, act_dtype)

    def _make_layer(self, module: Any) -> AttentionLayer:
        slopes = None if self.slopes is None else torch.tensor(self.slopes, dtype=torch.float32, device=self.device)
        return AttentionLayer(
            self.num_heads,
            self.num_kv_heads,
            self.head_size,
            max_requests=self.config.scheduler_config.max_num_seqs,
            device=self.device,
            options=self.options,
            scale=self.scale,
            window=self.window,
            soft_cap=self.soft_cap,
            sinks=self.sinks,
            alibi_slopes=slopes,
            smoothing=self.smoothing.key_scales,
            value_smoothing=self.smoothing.value_scales,
            shares_with=self.shares_with.layer if self.shares_with else None,
            both_ways=_attends_both_ways(module, self.config.model_config),
            value_size=module.head_size_v,
        )

    def do_kv_cache_update(
        self,
        layer: torch.nn.Module,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
    ) -> None:
        # The cache is empty while vLLM profiles. Padded heads are appended in `forward`, which pads them once.
        if kv_cache.numel() and not self.layer.pads:
            self.layer.append(key, value, self.cache_in(kv_cache), slot_mapping[: key.shape[0]])

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: PlannedBatch | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if output_scale is not None or output_block_scale is not None:
            raise ValueError(refusal("fused output quantisation", "turn off the fuse_attn_quant pass"))
        if self.shares_with:  # its own keys are not the ones in the cache
            key = value = None
        if self.smoothing.sequence_tokens:
            self.smoothing.observe(queries=query, keys=key, values=value)
        if attn_metadata is None:
            if not is_capturing(query.device):  # vLLM may be profiling, and sees only what is allocated meanwhile
                query.new_empty(self.workspace_bytes(), dtype=torch.uint8)
            return output.zero_()
        cache = self.cache_in(kv_cache)
        return self.layer(query, key, value, cache, attn_metadata, out=output, appended=not self.layer.pads)

    def workspace_bytes(self) -> int:
        limits = self.config.scheduler_config.max_num_batched_tokens, self.config.model_config.max_model_len
        return self.layer.workspace_bytes(*limits)

    def as_pages(self, kv_cache: torch.Tensor) -> torch.Tensor:
        """From vLLM's [blocks, heads, tokens, bytes a token]."""
        return kv_cache.view(*kv_cache.shape[:2], -1)


def _attends_both_ways(module: Any, model: Any) -> bool:
    """Among an image's tokens. vLLM 0.35 does not tell Gemma 4's full layers that they are causal."""
    if model.hf_config.model_type.startswith("gemma4") and is_older_than("0.36") and module.sliding_window is None:
        return False
    return bool(model.is_mm_prefix_lm and module.use_mm_prefix)


def _unit_head_size(config: Any) -> int | None:
    """A hybrid's pages must divide each other, or vLLM pads all to their least common multiple.

    Ours are not in proportion to the head size, so beside a draft model's smaller or larger heads they are made so.
    """
    drafting = config.speculative_config
    if drafting is None or drafting.draft_model_config is None or not drafting.target_model_config.is_hybrid:
        return None
    sizes = [model.get_head_size() for model in (drafting.target_model_config, drafting.draft_model_config)]
    return formats.padded_size(min(sizes))
