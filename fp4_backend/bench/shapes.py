"""The batches and shares that benchmarks run, as they are written on the command line."""

import math
import random
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Self

TIMED_STEPS = 128  # of an engine, at each shape
_MAX_DENOMINATOR = 64
_LENGTH = r"\s*([1-9]\d{0,8}k?)\s*"
_GROUP = re.compile(rf"\s*([1-9]\d{{0,8}})\s*x{_LENGTH}(?:-{_LENGTH})?")
_PREFIX = re.compile(_LENGTH)
_ENGINE_SHAPE = re.compile(rf"\s*([1-9]\d{{0,8}}|full)\s*x{_LENGTH}")


@dataclass(frozen=True)
class Group:
    """Requests whose lengths are spread log-uniformly over a range."""

    requests: int
    shortest: int
    longest: int

    def __str__(self) -> str:
        upper = f"-{_write_length(self.longest)}" if self.longest > self.shortest else ""
        return f"{self.requests}x{_write_length(self.shortest)}{upper}"


@dataclass(frozen=True)
class Shape:
    groups: tuple[Group, ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        examples = "64x4096, 64x4k, 64x128-128k or 1x128k+63x1k"
        return cls(tuple(_read_group(part, text, examples) for part in text.lower().split("+")))

    def __str__(self) -> str:
        return "+".join(map(str, self.groups))

    @property
    def requests(self) -> int:
        return sum(group.requests for group in self.groups)

    def lengths(self) -> list[int]:
        """The same in every run."""
        rng = random.Random(0)
        return [
            round(group.shortest * math.pow(group.longest / group.shortest, rng.random()))
            for group in self.groups
            for _ in range(group.requests)
        ]


@dataclass(frozen=True)
class PrefillShape:
    new: Shape  # of this step's tokens
    prefixes: tuple[int, ...]  # for each group, the tokens that each of its requests has in the cache

    @classmethod
    def parse(cls, text: str) -> Self:
        examples = "1x2k, 1x2k@32k, 16x64-8k or 1x8k+4x512@16k"
        groups, prefixes = [], []
        for part in text.lower().split("+"):
            group, at, prefix = part.partition("@")
            if at and not _PREFIX.fullmatch(prefix):
                raise _not_a_shape(text, examples)
            groups.append(_read_group(group, text, examples))
            prefixes.append(_read_length(prefix.strip()) if at else 0)
        return cls(Shape(tuple(groups)), tuple(prefixes))

    def __str__(self) -> str:
        parts = zip(self.new.groups, self.prefixes, strict=True)
        return "+".join(f"{group}@{_write_length(prefix)}" if prefix else str(group) for group, prefix in parts)

    def query_lens(self) -> list[int]:
        return self.new.lengths()

    def lengths(self) -> list[int]:
        """Cached and new tokens together."""
        parts = zip(self.new.groups, self.prefixes, strict=True)
        cached = [prefix for group, prefix in parts for _ in range(group.requests)]
        return [prefix + new for prefix, new in zip(cached, self.query_lens(), strict=True)]


@dataclass(frozen=True)
class EngineShape:
    requests: int | None  # None: as many as the engine's cache holds
    context: int

    @classmethod
    def parse(cls, text: str) -> Self:
        if not (match := _ENGINE_SHAPE.fullmatch(text.lower())):
            raise _not_a_shape(text, "32x8192, 32x8k or fullx16k")
        return cls(None if match[1] == "full" else int(match[1]), _read_length(match[2]))

    def __str__(self) -> str:
        return f"{self.requests or 'full'}x{_write_length(self.context)}"


@dataclass(frozen=True)
class GemmShape:
    outputs: int
    depth: int
    tokens: int

    def __str__(self) -> str:
        return f"{self.outputs}x{self.depth}"


def parse_share(text: str) -> float:
    above, slash, below = text.strip().partition("/")
    try:
        share = float(above[:-1]) / 100 if above.endswith("%") and not slash else float(above)
        share /= float(below) if slash else 1
    except (ValueError, ZeroDivisionError):
        share = math.nan
    if not 0 < share <= 1:
        raise ValueError(f"{text!r} is not a share above 0 and up to 1; write it like 1/8, 0.125 or 12.5%")
    return share


def write_share(share: float) -> str:
    fraction = Fraction(share).limit_denominator(_MAX_DENOMINATOR)
    return str(fraction) if float(fraction) == share else f"{share:.4g}"


def evened(lengths: list[int]) -> list[int]:
    """As many requests and tokens, with lengths that differ by at most 1."""
    each, left_over = divmod(sum(lengths), len(lengths))
    return [each + (request < left_over) for request in range(len(lengths))]


def _read_group(part: str, text: str, examples: str) -> Group:
    if not (match := _GROUP.fullmatch(part)):
        raise _not_a_shape(text, examples)
    shortest, longest = _read_length(match[2]), _read_length(match[3] or match[2])
    if shortest > longest:
        raise ValueError(f"{text!r} has a range that runs backwards; put the shorter length first")
    return Group(int(match[1]), shortest, longest)


def _not_a_shape(text: str, examples: str) -> ValueError:
    return ValueError(f"{text!r} is not a shape; write it like {examples}")


def _read_length(text: str) -> int:
    return int(text[:-1]) * 1024 if text.endswith("k") else int(text)


def _write_length(tokens: int) -> str:
    return str(tokens) if tokens % 1024 else f"{tokens // 1024}k"
