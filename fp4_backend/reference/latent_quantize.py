"""The arithmetic of the latent format. As in quantize.py, the append kernel produces the same bits."""

from dataclasses import dataclass

import torch

from fp4_backend import latent_format
from fp4_backend.formats import MIN_ROW_FACTOR
from fp4_backend.reference.quantize import Plane, largest_size, make_anchor, pairwise_sum, rotate, two_planes


@dataclass(frozen=True)
class QuantizedLatents:
    factors: torch.Tensor  # BF16 [token, 1]
    base: Plane
    residual: Plane
    rope_steps: torch.Tensor  # FP16 [token, 1]
    rope: torch.Tensor  # whole numbers [token, dim]


def rotate_blocks(rows: torch.Tensor) -> torch.Tensor:
    """Its own inverse."""
    return rotate(rows.float().unflatten(-1, (-1, latent_format.ROTATED_BLOCK))).flatten(-2)


def rotate_latents(latents: torch.Tensor, smoothing: torch.Tensor | None) -> torch.Tensor:
    return rotate_blocks(latents if smoothing is None else latents.float() * smoothing.reciprocal())


def unrotate_latents(rotated: torch.Tensor, smoothing: torch.Tensor | None) -> torch.Tensor:
    return rotate_blocks(rotated) if smoothing is None else rotate_blocks(rotated) * smoothing


def make_latent_anchor(rotated: torch.Tensor) -> torch.Tensor:
    return (make_anchor(rotated).float() * latent_format.ANCHOR_SIZE).half()


def quantize_latents(rotated: torch.Tensor, rotated_rope: torch.Tensor, anchors: torch.Tensor) -> QuantizedLatents:
    """A row's factor is also its weight on the anchor, so that a reader adds the anchor as it applies the scales."""
    anchors = anchors.float()
    norms = pairwise_sum(anchors * anchors)
    weights = pairwise_sum(rotated * anchors) / norms.where(norms != 0, 1)
    least = torch.maximum(
        largest_size(rotated) * (1 / latent_format.LATENT_REACH),
        largest_size(rotated_rope) * (1 / latent_format.ROPE_REACH),
    ).clamp_min(MIN_ROW_FACTOR)
    factors = torch.where(weights > least, weights, least).bfloat16()
    inverses = factors.float().reciprocal()

    rope = rotated_rope * inverses
    steps = (largest_size(rope) * (1 / latent_format.ROPE_STEPS)).half()
    rope = rope * steps.float().where(steps != 0, 1).reciprocal()
    rope = rope.nan_to_num().clamp(-latent_format.ROPE_STEPS, latent_format.ROPE_STEPS).round()
    planes = two_planes((rotated * inverses - anchors) * latent_format.PLANE_UNIT)
    return QuantizedLatents(factors, *planes, steps, rope)


def restore_latents(planes: torch.Tensor, factors: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
    """Rotated latents, from the sum of their planes' values."""
    return (anchors.float() + planes / latent_format.PLANE_UNIT) * factors.float()
