"""Latent decodes whose shared prefixes the widest kernel reads, once for each group."""

import torch

from fp4_backend.common.batch import PagedBatch, Span
from fp4_backend.common.cascade.groups import UNREAD, Cascade, Costs
from fp4_backend.common.cascade.planner import CascadePlan, CascadePlanner
from fp4_backend.common.device import DeviceInfo, device_for
from fp4_backend.common.scoring import allocate_lse
from fp4_backend.common.tuning import tuning_table
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.formats import LATENT_SIZE
from fp4_backend.mla.ops import decode_kernel, decode_shape, run_decode
from fp4_backend.mla.plan import LatentPlan, LatentShape, LatentShares, latent_settings
from fp4_backend.options import Kernels


class LatentCascadePlanner(CascadePlanner):
    def __init__(
        self, heads: int, latent_size: int, max_requests: int, ring_depth: int, device: torch.device, kernels: Kernels
    ) -> None:
        super().__init__(max_requests, ring_depth, device)
        self.gpu = device_for(device, kernels)
        self.choice = decode_kernel(self.gpu, latent_size, kernels)
        widest = latent_settings(self.gpu, tuning_table()["cascade"]["rows"], self.choice == "gluon")
        self.shape = LatentShape(heads, latent_size, widest)
        self.prefix_shares = LatentShares.allocate(self.max_requests, device=device)
        self.suffix_shares = LatentShares.allocate(self.max_requests, device=device)

    def decodes_of(self, batch: PagedBatch) -> Span:
        return Span(range(batch.num_requests), range(batch.num_tokens), max(batch.prefills.max_query_len, 1))

    def costs(self, requests: int, queries: int) -> Costs | None:
        if queries > self.ring_depth:
            return None
        heads, rows = self.shape.heads, self.shape.settings.rows
        own = latent_settings(self.gpu, queries * heads, self.choice == "gluon")
        return Costs.estimate("latent", self.shape.latent_size / LATENT_SIZE, heads, own.rows, rows)

    def plan_batches(self, cascade: Cascade) -> CascadePlan:
        from fp4_backend.mla.kernels.plan import plan_decode

        own = decode_shape(cascade.suffixes, self.shape.heads, self.shape.latent_size, self.gpu, self.choice)
        prefixes, suffixes = LatentPlan(self.shape, self.prefix_shares, UNREAD), LatentPlan(own, self.suffix_shares)
        plan_decode(prefixes, cascade.prefixes)
        plan_decode(suffixes, cascade.suffixes)
        return CascadePlan(cascade, prefixes, suffixes)


def decode_in_cascade(
    query: tuple[torch.Tensor, torch.Tensor],
    cache: LatentCache,
    plan: CascadePlan,
    scale: float,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    gpu: DeviceInfo,
) -> None:
    from fp4_backend.common.cascade.rows import gather_queries, merge_prefixes

    cascade = plan.cascade
    latents, rope = (gather_queries(cascade, half, gpu) for half in query)
    grouped_lse, lse = allocate_lse(latents), allocate_lse(out) if lse is None else lse
    run_decode((latents, rope), cache, cascade.prefixes, plan.prefixes, scale, latents, grouped_lse, gpu)
    run_decode(query, cache, cascade.suffixes, plan.suffixes, scale, out, lse, gpu)
    merge_prefixes(cascade, (latents, grouped_lse), (out, lse), gpu)
