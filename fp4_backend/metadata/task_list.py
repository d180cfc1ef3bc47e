"""The decode kernel's work for one step, cut into tasks that balance over the GPU."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4_backend.tuning import DecodeSettings

MAX_CUTS = 1 << 14  # a step has at most this many parts beyond one a request
PARTS_PER_SHARE = 4  # at most, of one worker's even share of the step
PART_FIELDS = 5


class TaskList(NamedTuple):
    """A part is a range of one request's tiles. With each KV head and set of query rows it makes a task.

    A request's first part is open at the start, and its last at the end. Lengths and windows are
    applied by the kernel, so they decide how well a list balances, and never whether it is right.
    """

    counts: torch.Tensor  # int32: parts; requests in `many_parts`; tasks that the running kernel has drawn
    parts: torch.Tensor  # int32 [part, (request, first tile, stop tile, partial, first page)], longest first
    first_partials: torch.Tensor  # int32 [requests + 1]: a request's parts leave neighbouring partial results
    many_parts: torch.Tensor  # int32 [requests]: those whose partials take several programs to combine

    @classmethod
    def allocate(cls, max_requests: int, *, device: torch.device | str = "cpu") -> "TaskList":
        """Room for one plan at a time."""
        if max_requests < 1:
            raise ValueError(f"max_requests must be at least 1, not {max_requests}")
        shapes = (3,), (MAX_CUTS + max_requests, PART_FIELDS), (max_requests + 1,), (max_requests,)
        return cls(*(torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes))

    @property
    def max_requests(self) -> int:
        return len(self.many_parts)


@dataclass(frozen=True)
class DecodeShape:
    """What the host knows of a step. A captured launch depends on nothing else, so no length is here."""

    requests: int
    queries: int  # the most of any request
    kv_heads: int
    group: int
    settings: DecodeSettings

    @property
    def row_sets(self) -> int:
        return -(-self.queries * self.group // self.settings.rows)

    @property
    def parts_at_once(self) -> int:
        """How many parts keep every worker busy."""
        fitting = self.settings.workers // (self.kv_heads * self.row_sets)
        return max(1, min(fitting, MAX_CUTS // (PARTS_PER_SHARE + 1)))

    @property
    def few_parts(self) -> int:
        """The most that one warp combines. A small step has programs to spare for every request."""
        return 8 if self.requests * self.queries <= 4 else 32

    @property
    def max_parts(self) -> int:
        """Those of every share, of a last wave that is cut finer, and of each request's rest."""
        return self.parts_at_once * (PARTS_PER_SHARE + 1) + self.requests


@dataclass(frozen=True)
class DecodePlan:
    shape: DecodeShape
    tasks: TaskList
