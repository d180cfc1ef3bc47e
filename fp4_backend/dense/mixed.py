"""Steps that mix decodes and prompts, planned so that one CUDA graph serves any of them.

A graph fixes each launch's grid and arguments. So the decode, wide and prefill kernels are all launched for all of its
requests, and read from buffers that outlast the step. There each sees the others' requests as padding.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fp4_backend.common.batch import PAGE_TOKENS, HostLengths, PagedBatch, Span
from fp4_backend.common.cascade.planner import CascadePlan
from fp4_backend.common.device import DeviceInfo, KernelChoice, upload
from fp4_backend.dense.decode.plan import DecodePlan, TaskList
from fp4_backend.dense.prefill.ops import make_plan
from fp4_backend.dense.prefill.plan import (
    CutTask,
    Layout,
    PrefillPlan,
    PrefillShape,
    Split,
    Table,
    lay_out,
    pages_in,
    with_bits,
)
from fp4_backend.dense.routing import (
    ChunkPlans,
    choose_wide,
    chunk_blocks,
    chunk_settings,
    decode_shape,
    plan_short,
    without,
)
from fp4_backend.dense.wide.plan import most_blocks, plan_wide
from fp4_backend.options import PrefillBits


class MixedPlans(NamedTuple):
    decodes: PagedBatch
    decode: DecodePlan
    prefills: PagedBatch  # it spans all of the graph's tokens
    prefill: ChunkPlans
    cascade: CascadePlan | None = None


def whole_graph(requests: int, tokens: int) -> Span:
    return Span(range(requests), range(tokens), tokens)


def fits_graph(
    shape: PrefillShape, lengths: HostLengths, gpu: DeviceInfo, kernels: KernelChoice, bits: PrefillBits
) -> bool:
    """A graph holds one round, so the prefixes that are unpacked must fit its workspace."""
    shape, chunks = with_bits(shape, gpu, bits), _without_decodes(lengths)
    is_wide, _ = choose_wide(shape, chunk_settings(shape, gpu, kernels), chunks)
    return lay_out(shape, without(chunks, is_wide)).rounds == 1


class MixedBuffers:
    """For one kind of layer, and the graph of `shape.span`."""

    def __init__(
        self, shape: PrefillShape, device: torch.device, gpu: DeviceInfo, kernels: KernelChoice, bits: PrefillBits
    ) -> None:
        def zeros(*size: int) -> torch.Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        self.shape, shape = shape, with_bits(shape, gpu, bits)
        requests, settings = len(shape.span.requests), shape.settings
        self.query_offsets, self.kv_lens = zeros(requests + 1), zeros(requests)
        most_tasks = (len(shape.span.tokens) * shape.group // settings.rows + requests) * shape.kv_heads
        table, pages = (
            np.zeros((len(Table._fields), requests + 1), np.int64),
            pages_in(settings.round_bytes, shape.head_size),
        )
        self.prefill = PrefillPlan(
            shape,
            Layout(table, most_tasks, rounds=1, round_pages=pages, workspace_pages=pages, may_cut=True),
            torch.tensor(table, device=device),
            zeros(most_tasks + settings.workers, len(Split._fields)),
            zeros(1, settings.workers + 1),
            zeros(1, settings.workers, len(CutTask._fields)),
        )
        wide = chunk_settings(shape, gpu, kernels)
        most = min(chunk_blocks(shape, wide).requests, most_blocks(wide, shape.kv_heads, shape.group, shape.head_size))
        blocks, self.gpu, self.kernels = chunk_blocks(shape, wide, most), gpu, kernels
        self.wide = DecodePlan(blocks, TaskList.for_shape(blocks, device))

    def plan(self, batch: PagedBatch, tasks: TaskList, repairs: bool) -> MixedPlans:
        assert batch.host_lengths is not None
        shape, nothing, chunks = self.prefill.shape, Span(range(0), range(0), 1), _without_decodes(batch.host_lengths)
        is_wide, blocks = choose_wide(shape, self.wide.shape.settings, chunks)
        self._plan_prefills(without(chunks, is_wide))
        if blocks:
            chosen = upload(is_wide, batch.kv_lens.device)
            plan_wide(
                self.wide.shape, batch, shape.span.requests, shape.window, shape.exact_chunks, chosen, self.wide.tasks
            )
        else:
            self.wide.tasks.counts.zero_()
        tensors = batch.query_offsets, batch.kv_lens, batch.page_table, batch.slots
        prefills = PagedBatch(*tensors, nothing, shape.span, batch.page_table.shape[1] * PAGE_TOKENS)

        count, requests = len(batch.decodes.requests), batch.num_requests
        torch.clamp_max(batch.query_offsets[: requests + 1], count, out=self.query_offsets)
        self.kv_lens[:count], self.kv_lens[count:] = batch.kv_lens[:count], 0
        tokens = min(requests, len(shape.span.tokens))
        spans = Span(range(requests), range(tokens), 1), Span(range(requests, requests), range(tokens, tokens), 0)
        decodes = replace(
            prefills, query_offsets=self.query_offsets, kv_lens=self.kv_lens, decodes=spans[0], prefills=spans[1]
        )
        layer = shape.kv_heads * shape.group, shape.kv_heads, shape.head_size, self.gpu, self.kernels
        # With no task, the decode kernel would not wait for the append, and nor would the kernels after it.
        decode = plan_short(decode_shape(decodes, *layer, repairs), decodes, shape.window, tasks, max(count, 1))
        return MixedPlans(decodes, decode, prefills, ChunkPlans(self.shape, self.wide, self.prefill))

    def _plan_prefills(self, lengths: HostLengths) -> None:
        kept = self.prefill
        assert kept.cut_tasks is not None
        if not lengths.query_lens.any():
            for buffer in kept.table, kept.offsets, kept.cut_tasks:
                buffer.zero_()
            return
        plan = make_plan(kept.shape, lengths, kept.table.device, balance=True)
        if plan.layout.rounds > 1:
            raise ValueError("this step's cached prefixes do not fit a graph; ask fits_graph, and else call plan")
        kept.table.copy_(plan.table)
        kept.offsets.copy_(plan.offsets)
        kept.splits[: len(plan.splits)] = plan.splits
        kept.cut_tasks[...] = 0 if plan.cut_tasks is None else plan.cut_tasks


def _without_decodes(lengths: HostLengths) -> HostLengths:
    return without(lengths, np.logical_and.accumulate(lengths.query_lens == 1))
