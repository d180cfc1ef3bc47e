"""Timing GPU work without the host's launch costs or a warm L2."""

from collections.abc import Callable, Mapping, Sequence
from statistics import median
from typing import Any

import torch

_ROUNDS = 15
_MIN_CALLS = 16
_MAX_COPIES = 64
_L2_OVERFLOW = 6

# A call, and the inputs that it takes in turn.
Contender = tuple[Callable[[Any], object], Sequence[Any]]


def copies_to_overflow_l2(bytes_read: int) -> int:
    return min(_L2_OVERFLOW * torch.cuda.get_device_properties().L2_cache_size // bytes_read + 1, _MAX_COPIES)


def median_microseconds(contenders: Mapping[str, Contender]) -> dict[str, float]:
    """The time of one call of each. Their CUDA graphs take turns, since clocks fall as the GPU warms."""
    graphs = {name: _capture(*contender) for name, contender in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(_ROUNDS):
        for name, (graph, calls) in graphs.items():
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1e3 / calls)
    return {name: median(rounds) for name, rounds in times.items()}


def _capture(call: Callable[[Any], object], inputs: Sequence[Any]) -> tuple[torch.cuda.CUDAGraph, int]:
    turns = list(inputs) * max(1, _MIN_CALLS // len(inputs))
    call(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for given in turns:
            call(given)
    return graph, len(turns)
