"""Sparse MLA: each query attends to a list of its request's tokens, which the model's own indexer picks."""

import math

import torch

from fp4_backend.cache.ops import plan_ring
from fp4_backend.cache.tensors import RingIndex
from fp4_backend.common.batch import PagedBatch, PlannedBatch
from fp4_backend.common.checks import check_batch, check_matrix, check_positive
from fp4_backend.common.device import choose_general, device_for
from fp4_backend.mla import reference
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.formats import ROPE_SIZE
from fp4_backend.mla.layer import LatentAttentionLayer
from fp4_backend.mla.ops import check_queries
from fp4_backend.mla.plan import LatentShares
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
    exact: Halves | None = None,
    out: torch.Tensor | None = None,
    kernels: Kernels = "auto",
) -> torch.Tensor:
    """`latent_decode` over the int32 [token, choice] `positions` alone, for any number of queries, with no plan.

    Positions count from the start of the query's request, in any order. Negative ones and those after the query's own
    are skipped, and a query with none left gets zeros. `exact` holds this step's latents and RoPE keys as they were
    appended, which are then read in place of the cache's.
    """
    gpu, tokens = device_for(cache.device, kernels), batch.num_tokens
    check_batch(batch, cache.device)
    out = check_queries(latent_query, rope_query, cache, batch, out)
    _check_positions(positions, tokens, cache.device)
    check_positive("scale", scale)
    if exact is not None:
        check_matrix("the exact latents", exact[0], tokens, cache.format.size, cache.device)
        check_matrix("the exact RoPE keys", exact[1], tokens, ROPE_SIZE, cache.device)
    if choose_general(gpu, kernels) == "reference":
        query = torch.cat([latent_query[:tokens], rope_query[:tokens]], -1)
        rows = None if exact is None else torch.cat([half[:tokens] for half in exact], -1)
        reference.attend_to_positions(query, positions, cache, batch, scale, rows, out)
    elif tokens and out.shape[1]:
        from fp4_backend.mla.kernels.sparse import attend

        attend((latent_query, rope_query), positions, cache, batch, scale * math.log2(math.e), exact, out, gpu)
    return out


def _check_positions(positions: torch.Tensor, tokens: int, device: torch.device) -> None:
    if positions.dim() != 2 or len(positions) < tokens or not positions.shape[1] or positions.dtype != torch.int32:
        raise ValueError(f"positions must be int32 [{tokens}, choices], not {positions.dtype} {list(positions.shape)}")
    if positions.device != device or (positions.shape[1] > 1 and positions.stride(1) != 1):
        raise ValueError(f"the rows of positions must be contiguous, and on {device}")


class SparseLatentLayer(LatentAttentionLayer):
    """Call its `append`, and then `attend`."""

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
        exact: Halves | None = None,
    ) -> torch.Tensor:
        out, kernels = torch.empty_like(query[0], memory_format=torch.contiguous_format), self.options.kernels

        def call() -> None:
            sparse_latent_attention(
                *query, positions, cache, step, scale=self.scale, exact=exact, out=out, kernels=kernels
            )

        step.replays.run(call, (cache.operands,), (*query, positions, out, *(exact or ())), self.kind, self.scale)
        return out

    def _run_tiny_steps(self, dtype: torch.dtype) -> None:
        cache, kernels = self._tiny_cache(), self.options.kernels
        batch = PagedBatch.from_lengths([1], [1], torch.zeros(1, 1, dtype=torch.int32, device=self.device))
        rows = torch.zeros(1, self.heads, self.format.size + ROPE_SIZE, dtype=dtype, device=self.device)
        latent, rope = rows.tensor_split([self.format.size], -1)
        plan_ring(cache.ring, batch, kernels=kernels)
        self._append(latent[:, 0], rope[:, 0], cache, batch.slots)
        for choices in 1, 256, 4096:  # one split, a few, and many
            positions = batch.kv_lens.new_zeros(1, choices)
            for exact in None, (latent[:, 0], rope[:, 0]):
                sparse_latent_attention(latent, rope, positions, cache, batch, scale=1, exact=exact, kernels=kernels)
