"""One MLA layer. It knows no engine."""

from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from fp4_backend.cache.ops import plan_ring
from fp4_backend.cache.tensors import RingIndex
from fp4_backend.common.background import compile_kernels_of
from fp4_backend.common.batch import PagedBatch, PlannedBatch
from fp4_backend.common.cascade.planner import CascadePlan
from fp4_backend.common.checks import check_positive
from fp4_backend.common.device import choose_general, device_for
from fp4_backend.common.replay import APPENDS
from fp4_backend.common.scoring import allocate_lse
from fp4_backend.mla.cache import LatentCache, check_statistics
from fp4_backend.mla.cascade import LatentCascadePlanner, decode_in_cascade
from fp4_backend.mla.formats import LATENT_SIZE, ROPE_SIZE, LatentFormat
from fp4_backend.mla.ops import (
    append_latents_to_slots,
    check_queries,
    gather_latents,
    latent_append,
    latent_decode,
    plan_latent_decode,
)
from fp4_backend.mla.plan import LatentPlan, LatentShares
from fp4_backend.mla.shards import WHOLE, Shard
from fp4_backend.options import Options


class LatentPlans(NamedTuple):
    decode: LatentPlan | None
    cascade: CascadePlan | None = None


class LatentAttentionLayer:
    """`AttentionLayer` for a latent cache. `smoothing` and `mean` are FP32 [latent_size]."""

    token_major = False

    def __init__(
        self,
        heads: int,
        *,
        scale: float,
        max_requests: int,
        device: torch.device | str = "cpu",
        options: Options | Mapping[str, Any] | None = None,
        latent_size: int = LATENT_SIZE,
        smoothing: torch.Tensor | None = None,
        mean: torch.Tensor | None = None,
        shard: Shard = WHOLE,
    ) -> None:
        self.options = options = options if isinstance(options, Options) else Options.parse(options or {})
        if options.goes_beyond_dense:
            raise ValueError("MLA has no sparse attention, repair or all-FP4 prefill; use the default preset")
        check_positive("scale", scale)
        check_statistics(smoothing, mean)
        self.heads, self.scale, self.max_requests, self.shard = heads, scale, max_requests, shard
        self.format, self.smoothing, self.mean = LatentFormat(latent_size, self.token_major), smoothing, mean
        ring_bytes = self.format.ring_bytes(options.ring_tokens)
        self.residuals = torch.zeros(max_requests, ring_bytes, dtype=torch.uint8, device=device)
        self.device = self.residuals.device
        self.kind = type(self).__name__, heads, latent_size, shard, options.kernels, options.share_prefixes

    def allocate_cache(self, num_pages: int, ring: RingIndex) -> LatentCache:
        return self.view_cache(self.residuals.new_zeros(num_pages, self.format.page_bytes), ring)

    def view_cache(self, memory: torch.Tensor, ring: RingIndex) -> LatentCache:
        """An engine's uint8 [page, bytes] as the layer's cache."""
        return LatentCache(memory, self.residuals, ring, self.smoothing, self.mean)

    def plan(self, batch: PagedBatch, ring: RingIndex, shares: LatentShares) -> LatentPlan | None:
        if batch.prefills.max_query_len > ring.depth:  # the caller prefills, and only appends
            return None
        size, kernels = self.format.size, self.options.kernels
        return plan_latent_decode(batch, self.heads, ring, latent_size=size, shares=shares, kernels=kernels)

    def make_cascade_planner(self) -> LatentCascadePlanner | None:
        options, gpu = self.options, device_for(self.device, self.options.kernels)
        if not options.share_prefixes or self.shard != WHOLE or choose_general(gpu, options.kernels) == "reference":
            return None
        sizes = self.heads, self.format.size, self.max_requests, options.ring_tokens
        return LatentCascadePlanner(*sizes, self.device, options.kernels)

    def __call__(
        self,
        query: tuple[torch.Tensor, torch.Tensor],
        latent: torch.Tensor | None,
        rope_key: torch.Tensor | None,
        cache: LatentCache,
        step: PlannedBatch,
        *,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Append this step's rows, if they are given, and decode. The query is `latent_decode`'s two parts."""
        if cache.residuals is not self.residuals:
            raise ValueError("this cache is another layer's; make one with this layer's allocate_cache or view_cache")
        if (latent is None) != (rope_key is None):
            raise ValueError("give both latent and rope_key, or neither")
        if latent is not None and self.shard.ranks > 1:
            raise ValueError("a shard's rows are not its queries'; give them to append")
        out = torch.empty_like(query[0], memory_format=torch.contiguous_format) if out is None else out

        def call() -> None:
            kernels, (plan, cascade) = self.options.kernels, step.plans_for(self.kind)
            if latent is not None and rope_key is not None:
                latent_append(latent, rope_key, cache, step, quarantine=True, kernels=kernels)
            if cascade is None:
                latent_decode(*query, cache, step, scale=self.scale, out=out, lse=lse, plan=plan, kernels=kernels)
                return
            check_queries(*query, cache, step, out, lse)
            if out.shape[1] != self.heads:
                raise ValueError(f"the queries must have this layer's {self.heads} heads, not {out.shape[1]}")
            decode_in_cascade(query, cache, cascade, self.scale, out, lse, device_for(self.device, kernels))

        step.replays.run(call, (cache.operands,), (*query, latent, rope_key, out, lse), self.kind, self.scale)
        return out

    def append(self, latent: torch.Tensor, rope_key: torch.Tensor, cache: LatentCache, slots: torch.Tensor) -> None:
        """For a prefill, or an engine that writes its cache in a call of its own. A negative slot is skipped."""
        call = partial(self._append, latent, rope_key, cache, slots)
        APPENDS.run(call, (cache.operands,), (latent, rope_key, slots), self.shard)

    def warm_up(self, dtype: torch.dtype) -> None:
        """Start compiling every kernel that the layer can launch. `await_kernels` waits for the end."""
        compile_kernels_of(partial(self._run_tiny_steps, dtype))

    def _append(self, latent: torch.Tensor, rope_key: torch.Tensor, cache: LatentCache, slots: torch.Tensor) -> None:
        kernels = self.options.kernels
        append_latents_to_slots(latent, rope_key, cache, slots, quarantine=True, shard=self.shard, kernels=kernels)

    def _tiny_cache(self) -> LatentCache:
        ring = RingIndex.allocate(self.max_requests, ring_tokens=self.options.ring_tokens, device=self.device)
        statistics = {"smoothing": self.smoothing, "mean": self.mean}
        return LatentCache.allocate(2, ring, latent_size=self.format.size, token_major=self.token_major, **statistics)

    def _run_tiny_steps(self, dtype: torch.dtype) -> None:
        cache, kernels, is_shard = self._tiny_cache(), self.options.kernels, self.shard.ranks > 1
        ring, size = cache.ring, self.format.size
        most = ring.rows * ring.depth if is_shard else ring.rows  # to a shard, each query is a request
        cascades = self.make_cascade_planner()
        table = torch.arange(most, dtype=torch.int32, device=self.device)[:, None] % 2  # two requests have tokens
        # Query lengths reach each width of the kernel, and numbers of requests each combine.
        query_lens = [1] if is_shard else [1 << power for power in range(ring.depth.bit_length())]
        for queries, requests in product(query_lens, (1, most)):
            lengths = [queries] * min(requests, 2) + [0] * (requests - 2)
            batch = PagedBatch.from_lengths(lengths, lengths, table[:requests])
            rows = torch.zeros(batch.num_tokens, self.heads, size + ROPE_SIZE, dtype=dtype, device=self.device)
            latent, rope = rows[..., :size], rows[..., size:]
            if requests <= ring.rows:
                plan_ring(ring, batch, kernels=kernels)
            self._append(latent[:, 0], rope[:, 0], cache, batch.slots)
            lse = allocate_lse(rows) if is_shard else None
            latent_decode(latent, rope, cache, batch, scale=1, lse=lse, kernels=kernels)
            if cascades and (plan := cascades.plan(batch)):
                decode_in_cascade((latent, rope), cache, plan, 1, latent.clone(), None, cascades.gpu)
        gather_latents(cache, table, table[0], batch.query_offsets, rows[:, 0], kernels=kernels)
