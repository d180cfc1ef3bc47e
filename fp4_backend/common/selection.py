"""Selecting the best of many pages or tiles: shares as whole numbers, and the reference for ranking."""

import torch

SHARE_UNIT = 1 << 16  # shares are fixed-point numbers, so that the host and the GPU round alike
RANKS, RANKS_PER_DOUBLING = 256, 8  # shares are ranked on a logarithmic scale, so that a histogram finds the best


def fixed_share(share: float) -> int:
    return round(share * SHARE_UNIT)


def rank_of(shares: torch.Tensor) -> torch.Tensor:
    return (shares.log2() * RANKS_PER_DOUBLING + RANKS).nan_to_num(0).clamp(0, RANKS - 1).int()


def best_ranked(ranks: torch.Tensor, num_selected: torch.Tensor | int) -> torch.Tensor:
    """Marks that many along the last axis. Of equal ranks, the later wins."""
    return ranks.argsort(stable=True).argsort() >= ranks.shape[-1] - num_selected
