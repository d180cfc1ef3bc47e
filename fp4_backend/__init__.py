"""A 4-bit KV cache and attention backend. Importing this loads neither vLLM, torch nor CUDA."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fp4_backend.cache import LatentCache, PagedCache, RingIndex
    from fp4_backend.metadata.block_csr import BlockCsr
    from fp4_backend.metadata.latent_plan import LatentPlan, LatentShares
    from fp4_backend.metadata.prefill_plan import PrefillPlan
    from fp4_backend.metadata.schedule import lpt_schedule
    from fp4_backend.metadata.sparse_plan import SparseBuffers, SparsePlan
    from fp4_backend.metadata.sparsity import Sparsity
    from fp4_backend.metadata.task_list import DecodePlan, TaskList
    from fp4_backend.metadata.varlen import PagedBatch
    from fp4_backend.ops.block_csr import block_csr
    from fp4_backend.ops.fp4_attention import fp4_attention
    from fp4_backend.ops.fused_a import fused_a_gemm
    from fp4_backend.ops.latent import gather_latents, latent_append, latent_decode, plan_latent_decode
    from fp4_backend.ops.paged import paged_append, paged_attention, plan_decode, plan_ring
    from fp4_backend.ops.prefill import plan_prefill
    from fp4_backend.ops.sparse import plan_sparse, slow_channels, sparse_attention

__all__ = [
    "BlockCsr",
    "DecodePlan",
    "LatentCache",
    "LatentPlan",
    "LatentShares",
    "PagedBatch",
    "PagedCache",
    "PrefillPlan",
    "RingIndex",
    "SparseBuffers",
    "SparsePlan",
    "Sparsity",
    "TaskList",
    "block_csr",
    "fp4_attention",
    "fused_a_gemm",
    "gather_latents",
    "latent_append",
    "latent_decode",
    "lpt_schedule",
    "paged_append",
    "paged_attention",
    "plan_decode",
    "plan_latent_decode",
    "plan_prefill",
    "plan_ring",
    "plan_sparse",
    "slow_channels",
    "sparse_attention",
]

_MODULES = {
    "BlockCsr": "metadata.block_csr",
    "DecodePlan": "metadata.task_list",
    "LatentCache": "cache",
    "LatentPlan": "metadata.latent_plan",
    "LatentShares": "metadata.latent_plan",
    "PagedBatch": "metadata.varlen",
    "PagedCache": "cache",
    "PrefillPlan": "metadata.prefill_plan",
    "RingIndex": "cache",
    "SparseBuffers": "metadata.sparse_plan",
    "SparsePlan": "metadata.sparse_plan",
    "Sparsity": "metadata.sparsity",
    "TaskList": "metadata.task_list",
    "block_csr": "ops.block_csr",
    "fp4_attention": "ops.fp4_attention",
    "fused_a_gemm": "ops.fused_a",
    "gather_latents": "ops.latent",
    "latent_append": "ops.latent",
    "latent_decode": "ops.latent",
    "lpt_schedule": "metadata.schedule",
    "paged_append": "ops.paged",
    "paged_attention": "ops.paged",
    "plan_decode": "ops.paged",
    "plan_latent_decode": "ops.latent",
    "plan_prefill": "ops.prefill",
    "plan_ring": "ops.paged",
    "plan_sparse": "ops.sparse",
    "slow_channels": "ops.sparse",
    "sparse_attention": "ops.sparse",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
