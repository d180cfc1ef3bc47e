"""From the powers of a layer's channels to smoothing scales. Any scales leave exact attention unchanged."""

from dataclasses import dataclass
from typing import Self

import torch

SCALES_VERSION = 2  # stored pages depend on the scales that a model's weights give
_MAX_SCALE = 64.0  # a dead channel would otherwise take an infinite one
_KEPT_VALUE_SIZE = 2**0.5


@dataclass(frozen=True)
class Rope:
    """Which of a head's channels positions mix."""

    partners: torch.Tensor  # [head size]: the channel that each one mixes with; itself where RoPE does not reach

    @classmethod
    def describe(cls, head_size: int, rotary_size: int = 0, *, interleaved: bool = False) -> Self:
        channel, half = torch.arange(rotary_size, device="cpu"), max(rotary_size // 2, 1)
        partners = torch.arange(head_size, device="cpu")
        partners[:rotary_size] = channel ^ 1 if interleaved else (channel + half) % (2 * half)
        return cls(partners)

    def pool(self, power: torch.Tensor) -> torch.Tensor:
        return (power + power[..., self.partners]) / 2


def balance(query_power: torch.Tensor, key_power: torch.Tensor) -> torch.Tensor:
    """(K's power / Q's power)^(1/4) as [KV head, dim]. It minimises what even noise on keys adds to scores."""
    return _bounded(_relative(key_power) ** 0.25 / _relative(query_power) ** 0.25)


def level(value_power: torch.Tensor) -> torch.Tensor:
    """Scales that leave every channel of V near its head's median size.

    A somewhat larger channel tends to matter more, so it keeps the root of its size. An outlier says nothing of its
    weight in the output projection, which the attention layer does not see.
    """
    size = _relative(value_power).sqrt()
    return _bounded(size / size.sqrt().clamp(1 / _KEPT_VALUE_SIZE, _KEPT_VALUE_SIZE))


def _relative(power: torch.Tensor) -> torch.Tensor:
    power = power.double().clamp_min(1e-60)
    return power / power.median(-1, keepdim=True).values


def _bounded(scales: torch.Tensor) -> torch.Tensor:
    return _relative(scales).clamp(1 / _MAX_SCALE, _MAX_SCALE).float()


def first_local_head(total_heads: int, local_heads: int, rank: int, ranks: int) -> int:
    """Under tensor parallelism. Where heads are fewer than ranks, neighbouring ranks share one."""
    return 0 if total_heads == local_heads else rank * total_heads // ranks
