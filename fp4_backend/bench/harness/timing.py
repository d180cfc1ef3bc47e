"""Timing GPU work without the host's launch costs or a warm L2."""

import gc
import random
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from statistics import median
from typing import Any, Protocol, Self, TypeVar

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
_HEAD_START_MICROSECONDS = 200  # beyond twice the host's time
_MAX_QUEUED_CALLS = 16  # the host would wait once about a thousand launches are queued
_QUEUE_ATTEMPTS = 4

Name = TypeVar("Name")


class Timed(Protocol):
    def microseconds(self) -> float:
        """Of one call."""


@dataclass(frozen=True)
class Method:
    """How a benchmark times its contenders. Their rounds interleave, since clocks fall as the GPU warms."""

    calls: int | None = None  # in one timing; None: whole passes over the inputs
    rounds: int = _ROUNDS
    shuffled: bool = False  # for kernels at the power limit, whose clock depends on who ran before
    captured: bool = True  # in a CUDA graph

    @classmethod
    def for_calls_of(cls, microseconds: float, *, captured: bool = True) -> Self:
        """Longer calls are made less often."""
        calls = min(max(round(_GRAPH_MICROSECONDS / microseconds), 1), _MAX_CALLS)
        rounds = min(max(round(_CONTENDER_MICROSECONDS / (calls * microseconds)), _MIN_ROUNDS), _ROUNDS)
        return cls(calls, rounds, shuffled=True, captured=captured)

    def record(self, call: Callable[[Any], object], inputs: Sequence[Any]) -> Timed:
        return (Recording if self.captured else QueuedCalls)(call, inputs, self.calls)

    def medians(self, recordings: Mapping[Name, Timed]) -> dict[Name, float]:
        """In microseconds. The orders are the same in every run."""
        rng, names = random.Random(0), list(recordings)
        orders = [rng.sample(names, len(names)) if self.shuffled else names for _ in range(self.rounds)]
        rounds = [{name: recordings[name].microseconds() for name in order} for order in orders]
        return {name: median(times[name] for times in rounds) for name in names}


class Recording:
    """A CUDA graph of a call on each of its inputs, or of so many `calls` that cycle through the inputs."""

    def __init__(self, call: Callable[[Any], object], inputs: Sequence[Any], calls: int | None = None) -> None:
        calls = calls or len(inputs) * max(1, _MIN_CALLS // len(inputs))
        self.call, self.inputs = call, list(islice(cycle(inputs), calls))  # the graph reads their memory
        call(inputs[0])
        self.graph = torch.cuda.CUDAGraph()
        # A failed capture would leave its own stream current.
        with _without_collection(), torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(self.graph):
            for given in self.inputs:
                call(given)

    def microseconds(self) -> float:
        """Of one call."""
        return _between_events(self.graph.replay) / len(self.inputs)


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing an earlier shape's graphs would end a capture."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


class QueuedCalls:
    """A `Recording` for calls that cannot be captured. The GPU spins until the host has launched them all."""

    def __init__(self, call: Callable[[Any], object], inputs: Sequence[Any], calls: int | None) -> None:
        self.call, self.inputs, self.calls = call, cycle(inputs), min(calls or _MIN_CALLS, _MAX_QUEUED_CALLS)
        self._launch()  # compiles, and fills the allocator's pool
        torch.cuda.synchronize()
        started = time.perf_counter()
        self._launch()
        self.head_start = head_start_for((time.perf_counter() - started) * 1e6)

    def microseconds(self) -> float:
        """Of one call. If the host is late in every attempt, some of its time counts."""
        for attempt in range(_QUEUE_ATTEMPTS):
            spun = torch.cuda.Event()
            _spin(self.head_start * 2**attempt)
            spun.record()
            elapsed = _between_events(partial(self._launch_before, spun))
            if self.was_ahead:
                break
        return elapsed / self.calls

    def _launch_before(self, spun: torch.cuda.Event) -> None:
        self._launch()
        self.was_ahead = not spun.query()

    def _launch(self) -> None:
        for given in islice(self.inputs, self.calls):
            self.call(given)


def head_start_for(host_time: float) -> float:
    """How long the GPU should spin for launches that take the host this many microseconds."""
    return 2 * host_time + _HEAD_START_MICROSECONDS


def copies_to_overflow_l2(bytes_read: int) -> int:
    return min(_L2_OVERFLOW * torch.cuda.get_device_properties().L2_cache_size // bytes_read + 1, _MAX_COPIES)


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
        _spin(head_start)
        return _between_events(call)

    return median(once() for _ in range(_ROUNDS))


def peak_bytes(call: Callable[[], object]) -> int:
    """The most that it has allocated at once."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def _spin(microseconds: float) -> None:
    torch.cuda._sleep(round(microseconds * _CYCLES_PER_MICROSECOND))


def _between_events(launch: Callable[[], object]) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    start.record()
    launch()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3
