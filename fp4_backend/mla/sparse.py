"""Sparse MLA: each query attends to a list of its request's tokens, which the model's own indexer picks."""

import torch

from fp4_backend.cache.ops import plan_ring
from fp4_backend.cache.tensors import RingIndex
from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch, PlannedBatch
from fp4_backend.common.checks import check_batch, check_matrix, check_positive
from fp4_backend.common.device import device_for
from fp4_backend.mla import reference
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.formats import ROPE_SIZE
from fp4_backend.mla.layer import LatentAttentionLayer
from fp4_backend.mla.ops import check_queries, decode_kernel
from fp4_backend.mla.plan import LatentShape, LatentShares, latent_settings
from fp4_backend.options import Kernels

Halves = tuple[torch.Tensor, torch.Tensor]  # latent dims and RoPE dims


def sparse_latent_attention(
    latent_query: torch.Tensor,
    rope_query: torch.Tensor,
    positions: torch.Tensor,
    cache: LatentCache,
    batch: PagedBatch,
    *,
    scale: float,
    latent: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    kernels: Kernels = "auto",
) -> torch.Tensor:
    """`latent_decode` over the int32 [token, choice] `positions` alone, for any number of queries, with no plan.

    Positions count from the start of the query's request, in any order. Negative ones and those after the query's own
    are skipped, and a query with none left gets zeros. The cache must be token-major. If `latent` holds this step's
    latents as they were appended, all of them are read with a residual, and not only those in the ring.
    """
    gpu, tokens, size = device_for(cache.device, kernels), batch.num_tokens, cache.format.size
    check_batch(batch, cache.device)
    out = check_queries(latent_query, rope_query, cache, batch, out)
    _check_positions(positions, tokens, cache.device)
    check_positive("scale", scale)
    if not cache.format.token_major:
        raise ValueError("sparse MLA reads single tokens; allocate its cache with token_major=True")
    if latent is not None:
        check_matrix("latent", latent, tokens, size, cache.device)
    choice, heads = decode_kernel(gpu, size, kernels), out.shape[1]
    if choice == "reference":
        query = torch.cat([latent_query[:tokens], rope_query[:tokens]], -1)
        reference.attend_to_positions(query, positions, cache, batch, scale, latent, out)
    elif tokens and heads:
        from fp4_backend.mla.kernels.sparse import attend

        shape = LatentShape(heads, size, latent_settings(gpu, heads, choice == "gluon"))
        attend((latent_query, rope_query), positions, cache, batch, scale, latent, out, shape, gpu)
    return out


def _check_positions(positions: torch.Tensor, tokens: int, device: torch.device) -> None:
    if positions.dim() != 2 or len(positions) < tokens or not positions.shape[1] or positions.dtype != torch.int32:
        raise ValueError(f"positions must be int32 [{tokens}, choices], not {positions.dtype} {list(positions.shape)}")
    if positions.device != device or (positions.shape[1] > 1 and positions.stride(1) != 1):
        raise ValueError(f"the rows of positions must be contiguous, and on {device}")


class SparseLatentLayer(LatentAttentionLayer):
    """Call its `append`, and then `attend`."""

    token_major = True

    def plan(self, batch: PagedBatch, ring: RingIndex, shares: LatentShares) -> None:
        """Every query has as much work as any other."""

    def make_cascade_planner(self) -> None:
        """Each query reads other tokens of a prefix."""

    def attend(
        self,
        query: Halves,
        positions: torch.Tensor,
        cache: LatentCache,
        step: PlannedBatch,
        latent: torch.Tensor | None = None,
    ) -> torch.Tensor:
        out, kernels = torch.empty_like(query[0], memory_format=torch.contiguous_format), self.options.kernels

        def call() -> None:
            sparse_latent_attention(
                *query, positions, cache, step, scale=self.scale, latent=latent, out=out, kernels=kernels
            )

        step.replays.run(call, (cache.operands,), (*query, positions, out, latent), self.kind, self.scale)
        return out

    def _run_tiny_steps(self, dtype: torch.dtype) -> None:
        cache, kernels = self._tiny_cache(), self.options.kernels
        for tokens in 1, PAGE_TOKENS:  # they reach each combine
            zeros = torch.zeros(tokens, 1, dtype=torch.int32, device=self.device)
            batch = PagedBatch.from_lengths([tokens], [tokens], zeros[:1])
            rows = torch.zeros(tokens, self.heads, self.format.size + ROPE_SIZE, dtype=dtype, device=self.device)
            latent, rope = rows.tensor_split([self.format.size], -1)
            plan_ring(cache.ring, batch, kernels=kernels)
            self._append(latent[:, 0], rope[:, 0], cache, batch.slots)
            for own in None, latent[:, 0]:
                sparse_latent_attention(latent, rope, zeros, cache, batch, scale=1, latent=own, kernels=kernels)
