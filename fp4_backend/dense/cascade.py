"""Decodes whose shared prefixes the wide kernel reads, once for each group."""

from dataclasses import replace

import torch

from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import PagedBatch, Span
from fp4_backend.common.cascade.groups import UNREAD, Cascade, Costs
from fp4_backend.common.cascade.planner import CascadePlan, CascadePlanner
from fp4_backend.common.device import DeviceInfo, KernelChoice
from fp4_backend.common.scoring import NO_WINDOW, allocate_lse
from fp4_backend.common.tuning import tuning_table
from fp4_backend.dense.decode.plan import DecodeShape, TaskList
from fp4_backend.dense.ops import attend_to_decodes
from fp4_backend.dense.routing import decode_shape, plan_short, short_settings
from fp4_backend.dense.wide.plan import block_queries, most_blocks, plan_wide, wide_settings

_TIMED_HEAD_SIZE = 128


class DenseCascadePlanner(CascadePlanner):
    def __init__(
        self,
        heads: tuple[int, int, int],
        max_requests: int,
        ring_depth: int,
        device: torch.device,
        gpu: DeviceInfo,
        kernels: KernelChoice,
    ) -> None:
        """`heads` is the numbers of query and KV heads, and their size."""
        super().__init__(max_requests, ring_depth, device)
        self.heads, self.gpu, self.kernels = heads, gpu, kernels
        self.group, self.kv_heads, self.head_size = heads[0] // heads[1], heads[1], heads[2]
        self.wide = wide_settings(gpu, self.head_size, tuning_table()["cascade"]["rows"], kernels.decode == "gluon")
        self.most_blocks = most_blocks(self.wide, self.kv_heads, self.group, self.head_size)
        self.prefix_tasks = TaskList.allocate(self.most_blocks, device=device)
        self.suffix_tasks = TaskList.allocate(self.max_requests, device=device)

    def decodes_of(self, batch: PagedBatch) -> Span:
        return batch.short

    def costs(self, requests: int, queries: int) -> Costs | None:
        costs = self._costs(queries)
        return costs if self._blocks(requests, queries, costs).requests <= self.most_blocks else None

    def plan_batches(self, cascade: Cascade) -> CascadePlan:
        groups, prefixes, suffixes = cascade
        own = decode_shape(suffixes, *self.heads, self.gpu, self.kernels, repairs=False)
        blocks = self._blocks(own.requests, own.queries, self._costs(own.queries))
        return CascadePlan(
            cascade,
            plan_wide(blocks, prefixes, range(own.requests), NO_WINDOW, False, groups.leads, self.prefix_tasks, UNREAD),
            plan_short(own, suffixes, NO_WINDOW, self.suffix_tasks),
        )

    def _costs(self, queries: int) -> Costs:
        own = short_settings(self.gpu, self.head_size, queries * self.group, self.kernels, repairs=False)
        width = self.kv_heads * self.head_size / _TIMED_HEAD_SIZE
        return Costs.estimate("dense", width, self.group, own.rows, self.wide.rows)

    def _blocks(self, requests: int, queries: int, costs: Costs) -> DecodeShape:
        """As many as the groups could have. Each has enough requests to pay for a task."""
        groups, in_block = int(requests * costs.alone(queries) / costs.group_time), block_queries(self.wide, self.group)
        blocks = requests * queries // in_block + min(groups, requests // 2) + 1
        return DecodeShape(blocks, in_block, self.kv_heads, self.group, self.wide)


def attend_in_cascade(params: AttentionParams, plan: CascadePlan) -> None:
    from fp4_backend.common.cascade.rows import gather_queries, merge_prefixes
    from fp4_backend.dense.wide.ops import wide_attention

    cascade, gpu = plan.cascade, params.gpu
    grouped = gather_queries(cascade, params.query, gpu)
    grouped_lse, scoring = allocate_lse(grouped), replace(params.scoring, sinks=None)  # sinks join the suffixes
    grouped_out = grouped[..., : params.cache.value_size]
    in_prefixes = params._replace(query=grouped, chunk=None, scoring=scoring, out=grouped_out, lse=grouped_lse)
    wide_attention(in_prefixes._replace(batch=cascade.prefixes), plan.prefixes, cascade.prefixes.prefills)
    lse = allocate_lse(params.out) if params.lse is None else params.lse
    attend_to_decodes(params._replace(batch=cascade.suffixes, lse=lse), plan.suffixes)
    merge_prefixes(cascade, (grouped_out, grouped_lse), (params.out, lse), gpu)
