"""FP4_STREAM for sparse MLA. vLLM runs the model's indexer, on a cache of its own, and we attend to what it picks."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch

from fp4_backend.common.batch import PlannedBatch
from fp4_backend.integrations.vllm.builder import step_batch
from fp4_backend.integrations.vllm.layers import make_planner
from fp4_backend.integrations.vllm.mla.backend import Fp4LatentBackend, Fp4LatentImpl
from fp4_backend.integrations.vllm.names import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    AttentionSpec,
    CommonAttentionMetadata,
    SparseMLAPrefillRoute,
    VllmConfig,
)
from fp4_backend.mla.sparse import SparseLatentLayer


class Fp4SparseLatentBackend(Fp4LatentBackend):
    @staticmethod
    def get_impl_cls() -> Any:
        return Fp4SparseLatentImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return Fp4SparseLatentBuilder

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class _Prefill(NamedTuple):
    route: Any = SparseMLAPrefillRoute.MASKED_MHA  # through `forward_mha`, with the indexer's choice


@dataclass
class SparseStep:
    """With the fields that vLLM's layer reads. To it, a step is all decodes or all prefills."""

    batch: PlannedBatch
    num_actual_tokens: int
    num_decodes: int = 0
    num_decode_tokens: int = 0
    num_prefills: int = 0
    prefill: _Prefill | None = None


class Fp4SparseLatentBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    reorder_batch_threshold = 1  # the indexer wants decodes first

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._init_reorder_batch_threshold(1, supports_spec_as_decode=True)
        self.planner = make_planner(layer_names, vllm_config)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> SparseStep:
        batch, tokens = self.planner.plan(step_batch(common_attn_metadata)), common_attn_metadata.num_actual_tokens
        if batch.prefills.max_query_len > self.reorder_batch_threshold:
            return SparseStep(batch, tokens, num_prefills=batch.num_requests, prefill=_Prefill())
        return SparseStep(batch, tokens, batch.num_requests, tokens)


class Fp4SparseLatentImpl(Fp4LatentImpl):
    layer_class = SparseLatentLayer
    is_sparse = True
    supports_dcp = supports_dense_mha_prefill = False

    def __init__(self, topk_indices_buffer: Any = None, index_group_builder: Any = None, **layer: Any) -> None:
        super().__init__(**layer)
        self._positions = topk_indices_buffer

    @property
    def positions(self) -> torch.Tensor:
        """A layer with no indexer reads an earlier one's choice. vLLM gives a drafter's indexer the target's buffer."""
        return self._positions if self.indexer is None else self.indexer.topk_indices_buffer

    @cached_property
    def attention(self) -> Any:
        """vLLM's layer, which holds the absorbed projections."""
        layers = self.config.compilation_config.static_forward_context.values()
        return next(layer for layer in layers if getattr(layer, "impl", None) is self)

    def record_logical_topk_ready(self) -> None:
        """For backends that translate positions on another stream. Our kernel reads the page table itself."""

    def forward_mqa(
        self, q: Any, kv_cache: torch.Tensor, attn_metadata: SparseStep, layer: Any
    ) -> tuple[torch.Tensor, None]:
        return self.layer.attend(self.halves(q), self.positions, self.cache_in(kv_cache), attn_metadata.batch), None

    def forward_mha(
        self,
        q: torch.Tensor,
        latent: torch.Tensor,
        rope_key: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: SparseStep,
        k_scale: torch.Tensor,
        output: torch.Tensor,
        output_scale: None = None,
    ) -> None:
        """As a decode, but the step's own rows are at hand here, so each gets a residual."""
        self.observe(latent)
        query = self.attention._prepare_mqa_query(q, qrep_decode=False)
        mixed = self.layer.attend(query, self.positions, self.cache_in(kv_cache), attn_metadata.batch, latent)
        self.attention._v_up_proj(mixed, out=output)
