"""The decode kernel's work for one step, cut into tasks that balance over the GPU.

Splits are few, since each task rotates its queries and waits for memory before it streams.
"""

from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

import torch

from fp4_backend.cache import formats
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.tuning import registers_for, tuning_table

_NARROW_ROWS, _WIDE_ROWS = 8, 16
_SHARED_BYTES_BESIDE_TILES = 2560  # the anchors' scores, padding, and what CUDA reserves for a block

MAX_CUTS = 1 << 14  # a step has at most this many splits beyond one a request
SPLITS_PER_SHARE = 4  # at most, of one worker's even share of the step
SPLIT_FIELDS, BLOCK_FIELDS = 5, 4

Worker = Literal["narrow", "direct", "staged", "portable"]


@dataclass(frozen=True)
class DecodeSettings:
    rows: int  # query rows that one worker holds
    registers: int
    stages: int
    workers: int  # on the whole GPU, all resident at once
    short_tiles: int
    min_tiles: int
    combine_tiles: int
    worker: Worker = "narrow"  # the decode kernel's, or a wide one

    @property
    def wide(self) -> bool:
        return self.worker != "narrow"


@cache
def decode_settings(gpu: DeviceInfo, head_size: int, query_rows: int) -> DecodeSettings | None:
    """For requests with up to `query_rows` queries times heads on each KV head. None if a warp cannot hold a head."""
    table = tuning_table()
    tuned = table["gpus"][next((name for name in table["gpus"] if name in gpu.name.split()), table["other_gpus"])]
    rows = _WIDE_ROWS if query_rows > _NARROW_ROWS and f"{head_size}x{_WIDE_ROWS}" in tuned["kernels"] else _NARROW_ROWS
    if (kernel := tuned["kernels"].get(f"{head_size}x{rows}")) is None:
        return None
    tile_bytes = 2 * head_size * formats.PLANE_BYTES + formats.TERMS_BYTES  # at most
    shared_bytes = kernel["stages"] * tile_bytes + _SHARED_BYTES_BESIDE_TILES
    warps = max(1, min(kernel["warps"], gpu.shared_memory_bytes // shared_bytes))
    return DecodeSettings(rows, registers_for(warps), kernel["stages"], warps * gpu.multiprocessors, **tuned["splits"])


class TaskList(NamedTuple):
    """A split is a range of one request's tiles. With each KV head and set of query rows it makes a task.

    A request's first split is open at the start, and its last at the end. Lengths and windows are
    applied by the kernel, so they decide how well a list balances, and never whether it is right.
    For the wide kernel, a block of a request's queries stands wherever a request is named.
    """

    counts: torch.Tensor  # int32: splits; requests in `many_splits`; tasks that the running kernel has drawn; blocks
    splits: torch.Tensor  # int32 [split, (request, first tile, stop tile, partial, first page)], longest first
    first_partials: torch.Tensor  # int32 [requests + 1]: a request's splits leave neighbouring partial results
    many_splits: torch.Tensor  # int32 [requests]: those whose partials take several programs to combine
    blocks: torch.Tensor  # int32 [block, (request, first query, first tile, tiles)]

    @classmethod
    def allocate(cls, max_requests: int, *, device: torch.device | str = "cpu") -> "TaskList":
        """Buffers for one plan at a time."""
        if max_requests < 1:
            raise ValueError(f"max_requests must be at least 1, not {max_requests}")
        return cls._of_size(max_requests, MAX_CUTS + max_requests, device)

    @classmethod
    def for_shape(cls, shape: "DecodeShape", device: torch.device) -> "TaskList":
        return cls._of_size(shape.requests, shape.max_splits, device)

    @classmethod
    def _of_size(cls, requests: int, splits: int, device: torch.device | str) -> "TaskList":
        shapes = (4,), (splits, SPLIT_FIELDS), (requests + 1,), (requests,), (requests, BLOCK_FIELDS)
        return cls(*(torch.empty(shape, dtype=torch.int32, device=device) for shape in shapes))

    @property
    def max_requests(self) -> int:
        return len(self.many_splits)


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
    def splits_at_once(self) -> int:
        """How many splits keep every worker busy."""
        fitting = self.settings.workers // (self.kv_heads * self.row_sets)
        return max(1, min(fitting, MAX_CUTS // (SPLITS_PER_SHARE + 1)))

    @property
    def few_splits(self) -> int:
        """The most that one warp combines. A small step has programs to spare for every request."""
        return 16 if self.settings.wide else 8 if self.requests * self.queries <= 4 else 32

    @property
    def max_splits(self) -> int:
        """Those of every share, of a last wave that is cut finer, and of each request's rest."""
        return self.splits_at_once * (SPLITS_PER_SHARE + 1) + self.requests


@dataclass(frozen=True)
class DecodePlan:
    shape: DecodeShape
    tasks: TaskList
    unread: int = 0  # of each request's last tokens, by the wide kernel
