"""Which old tiles a decode repairs."""

import torch

from fp4_backend.cache.formats import TILE_TOKENS
from fp4_backend.common.selection import best_ranked, rank_of
from fp4_backend.dense.decode.repair import plan


def repaired_tokens(scores: torch.Tensor, position: torch.Tensor, old_stop: int, share: float) -> torch.Tensor:
    """[token, KV head], from a decode's [query, KV head, member, token] scores of the cached tokens that it sees.

    Positions from `old_stop` on are the ring's. Tiles rank by their mean attention weight over the rows.
    """
    tile = position // TILE_TOKENS - position[0] // TILE_TOKENS
    weights = scores.softmax(-1).mean((0, 2))
    tile_weights = weights.new_zeros(len(weights), int(tile[-1]) + 1).index_add(1, tile, weights)
    old = max(-(-old_stop // TILE_TOKENS) - int(position[0]) // TILE_TOKENS, 0)
    selected = torch.zeros_like(tile_weights, dtype=torch.bool)
    selected[:, :old] = best_ranked(rank_of(tile_weights[:, :old]), plan.budget(old, share))
    return (selected[:, tile] & (position < old_stop)).T
