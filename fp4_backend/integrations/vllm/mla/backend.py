"""FP4_STREAM for MLA models. vLLM's own code absorbs the projections and runs the prefill; the cache is ours."""

from dataclasses import dataclass
from typing import Any

import torch

from fp4_backend.common.batch import PagedBatch, PlannedBatch
from fp4_backend.common.device import describe
from fp4_backend.common.scoring import allocate_lse
from fp4_backend.integrations.shared.descriptions import describe_latent
from fp4_backend.integrations.shared.refusals import refusal, refuse
from fp4_backend.integrations.shared.scales import LatentSmoothing
from fp4_backend.integrations.vllm import names, support
from fp4_backend.integrations.vllm.announce import announce_replaced_cache
from fp4_backend.integrations.vllm.backend import Fp4StreamBackend
from fp4_backend.integrations.vllm.builder import PrefixSharing, step_batch
from fp4_backend.integrations.vllm.layers import LayerHolder, make_planner
from fp4_backend.integrations.vllm.mla import kimi
from fp4_backend.integrations.vllm.mla.fused_a import take_over_down_projection
from fp4_backend.integrations.vllm.mla.support import latent_layer_refusals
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
from fp4_backend.mla.formats import LATENT_SIZES, ROPE_SIZE, LatentFormat
from fp4_backend.mla.layer import LatentAttentionLayer, LatentPlans
from fp4_backend.mla.ops import gather_latents
from fp4_backend.mla.plan import LatentShares
from fp4_backend.mla.shards import WHOLE, Shard, ShardReads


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
        return [size + ROPE_SIZE for size in LATENT_SIZES]

    @classmethod
    def token_bytes(cls, spec: AttentionSpec) -> int:
        return LatentFormat(spec.head_size - ROPE_SIZE, token_major=cls.is_sparse()).token_bytes


@dataclass
class PlannedDecodes(MLACommonDecodeMetadata):
    step: PagedBatch


