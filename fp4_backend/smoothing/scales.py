"""From the sizes of Q's and K's channels to smoothing scales.

Any scales leave exact scores unchanged. These minimise the error that isotropic noise on the
smoothed key adds to a score.
"""

from dataclasses import dataclass
from typing import Self

import torch

from fp4_backend.formats import PAGE_TOKENS, SUMMARY_RATIO

SCALES_VERSION = 1  # stored pages depend on the scales that a model's weights give
_MAX_SCALE = 64.0  # a dead channel would otherwise take an infinite one


@dataclass(frozen=True)
class Rope:
    """How positions turn a head's channels. Both are [head size]."""

    partners: torch.Tensor  # the channel that each one mixes with; itself where RoPE does not reach
    speeds: torch.Tensor  # radians a token

    @classmethod
    def describe(cls, head_size: int, rotary_size: int = 0, base: float = 1e4, *, interleaved: bool = False) -> Self:
        channel, half = torch.arange(rotary_size, device="cpu"), max(rotary_size // 2, 1)
        partners, speeds = torch.arange(head_size, device="cpu"), torch.zeros(head_size, device="cpu").float()
        partners[:rotary_size] = channel ^ 1 if interleaved else (channel + half) % (2 * half)
        speeds[:rotary_size] = base ** -((channel // 2 if interleaved else channel % half).double() / half)
        return cls(partners, speeds)

    def slow_channels(self, padding: int = 0) -> torch.Tensor:
        """Those that a page's summary keeps. A query finds a distant key by the channels that turn least."""
        speeds = torch.nn.functional.pad(self.speeds, (0, padding), value=torch.inf)
        return speeds.argsort(stable=True)[: len(speeds) // SUMMARY_RATIO].sort().values.int()

    def pool(self, power: torch.Tensor) -> torch.Tensor:
        return (power + power[..., self.partners]) / 2


@dataclass(frozen=True)
class Channels:
    """Queries or keys before RoPE, as FP32 [head, dim] on the CPU."""

    mean: torch.Tensor
    variance: torch.Tensor

    def normalized(self, gain: torch.Tensor, offset: torch.Tensor) -> "Channels":
        """After a QK-norm."""
        power = (self.variance + self.mean**2).mean(-1, keepdim=True).clamp_min(1e-30)
        return Channels(self.mean * gain * power.rsqrt() + offset, self.variance * gain**2 / power)


def scales_from_channels(queries: Channels, keys: Channels, rope: Rope) -> torch.Tensor:
    # A page's anchor removes the keys' mean, except for what RoPE turns away within the page.
    drift = 1 - (rope.speeds[:, None] * torch.arange(PAGE_TOKENS, device="cpu")).cos().mean(-1)
    query_power = (queries.variance + queries.mean**2).unflatten(0, (len(keys.mean), -1)).mean(1)
    return balance(rope.pool(query_power), rope.pool(keys.variance + keys.mean**2 * drift))


def channel_powers(queries: torch.Tensor, keys: torch.Tensor) -> torch.Tensor:
    """Of one sequence's [token, head, dim] rows: Q's mean square and K's variance, as [2, KV head, dim].

    The variance is taken within pages, whose anchors remove the rest, and without the first token,
    which is an anchor itself and often far larger than the others.
    """
    query_power = queries[1:].float().square().unflatten(1, (keys.shape[1], -1)).mean((0, 2))
    pages = keys[1:].float().unfold(0, PAGE_TOKENS, PAGE_TOKENS)
    return torch.stack([query_power, pages.var(-1).mean(0)])


def balance(query_power: torch.Tensor, key_power: torch.Tensor) -> torch.Tensor:
    """(K's power / Q's power)^(1/4) as [KV head, dim], relative to each head's median."""
    if not (query_power.isfinite().all() and key_power.isfinite().all()):
        raise ValueError("the queries or keys are not finite")
    logs = (key_power.double().clamp_min(1e-60).log() - query_power.double().clamp_min(1e-60).log()) / 4
    return (logs - logs.median(-1, keepdim=True).values).exp().clamp(1 / _MAX_SCALE, _MAX_SCALE).float()


def first_local_head(total_heads: int, local_heads: int, rank: int, ranks: int) -> int:
    """Under tensor parallelism. Where heads are fewer than ranks, neighbouring ranks share one."""
    return 0 if total_heads == local_heads else rank * total_heads // ranks
