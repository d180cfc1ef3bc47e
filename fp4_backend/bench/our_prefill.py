"""FP4_STREAM as the contenders of `bench prefill`, and what its plan costs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from fp4_backend.bench.contender import Call, Entry
from fp4_backend.bench.labels import OURS, PLAIN_GRID, STREAMED, WITH_APPEND
from fp4_backend.bench.ours import copy_of, filled_cache
from fp4_backend.bench.prefill_report import PlanCost
from fp4_backend.bench.timing import device_microseconds, head_start_for, host_microseconds
from fp4_backend.bench.workload import Workload
from fp4_backend.cache import formats
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PagedBatch
from fp4_backend.dense.prefill.ops import forget_prefill_plans, plan_prefill
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.native.plan import NativePlan
from fp4_backend.paged import paged_append, paged_attention

_MAX_STREAMED_TOKENS = 2048  # every tile of queries unpacks the prefix again, so more would take long


class _Copy(NamedTuple):
    cache: PagedCache
    key: torch.Tensor
    value: torch.Tensor


def time_fresh_plan(make_plan: Callable[[], object]) -> tuple[float, float]:
    """Microseconds on the host, after a wait for the GPU, and on the GPU."""
    host = host_microseconds(make_plan, forget_prefill_plans)
    return host, device_microseconds(make_plan, forget_prefill_plans, head_start_for(host))


class OurPrefill:
    """A filled cache, and the ways to attend to it. An entry keeps its plan alive."""

    def __init__(self, work: Workload) -> None:
        self.work, heads, cache = work, work.heads, filled_cache(work)
        self.make_plan = partial(
            plan_prefill, work.batch, heads.query, heads.kv, heads.size, window=work.attention.window
        )
        self.plan = self.make_plan()
        new_rows = len(work.query) * heads.kv
        self.bytes_read = (work.rows_read - new_rows) * formats.token_bytes(heads.size) + new_rows * 4 * heads.size
        self.copies = [
            _Copy(copy_of(cache) if copy else cache, *work.rows_at(work.batch.slots))
            for copy in range(work.prefill_copies(self.bytes_read))
        ]

    def entries(self) -> dict[str, Entry]:
        batch = self.work.batch
        calls: dict[str, Call] = {
            OURS: partial(self._attend, batch, self.plan),
            PLAIN_GRID: partial(self._attend, batch, self.make_plan(balance=False)),
            WITH_APPEND: self._append_and_attend,
        }
        if self.work.has_prefix and batch.num_tokens <= _MAX_STREAMED_TOKENS:
            # Without the host's lengths, the call before the capture compiles the kernel that is captured.
            calls[STREAMED] = partial(self._attend, replace(batch, host_lengths=None), None)
        return {name: Entry({"default": call}, self.copies, self.bytes_read) for name, call in calls.items()}

    def entry_for(self, plan: PrefillPlan | NativePlan | None) -> Entry:
        return Entry({"default": partial(self._attend, self.work.batch, plan)}, self.copies, self.bytes_read)

    def plan_cost(self) -> PlanCost | None:
        if self.plan is None:
            return None
        host, gpu = time_fresh_plan(self.make_plan)
        return PlanCost(
            imbalance=self.plan.imbalance(),
            host_us=host,
            busy_host_us=host_microseconds(self.make_plan, forget_prefill_plans, wait=False),
            repeat_host_us=host_microseconds(self.make_plan, self.make_plan),
            gpu_us=gpu,
        )

    def _attend(self, batch: PagedBatch, plan: PrefillPlan | NativePlan | None, copy: _Copy) -> torch.Tensor:
        work = self.work
        return paged_attention(
            work.query,
            copy.cache,
            batch,
            key=copy.key,
            value=copy.value,
            window=work.attention.window,
            soft_cap=work.attention.soft_cap,
            sinks=work.sinks,
            out=work.out,
            prefill_plan=plan,
        )

    def _append_and_attend(self, copy: _Copy) -> torch.Tensor:
        paged_append(copy.key, copy.value, copy.cache, self.work.batch)
        return self._attend(self.work.batch, self.plan, copy)
