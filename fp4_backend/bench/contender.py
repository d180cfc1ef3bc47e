"""What a kernel brings to a benchmark of one layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

Call = Callable[[Any], torch.Tensor]  # attention over one copy of the cache, into the workload's output


@dataclass(frozen=True)
class Entry:
    """A kernel that is ready to run. Its fastest setting counts."""

    settings: Mapping[str, Call]
    caches: Sequence[Any]  # copies, which together overflow L2
    bytes_read: int


class UnsupportedError(Exception):
    """A peer has no kernel for this GPU or this layer."""
