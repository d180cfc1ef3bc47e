"""The arithmetic of a prefill in 8 bits, for one request."""

import math

import torch

from fp4_backend.cache.reference.quantize import rotate, rotate_queries
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.scoring import Scoring
from fp4_backend.dense.prefill.distant import formats
from fp4_backend.dense.prefill.distant.formats import TILE_TOKENS

_SCORES_AT_ONCE, _TASK_ROWS = 1 << 24, 128


def attend(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    smoothing: torch.Tensor | None,
    scoring: Scoring,
    stored: tuple[torch.Tensor, torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Output and natural log-sum-exp of [token, head, dim] queries that align with the last keys.

    Queries are the model's own, and keys are in the cache's coordinates, as `read_request` gives them. `stored` is
    the same from the cache alone, which gives the centre, and the tile in which the chunk starts.
    """
    (tokens, heads, size), kv_heads = query.shape, keys.shape[1]
    smoothing = keys.new_ones(kv_heads, size) if smoothing is None else smoothing
    group, out, lse = heads // kv_heads, keys.new_empty(query.shape), keys.new_empty(tokens, heads)
    row = torch.arange(tokens * group, device=query.device)
    positions = len(keys) - tokens + row // group
    first_queries = positions[row // _TASK_ROWS * _TASK_ROWS]
    cached, stored = -(-(len(keys) - tokens) // TILE_TOKENS) * TILE_TOKENS, stored or (keys, values)
    distant = [torch.cat([own[:cached], rows[cached:]]) for own, rows in zip(stored, (keys, values), strict=True)]
    centres = stored[0][formats.CENTRE_PAGE * PAGE_TOKENS :][:PAGE_TOKENS].mean(0)
    for kv_head in range(kv_heads):
        members = slice(kv_head * group, (kv_head + 1) * group)
        sources = [rows[:, kv_head] for rows in (keys, values, *distant)]
        unit = _Unit(sources, centres[kv_head], smoothing[kv_head], scoring.scale)
        rows = query[:, members].flatten(0, 1), positions, first_queries
        blocks = zip(*(each.split(max(_SCORES_AT_ONCE // len(keys), 1)) for each in rows), strict=True)
        outputs, log_sums = map(torch.cat, zip(*(unit.attend(*block) for block in blocks), strict=True))
        out[:, members], lse[:, members] = outputs.view(tokens, group, size), log_sums.view(tokens, group)
    if scoring.sinks is None:
        return out, lse
    with_sinks = lse.logaddexp(scoring.sinks.float())
    return out * (lse - with_sinks).exp()[..., None], with_sinks


class _Unit:
    """One KV head's [token, dim] keys and values, and the same as 8-bit tiles, from the second whole tile on."""

    def __init__(
        self, sources: list[torch.Tensor], centre: torch.Tensor, smoothing: torch.Tensor, scale: float
    ) -> None:
        """`sources` are the near keys and values, and then the distant ones."""
        self.keys, self.values, keys, values = sources
        self.centre, self.smoothing, self.scale = rotate(centre) * smoothing, smoothing, scale
        self.tiles = slice(TILE_TOKENS, max(len(keys) // TILE_TOKENS, 1) * TILE_TOKENS)
        key_tiles, value_tiles = (
            rows[self.tiles].reshape(-1, TILE_TOKENS * rows.shape[1]) for rows in (keys - centre, values)
        )
        self.rounded_keys = _round_to_int8(key_tiles).view(-1, keys.shape[1])
        scales = _largest(value_tiles).log2().floor().exp2() / formats.VALUE_HEADROOM
        self.rounded_values = ((value_tiles / scales).to(torch.float8_e4m3fn).float() * scales).view(-1, keys.shape[1])

    def attend(
        self, queries: torch.Tensor, positions: torch.Tensor, first_queries: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Of [row, dim] queries. `first_queries` are the positions at which their tasks start."""
        key = torch.arange(len(self.keys), device=queries.device)
        distant = (key >= TILE_TOKENS) & (
            key // TILE_TOKENS < (first_queries[:, None] - formats.NEAR_TOKENS) // TILE_TOKENS
        )
        near = rotate_queries(queries[:, None], self.smoothing[None])[:, 0] @ self.keys.T * self.scale
        rounded = _round_to_int8(rotate(queries.float() * self.smoothing.to(queries.dtype)))
        scores = (rounded @ self.rounded_keys.T + queries.float() @ self.centre[:, None]) * self.scale
        logs = torch.cat(
            [
                near.masked_fill(distant | (key > positions[:, None]), -torch.inf),
                _round_weights(scores).masked_fill(~distant[:, self.tiles], -torch.inf),
            ],
            1,
        )
        return logs.softmax(1) @ torch.cat([self.values, self.rounded_values]), logs.logsumexp(1)


def _largest(rows: torch.Tensor) -> torch.Tensor:
    return rows.abs().amax(1, keepdim=True).clamp_min(formats.LEAST_SIZE)


def _round_to_int8(rows: torch.Tensor) -> torch.Tensor:
    steps = _largest(rows) / formats.LARGEST_INT8
    return (rows / steps).round() * steps


def _round_weights(scores: torch.Tensor) -> torch.Tensor:
    """[row, key] scores to the logarithms of their E4M3 weights, which are relative to each tile's largest."""
    tiles = scores.view(len(scores), scores.shape[1] // TILE_TOKENS, TILE_TOKENS)
    top = tiles.amax(2, keepdim=True)
    codes = (formats.LARGEST_CODE - (top - tiles) * (formats.CODES_AN_OCTAVE / math.log(2))).round().clamp_min(0)
    weights = codes.to(torch.uint8).view(torch.float8_e4m3fn).float() / formats.LARGEST_WEIGHT
    return (top + weights.log()).flatten(1)
