"""A workload at one load, and its requests, which are the same in every run."""

import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from fp4_backend.bench.traffic.workloads import Workload

_WARM_UP_SECONDS, _WARM_UP_REPLY = 2, 32
_MOST_TOKENS = 1 << 27  # in a point's prompts, which are all built before it


class Request(NamedTuple):
    prompt: list[int]
    reply: int


@dataclass(frozen=True)
class Point:
    name: str
    workload: Workload
    rate: float | None
    clients: int | None
    seconds: float
    vocabulary: int
    is_warm_up: bool = False

    def __str__(self) -> str:
        return f"{self.name}, " + (f"{self.rate:g} requests a second" if self.rate else f"{self.clients} at a time")

    @property
    def seed(self) -> int:
        """Each has its own, so that no prompt is in the prefix cache from another point or a warm-up."""
        return zlib.crc32(f"{self} {self.is_warm_up}".encode())

    @property
    def histories(self) -> int:
        return (self.workload.histories or self.clients or 0) if self.workload.history else 0

    @property
    def count(self) -> int:
        if self.clients and self.workload.request_seconds:
            count = self.clients * max(1, round(self.seconds / self.workload.request_seconds))
        else:
            count = max(1, round((self.rate or 0) * self.seconds))
        samples = self.workload.samples  # only whole groups
        return samples * max(-(-count // samples), self.histories if self.is_warm_up else 1)

    def warm_up(self) -> Self:
        """Brief, with short replies. It visits every history."""
        return replace(self, seconds=min(self.seconds, _WARM_UP_SECONDS), is_warm_up=True)

    def requests(self) -> list[Request]:
        """Groups of samples take the histories in turn."""
        workload, rng = self.workload, np.random.default_rng(self.seed)
        shared = np.random.default_rng(zlib.crc32(self.name.encode()))
        histories = shared.integers(self.vocabulary, size=(self.histories, workload.history)).tolist() or [[]]
        lengths, replies = (
            rng.integers(*workload.bounds(mean), size=count, endpoint=True).tolist()
            for mean, count in ((workload.prompt, self.count // workload.samples), (workload.reply, self.count))
        )
        prompts = [
            histories[number % len(histories)] + rng.integers(self.vocabulary, size=length).tolist()
            for number, length in enumerate(lengths)
        ]
        return [
            Request(prompts[number // workload.samples], min(reply, _WARM_UP_REPLY) if self.is_warm_up else reply)
            for number, reply in enumerate(replies)
        ]


def points_of(name: str, workload: Workload, seconds: float, vocabulary: int, plain_tokens: int) -> list[Point]:
    """From the lightest load. A 16-bit cache holds `plain_tokens`."""
    clients = max(1, int(workload.fill * plain_tokens / workload.longest)) if workload.fill else workload.clients
    rates: list[float | None] = [*sorted(set(workload.rates))] or [None]
    points = [Point(name, workload, rate, clients, seconds, vocabulary) for rate in rates]
    heaviest = points[-1]
    if max(heaviest.count, heaviest.warm_up().count) * (workload.history + workload.prompt) > _MOST_TOKENS:
        raise ValueError(f"{heaviest}, has more than {_MOST_TOKENS:,} prompt tokens; lower --seconds or the load")
    return points
