"""One MLA layer. It knows no engine."""

from collections.abc import Mapping
from functools import partial
from itertools import product
from typing import Any

import torch

from fp4_backend.cache.formats import check_smoothing
from fp4_backend.cache.ops import plan_ring
from fp4_backend.cache.tensors import RingIndex
from fp4_backend.common.background import compile_kernels_of
from fp4_backend.common.batch import PagedBatch, PlannedBatch
from fp4_backend.common.checks import check_positive
from fp4_backend.common.replay import APPENDS
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.formats import LATENT_SIZE, PAGE_BYTES, ROW_SIZE, ring_bytes
from fp4_backend.mla.ops import append_latents_to_slots, gather_latents, latent_append, latent_decode
from fp4_backend.options import Options


class LatentAttentionLayer:
    """`AttentionLayer` for a latent cache. `smoothing` is FP32 [512]."""

    def __init__(
        self,
        heads: int,
        *,
        scale: float,
        max_requests: int,
        device: torch.device | str = "cpu",
        options: Options | Mapping[str, Any] | None = None,
        smoothing: torch.Tensor | None = None,
    ) -> None:
        self.options = options = options if isinstance(options, Options) else Options.parse(options or {})
        if options.goes_beyond_dense:
            raise ValueError("MLA has no sparse attention, repair or all-FP4 prefill; use the default preset")
        check_positive("scale", scale)
        if smoothing is not None:
            check_smoothing(smoothing)
        self.heads, self.scale, self.max_requests, self.smoothing = heads, scale, max_requests, smoothing
        self.residuals = torch.zeros(max_requests, ring_bytes(options.ring_tokens), dtype=torch.uint8, device=device)
        self.device, self.kind = self.residuals.device, ("latent", heads, options.kernels)

    def allocate_cache(self, num_pages: int, ring: RingIndex) -> LatentCache:
        return self.view_cache(self.residuals.new_zeros(num_pages, PAGE_BYTES), ring)

    def view_cache(self, memory: torch.Tensor, ring: RingIndex) -> LatentCache:
        """An engine's uint8 [page, bytes] as the layer's cache."""
        return LatentCache(memory, self.residuals, ring, self.smoothing)

    def __call__(
        self,
        query: tuple[torch.Tensor, torch.Tensor],
        latent: torch.Tensor | None,
        rope_key: torch.Tensor | None,
        cache: LatentCache,
        step: PlannedBatch,
        *,
        out: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Append this step's rows, if they are given, and decode. The query is `latent_decode`'s two parts."""
        if cache.residuals is not self.residuals:
            raise ValueError("this cache is another layer's; make one with this layer's allocate_cache or view_cache")
        if (latent is None) != (rope_key is None):
            raise ValueError("give both latent and rope_key, or neither")
        out = torch.empty_like(query[0], memory_format=torch.contiguous_format) if out is None else out

        def call() -> None:
            kernels, plan = self.options.kernels, step.plans_for(self.kind)
            if latent is not None and rope_key is not None:
                latent_append(latent, rope_key, cache, step, quarantine=True, kernels=kernels)
            latent_decode(*query, cache, step, scale=self.scale, out=out, plan=plan, kernels=kernels)

        step.replays.run(call, (cache.operands,), (*query, latent, rope_key, out), self.kind, self.scale)
        return out

    def append(self, latent: torch.Tensor, rope_key: torch.Tensor, cache: LatentCache, slots: torch.Tensor) -> None:
        """For a prefill, or an engine that writes its cache in a call of its own. A negative slot is skipped."""
        call = partial(
            append_latents_to_slots, latent, rope_key, cache, slots, quarantine=True, kernels=self.options.kernels
        )
        APPENDS.run(call, (cache.operands,), (latent, rope_key, slots))

    def warm_up(self, dtype: torch.dtype) -> None:
        """Start compiling every kernel that the layer can launch. `await_kernels` waits for the end."""
        compile_kernels_of(partial(self._run_tiny_steps, dtype))

    def _run_tiny_steps(self, dtype: torch.dtype) -> None:
        ring = RingIndex.allocate(self.max_requests, ring_tokens=self.options.ring_tokens, device=self.device)
        cache, kernels = LatentCache.allocate(2, ring, smoothing=self.smoothing), self.options.kernels
        table = torch.arange(ring.rows, dtype=torch.int32, device=self.device)[:, None] % 2  # two requests have tokens
        # Query lengths reach each width of the kernel, and numbers of requests each combine.
        for queries, requests in product([1 << power for power in range(ring.depth.bit_length())], (1, ring.rows)):
            lengths = [queries] * min(requests, 2) + [0] * (requests - 2)
            batch = PagedBatch.from_lengths(lengths, lengths, table[:requests])
            rows = torch.zeros(batch.num_tokens, self.heads, ROW_SIZE, dtype=dtype, device=self.device)
            latent, rope = rows[..., :LATENT_SIZE], rows[..., LATENT_SIZE:]
            plan_ring(ring, batch, kernels=kernels)
            latent_append(latent[:, 0], rope[:, 0], cache, batch, kernels=kernels)
            latent_decode(latent, rope, cache, batch, scale=1, kernels=kernels)
        gather_latents(cache, table, table[0], batch.query_offsets, rows[:, 0], kernels=kernels)
