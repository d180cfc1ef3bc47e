"""What the launchers of one attention call share."""

from typing import NamedTuple, Self

import torch

from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.device import DeviceInfo, KernelChoice
from fp4_backend.common.scoring import Scoring


class AttentionParams(NamedTuple):
    """One layer's attention in one step. Its tensors have been checked."""

    query: torch.Tensor
    chunk: tuple[torch.Tensor, torch.Tensor] | None  # this step's keys and values, which are read exactly
    cache: PagedCache
    batch: PagedBatch
    scoring: Scoring
    out: torch.Tensor
    lse: torch.Tensor | None
    gpu: DeviceInfo
    kernels: KernelChoice

    @property
    def group(self) -> int:
        return self.query.shape[1] // self.cache.kv_heads

    @property
    def exact_chunks(self) -> bool:
        return self.chunk is not None

    def keeping_query(self) -> Self:
        """For a launch that reads the query after another has written the output, which may be the same tensor."""
        return self._replace(query=self.query.clone()) if self.query.data_ptr() == self.out.data_ptr() else self
