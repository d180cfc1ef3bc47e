"""Which old pages a tile of queries reads, and which old tiles a decode repairs."""

import math

import torch

from fp4_backend.formats import TILE_TOKENS
from fp4_backend.metadata import repair
from fp4_backend.metadata.sparsity import MAX_SCORE, RANKS, RANKS_PER_DOUBLING, RECENT_PAGES, voting_stride


def page_ranks(queries: torch.Tensor, summarized: torch.Tensor, scale: float) -> torch.Tensor:
    """[KV head, page], from a tile's [token, KV head, member, channel] and [page, KV head, token, channel].

    A page scores as its best key. Each voting row shares one vote among the pages by a softmax, so
    a head that looks at one distant page outweighs those that look everywhere, or at the first page.
    """
    voters = queries.flip(0)[:: voting_stride(len(queries), queries.shape[2])].float()
    scores = torch.einsum("qhgc,phkc->hqgpk", voters * scale, summarized).amax(-1).flatten(1, 2)
    return rank_of(scores.nan_to_num(-math.inf).clamp(-MAX_SCORE, MAX_SCORE).softmax(-1).mean(1))


def rank_of(shares: torch.Tensor) -> torch.Tensor:
    return (shares.log2() * RANKS_PER_DOUBLING + RANKS).nan_to_num(0).clamp(0, RANKS - 1).int()


def best_ranked(ranks: torch.Tensor, picks: torch.Tensor | int) -> torch.Tensor:
    """Marks that many along the last axis. Of equal ranks, the later wins."""
    return ranks.argsort(stable=True).argsort() >= ranks.shape[-1] - picks


def pick_pages(ranks: torch.Tensor, picks: int) -> torch.Tensor:
    """[KV head, pick], in order. Of equal ranks, the later page wins."""
    return ranks[:, 1:-RECENT_PAGES].argsort(stable=True)[:, -picks:].sort().values + 1


def repaired_tokens(scores: torch.Tensor, position: torch.Tensor, old_stop: int, share: float) -> torch.Tensor:
    """[token, KV head], from a decode's [query, KV head, member, token] scores of the cached tokens that it sees.

    Positions from `old_stop` on are the ring's. Each row shares one vote among the tiles by their weight.
    """
    tile = position // TILE_TOKENS - position[0] // TILE_TOKENS
    weights = scores.softmax(-1).mean((0, 2))
    votes = weights.new_zeros(len(weights), int(tile[-1]) + 1).index_add(1, tile, weights)
    old = max(-(-old_stop // TILE_TOKENS) - int(position[0]) // TILE_TOKENS, 0)
    picked = torch.zeros_like(votes, dtype=torch.bool)
    picked[:, :old] = best_ranked(rank_of(votes[:, :old]), repair.budget(old, share))
    return (picked[:, tile] & (position < old_stop)).T
