"""A step's latent decodes, laid end to end and cut into one equal share for each worker.

A request is served in passes, each of as many queries as a task's rows hold. A pass costs its steps
through the pages, and two more for its queries, the ring and its results.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.tuning import registers_for, tuning_table
from fp4_backend.options import RING_DEPTHS

MAX_WORKERS = 1 << 10
SHARE_FIELDS, TOKEN_FIELDS = 3, 3


@dataclass(frozen=True)
class LatentSettings:
    rows: int  # query rows of a task
    warps: int
    step_tokens: int  # that a worker attends to at once
    registers: int
    programs: int  # on the whole GPU, all resident at once
    tuned: bool  # Hopper's kernel, or the portable one


@cache
def latent_settings(gpu: DeviceInfo, query_rows: int, tuned: bool) -> LatentSettings:
    """The narrowest kernel that holds a request's queries times heads, or else the widest."""
    kernels = tuning_table()["latent"]["hopper" if tuned else "portable"]
    kernel = next((kernel for kernel in kernels if kernel["rows"] >= query_rows), kernels[-1])
    rows, warps, programs = kernel["rows"], kernel["warps"], kernel["programs"]
    return LatentSettings(
        rows, warps, kernel["step_tokens"], registers_for(warps * programs), programs * gpu.multiprocessors, tuned
    )


class LatentShares(NamedTuple):
    """The buffers of a plan. They outlast a step where a CUDA graph reads them."""

    workers: torch.Tensor  # int32 [worker, (first request, cost of it that earlier workers take, own cost)]
    tokens: torch.Tensor  # int32 [token, (request, first worker, workers)]
    num_tokens: torch.Tensor  # int32 [1]; further ones are a graph's padding

    @classmethod
    def allocate(cls, max_requests: int, *, device: torch.device | str = "cpu") -> "LatentShares":
        """Buffers for one plan at a time."""
        if max_requests < 1:
            raise ValueError(f"max_requests must be at least 1, not {max_requests}")
        shapes = (MAX_WORKERS, SHARE_FIELDS), (max_requests * RING_DEPTHS[-1], TOKEN_FIELDS), (1,)
        return cls(*(torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes))

    @property
    def max_requests(self) -> int:
        return len(self.tokens) // RING_DEPTHS[-1]


@dataclass(frozen=True)
class LatentShape:
    """What the host knows of a step. A captured launch depends on nothing else, so no length is here."""

    heads: int
    latent_size: int
    settings: LatentSettings

    @property
    def pass_queries(self) -> int:
        return max(1, self.settings.rows // self.heads)

    @property
    def row_sets(self) -> int:
        """The programs of a worker. They read the same pages at the same time, for different heads."""
        return -(-self.heads // self.settings.rows)

    @property
    def workers(self) -> int:
        return max(1, min(self.settings.programs // self.row_sets, MAX_WORKERS))


@dataclass(frozen=True)
class LatentPlan:
    shape: LatentShape
    shares: LatentShares
    unread: int = 0  # of each request's last tokens. What is read must then be whole steps
