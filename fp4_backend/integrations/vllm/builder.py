"""Once a step, for all layers that share a page table: the batch, the ring's plan and the task lists."""

from collections.abc import Mapping, Sized
from dataclasses import dataclass, field, fields
from functools import cache
from typing import NamedTuple

import torch

from fp4_backend.cache.ops import plan_ring
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.device import is_capturing
from fp4_backend.dense.decode.ops import plan_decode
from fp4_backend.dense.decode.plan import DecodePlan, TaskList
from fp4_backend.dense.prefill.ops import plan_prefill
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.integrations.vllm import names, support
from fp4_backend.integrations.vllm.names import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    AttentionSpec,
    CommonAttentionMetadata,
    VllmConfig,
)
from fp4_backend.integrations.vllm.rings import share_rings
from fp4_backend.native.ops import plan_native
from fp4_backend.native.plan import NativePlan, Recipe
from fp4_backend.sparse.ops import plan_sparse
from fp4_backend.sparse.plan import SparseBuffers, SparsePlan


class LayerKind(NamedTuple):
    """Layers that agree on these share their task lists."""

    heads: int
    kv_heads: int
    head_size: int  # as stored
    window: int | None
    exact_chunks: bool = True


@dataclass(frozen=True)
class PlannedBatch(PagedBatch):
    plans: Mapping[LayerKind, DecodePlan | None] = field(default_factory=dict)
    prefill_plans: Mapping[LayerKind, PrefillPlan | NativePlan | None] = field(default_factory=dict)
    sparse_plans: Mapping[LayerKind, SparsePlan] = field(default_factory=dict)


class Fp4StreamBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    reorder_batch_threshold = 1

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.options = support.engine_options(vllm_config)
        self.native = Recipe.from_options(self.options)
        layers = vllm_config.compilation_config.static_forward_context
        rows = vllm_config.scheduler_config.max_num_seqs
        impls = {layers[name].impl.kind: layers[name].impl for name in layer_names}
        self.sparse_impls = {kind: impl for kind, impl in impls.items() if impl.sparsity is not None}
        # They outlive a step, since captured graphs read them.
        self.task_lists = {kind: TaskList.allocate(rows, device=device) for kind in impls.keys() - self.sparse_impls}
        self.sparse_buffers = {kind: SparseBuffers.allocate(rows, device=device) for kind in self.sparse_impls}
        self.rings = share_rings(layer_names, vllm_config, device)
        self.supports_draft_decode_metadata_update = not self.sparse_impls  # a sparse plan needs the host

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> PlannedBatch:
        batch = step_batch(common_attn_metadata, needs_host_lengths=bool(self.sparse_impls or self.native))
        plans = self._plan_on_device(batch)
        prefill_plans = {kind: self._plan_prefill(batch, kind) for kind in self.task_lists}
        sparse_plans = {kind: self._plan_sparse(batch, kind) for kind in self.sparse_impls}
        return PlannedBatch(**vars(batch), plans=plans, prefill_plans=prefill_plans, sparse_plans=sparse_plans)

    def update_draft_decode_metadata(self, metadata: PlannedBatch) -> None:
        """Between a draft model's steps, which one CUDA graph then holds. The batch's tensors have changed in place."""
        self._plan_on_device(metadata)

    def _plan_on_device(self, batch: PagedBatch) -> dict[LayerKind, DecodePlan | None]:
        """The rings and the decodes' task lists."""
        kernels = self.options.kernels
        for ring in self.rings:
            plan_ring(ring, batch, kernels=kernels)
        return {
            kind: plan_decode(
                batch, kind.heads, kind.kv_heads, kind.head_size, window=kind.window, tasks=tasks, kernels=kernels
            )
            for kind, tasks in self.task_lists.items()
        }

    def _plan_sparse(self, batch: PagedBatch, kind: LayerKind) -> SparsePlan:
        impl = self.sparse_impls[kind]
        plan = plan_sparse(
            batch,
            kind.heads,
            kind.kv_heads,
            kind.head_size,
            impl.sparsity,
            exact_chunks=kind.exact_chunks,
            buffers=self.sparse_buffers[kind],
            kernels=self.options.kernels,
        )
        if impl.tally is not None:
            impl.tally.add(batch, plan.sparsity)
        return plan

    def _plan_prefill(self, batch: PagedBatch, kind: LayerKind) -> PrefillPlan | NativePlan | None:
        if batch.host_lengths is None or not batch.prefills.tokens or is_capturing(batch.kv_lens.device):
            return None
        if self.native is not None:
            return plan_native(batch, recipe=self.native, **kind._asdict(), kernels=self.options.kernels)
        return plan_prefill(batch, **kind._asdict(), kernels=self.options.kernels)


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
            raise ValueError(support.refusal(f"attention with {name} set in vLLM's metadata"))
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