class Fp4LatentBuilder(PrefixSharing, MLACommonMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        self.options = support.engine_options(vllm_config)
        self.layer = vllm_config.compilation_config.static_forward_context[layer_names[0]].impl.layer
        # A prefill projects its whole context, which costs more than decoding this many queries. A shard is read
        # once for each query, so it decodes only drafts, for which vLLM raises this.
        self.reorder_batch_threshold = self.options.ring_tokens if self.layer.shard == WHOLE else 1
        super().__init__(kv_cache_spec, layer_names, vllm_config, device, supports_dcp_with_varlen=True)
        if self.reorder_batch_threshold > self.options.ring_tokens:
            raise ValueError(refusal(f"{self.reorder_batch_threshold} queries a decode", "use fewer drafts"))
        self.planner = make_planner(layer_names, vllm_config)
        if self.layer.shard != WHOLE:
            queries = self.layer.max_requests * self.reorder_batch_threshold
            longest = vllm_config.model_config.max_model_len + self.reorder_batch_threshold
            self.reads = ShardReads(self.layer.shard, queries, longest, device)
            self.shares = LatentShares.allocate(queries, device=device)

    @staticmethod
    def determine_prefill_query_data_type(vllm_config: VllmConfig, model_dtype: torch.dtype) -> torch.dtype:
        return model_dtype  # also where the checkpoint names an FP8 cache

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> MLACommonMetadata:
        # Shards count their own tokens.
        step = common_attn_metadata.replace(dcp_local_seq_lens=None, dcp_local_seq_lens_cpu_upper_bound=None)
        batch, shard = step_batch(step), self.layer.shard
        self.planner.plan_rings(batch if shard == WHOLE else shard.writes(batch))
        metadata = super().build(common_prefix_len, common_attn_metadata, fast_build)
        if metadata.num_decodes:
            decodes = self.plan_decodes(step_batch(step, requests=metadata.num_decodes), metadata.num_decode_tokens)
            metadata.decode = PlannedDecodes(**vars(metadata.decode), step=decodes)
        return metadata

    def plan_decodes(self, batch: PagedBatch, queries: int) -> PagedBatch:
        if self.layer.shard == WHOLE:
            self.watch(batch)
            return self.planner.plan_attention(batch, share_prefixes=self.shares_prefixes)
        reads = self.reads.of(batch, queries)
        plans = LatentPlans(self.layer.plan(reads, self.planner.ring, self.shares))
        return PlannedBatch(**vars(reads), plans={self.layer.kind: plans})


class Fp4LatentImpl(LayerHolder, MLACommonImpl):
    layer_class = LatentAttentionLayer
    supports_pcp = False
    supports_dcp = can_return_lse_for_decode = supports_mtp_with_cp_non_trivial_interleave_size = True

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
        self.smoothing = LatentSmoothing(self.options, self.kv_lora_rank, self.device)
        config.compilation_config.pass_config.fuse_rope_kvcache_cat_mla = False  # it would write BF16 into our pages
        self.description = describe_latent(self.kv_lora_rank, self.is_sparse, self.options, describe(self.device))
        announce_replaced_cache(self.kv_cache_dtype)
        if kimi.is_kimis(self.block):  # it has its own kernels for the down-projection too
            kimi.take_over_writes(self.block)
        else:
            take_over_down_projection(self.block, self.options)

    def process_weights_after_loading(self, act_dtype: torch.dtype) -> None:
        """Runs before vLLM profiles memory, so the ring is counted."""
        if self.layer is not None:
            return
        ranks, run = self.dcp_world_size, self.config.parallel_config.cp_kv_cache_interleave_size
        self.layer = self.layer_class(
            self.num_heads * ranks,  # vLLM gathers the queries of all ranks
            scale=self.scale,
            max_requests=self.config.scheduler_config.max_num_seqs,
            device=self.device,
            options=self.options,
            latent_size=self.kv_lora_rank,
            smoothing=self.smoothing.scales,
            mean=self.smoothing.mean,
            shard=Shard(self.dcp_rank, ranks, run) if ranks > 1 else WHOLE,
        )
        if self.device.type != "cpu" and is_first(self.config, (self.layer.kind, act_dtype)):
            self.layer.warm_up(act_dtype)

    def do_kv_cache_update(
        self, latent: torch.Tensor, rope_key: torch.Tensor, kv_cache: torch.Tensor, slots: torch.Tensor, *fp8: Any
    ) -> None:
        if kv_cache.numel():  # it is empty while vLLM profiles
            self.layer.append(latent, rope_key.squeeze(1), self.cache_in(kv_cache), slots.flatten()[: len(latent)])

    def forward_mha(self, q: torch.Tensor, kv_c_normed: torch.Tensor, *others: Any, **keywords: Any) -> None:
        self.observe(kv_c_normed)
        super().forward_mha(q, kv_c_normed, *others, **keywords)

    def observe(self, latents: torch.Tensor) -> None:
        self.smoothing.observe_latents(latents, self.kv_b_proj)

    def forward_mqa(
        self, q: Any, kv_cache: torch.Tensor, attn_metadata: MLACommonMetadata, layer: Any
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        query = self.halves(q)
        lse = allocate_lse(query[0]) if self.dcp_world_size > 1 else None
        return self.layer(query, None, None, self.cache_in(kv_cache), attn_metadata.decode.step, lse=lse), lse

    def halves(self, rows: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """The latent dims and the RoPE dims, which vLLM may have joined."""
        return rows if isinstance(rows, tuple) else rows.tensor_split([self.kv_lora_rank], -1)

    def _compute_prefill_context(
        self, q: torch.Tensor, kv_cache: torch.Tensor, attn_metadata: MLACommonMetadata, *unused: Any, **too: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The output and log-sum-exp over the cached tokens, a workspace at a time."""
        prefill, cache, merged = attn_metadata.prefill, self.cache_in(kv_cache), None
        context = prefill.chunked_context
        for chunk in context.chunks:
            latents, rope_keys = self._gather(cache, prefill.block_table[chunk.request_slice], context, chunk)
            projected = self.kv_b_proj(latents)[0].unflatten(1, (self.num_heads, -1))
            keys, values = projected.tensor_split([self.qk_nope_head_dim], 2)
            keys = self._concat_k_nope_k_pe(keys, rope_keys[:, None])
            result = prefill.prefill_backend.run_prefill_context_chunk(chunk, q[chunk.token_slice], keys, values)
            if len(context.chunks) == 1 and not context.empty_token_slices:
                return result
            merged = merged or names.init_mla_context_partial(context, *result, num_tokens=len(q))
            names.accumulate_mla_context_chunk(chunk, *result, *merged)
        assert merged is not None
        return merged

    _context_parallel_compute_prefill_context = _compute_prefill_context

    def _gather(self, cache: Any, table: torch.Tensor, context: Any, chunk: Any) -> tuple[torch.Tensor, torch.Tensor]:
        """A chunk's latents and RoPE keys. Under context parallelism, the workspace's first part is our shard's."""
        workspace, own_tokens, ranks = context.workspace, chunk.num_local_context_tokens, self.dcp_world_size
        offsets = chunk.cu_seq_lens if ranks == 1 else chunk.padded_local_cu_seq_lens
        own = gather_latents(cache, table, chunk.starts, offsets, workspace[:own_tokens], kernels=self.options.kernels)
        if ranks == 1:
            return self.halves(own)
        shards = workspace[len(workspace) // (ranks + 1) :][: own_tokens * ranks]
        context.dcp_manager.kv_gather(shards, own)
        lengths = chunk.padded_local_seq_lens, chunk.local_context_lens_allranks, chunk.local_starts
        return names.reorg_kvcache(
            *self.halves(shards), *lengths, chunk.num_context_tokens, chunk.max_seq_len, own_tokens
        )

    def as_pages(self, kv_cache: torch.Tensor) -> torch.Tensor:
        """From vLLM's [blocks, tokens, bytes a token]."""
        return kv_cache.view(torch.uint8).view(len(kv_cache), -1)
