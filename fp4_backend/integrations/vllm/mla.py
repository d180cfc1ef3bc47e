"""FP4_STREAM for MLA models. vLLM's own code absorbs the projections and runs the prefill; the cache is ours."""

from dataclasses import dataclass
from typing import Any

import torch

from fp4_backend.common.batch import PlannedBatch
from fp4_backend.common.device import describe
from fp4_backend.integrations.vllm import names, support
from fp4_backend.integrations.vllm.announce import announce_replaced_cache, describe_latent
from fp4_backend.integrations.vllm.backend import Fp4StreamBackend
from fp4_backend.integrations.vllm.builder import step_batch
from fp4_backend.integrations.vllm.fused_a import take_over_down_projection
from fp4_backend.integrations.vllm.latent_support import latent_layer_refusals
from fp4_backend.integrations.vllm.layers import LayerHolder, make_planner
from fp4_backend.integrations.vllm.names import (
    AttentionCGSupport,
    AttentionSpec,
    CommonAttentionMetadata,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
    VllmConfig,
)
from fp4_backend.integrations.vllm.parents import parent_of
from fp4_backend.integrations.vllm.per_engine import is_first
from fp4_backend.integrations.vllm.refusals import refusal, refuse
from fp4_backend.integrations.vllm.scales.layer import LayerSmoothing
from fp4_backend.mla import formats
from fp4_backend.mla.formats import LATENT_SIZE, ROW_SIZE
from fp4_backend.mla.layer import LatentAttentionLayer
from fp4_backend.mla.ops import gather_latents


class Fp4LatentBackend(Fp4StreamBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return Fp4LatentImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return Fp4LatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [ROW_SIZE]

    @classmethod
    def token_bytes(cls, spec: AttentionSpec) -> int:
        return formats.TOKEN_BYTES


@dataclass
class PlannedDecodes(MLACommonDecodeMetadata):
    step: PlannedBatch


class Fp4LatentBuilder(MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        self.options = support.engine_options(vllm_config)
        # A prefill projects its whole context, which costs more than decoding this many queries.
        self.reorder_batch_threshold = self.options.ring_tokens
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if self.reorder_batch_threshold > self.options.ring_tokens:
            raise ValueError(refusal(f"{self.reorder_batch_threshold} queries a decode", "use fewer drafts"))
        self.planner = make_planner(layer_names, vllm_config)

    @staticmethod
    def determine_prefill_query_data_type(vllm_config: VllmConfig, model_dtype: torch.dtype) -> torch.dtype:
        return model_dtype  # also where the checkpoint names an FP8 cache

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> MLACommonMetadata:
        self.planner.plan_rings(step_batch(common_attn_metadata))
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if metadata.num_decodes:
            step = self.planner.plan_attention(step_batch(common_attn_metadata, requests=metadata.num_decodes))
            metadata.decode = PlannedDecodes(**vars(metadata.decode), step=step)
        return metadata


class Fp4LatentImpl(LayerHolder, MLACommonImpl):
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        config = self.config = names.get_current_vllm_config()
        self.block = parent_of(layer["kv_b_proj"])  # it holds the layer's projections
        refuse(latent_layer_refusals(layer, self.block))
        super().__init__(**layer)
        self.kv_sharing_target_layer_name = None
        self.supports_quant_query_input = False
        self.options = support.engine_options(config)
        self.device = torch.device(config.device_config.device)
        self._use_flashinfer_concat_mla_k &= self.device.type == "cuda"
        self.smoothing = LayerSmoothing(self.options, 1, LATENT_SIZE, LATENT_SIZE, self.device)
        config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False  # it would write BF16 into our pages
        self.description = describe_latent(self.options, describe(self.device))
        announce_replaced_cache(self.kv_cache_dtype)
        take_over_down_projection(self.block, self.options)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Runs before vLLM profiles memory, so the ring is counted."""
        if self.layer is not None:
            return
        scales = self.smoothing.key_scales
        self.layer = LatentAttentionLayer(
            self.num_heads,
            scale=self.scale,
            max_requests=self.config.scheduler_config.max_num_seqs,
            device=self.device,
            options=self.options,
            smoothing=None if scales is None else scales[0],
        )
        if self.device.type != "cpu" and is_first(self.config, (self.layer.kind, act_dtype)):
            self.layer.warm_up(act_dtype)

    def do_kv_cache_update(
        self, latent: torch.Tensor, rope_key: torch.Tensor, kv_cache: torch.Tensor, slots: torch.Tensor, *fp8: Any
    ) -> None:
        if kv_cache.numel():  # it is empty while vLLM profiles
            self.layer.append(latent, rope_key.squeeze(1), self.cache_in(kv_cache), slots.flatten()[: len(latent)])

    def forward_mha(self, q: torch.Tensor, kv_c_normed: torch.Tensor, *others: Any, **keywords: Any) -> None:
        """The latent is both key and value. A channel's weight in either is its column of the up-projection."""
        if self.smoothing.sequence_tokens:
            units = torch.eye(LATENT_SIZE, dtype=q.dtype, device=q.device)
            columns = self.kv_b_proj.quant_method.apply(self.kv_b_proj, units, None)
            weights = columns.float().square().mean(1).sqrt().expand(len(q), 1, -1)
            self.smoothing.observe(queries=weights, keys=kv_c_normed[:, None])
        super().forward_mha(q, kv_c_normed, *others, **keywords)

    def forward_mqa(
        self, q: tuple[torch.Tensor, torch.Tensor], kv_cache: torch.Tensor, attn_metadata: MLACommonMetadata, layer: Any
    ) -> tuple[torch.Tensor, None]:
        return self.layer(q, None, None, self.cache_in(kv_cache), attn_metadata.decode.step), None

    def _compute_prefill_context(
        self, q: torch.Tensor, kv_cache: torch.Tensor, attn_metadata: MLACommonMetadata, k_scale: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and log-sum-exp over the cached tokens, a workspace at a time."""
        prefill, cache, merged = attn_metadata.prefill, self.cache_in(kv_cache), None
        context = prefill.chunked_context
        for chunk in context.chunks:
            rows, table = context.workspace[: chunk.num_context_tokens], prefill.block_table[chunk.request_slice]
            gather_latents(cache, table, chunk.starts, chunk.cu_seq_lens, rows, kernels=self.options.kernels)
            projected = self.kv_b_proj(rows[:, :LATENT_SIZE])[0].unflatten(1, (self.num_heads, -1))
            keys, values = projected.tensor_split([self.qk_nope_head_dim], 2)
            keys = self._concat_k_nope_k_pe(keys, rows[:, None, LATENT_SIZE:])
            result = prefill.prefill_backend.run_prefill_context_chunk(chunk, q[chunk.token_slice], keys, values)
            if len(context.chunks) == 1 and not context.empty_token_slices:
                return result
            merged = merged or names.init_mla_context_partial(context, *result, num_tokens=len(q))
            names.accumulate_mla_context_chunk(chunk, *result, *merged)
        assert merged is not None
        return merged

    def as_pages(self, kv_cache: torch.Tensor) -> torch.Tensor:
        """From vLLM's [blocks, tokens, bytes a token]."""
        return kv_cache.view(torch.uint8).view(len(kv_cache), -1)
