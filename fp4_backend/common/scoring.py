"""How a layer turns the products of queries and keys into attention weights."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch

from fp4_backend.common.checks import check_positive

NO_WINDOW = 1 << 30  # longer than any sequence


class ScoreArgs(NamedTuple):
    """A Scoring as one kernel argument. It differs between layers, so kernels list it in `do_not_specialize`."""

    scale: float  # in base 2, for the GPU's exponential
    window: int
    soft_cap: float | None  # in base 2
    slopes: torch.Tensor | None
    sinks: torch.Tensor | None


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int = NO_WINDOW  # a query sees this many tokens, itself included
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None  # [query heads] logits that join the softmax with no value
    slopes: torch.Tensor | None = None  # ALiBi: FP32 [query heads], what a score loses for each token of its key's age

    @cached_property
    def args(self) -> ScoreArgs:
        soft_cap = self.soft_cap * math.log2(math.e) if self.soft_cap else None
        return ScoreArgs(self.scale * math.log2(math.e), self.window, soft_cap, self.slopes, self.sinks)


def allocate_lse(rows: torch.Tensor) -> torch.Tensor:
    """For the log-sum-exp of each token's and head's scores."""
    return rows.new_empty(rows.shape[:2], dtype=torch.float32)


def window_reach(window: int | None) -> int:
    check_positive("window", window)
    if window is not None and window != int(window):
        raise ValueError(f"window must be a whole number of tokens, not {window}")
    return min(int(window or NO_WINDOW), NO_WINDOW)


def make_scoring(
    heads: int,
    head_size: int,
    device: torch.device,
    scale: float | None,
    window: int | None,
    soft_cap: float | None,
    sinks: torch.Tensor | None,
    slopes: torch.Tensor | None = None,
) -> Scoring:
    check_positive("scale", scale)
    check_positive("soft_cap", soft_cap)
    if sinks is not None and not (
        sinks.shape == (heads,) and sinks.is_floating_point() and sinks.is_contiguous() and sinks.device == device
    ):
        raise ValueError(f"sinks must be contiguous floating-point [{heads}] on {device}")
    if slopes is not None and not (
        (slopes.shape, slopes.dtype, slopes.device) == ((heads,), torch.float32, device) and slopes.is_contiguous()
    ):
        raise ValueError(f"alibi_slopes must be contiguous float32 [{heads}] on {device}")
    return Scoring(scale or head_size**-0.5, window_reach(window), soft_cap, sinks, slopes)
