"""The groups of a step that share a prefix, and what makes one worth forming."""

from functools import cache
from typing import NamedTuple

import torch

from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.tuning import tuning_table
from fp4_backend.options import RING_DEPTHS

MAX_REQUESTS = 1024  # a program holds a number for each
RUN_PAGES = 2  # a prefix ends where a step of the widest latent kernel does
UNREAD = 1 << 20  # more than any group's queries and the ring's depth


class Costs(NamedTuple):
    """Of reading one page, for each task of so many query rows. Times are in microseconds."""

    token_rows: int
    own_rows: int
    own_time: float
    group_rows: int
    group_time: float

    @classmethod
    def estimate(cls, kernel: str, width: float, token_rows: int, own_rows: int, group_rows: int) -> "Costs":
        """`width` is how many times larger the layer's tokens are than those that the tuning table timed."""
        table = tuning_table()["cascade"]
        row_time, unpacking = table[kernel]["row_us"] * width, table[kernel]["unpacking_rows"]
        group_time = (unpacking + group_rows) * row_time * table["margin"]
        return cls(token_rows, own_rows, (unpacking + own_rows) * row_time, group_rows, group_time)

    def alone(self, queries: int) -> float:
        return -(-queries * self.token_rows // self.own_rows) * self.own_time

    def together(self, queries: int) -> float:
        return -(-queries * self.token_rows // self.group_rows) * self.group_time


@cache
def can_save(costs: Costs, requests: int, queries: int) -> bool:
    """Whether some group of these requests would. One with a request for each of a task's rows fills its tasks."""
    sizes = range(2, min(requests, costs.group_rows) + 1)
    return any(size * costs.alone(queries) > costs.together(size * queries) for size in sizes)


class Groups(NamedTuple):
    """Buffers for one plan at a time, by request unless said. A group's leader is its first request."""

    depths: torch.Tensor  # the pages that it would like to share
    firsts: torch.Tensor  # the first request that has those pages too
    leaders: torch.Tensor  # negative outside a group
    places: torch.Tensor  # of its queries, among its group's
    sizes: torch.Tensor  # the queries of the group that it leads
    savings: torch.Tensor  # the microseconds that this group saves a layer
    leads: torch.Tensor
    query_offsets: torch.Tensor  # of the groups
    prefix_lens: torch.Tensor
    suffix_lens: torch.Tensor
    tokens: torch.Tensor  # for each of the groups' queries, which of the step's it is
    saved: torch.Tensor  # [1]: by all groups

    @classmethod
    def allocate(cls, requests: int, device: torch.device) -> "Groups":
        sizes = {"query_offsets": requests + 1, "tokens": requests * RING_DEPTHS[-1], "saved": 1}
        types = {"savings": torch.float32, "saved": torch.float32, "leads": torch.bool}
        return cls._make(
            torch.zeros(sizes.get(name, requests), dtype=types.get(name, torch.int32), device=device)
            for name in cls._fields
        )


class Cascade(NamedTuple):
    """A step's decodes as two batches, whose results merge by their log-sum-exp.

    In `prefixes`, a leader has its whole group's queries, and other requests have none. Its length counts UNREAD tokens
    after the prefix, so that the kernels find every key before every query, and none of them recent.
    In `suffixes`, each request begins after its group's prefix.
    """

    groups: Groups
    prefixes: PagedBatch
    suffixes: PagedBatch
