"""A 4-bit KV cache and attention backend. Importing this loads neither vLLM, torch nor CUDA."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fp4_backend.cache.ops import plan_ring
    from fp4_backend.cache.tensors import PagedCache, RingIndex
    from fp4_backend.common.batch import PagedBatch
    from fp4_backend.common.csr.ops import block_csr
    from fp4_backend.common.csr.table import BlockCsr
    from fp4_backend.common.schedule import lpt_schedule
    from fp4_backend.dense.decode.plan import DecodePlan, TaskList
    from fp4_backend.dense.routing import ChunkPlans, plan_decode, plan_prefill
    from fp4_backend.layer import AttentionLayer
    from fp4_backend.mla.cache import LatentCache
    from fp4_backend.mla.fused_a.ops import fused_a_gemm
    from fp4_backend.mla.layer import LatentAttentionLayer
    from fp4_backend.mla.ops import gather_latents, latent_append, latent_decode, plan_latent_decode
    from fp4_backend.mla.plan import LatentPlan, LatentShares
    from fp4_backend.mla.sparse import sparse_latent_attention
    from fp4_backend.native.sequences import fp4_attention
    from fp4_backend.paged import paged_append, paged_attention
    from fp4_backend.planner import StepPlanner
    from fp4_backend.sparse.ops import plan_sparse, sparse_attention
    from fp4_backend.sparse.plan import SparseBuffers, SparsePlan
    from fp4_backend.sparse.sparsity import Sparsity

__all__ = [
    "AttentionLayer",
    "BlockCsr",
    "ChunkPlans",
    "DecodePlan",
    "LatentAttentionLayer",
    "LatentCache",
    "LatentPlan",
    "LatentShares",
    "PagedBatch",
    "PagedCache",
    "RingIndex",
    "SparseBuffers",
    "SparsePlan",
    "Sparsity",
    "StepPlanner",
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
    "sparse_attention",
    "sparse_latent_attention",
]

_MODULES = {
    "AttentionLayer": "layer",
    "BlockCsr": "common.csr.table",
    "ChunkPlans": "dense.routing",
    "DecodePlan": "dense.decode.plan",
    "LatentAttentionLayer": "mla.layer",
    "LatentCache": "mla.cache",
    "LatentPlan": "mla.plan",
    "LatentShares": "mla.plan",
    "PagedBatch": "common.batch",
    "PagedCache": "cache.tensors",
    "RingIndex": "cache.tensors",
    "SparseBuffers": "sparse.plan",
    "SparsePlan": "sparse.plan",
    "Sparsity": "sparse.sparsity",
    "StepPlanner": "planner",
    "TaskList": "dense.decode.plan",
    "block_csr": "common.csr.ops",
    "fp4_attention": "native.sequences",
    "fused_a_gemm": "mla.fused_a.ops",
    "gather_latents": "mla.ops",
    "latent_append": "mla.ops",
    "latent_decode": "mla.ops",
    "lpt_schedule": "common.schedule",
    "paged_append": "paged",
    "paged_attention": "paged",
    "plan_decode": "dense.routing",
    "plan_latent_decode": "mla.ops",
    "sparse_latent_attention": "mla.sparse",
    "plan_prefill": "dense.routing",
    "plan_ring": "cache.ops",
    "plan_sparse": "sparse.ops",
    "sparse_attention": "sparse.ops",
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
