"""How a layer turns the products of queries and keys into attention weights."""

import math
from dataclasses import dataclass

import torch

NO_WINDOW = 1 << 30  # longer than any sequence


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int = NO_WINDOW  # a query sees this many tokens, itself included
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None  # [query heads] logits that join the softmax with no value
    slopes: torch.Tensor | None = None  # ALiBi: FP32 [query heads], what a score loses for each token of its key's age

    @property
    def base_2_scale(self) -> float:
        """Kernels keep scores in base 2, for the GPU's exponential."""
        return self.scale * math.log2(math.e)

    @property
    def base_2_soft_cap(self) -> float | None:
        return self.soft_cap * math.log2(math.e) if self.soft_cap else None
