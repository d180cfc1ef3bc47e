"""Which layers share a ring index."""

from typing import Any

import torch

from fp4_backend.cache.tensors import RingIndex
from fp4_backend.integrations.vllm import support
from fp4_backend.integrations.vllm.names import VllmConfig


def share_rings(layer_names: list[str], config: VllmConfig, device: torch.device) -> list[RingIndex]:
    """The indexes that a builder for these layers must plan.

    vLLM makes several builders for the same layers. A draft model's layers have builders of their own, and are in the
    target's too, whose metadata EAGLE's first pass reuses. They keep an index apart, which all of those plan.
    """
    layers = config.compilation_config.static_forward_context
    # A layer that only reads another's cache uses that layer's ring.
    writers = [name for name in layer_names if not layers[name].kv_sharing_target_layer_name]
    groups = [[name for name in writers if layers[name].is_draft_layer == drafts] for drafts in (False, True)]
    return [_ring_of({name: layers[name].impl for name in group}, config, device) for group in groups if group]


def _ring_of(impls: dict[str, Any], config: VllmConfig, device: torch.device) -> RingIndex:
    group, first = frozenset(impls), next(iter(impls.values()))
    if first.ring_group != group:
        rows, depth = config.scheduler_config.max_num_seqs, support.engine_options(config).ring_tokens
        ring = RingIndex.allocate(rows, ring_tokens=depth, device=device)
        for impl in impls.values():
            impl.ring, impl.ring_group = ring, group
    return first.ring
