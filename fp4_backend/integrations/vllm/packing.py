"""Sharing vLLM's blocks among pages of unlike sizes, such as ours and a stock backend's.

Where layers have several page tables, vLLM pads every page to the largest, which would undo our saving. Its
block-outermost layout puts a group's pages side by side instead, so that only the groups need to be of a size.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.vllm import names

PACKED = "BLHNC"
_MOST_GROUPS = 12  # the host builds each one's metadata in every step
_GROUP_COST = 0.02  # a further group must save this share of the memory

Layers = Mapping[str, Any]  # vLLM's `KVCacheLayerConfig`, by the layer's name


def choose_layout(config: Any, supported: Sequence[Sequence[str]], every_layer: Sequence[Any]) -> None:
    """Before vLLM resolves the layout, from the same arguments. `supported` has each worker's layouts."""
    layers = {str(number): layer for number, layer in enumerate(every_layer)}
    if not _are_dense(layers) or names.can_share_block_table(layers):
        return
    if config.scheduler_config.disable_hybrid_kv_cache_manager or names.envs.VLLM_KV_CACHE_LAYOUT:
        return
    # vLLM makes up for a page that divides the largest with a longer block. A draft of ours is left to it too.
    sizes = {layer.spec.page_size_bytes for layer in every_layer if not (layer.is_draft and _is_fp4(layer.spec))}
    would_pad = any(max(sizes) % size for size in sizes)
    has_single_pages = all(layer.spec.block_size == PAGE_TOKENS for layer in every_layer if _is_fp4(layer.spec))
    if would_pad and has_single_pages and all(PACKED in layouts for layouts in supported):
        config.cache_config.kv_cache_layout = PACKED


def packed_groups(config: Any, layers: Layers) -> list[Any] | None:
    """vLLM's own packing loses layers where one kind has pages of two sizes. None leaves the grouping to it.

    It reads no limit of the engine, so engines that exchange pages group alike.
    """
    if config.cache_config.kv_cache_layout != PACKED or not _are_dense(layers):
        return None
    kinds = [_splits(kind) for kind in names._bucket_layers(layers)]
    sizes = sorted({_block_bytes(split) for splits in kinds for split in splits})
    fitting = [[next((s for s in splits if _block_bytes(s) <= size), None) for splits in kinds] for size in sizes]
    options = [[group for split in splits for group in split or ()] for splits in fitting if all(splits)]
    return min((groups for groups in options if len(groups) <= max(_MOST_GROUPS, len(kinds))), key=_cost)


def used_share(config: Any, groups: Sequence[Any]) -> float:
    """Of the blocks that the longest request takes: what is not padding."""
    blocks = [group.max_allocated_blocks_per_request(config) for group in groups]
    used = [sum(spec.unpadded_page_size_bytes for spec in group.kv_cache_specs.values()) for group in groups]
    return sum(count * size for count, size in zip(blocks, used, strict=True)) / (sum(blocks) * _block_bytes(groups))


def _are_dense(layers: Layers) -> bool:
    """A hybrid's block is longer than a page, which this layout cannot split."""
    return bool(layers) and all(type(layer.spec) is names.AttentionSpec for layer in layers.values())


def _is_fp4(spec: Any) -> bool:
    """vLLM's own caches of bytes have a mode."""
    return spec.dtype == torch.uint8 and spec.kv_quant_mode == names.KVQuantMode.NONE


def _splits(kind: Layers) -> list[list[Any]]:
    """Into one group, two, and so on. Layers are dealt in turn, so that each pipeline stage has some of each."""
    entries = list(kind.items())
    counts = range(1, min(len(entries), _MOST_GROUPS) + 1)
    return [[names.KVCacheGroup.from_layers(dict(entries[first::n])) for first in range(n)] for n in counts]


def _block_bytes(groups: Sequence[Any]) -> int:
    return max(group.page_size_bytes for group in groups)


def _cost(groups: list[Any]) -> float:
    """Memory taken over memory used. A short request has blocks in all groups, and a long one mostly in full ones."""
    full = [group for group in groups if issubclass(group.manager_cls, names.FullAttentionManager)] or groups
    taken = [len(part) * _block_bytes(groups) / sum(group.page_size_bytes for group in part) for part in (groups, full)]
    return sum(taken) / 2 + _GROUP_COST * len(groups)
