"""One worker's place among any number, with no other process and no connection."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import MagicMock, patch

import torch

from fp4_backend.integrations.vllm.names import GroupCoordinator

parallel_state = sys.modules[GroupCoordinator.__module__]


@contextmanager
def as_rank(rank: int, parallel: Any) -> Iterator[None]:
    """vLLM lays out its groups as ever, and layers take their shards from those."""

    class Group(GroupCoordinator):
        def __init__(self, group_ranks: list[list[int]], *others: object, **keywords: object) -> None:
            self.ranks = next(ranks for ranks in group_ranks if rank in ranks)
            self.rank, self.rank_in_group, self.world_size = rank, self.ranks.index(rank), len(self.ranks)
            self.local_rank, self.device, self.unique_name = 0, torch.device("cpu"), "planned"
            self.cpu_group = self.device_group = MagicMock(
                size=lambda: self.world_size, rank=lambda: self.rank_in_group
            )
            self.device_communicator = None

    world = parallel.world_size_across_dp
    answers = {"is_initialized": lambda: True, "get_world_size": lambda: world, "get_rank": lambda: rank}
    state = {"GroupCoordinator": Group, "_WORLD": Group([list(range(world))]), "_NODE_COUNT": parallel.nnodes}
    with patch.dict(vars(parallel_state), state):
        with patch.dict(vars(torch.distributed), answers):
            parallel_state.initialize_model_parallel(
                parallel.tensor_parallel_size,
                parallel.pipeline_parallel_size,
                parallel.prefill_context_parallel_size,
                parallel.decode_context_parallel_size,
                backend="nccl",
            )
        yield
