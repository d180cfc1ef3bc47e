"""Once a step, for all layers that share a page table: vLLM's metadata as a planned batch."""

from collections.abc import Sized
from dataclasses import fields
from functools import cache

import torch

from fp4_backend.common.batch import PagedBatch, PlannedBatch
from fp4_backend.integrations.shared.refusals import refusal
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.chunks import LocalChunks
from fp4_backend.integrations.vllm.layers import make_planner
from fp4_backend.integrations.vllm.names import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    AttentionSpec,
    CommonAttentionMetadata,
    VllmConfig,
)
from fp4_backend.planner import StepPlanner


class PrefixSharing:
    """Of a builder whose decodes may read their shared prefixes together. cascades.py sets both flags."""

    planner: StepPlanner
    watches_prefixes = False  # for the engine
    shares_prefixes = False  # for a step

    def watch(self, batch: PagedBatch) -> None:
        if self.watches_prefixes:
            self.planner.watch_prefixes(batch)


class Fp4StreamBuilder(PrefixSharing, AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    reorder_batch_threshold = 1

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.planner = make_planner(layer_names, vllm_config)
        self.supports_draft_decode_metadata_update = self.planner.can_replan
        self.mixes_in_graphs = self.planner.mixes_in_graphs
        self.has_images = vllm_config.model_config.is_mm_prefix_lm
        self.has_mixed_graphs = self.in_mixed_graph = False  # graphs.py sets them, for the engine and for a step

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PlannedBatch:
        return self._plan(common_attn_metadata, self.in_mixed_graph)

    def build_for_cudagraph_capture(self, common_attn_metadata: CommonAttentionMetadata) -> PlannedBatch:
        return self._plan(common_attn_metadata, self.has_mixed_graphs and common_attn_metadata.max_query_len > 1)

    def _plan(self, step: CommonAttentionMetadata, for_mixed_graph: bool) -> PlannedBatch:
        if (both_ways := step.mm_req_doc_ranges if self.has_images else None) is not None:
            step = step.replace(mm_req_doc_ranges=None)
        batch = step_batch(step, needs_host_lengths=self.planner.needs_host_lengths)
        self.watch(batch)
        if for_mixed_graph:  # which a model with images never has
            return self.planner.plan_for_graph(batch, step.num_actual_tokens, share_prefixes=self.shares_prefixes)
        return self.planner.plan(batch, both_ways, share_prefixes=self.shares_prefixes)

    def update_draft_decode_metadata(self, metadata: PlannedBatch) -> None:
        """Between a draft model's steps, which one CUDA graph then holds. The batch's tensors have changed in place."""
        self.planner.replan(metadata)


class Fp4ChunkedBuilder(Fp4StreamBuilder):
    """For chunked local attention. The ring follows the requests, and attention their chunks."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE  # drafts may cross a chunk's edge
    chunk_size: int

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.supports_draft_decode_metadata_update = self.mixes_in_graphs = False
        self.chunks = LocalChunks(self.chunk_size, vllm_config.scheduler_config.max_num_seqs, device)
        self.has_drafts = vllm_config.speculative_config is not None  # the host does not see which were rejected

    def _plan(self, step: CommonAttentionMetadata, for_mixed_graph: bool) -> PlannedBatch:
        batch = step_batch(step, needs_host_lengths=True)
        self.planner.plan_rings(batch)
        is_exact = not self.has_drafts and step.seq_lens_cpu_upper_bound is not None
        return self.planner.plan_attention(self.chunks.cut(batch, host_knows_lengths=is_exact))


@cache
def _fields_that_must_be_unset(metadata: type) -> dict[str, object]:
    """With their defaults. They include `causal`, the masks, and any that a later vLLM adds."""
    return {each.name: each.default for each in fields(metadata) if each.name not in names.KNOWN_METADATA}


def step_batch(
    step: CommonAttentionMetadata, *, needs_host_lengths: bool = False, requests: int | None = None
) -> PagedBatch:
    """Of all requests, or of so many leading ones."""
    for name, unset in _fields_that_must_be_unset(step.__class__).items():
        if (value := getattr(step, name)) is not unset and not (isinstance(value, Sized) and len(value) == 0):
            raise ValueError(refusal(f"attention with {name} set in vLLM's metadata"))
    bounds = step.seq_lens_cpu_upper_bound
    if bounds is None and needs_host_lengths:
        bounds = torch.full((step.num_reqs,), step.max_seq_len, device="cpu")
    offsets = step.query_start_loc_cpu[: (requests or step.num_reqs) + 1]
    if bounds is not None:  # the lengths of a dummy step may be anything
        bounds = bounds[: len(offsets) - 1].maximum(offsets.diff())
    return PagedBatch.from_offsets(
        offsets,
        step.query_start_loc,
        step.seq_lens,
        step.block_table_tensor,
        step.slot_mapping,
        step.max_seq_len,
        host_kv_lens=bounds,
    )
