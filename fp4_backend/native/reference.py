"""All-FP4 attention, quantised as its kernels quantise. Queries run over tokens and then the heads of a group."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from fp4_backend.cache import formats
from fp4_backend.cache.reference.quantize import (
    pairwise_sum,
    quantize_plane,
    quantize_rows,
    rotate,
    row_factors,
    two_planes,
)
from fp4_backend.common.scoring import Scoring
from fp4_backend.common.selection import best_ranked, rank_of
from fp4_backend.native import plan
from fp4_backend.native.plan import TILE_ROWS, TILE_TOKENS, Recipe

Ranking = Callable[[torch.Tensor], torch.Tensor]  # from the tiles' estimated shares to their ranks


class Operand(NamedTuple):
    """What its two planes stand for, before the factors."""

    base: torch.Tensor
    residual: torch.Tensor

    def rows(self, which: slice) -> "Operand":
        return Operand(self.base[which], self.residual[which])


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scoring: Scoring,
    causal: bool,
    recipe: Recipe,
    ranking: Ranking = rank_of,
) -> tuple[torch.Tensor, torch.Tensor]:
    """FP32 output and natural log-sum-exp of one sequence, as [token, head, dim]. Queries align with the last keys."""
    kv_heads = keys.shape[1]
    query = query.float().unflatten(1, (kv_heads, -1))
    out, lse = torch.zeros_like(query), query.new_full(query.shape[:3], -torch.inf)
    shares = zip(recipe.scores.fixed_shares(kv_heads), recipe.values.fixed_shares(kv_heads), strict=True)
    for head, fixed_shares in enumerate(shares if len(query) and len(keys) else ()):
        unit = _Unit(query[:, head], keys[:, head].float(), values[:, head].float(), scoring, causal, recipe)
        tasks = [unit.attend(first, fixed_shares, ranking) for first in range(0, len(unit.query), TILE_ROWS)]
        for whole, found in zip((out, lse), zip(*tasks, strict=True), strict=True):
            whole[:, head] = torch.cat(found).unflatten(0, (len(query), -1))
    out, lse = out.flatten(1, 2), lse.flatten(1)
    if scoring.sinks is None:
        return out, lse
    with_sinks = lse.logaddexp(scoring.sinks.float())
    return out * (lse - with_sinks).exp()[..., None], with_sinks


def smoothing(query: torch.Tensor, keys: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """From samples of [token, member, dim] and [token, dim]: the keys' centre, and a power of two for each channel.

    Keys less the centre are divided by it, and queries multiplied, which shifts each row's scores alike.
    """
    samples, size = plan.SMOOTHING_SAMPLES, keys.shape[1]
    sample = torch.arange(samples, device=keys.device)
    keys = keys[(2 * sample + 1) * len(keys) // (2 * samples)].T.nan_to_num(0, 0, 0)
    query = query[sample * len(query) // samples, sample % query.shape[1]].T.nan_to_num(0, 0, 0)
    centre = pairwise_sum(keys) * (1 / samples)

    def exponents(rows: torch.Tensor) -> torch.Tensor:
        bits = pairwise_sum(rows * rows)[:, 0].view(torch.int32) >> 23 & 0xFF
        return bits.maximum(bits.max() - plan.SMOOTHING_DEPTH)

    # The fourth root of the keys' variance over the queries' power, rounded towards the mean of all channels.
    ratios = exponents(keys - centre) - exponents(query)
    levels = (ratios * size - ratios.sum()).div(4 * size, rounding_mode="trunc")
    return centre[:, 0], levels.clamp(-plan.MAX_SMOOTHING_LEVEL, plan.MAX_SMOOTHING_LEVEL).float().exp2()


class _Unit:
    """One KV head of one sequence, packed."""

    def __init__(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        scoring: Scoring,
        causal: bool,
        recipe: Recipe,
    ) -> None:
        self.scoring, self.recipe, self.causal = scoring, recipe, causal
        centre, scales = smoothing(query, keys) if recipe.smooth_keys else (keys.new_zeros(keys.shape[1]), 1.0)
        position = torch.arange(len(keys) - len(query), len(keys), device=keys.device).repeat_interleave(query.shape[1])
        self.position = position if causal else torch.full_like(position, len(keys) - 1)
        padding = 0, 0, 0, -len(keys) % TILE_TOKENS
        self.query, self.keys = query.flatten(0, 1), torch.nn.functional.pad(keys, padding)
        self.shifts = self.query @ centre * scoring.scale
        self.query_factors, self.packed_query = _pack_rows(rotate(self.query * scales))
        self.key_factors, self.packed_keys = _pack_rows(rotate((self.keys - centre) / scales))

        values = torch.nn.functional.pad(values, padding)
        real = (len(keys) - TILE_TOKENS * torch.arange(len(values) // TILE_TOKENS, device=keys.device)).clamp_max(
            TILE_TOKENS
        )
        self.sizes = (values.square().view(len(real), -1).sum(1) / real).sqrt()
        self.value_factors = row_factors(values).float()
        along_tokens = two_planes((values * self.value_factors.reciprocal()).T.contiguous())
        self.packed_values = Operand(*(plane.values().T for plane in along_tokens))

    def attend(
        self, first_row: int, fixed_shares: tuple[int, int], ranking: Ranking
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, window = slice(first_row, first_row + TILE_ROWS), self.scoring.window
        position = self.position[rows]
        tiles = slice(max(int(position[0]) - window + 1, 0) // TILE_TOKENS, int(position[-1]) // TILE_TOKENS + 1)
        visible = slice(tiles.start * TILE_TOKENS, tiles.stop * TILE_TOKENS)
        age = position[:, None] - torch.arange(visible.start, visible.stop, device=position.device)
        hidden = (age < 0) | (age >= window)
        for_scores, for_values = self._select(rows, tiles, visible, hidden, fixed_shares, ranking)

        query, keys = self.packed_query.rows(rows), self.packed_keys.rows(visible)
        products = query.base @ keys.base.T
        products += _repair(query, Operand(keys.base.T, keys.residual.T), self.recipe.scores.terms) * for_scores
        scores = products * self.key_factors[visible].T * self.query_factors[rows] * self.scoring.scale
        scores += self.shifts[rows, None]
        if not visible.start:  # an attention sink's score sets the size of every other weight
            scores[:, 0] = self.query[rows] @ self.keys[0] * self.scoring.scale
        scores = self._capped(scores).masked_fill(hidden, -torch.inf)

        weights = (scores.softmax(-1) * self.value_factors[visible].T).unflatten(1, (-1, plan.SUBTILE_TOKENS))
        factors = weights.amax(-1, keepdim=True).clamp_min(2.0**-110) / formats.ROW_TARGET
        base = quantize_plane(weights / factors, range(1)).values()
        residual = quantize_plane(weights / factors - base, range(1)).values()
        base, residual, values = (
            (base * factors).flatten(1),
            (residual * factors).flatten(1),
            self.packed_values.rows(visible),
        )
        selected = Operand(base * for_values, residual * for_values)
        return base @ values.base + _repair(selected, values, self.recipe.values.terms), scores.logsumexp(-1)

    def _select(
        self,
        rows: slice,
        tiles: slice,
        visible: slice,
        hidden: torch.Tensor,
        fixed_shares: tuple[int, int],
        ranking: Ranking,
    ) -> torch.Tensor:
        """For each product, the keys whose tile is repaired."""
        count, keys = len(hidden), slice(plan.KEY_STEP // 2, None, plan.KEY_STEP)
        sampled = count - 1 - torch.arange(plan.SAMPLED_ROWS, device=hidden.device) * plan.ROW_STEP % count
        scores = self._capped(self.query[rows][sampled] @ self.keys[visible][keys].T * self.scoring.scale)
        weights = scores.masked_fill(hidden[sampled, keys], -torch.inf).softmax(-1)
        tile_weights, sizes = weights.mean(0).view(-1, plan.SAMPLED_KEYS).sum(1), self.sizes[tiles]
        shares = torch.stack([tile_weights, tile_weights * sizes / sizes.max()])
        if self.causal:  # samples miss the queries' own neighbours, which weigh much
            shares[:, -1] = 1
        num_selected = torch.tensor(
            [[plan.budget(len(tile_weights), share)] for share in fixed_shares], device=hidden.device
        )
        return best_ranked(ranking(shares).flip(1), num_selected).flip(1).repeat_interleave(TILE_TOKENS, 1)

    def _capped(self, scores: torch.Tensor) -> torch.Tensor:
        cap = self.scoring.soft_cap
        return (scores / cap).tanh() * cap if cap else scores


def _pack_rows(rows: torch.Tensor) -> tuple[torch.Tensor, Operand]:
    factors, base, residual = quantize_rows(rows)
    return factors.float().where(factors.isfinite(), torch.nan), Operand(base.values(), residual.values())


def _repair(left: Operand, right: Operand, terms: int) -> torch.Tensor:
    """The terms after the first."""
    pairs = (left.residual, right.base), (left.base, right.residual), (left.residual, right.residual)
    return torch.stack([first @ second for first, second in pairs[: terms - 1]]).sum(0)
