"""Which old pages a tile of queries reads."""

import math

import torch

from fp4_backend.metadata.sparsity import MAX_SCORE, RANKS, RANKS_PER_DOUBLING, RECENT_PAGES, voting_stride


def page_ranks(queries: torch.Tensor, summarized: torch.Tensor, scale: float) -> torch.Tensor:
    """[KV head, page], from a tile's [token, KV head, member, channel] and [page, KV head, token, channel].

    A page scores as its best key. Each voting row shares one vote among the pages by a softmax, so
    a head that looks at one distant page outweighs those that look everywhere, or at the first page.
    """
    voters = queries.flip(0)[:: voting_stride(len(queries), queries.shape[2])].float()
    scores = torch.einsum("qhgc,phkc->hqgpk", voters * scale, summarized).amax(-1).flatten(1, 2)
    votes = scores.nan_to_num(-math.inf).clamp(-MAX_SCORE, MAX_SCORE).softmax(-1).mean(1)
    return (votes.log2() * RANKS_PER_DOUBLING + RANKS).clamp(0, RANKS - 1).int()


def pick_pages(ranks: torch.Tensor, picks: int) -> torch.Tensor:
    """[KV head, pick], in order. Of equal ranks, the later page wins."""
    return ranks[:, 1:-RECENT_PAGES].argsort(stable=True)[:, -picks:].sort().values + 1
