"""Dividing a step's decodes into prefixes and suffixes, and telling the host when that pays.

A cascade has more launches, which a CUDA graph would make even with nothing shared. So the host must choose, and only
the device sees the page tables. It looks at every few steps, and reads each answer when it next looks: so it need not
wait, and all ranks choose alike.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch, Span
from fp4_backend.common.cascade.groups import MAX_REQUESTS, Cascade, Costs, Groups, can_save
from fp4_backend.common.tuning import tuning_table


class CascadePlan(NamedTuple):
    cascade: Cascade
    prefixes: Any  # each batch's plan, for the kernels of its kind of layer
    suffixes: Any


class _Look(NamedTuple):
    saved: torch.Tensor  # on the host
    arrived: torch.cuda.Event | None


class CascadePlanner:
    """For one kind of layer. Its buffers outlast a step, so a captured graph replays with the latest plan."""

    def __init__(self, max_requests: int, ring_depth: int, device: torch.device) -> None:
        self.max_requests, self.ring_depth, self.device = min(max_requests, MAX_REQUESTS), ring_depth, device
        self.groups = Groups.allocate(self.max_requests, device)
        self.pays = False
        self._suffix_tables: dict[int, torch.Tensor] = {}
        self._steps = 0
        self._look: _Look | None = None

    def decodes_of(self, batch: PagedBatch) -> Span:
        raise NotImplementedError

    def costs(self, requests: int, queries: int) -> Costs | None:
        """None if the kernels cannot take a cascade of so many."""
        raise NotImplementedError

    def plan_batches(self, cascade: Cascade) -> CascadePlan:
        raise NotImplementedError

    def serves(self, requests: int, queries: int) -> bool:
        """It depends on a step's shape alone, as a graph's launches do."""
        costs = self.costs(requests, queries) if 1 < requests <= self.max_requests else None
        return costs is not None and can_save(costs, requests, queries)

    def plan(self, batch: PagedBatch) -> CascadePlan | None:
        cascade = self._divide(batch)
        return cascade and self.plan_batches(cascade)

    def watch(self, batch: PagedBatch) -> None:
        """Before the step is planned. It keeps `pays` up to date."""
        table = tuning_table()["cascade"]
        self._steps += 1
        if self._steps % table["steps_between_looks"]:
            return
        look, self._look = self._look, None
        if look is not None and look.arrived is not None:
            look.arrived.synchronize()
        self.pays = look is not None and look.saved.item() >= table["least_saving_us"]
        if self._time_alone(batch) >= table["least_saving_us"] and self._divide(batch):
            saved = self.groups.saved.to("cpu", non_blocking=True, copy=True)
            arrived = torch.cuda.current_stream(self.device).record_event() if self.device.type == "cuda" else None
            self._look = _Look(saved, arrived)

    def _time_alone(self, batch: PagedBatch) -> float:
        """At most, of the step's decodes without a cascade."""
        span, lengths = self.decodes_of(batch), batch.host_lengths
        requests, queries = len(span.requests), span.max_query_len
        tokens = requests * batch.max_kv_len if lengths is None else int(lengths.kv_lens[:requests].sum())
        costs = self.costs(requests, queries)
        return 0 if costs is None else costs.alone(queries) * tokens / PAGE_TOKENS

    def _divide(self, batch: PagedBatch) -> Cascade | None:
        from fp4_backend.common.cascade.search import find_groups

        span, groups = self.decodes_of(batch), self.groups
        requests, queries = len(span.requests), span.max_query_len
        if not span.tokens or not self.serves(requests, queries):
            return None
        costs, suffix_table = self.costs(requests, queries), self._suffix_table(batch.page_table.shape[1])
        assert costs is not None
        find_groups(groups, suffix_table, batch, requests, self.ring_depth, costs)
        tensors = groups.query_offsets, groups.prefix_lens, batch.page_table, batch.slots
        spans = Span(range(0), range(0), 1), replace(span, max_query_len=len(span.tokens))
        suffixes = replace(batch, kv_lens=groups.suffix_lens, page_table=suffix_table, host_lengths=None)
        return Cascade(groups, PagedBatch(*tensors, *spans, batch.max_kv_len), suffixes)

    def _suffix_table(self, pages: int) -> torch.Tensor:
        """A graph may read any that was ever made, so there are few sizes."""
        width = 1 << (pages - 1).bit_length()
        if width not in self._suffix_tables:
            self._suffix_tables[width] = self.groups.depths.new_zeros(self.max_requests, width)
        return self._suffix_tables[width]
