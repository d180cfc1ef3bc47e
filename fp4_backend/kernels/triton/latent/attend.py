"""Online softmax over tiles of latents, which are keys and values at once."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.kernels.triton import softmax
from fp4_backend.kernels.triton.latent.layout import LATENT_SIZE, Tile
from fp4_backend.kernels.triton.latent.workspace import Workspace
from fp4_backend.kernels.triton.softmax import MINUS_INFINITY, WEIGHT_HEADROOM


class Queries(NamedTuple):
    latents: tl.tensor
    rope: tl.tensor
    factors: tl.tensor


class Running(NamedTuple):
    output: tl.tensor
    top: tl.tensor
    totals: tl.tensor


@triton.jit
def start(ROWS: tl.constexpr) -> Running:
    output, top, totals = softmax.start(ROWS, LATENT_SIZE)
    return Running(output, top, totals)


@triton.jit
def add_tile(state: Running, queries: Queries, tile: Tile, seen: tl.tensor) -> Running:
    """`seen` marks the tile's tokens."""
    factors = tl.where(seen, tile.factors, 1.0)
    logs, inverses = softmax.log_and_inverse(factors)
    products = tl.dot(queries.rope, tile.rope.T, tl.dot(queries.latents, tile.latents.T))
    scores = products * factors[None, :] * queries.factors[:, None] + logs[None, :]
    scores = tl.where(seen[None, :], scores, MINUS_INFINITY)
    top = tl.maximum(state.top, tl.max(scores, 1) - WEIGHT_HEADROOM)
    decay, weights = tl.exp2(state.top - top), tl.exp2(scores - top[:, None])
    output = tl.dot(weights.to(tl.float16), tile.latents, state.output * decay[:, None])
    return Running(output, top, state.totals * decay + tl.sum(weights * inverses[None, :], 1))


@triton.jit
def store_partial(state: Running, workspace: Workspace, partial: tl.tensor, real: tl.tensor) -> None:
    inverses, log_sums = softmax.normalize(state.totals, state.top)
    targets = workspace.outputs + partial[:, None] * LATENT_SIZE + tl.arange(0, LATENT_SIZE)[None, :]
    tl.store(targets, state.output * inverses[:, None], real[:, None])
    tl.store(workspace.log_sums + partial, log_sums, real)
