"""What the dense and the MLA implementation share: a layer of ours, its ring index, and vLLM's memory as its cache."""

from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from fp4_backend.cache.tensors import RingIndex
from fp4_backend.common.background import await_kernels
from fp4_backend.integrations.vllm.names import VllmConfig
from fp4_backend.options import BACKEND_NAME
from fp4_backend.planner import StepPlanner


class LayerHolder:
    layer: Any = None  # made once the weights have loaded
    # Both are set with the planner, which knows the layers that share a page table.
    ring: RingIndex | None = None
    ring_group: frozenset[str] = frozenset()
    shares_with: "LayerHolder | None" = None
    _caches: WeakIdKeyDictionary | None = None

    def cache_in(self, kv_cache: torch.Tensor) -> Any:
        """Made once for each of vLLM's tensors, and freed with it: the first is only for profiling."""
        ring = (self.shares_with or self).ring
        if self._caches is None:
            self._caches = WeakIdKeyDictionary()
        cache = self._caches.get(kv_cache)
        if cache is None or cache.ring is not ring:
            if self.layer is None or ring is None:
                raise RuntimeError(f"{BACKEND_NAME} was handed a cache before vLLM had set the layer up")
            cache = self._caches[kv_cache] = self.layer.view_cache(self.as_pages(kv_cache.detach()), ring)
        return cache

    def as_pages(self, kv_cache: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError


def make_planner(layer_names: list[str], config: VllmConfig) -> StepPlanner:
    """vLLM makes several builders for the same layers, which must then plan the same ring index.

    A draft model's layers have builders of their own, and are in the target's too, whose metadata EAGLE's first pass
    reuses. They keep an index apart, which all of those plan.
    """
    await_kernels()  # they have been compiling beside vLLM's own compilation
    modules = config.compilation_config.static_forward_context
    # A layer that only reads another's cache uses that layer's ring.
    writers = [name for name in layer_names if not modules[name].kv_sharing_target_layer_name]
    groups = [[name for name in writers if modules[name].is_draft_layer == drafts] for drafts in (False, True)]
    rings = [_ring_of({name: modules[name].impl for name in group}) for group in groups if group]
    return StepPlanner([modules[name].impl.layer for name in layer_names], rings)


def _ring_of(impls: dict[str, Any]) -> RingIndex:
    group, first = frozenset(impls), next(iter(impls.values()))
    if first.ring_group != group:
        layer = first.layer
        ring = RingIndex.allocate(layer.max_requests, ring_tokens=layer.options.ring_tokens, device=layer.device)
        for impl in impls.values():
            impl.ring, impl.ring_group = ring, group
    return first.ring
