"""How a layer turns the products of queries and keys into attention weights."""

from dataclasses import dataclass

import torch

NO_WINDOW = 1 << 30  # longer than any sequence


@dataclass(frozen=True)
class Scoring:
    scale: float
    window: int = NO_WINDOW  # a query sees this many tokens, itself included
    soft_cap: float | None = None
    sinks: torch.Tensor | None = None  # [query heads] logits that join the softmax with no value
