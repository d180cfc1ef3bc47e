"""Timing GPU work without the host's launch costs or a warm L2."""

import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from statistics import median
from typing import Any, Self, TypeVar

import torch

_ROUNDS = 15
_MIN_CALLS = 16
_MAX_COPIES = 64
_L2_OVERFLOW = 6
_MIN_ROUNDS = 3
_MAX_CALLS = 128  # capturing takes the host longer than the shortest calls run
_GRAPH_MICROSECONDS = 4e3
_CONTENDER_MICROSECONDS = 100e3  # of all rounds
_CYCLES_PER_MICROSECOND = 2000

# A call, and the inputs that it takes in turn.
Contender = tuple[Callable[[Any], object], Sequence[Any]]
Name = TypeVar("Name")


@dataclass(frozen=True)
class Pace:
    """How often every contender is called."""

    calls: int  # in a graph
    rounds: int

    @classmethod
    def for_calls_of(cls, microseconds: float) -> Self:
        calls = min(max(round(_GRAPH_MICROSECONDS / microseconds), 1), _MAX_CALLS)
        return cls(calls, min(max(round(_CONTENDER_MICROSECONDS / (calls * microseconds)), _MIN_ROUNDS), _ROUNDS))


class Recording:
    """A CUDA graph of a call on each of its inputs, or of so many `calls` that take the inputs in turn."""

    def __init__(self, call: Callable[[Any], object], inputs: Sequence[Any], calls: int | None = None) -> None:
        calls = calls or len(inputs) * max(1, _MIN_CALLS // len(inputs))
        self.call, self.turns = call, list(islice(cycle(inputs), calls))  # the graph reads their memory
        call(inputs[0])
        self.graph = torch.cuda.CUDAGraph()
        # A failed capture would leave its own stream current.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(self.graph):
            for given in self.turns:
                call(given)

    def microseconds(self) -> float:
        """Of one call."""
        return _between_events(self.graph.replay) / len(self.turns)


def copies_to_overflow_l2(bytes_read: int) -> int:
    return min(_L2_OVERFLOW * torch.cuda.get_device_properties().L2_cache_size // bytes_read + 1, _MAX_COPIES)


def median_microseconds(contenders: Mapping[str, Contender]) -> dict[str, float]:
    """The time of one call of each."""
    return time_in_turns({name: Recording(*contender) for name, contender in contenders.items()})


def time_in_turns(recordings: Mapping[Name, Recording]) -> dict[Name, float]:
    """Median microseconds. They take turns, since clocks fall as the GPU warms."""
    return _medians(recordings, [list(recordings)] * _ROUNDS)


def time_in_shuffled_turns(recordings: Mapping[Name, Recording], rounds: int) -> dict[Name, float]:
    """For kernels at the power limit, whose clock depends on who ran before. The orders are the same in every run."""
    rng = random.Random(0)
    return _medians(recordings, [rng.sample(list(recordings), len(recordings)) for _ in range(rounds)])


def host_microseconds(call: Callable[[], object], prepare: Callable[[], object], wait: bool = True) -> float:
    """The median time that an uncaptured call takes to return. A host that has to `wait` for the GPU starts cold."""

    def once() -> float:
        prepare()
        if wait:
            torch.cuda.synchronize()
        started = time.perf_counter()
        call()
        return (time.perf_counter() - started) * 1e6

    return median(once() for _ in range(_ROUNDS))


def device_microseconds(call: Callable[[], object], prepare: Callable[[], object], head_start: float) -> float:
    """The median time of its work on the GPU, which first spins for `head_start` microseconds as the host launches."""

    def once() -> float:
        prepare()
        torch.cuda._sleep(round(head_start * _CYCLES_PER_MICROSECOND))
        return _between_events(call)

    return median(once() for _ in range(_ROUNDS))


def _medians(recordings: Mapping[Name, Recording], orders: Sequence[Sequence[Name]]) -> dict[Name, float]:
    rounds = [{name: recordings[name].microseconds() for name in order} for order in orders]
    return {name: median(times[name] for times in rounds) for name in recordings}


def _between_events(launch: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    launch()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
