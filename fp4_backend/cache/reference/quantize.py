"""The arithmetic of the cache format: smooth, rotate, anchor, quantise, refit.

Every step is one correctly rounded FP32 operation and every sum has a fixed order, so the append
kernel can produce the same bits.

The anchor removes what neighbouring keys share, such as a bias. Rounding weighted by Q is not
used: it takes four dependent passes, in a kernel that every step waits for.
"""

from dataclasses import dataclass

import torch

from fp4_backend.cache import formats

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_CODE_VALUES = torch.cat([_E2M1, -_E2M1])
_SEARCH_STEPS = range(formats.FIRST_SCALE_STEP, formats.LAST_SCALE_STEP + 1)


@dataclass(frozen=True)
class Plane:
    """Rows in NVFP4, before their row factors."""

    codes: torch.Tensor  # [..., dim] uint8, one E2M1 code each
    scales: torch.Tensor  # [..., dim / 16] uint8, E4M3 bits

    def values(self) -> torch.Tensor:
        codes = _CODE_VALUES.to(self.codes.device)[self.codes.int()].unflatten(-1, (-1, formats.GROUP_SIZE))
        return (codes * self.scales.view(torch.float8_e4m3fn).float()[..., None]).flatten(-2)


def pairwise_sum(values: torch.Tensor) -> torch.Tensor:
    """The sum over the last axis, neighbours first. Zeros fill it up to a power of two."""
    values = torch.nn.functional.pad(values, (0, (1 << (values.shape[-1] - 1).bit_length()) - values.shape[-1]))
    while values.shape[-1] > 1:
        values = values[..., 0::2] + values[..., 1::2]
    return values


def rotate(rows: torch.Tensor) -> torch.Tensor:
    """Multiply each part by the orthonormal Sylvester-Hadamard matrix, which is its own inverse."""
    size = formats.part_size(rows.shape[-1])
    for level in range(size.bit_length() - 1):
        low, high = rows.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        rows = torch.stack([low + high, low - high], -2).flatten(-3)
    return rows * size**-0.5


def rotate_keys(keys: torch.Tensor, smoothing: torch.Tensor | None) -> torch.Tensor:
    """[token, KV head, dim] keys in the cache's coordinates."""
    return rotate(keys.float() if smoothing is None else keys.float() * smoothing.reciprocal())


def rotate_queries(queries: torch.Tensor, smoothing: torch.Tensor | None) -> torch.Tensor:
    """[token, head, dim] queries whose products with `rotate_keys` are the original scores."""
    if smoothing is None:
        return rotate(queries.float())
    return rotate(queries.float() * smoothing.repeat_interleave(queries.shape[1] // len(smoothing), 0))


def make_anchor(rotated_key: torch.Tensor) -> torch.Tensor:
    """The key in FP16, times the power of two that brings its largest value between 1 and 2."""
    largest = rotated_key.abs().amax(-1, keepdim=True).clamp(formats.MIN_ROW_FACTOR, 2.0**126)
    inverse_power = (254 << 23) - (largest.view(torch.int32) & 0x7F800000)
    return (rotated_key * inverse_power.view(torch.float32)).half()


def split_off_anchor(rotated_keys: torch.Tensor, anchors: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each key's BF16 weight on its anchor, and what remains of the key."""
    anchors = anchors.float()
    norms = pairwise_sum(anchors * anchors)
    weights = torch.where(norms == 0, 0, pairwise_sum(rotated_keys * anchors) / norms).bfloat16()
    return weights, rotated_keys - weights.float() * anchors


def quantize_plane(rows: torch.Tensor, steps: range) -> Plane:
    """Each group takes the scale with the least squared error among those `steps` from absmax / 6."""
    groups = rows.unflatten(-1, (-1, formats.GROUP_SIZE))
    sizes = groups.abs()
    nearest = (sizes.amax(-1, keepdim=True) * (1 / 6)).clamp(2.0**-6, 240).to(torch.float8_e4m3fn)
    offsets = torch.tensor(steps, device=rows.device)
    bits = (nearest.view(torch.uint8) + offsets).clamp(formats.MIN_SCALE_BITS, formats.MAX_SCALE_BITS).byte()
    scales = bits.view(torch.float8_e4m3fn).float()[..., None]  # [..., group, candidate, 1]
    sizes = sizes[..., None, :]
    rounded = _round_to_e2m1(sizes * scales.reciprocal())
    misses = rounded * scales - sizes
    best = pairwise_sum(misses * misses).argmin(-2, keepdim=True)
    magnitudes = torch.bucketize(rounded.take_along_dim(best, -2).squeeze(-2), _E2M1.to(rows.device))
    codes = magnitudes.clamp_max(7) + 8 * ((groups < 0) & (magnitudes > 0))
    return Plane(codes.byte().flatten(-2), bits.take_along_dim(best.squeeze(-1), -1).squeeze(-1))


def quantize_rows(rows: torch.Tensor) -> tuple[torch.Tensor, Plane, Plane]:
    """BF16 row factors, the base plane, and the plane of what the base loses."""
    factors = row_factors(rows)
    return factors, *two_planes(rows * factors.float().reciprocal())


def quantize_keys(rotated_keys: torch.Tensor, anchors: torch.Tensor, refit: bool) -> tuple[torch.Tensor, Plane, Plane]:
    """Each key's BF16 anchor weight and row factor, side by side, and the two planes of its rest.

    A refit keeps the codes and chooses the two row terms again, so that no error is left along the
    key itself or along the anchor. The queries that attend to a key lie mostly in those directions.
    """
    weights, rest = split_off_anchor(rotated_keys, anchors)
    factors, base = _quantize_base(rest)
    if refit:
        scaled, kept = rest * factors.float().reciprocal(), base.values()
        overlap = pairwise_sum(kept * scaled)
        gains = torch.where(overlap > 0, pairwise_sum(scaled * scaled) / overlap, 1)
        factors = (factors.float() * gains).clamp_min(formats.MIN_ROW_FACTOR).bfloat16()
        weights, _ = split_off_anchor(rotated_keys - kept * factors.float(), anchors)
        rest = rotated_keys - weights.float() * anchors.float()
    return torch.cat([weights, factors], -1), base, _quantize_residual(rest, factors, base)


def largest_size(rows: torch.Tensor) -> torch.Tensor:
    """Infinite beside a NaN, so that it reaches the output instead of being rounded away."""
    return rows.abs().nan_to_num(torch.inf, torch.inf).amax(-1, keepdim=True)


def row_factors(rows: torch.Tensor) -> torch.Tensor:
    """BF16."""
    return (largest_size(rows) * (1 / formats.ROW_TARGET)).clamp_min(formats.MIN_ROW_FACTOR).bfloat16()


def two_planes(scaled: torch.Tensor) -> tuple[Plane, Plane]:
    """Of rows that are in range already."""
    base = quantize_plane(scaled, _SEARCH_STEPS)
    return base, quantize_plane(scaled - base.values(), range(1))


def _quantize_base(rows: torch.Tensor) -> tuple[torch.Tensor, Plane]:
    factors = row_factors(rows)
    return factors, quantize_plane(rows * factors.float().reciprocal(), _SEARCH_STEPS)


def _quantize_residual(rows: torch.Tensor, factors: torch.Tensor, base: Plane) -> Plane:
    return quantize_plane(rows * factors.float().reciprocal() - base.values(), range(1))


def _round_to_e2m1(sizes: torch.Tensor) -> torch.Tensor:
    sizes = sizes.clamp_max(6)
    spacing = (sizes * 0.5).floor().clamp(0.5, 2)
    return (sizes / spacing).round() * spacing
