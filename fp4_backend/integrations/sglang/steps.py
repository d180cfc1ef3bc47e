"""Once a step, for all layers that share a page table: SGLang's `ForwardBatch` as a planned batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch, PlannedBatch
from fp4_backend.common.device import upload
from fp4_backend.planner import StepPlanner


class Requests(NamedTuple):
    """A step's requests, without a graph's padding."""

    query_lens: np.ndarray
    host_kv_lens: np.ndarray
    kv_lens: torch.Tensor
    rows: torch.Tensor  # of SGLang's table of slots
    slots: torch.Tensor


def read_requests(batch: Any, draft_step: int | None = None, draft_steps: int = 1) -> Requests:
    """A draft model's steps are all planned from one batch, which has a slot for each request and step."""
    mode, count = batch.forward_mode, batch.batch_size - getattr(batch, "num_padding", 0)
    uncounted = 0  # tokens of this step that SGLang's lengths leave out
    if draft_step is not None:
        query_lens, uncounted = np.ones(count, np.int64), draft_step + 1
    elif mode.is_target_verify():
        uncounted = batch.spec_info.draft_token_num
        query_lens = np.full(count, uncounted)
    else:
        query_lens = np.ones(count, np.int64) if mode.is_decode_or_idle() else np.array(batch.extend_seq_lens_cpu)
    kv_lens = batch.seq_lens[:count] + uncounted if uncounted else batch.seq_lens[:count]
    slots = batch.out_cache_loc[draft_step or 0 :: draft_steps][: query_lens.sum()]
    host_kv_lens = batch.seq_lens_cpu[:count].numpy() + uncounted
    return Requests(query_lens, host_kv_lens, kv_lens, batch.req_pool_indices[:count], slots)


class Buffers(NamedTuple):
    """The tensors of a `PagedBatch`."""

    query_offsets: torch.Tensor
    kv_lens: torch.Tensor
    page_table: torch.Tensor
    slots: torch.Tensor


class Steps:
    """`translate` gives the slots of these layers' pool for those in SGLang's `table`, which has one for each token."""

    def __init__(
        self, planner: StepPlanner, table: torch.Tensor, translate: Callable[[torch.Tensor], torch.Tensor] | None
    ) -> None:
        self.planner, self.translate = planner, translate or (lambda slots: slots)
        self.page_starts = table[:, ::PAGE_TOKENS]
        self.held: Buffers | None = None

    def allocate_for_graphs(self, requests: int, tokens: int) -> None:
        zeros, pages = self.page_starts.new_zeros, self.page_starts.shape[1]
        self.held = Buffers(zeros(requests + 1), zeros(requests), zeros(requests, pages), zeros(tokens).long())

    def plan(self, requests: Requests) -> PlannedBatch:
        return self._plan(requests.query_lens, requests.host_kv_lens, self._tensors(requests, requests.query_lens))

    def plan_for_graph(self, requests: Requests, padded_to: int) -> PlannedBatch:
        """In buffers that a graph has captured. Its requests all have the same number of queries."""
        assert self.held is not None
        count, tokens = len(requests.rows), padded_to * int(requests.query_lens[0])
        query_lens, host_kv_lens = (np.pad(lens, (0, padded_to - count)) for lens in requests[:2])
        new, held = self._tensors(requests, query_lens), self.held
        held.query_offsets[: padded_to + 1] = new.query_offsets
        held.page_table[:count, : new.page_table.shape[1]] = new.page_table
        held.kv_lens[:count], held.slots[: len(new.slots)] = new.kv_lens, new.slots
        if count < padded_to:
            held.kv_lens[count:padded_to].zero_()
            held.slots[len(new.slots) : tokens].fill_(-1)
        sizes = padded_to + 1, padded_to, padded_to, tokens
        used = Buffers(*(tensor[:size] for tensor, size in zip(held, sizes, strict=True)))
        return self._plan(query_lens, host_kv_lens, used)

    def _tensors(self, requests: Requests, query_lens: np.ndarray) -> Buffers:
        pages = -(-int(requests.host_kv_lens.max(initial=1)) // PAGE_TOKENS)
        table = self.translate(self.page_starts[:, :pages][requests.rows]).int() // PAGE_TOKENS
        slots = self.translate(requests.slots).long()
        slots = slots.masked_fill(slots < PAGE_TOKENS, -1)  # SGLang's dummy steps write to the first page
        return Buffers(upload(_offsets(query_lens), table.device), requests.kv_lens.int(), table, slots)

    def _plan(self, query_lens: np.ndarray, host_kv_lens: np.ndarray, tensors: Buffers) -> PlannedBatch:
        longest = tensors.page_table.shape[1] * PAGE_TOKENS
        host_offsets, bounds = map(torch.from_numpy, (_offsets(query_lens), host_kv_lens))
        return self.planner.plan(PagedBatch.from_offsets(host_offsets, *tensors, longest, host_kv_lens=bounds))


def _offsets(lens: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], lens.cumsum()], dtype=np.int32)
