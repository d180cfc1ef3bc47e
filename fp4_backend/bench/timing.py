"""Timing GPU work without the host's launch costs or a warm L2."""

from collections.abc import Callable, Sequence
from statistics import median
from typing import TypeVar

import torch

_REPLAYS = 15
_MIN_CALLS = 16
_MAX_COPIES = 64
_L2_OVERFLOW = 6

Input = TypeVar("Input")


def copies_to_overflow_l2(bytes_read: int) -> int:
    return min(_L2_OVERFLOW * torch.cuda.get_device_properties().L2_cache_size // bytes_read + 1, _MAX_COPIES)


def microseconds(call: Callable[[Input], object], inputs: Sequence[Input]) -> float:
    """The median time of one call, from a CUDA graph that makes it on each input in turn."""
    calls = list(inputs) * max(1, _MIN_CALLS // len(inputs))
    call(inputs[0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for given in calls:
            call(given)
    times = []
    for _ in range(_REPLAYS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return median(times) * 1e3 / len(calls)
