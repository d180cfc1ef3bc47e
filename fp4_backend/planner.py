"""Planning a step once, for all layers that share a page table."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from fp4_backend.cache.ops import plan_ring
from fp4_backend.cache.tensors import RingIndex
from fp4_backend.common.batch import HostLengths, PagedBatch, PlannedBatch, Span
from fp4_backend.common.cascade.planner import CascadePlan, CascadePlanner
from fp4_backend.common.device import is_capturing
from fp4_backend.dense.decode.plan import DecodePlan, TaskList
from fp4_backend.dense.lookahead.ops import LookaheadPlan, Ranges, plan_lookahead
from fp4_backend.dense.mixed import MixedBuffers, fits_graph, whole_graph
from fp4_backend.dense.prefill.plan import PrefillShape, prefill_settings
from fp4_backend.dense.routing import ChunkPlans, plan_decode, plan_prefill
from fp4_backend.layer import AttentionLayer, DensePlans
from fp4_backend.mla.layer import LatentAttentionLayer, LatentPlans
from fp4_backend.mla.plan import LatentShares
from fp4_backend.native.ops import plan_native
from fp4_backend.native.plan import NativePlan
from fp4_backend.sparse.ops import plan_sparse
from fp4_backend.sparse.plan import SparseBuffers, SparsePlan


class StepPlanner:
    """Its decode plans lie in buffers that outlast a step, so a captured graph replays with the latest.

    The layers' caches use `ring`. An engine whose layers use several indexes gives them all as `rings`.
    """

    def __init__(
        self, layers: Sequence[AttentionLayer | LatentAttentionLayer], rings: Sequence[RingIndex] | None = None
    ) -> None:
        if len({(layer.max_requests, layer.options.ring_tokens, layer.device) for layer in layers}) != 1:
            raise ValueError("a planner needs layers, all with the same max_requests, ring_tokens and device")
        first = layers[0]
        if rings is None:
            rings = [RingIndex.allocate(first.max_requests, ring_tokens=first.options.ring_tokens, device=first.device)]
        self.rings, self.kernels = rings, first.options.kernels
        self._dense: dict[Hashable, tuple[AttentionLayer, TaskList]] = {}
        self._sparse: dict[Hashable, tuple[AttentionLayer, SparseBuffers]] = {}
        self._latent: dict[Hashable, tuple[LatentAttentionLayer, LatentShares]] = {}
        self._cascades: dict[Hashable, CascadePlanner] = {}
        for kind, layer in {layer.kind: layer for layer in layers}.items():
            if cascades := layer.make_cascade_planner():
                self._cascades[kind] = cascades
            if isinstance(layer, LatentAttentionLayer):
                self._latent[kind] = layer, LatentShares.allocate(layer.max_requests, device=layer.device)
            elif layer.kind.sparsity is not None:
                self._sparse[kind] = layer, SparseBuffers.allocate(layer.max_requests, device=layer.device)
            else:
                self._dense[kind] = layer, TaskList.allocate(layer.max_requests, device=layer.device)
        # Other prefills are only slower without them.
        self.needs_host_lengths = bool(self._sparse) or any(layer.kind.native for layer, _ in self._dense.values())
        self.can_replan = not (self._sparse or self._latent)
        self.mixes_in_graphs = self.can_replan and not any(
            layer.kind.native or layer.kernels.general == "reference" for layer, _ in self._dense.values()
        )
        self._mixed: dict[Hashable, MixedBuffers] = {}

    @property
    def ring(self) -> RingIndex:
        return self.rings[0]

    @property
    def sharing_pays(self) -> bool:
        """Whether the steps that were last watched had enough in common for `share_prefixes`."""
        return any(cascades.pays for cascades in self._cascades.values())

    def can_share(self, requests: int, queries: int) -> bool:
        """Whether `share_prefixes` changes the launches of so many decodes, with so many queries each."""
        return any(cascades.serves(requests, queries) for cascades in self._cascades.values())

    def watch_prefixes(self, batch: PagedBatch) -> None:
        """Call it before each `plan`, outside any graph. It waits only for what the GPU was given 8 calls earlier."""
        for cascades in self._cascades.values():
            cascades.watch(batch)

    def plan(self, batch: PagedBatch, both_ways: Ranges | None = None, *, share_prefixes: bool = False) -> PlannedBatch:
        """Call it when the batch's tensors are final, before any layer runs. It never waits for the GPU.

        `both_ways` gives, by request, the first and last position of each range whose tokens all see each other.
        A graph that was captured with `share_prefixes` needs it in every plan. Other graphs replay with either.
        """
        self.plan_rings(batch)
        return self.plan_attention(batch, both_ways, share_prefixes=share_prefixes)

    def replan(self, step: PlannedBatch) -> None:
        """After the tensors of a step of decodes have changed in place. A CUDA graph can capture it."""
        if not self.can_replan:
            raise ValueError("sparse and latent steps cannot be replanned in place; call plan")
        self.plan_rings(step)
        for kind, (layer, tasks) in self._dense.items():
            _plan_decode(step, layer, tasks)
            self._plan_cascade(kind, step, step.plans_for(kind).cascade is not None)

    def plan_rings(self, batch: PagedBatch) -> None:
        for ring in self.rings:
            plan_ring(ring, batch, kernels=self.kernels)

    def plan_attention(
        self, batch: PagedBatch, both_ways: Ranges | None = None, *, share_prefixes: bool = False
    ) -> PlannedBatch:
        """After `plan_rings`, for an engine that gives the layers only the leading requests of a step."""
        self._count_repairs(batch)
        plans: dict[Hashable, Any] = {kind: _plan_sparse(batch, *owners) for kind, owners in self._sparse.items()}
        for kind, (layer, tasks) in self._dense.items():
            cascade = self._plan_cascade(kind, batch, share_prefixes)
            plans[kind] = DensePlans(_plan_decode(batch, layer, tasks), _plan_prefill(batch, layer), cascade)
        for kind, (latent_layer, shares) in self._latent.items():
            cascade = self._plan_cascade(kind, batch, share_prefixes)
            plans[kind] = LatentPlans(latent_layer.plan(batch, self.ring, shares), cascade)
        if both_ways:
            plans[LookaheadPlan] = plan_lookahead(batch, both_ways)
        return _with_plans(batch, plans)

    def fits_graph(self, query_lens: Sequence[int] | np.ndarray, kv_lens: Sequence[int] | np.ndarray) -> bool:
        """Whether `plan_for_graph` takes a step of these lengths, which is so unless long chunks have long prefixes."""
        lengths = HostLengths(np.asarray(query_lens, np.int64), np.asarray(kv_lens, np.int64))
        span = whole_graph(len(query_lens), int(lengths.query_lens.sum()))
        return self.mixes_in_graphs and all(
            fits_graph(_prefill_shape(layer, span), lengths, layer.gpu, layer.kernels, layer.kind.prefill_bits)
            for layer, _ in self._dense.values()
        )

    def plan_for_graph(self, batch: PagedBatch, tokens: int, *, share_prefixes: bool = False) -> PlannedBatch:
        """`plan`, such that one captured step serves every batch that is padded to as many requests and `tokens`."""
        if not self.mixes_in_graphs:
            raise ValueError("only the default and accurate presets' kernels can share a graph among mixed steps")
        if batch.host_lengths is None:
            raise ValueError("plan_for_graph needs the lengths on the host; pass host_kv_lens to from_offsets")
        if not batch.num_requests or not batch.num_tokens <= tokens <= len(batch.slots):
            raise ValueError(f"a graph of {tokens} tokens needs a request, no more queries, and as many slots")
        self.plan_rings(batch)
        self._count_repairs(batch)
        plans: dict[Hashable, Any] = {}
        for kind, (layer, tasks) in self._dense.items():
            if (graph := (kind, batch.num_requests, tokens)) not in self._mixed:
                shape = _prefill_shape(layer, whole_graph(batch.num_requests, tokens))
                self._mixed[graph] = MixedBuffers(
                    shape, layer.device, layer.gpu, layer.kernels, layer.kind.prefill_bits
                )
            mixed = self._mixed[graph].plan(batch, tasks, layer.options.stored_planes is not None)
            plans[kind] = mixed._replace(cascade=self._plan_cascade(kind, mixed.decodes, share_prefixes))
        return _with_plans(batch, plans)

    def _plan_cascade(self, kind: Hashable, batch: PagedBatch, wanted: bool) -> CascadePlan | None:
        return self._cascades[kind].plan(batch) if wanted and kind in self._cascades else None

    def _count_repairs(self, batch: PagedBatch) -> None:
        for layer, _ in self._dense.values():
            if layer.repair_counters is not None:
                layer.repair_counters.add(batch, layer.repair, layer.options.ring_tokens, layer.scoring.window)


def _with_plans(batch: PagedBatch, plans: dict[Hashable, Any]) -> PlannedBatch:
    return PlannedBatch(**{name: getattr(batch, name) for name in PagedBatch.__dataclass_fields__}, plans=plans)


def _prefill_shape(layer: AttentionLayer, span: Span) -> PrefillShape:
    heads, kv_heads, head_size, _, exact_chunks, *_ = layer.kind
    settings = prefill_settings(layer.gpu, head_size, layer.kernels.tuned_prefill, layer.scoring.window)
    return PrefillShape(span, kv_heads, heads // kv_heads, head_size, layer.scoring.window, exact_chunks, settings)


def _plan_decode(batch: PagedBatch, layer: AttentionLayer, tasks: TaskList) -> DecodePlan | None:
    kind, repairs = layer.kind, layer.options.stored_planes is not None
    return plan_decode(batch, *kind[:3], window=kind.window, tasks=tasks, repairs=repairs, kernels=kind.kernels)


def _plan_prefill(batch: PagedBatch, layer: AttentionLayer) -> ChunkPlans | NativePlan | None:
    if batch.host_lengths is None or not batch.prefills.tokens or is_capturing(layer.device):
        return None
    kind = layer.kind
    settings: dict[str, Any] = {"window": kind.window, "exact_chunks": kind.exact_chunks, "kernels": kind.kernels}
    if kind.native is not None:
        return plan_native(batch, *kind[:3], kind.native, **settings)
    return plan_prefill(batch, *kind[:3], bits=kind.prefill_bits, **settings)


def _plan_sparse(batch: PagedBatch, layer: AttentionLayer, buffers: SparseBuffers) -> SparsePlan:
    kind, sparsity = layer.kind, layer.kind.sparsity
    assert sparsity is not None
    if layer.counters is not None:
        layer.counters.add(batch, sparsity)
    return plan_sparse(
        batch, *kind[:3], sparsity, exact_chunks=kind.exact_chunks, buffers=buffers, kernels=kind.kernels
    )
