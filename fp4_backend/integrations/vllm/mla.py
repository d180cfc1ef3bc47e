"""FP4_STREAM for MLA models. vLLM's own code absorbs the projections and runs the prefill; the cache is ours."""

from dataclasses import dataclass
from typing import Any

import torch

from fp4_backend.cache.ops import plan_ring
from fp4_backend.cache.tensors import RingIndex
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.device import describe
from fp4_backend.integrations.vllm import names, support
from fp4_backend.integrations.vllm.announce import announce_replaced_cache, describe_latent
from fp4_backend.integrations.vllm.backend import Fp4StreamBackend
from fp4_backend.integrations.vllm.builder import step_batch
from fp4_backend.integrations.vllm.fused_a import take_over_down_projection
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
from fp4_backend.integrations.vllm.rings import share_rings
from fp4_backend.integrations.vllm.scales.layer import LayerSmoothing
from fp4_backend.mla import formats
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.formats import LATENT_SIZE, ROW_SIZE
from fp4_backend.mla.ops import append_latents_to_slots, gather_latents, latent_decode, plan_latent_decode
from fp4_backend.mla.plan import LatentPlan, LatentShares
from fp4_backend.options import BACKEND_NAME
from fp4_backend.warm_up import warm_up_latent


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
    batch: PagedBatch
    plan: LatentPlan | None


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
            raise ValueError(support.refusal(f"{self.reorder_batch_threshold} queries a decode", "use fewer drafts"))
        self.rings = share_rings(layer_names, vllm_config, device)
        self.shares = LatentShares.allocate(self.rings[0].rows, device=device)  # captured graphs read them

    @staticmethod
    def determine_prefill_query_data_type(vllm_config: VllmConfig, model_dtype: torch.dtype) -> torch.dtype:
        return model_dtype  # also where the checkpoint names an FP8 cache

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> MLACommonMetadata:
        all_requests = step_batch(common_attn_metadata)
        for ring in self.rings:
            plan_ring(ring, all_requests, kernels=self.options.kernels)
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if metadata.num_decodes:
            batch = step_batch(common_attn_metadata, requests=metadata.num_decodes)
            plan = plan_latent_decode(
                batch, self.num_heads, self.rings[0], shares=self.shares, kernels=self.options.kernels
            )
            metadata.decode = PlannedDecodes(**vars(metadata.decode), batch=batch, plan=plan)
        return metadata


class Fp4LatentImpl(MLACommonImpl):
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        config = self.config = names.get_current_vllm_config()
        self.block = parent_of(layer["kv_b_proj"])  # it holds the layer's projections
        support.refuse(support.latent_layer_refusals(layer, self.block))
        super().__init__(**layer)
        self.kv_sharing_target_layer_name = None
        self.supports_quant_query_input = False
        self.options, self.max_requests = support.engine_options(config), config.scheduler_config.max_num_seqs
        self.device = torch.device(config.device_config.device)
        self._use_flashinfer_concat_mla_k &= self.device.type == "cuda"
        self.smoothing = LayerSmoothing(self.options, 1, LATENT_SIZE, LATENT_SIZE, self.device)
        self.residuals: torch.Tensor | None = None
        # Both are set by the builder, which knows the layers that share a page table.
        self.ring: RingIndex | None = None
        self.ring_group: frozenset[str] = frozenset()
        config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False  # it would write BF16 into our pages
        self.description = describe_latent(self.options, describe(self.device))
        announce_replaced_cache(self.kv_cache_dtype)
        take_over_down_projection(self.block, self.options)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Runs before vLLM profiles memory, so the ring is counted."""
        scratch = RingIndex.allocate(self.max_requests, ring_tokens=self.options.ring_tokens, device=self.device)
        if self.device.type != "cpu" and is_first(self.config, ("latent", self.num_heads, act_dtype)):
            warm_up_latent(self.num_heads, act_dtype, scratch, smoothing=self._scales(), kernels=self.options.kernels)
        if self.residuals is None:
            self.residuals = LatentCache.allocate(0, scratch).residuals

    def do_kv_cache_update(
        self, latent: torch.Tensor, rope_key: torch.Tensor, kv_cache: torch.Tensor, slots: torch.Tensor, *fp8: Any
    ) -> None:
        if kv_cache.numel():  # it is empty while vLLM profiles
            cache, slots = self.latent_cache(kv_cache), slots.flatten()[: len(latent)]
            append_latents_to_slots(
                latent, rope_key.squeeze(1), cache, slots, quarantine=True, kernels=self.options.kernels
            )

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
        decodes, cache, kernels = attn_metadata.decode, self.latent_cache(kv_cache), self.options.kernels
        return latent_decode(*q, cache, decodes.batch, scale=self.scale, plan=decodes.plan, kernels=kernels), None

    def _compute_prefill_context(
        self, q: torch.Tensor, kv_cache: torch.Tensor, attn_metadata: MLACommonMetadata, k_scale: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and log-sum-exp over the cached tokens, a workspace at a time."""
        prefill, cache, merged = attn_metadata.prefill, self.latent_cache(kv_cache), None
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

    def latent_cache(self, kv_cache: torch.Tensor) -> LatentCache:
        """vLLM's [blocks, tokens, bytes a token], seen as pages."""
        if self.residuals is None or self.ring is None:
            raise RuntimeError(f"{BACKEND_NAME} was handed a cache before vLLM had set the layer up")
        pages = kv_cache.view(torch.uint8).view(len(kv_cache), -1)
        return LatentCache(pages, self.residuals, self.ring, self._scales())

    def _scales(self) -> torch.Tensor | None:
        return None if self.smoothing.key_scales is None else self.smoothing.key_scales[0]
