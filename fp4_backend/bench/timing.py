"""Timing GPU work without the host's launch costs or a warm L2."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any, TypeVar

import torch

_ROUNDS = 15
_MIN_CALLS = 16
_MAX_COPIES = 64
_L2_OVERFLOW = 6

# A call, and the inputs that it takes in turn.
Contender = tuple[Callable[[Any], object], Sequence[Any]]
Name = TypeVar("Name")


class Recording:
    """A CUDA graph of a call on each of its inputs."""

    def __init__(self, call: Callable[[Any], object], inputs: Sequence[Any]) -> None:
        self.call, self.turns = call, list(inputs) * max(1, _MIN_CALLS // len(inputs))  # the graph reads their memory
        call(inputs[0])
        self.graph = torch.cuda.CUDAGraph()
        # A failed capture would leave its own stream current.
        with torch.cuda.stream(torch.cuda.current_stream()), torch.cuda.graph(self.graph):
            for given in self.turns:
                call(given)

    def microseconds(self) -> float:
        """Of one call."""
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        self.graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / len(self.turns)


def copies_to_overflow_l2(bytes_read: int) -> int:
    return min(_L2_OVERFLOW * torch.cuda.get_device_properties().L2_cache_size // bytes_read + 1, _MAX_COPIES)


def median_microseconds(contenders: Mapping[str, Contender]) -> dict[str, float]:
    """The time of one call of each."""
    return time_in_turns({name: Recording(*contender) for name, contender in contenders.items()})


def time_in_turns(recordings: Mapping[Name, Recording]) -> dict[Name, float]:
    """Median microseconds. They take turns, since clocks fall as the GPU warms."""
    rounds = [{name: recording.microseconds() for name, recording in recordings.items()} for _ in range(_ROUNDS)]
    return {name: median(times[name] for times in rounds) for name in recordings}
