"""What `fp4-backend eval` asks of an engine, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Prefix:
    """A document that is prefilled once. The requests that hold this object find it in the prefix cache."""

    tokens: list[int]


@dataclass(frozen=True)
class Replay:
    tokens: list[int]
    prefilled: int  # the tokens after these are decoded
    scored: Sequence[int]  # the positions of the tokens whose predictions are kept, in order
    prefix: Prefix | None = None  # before the tokens, and not counted in their positions

    def __post_init__(self) -> None:
        # A prefill predicts one more token. It reads the cache to do so only behind a prefix, or if it is one token.
        if self.scored[0] < self.prefilled + (self.prefilled > 1 and not self.prefix):
            raise ValueError(f"token {self.scored[0]} would be predicted without the cache")

    @property
    def prompt(self) -> list[int]:
        return (self.prefix.tokens if self.prefix else []) + self.tokens[: self.prefilled]

    @property
    def length(self) -> int:
        return len(self.tokens) + (len(self.prefix.tokens) if self.prefix else 0)

    @property
    def steps(self) -> int:
        return len(self.tokens) - self.prefilled

    @cached_property
    def scored_steps(self) -> frozenset[int]:
        return frozenset(position - self.prefilled for position in self.scored)


@dataclass(frozen=True)
class Completion:
    """A greedy answer."""

    prompt: list[int]
    steps: int  # at most
    stop: list[str]
    prefix = None

    @property
    def length(self) -> int:
        return len(self.prompt) + self.steps


Request = Replay | Completion


@dataclass(frozen=True)
class Predictions:
    """The answer to a Replay. A row for each scored token: that token first, then the likeliest ones in order."""

    tokens: np.ndarray
    logprobs: np.ndarray
    prefix_hit: float | None = None  # the share of its prefix that was in the cache


@dataclass(frozen=True)
class Generation:
    """The answer to a Completion."""

    text: str
    tokens: int
    is_cut_off: bool = False
