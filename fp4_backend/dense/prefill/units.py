"""Finding units and rounds in a prefill plan's table. Units are numbered by request, then by KV head."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.common.batch import PagedBatch
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.dense.prefill.tasks import TABLE


class Units(NamedTuple):
    table: tl.tensor
    num_requests: tl.tensor
    kv_heads: tl.tensor
    round_pages: tl.tensor


class Unit(NamedTuple):
    request: tl.tensor  # counted from the plan's first
    kv_head: tl.tensor


class Round(NamedTuple):
    """One of a plan's, and its batch, as one argument of the kernels that fill the workspace."""

    table: torch.Tensor
    first_request: int
    num_requests: int
    kv_heads: int
    round_pages: int
    number: int
    query_offsets: torch.Tensor
    kv_lens: torch.Tensor
    page_table: torch.Tensor
    table_stride: int


def round_of(plan: PrefillPlan, batch: PagedBatch, number: int) -> Round:
    requests, table = plan.shape.span.requests, batch.page_table
    units = plan.table, requests.start, len(requests), plan.shape.kv_heads, plan.layout.round_pages
    return Round(*units, number, batch.query_offsets, batch.kv_lens, table, table.stride(0))


@triton.jit
def units_of(this_round: Round) -> Units:
    return Units(this_round.table, this_round.num_requests, this_round.kv_heads, this_round.round_pages)


@triton.jit
def look_up(units: Units, ROW: tl.constexpr, request: tl.tensor) -> tl.tensor:
    return tl.load(units.table + ROW * (units.num_requests + 1) + request)


@triton.jit
def total(units: Units, SUMS: tl.constexpr) -> tl.tensor:
    return look_up(units, SUMS, units.num_requests) * units.kv_heads


@triton.jit
def extent(units: Units, unit: Unit, SUMS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The number of a unit's first task, page or key, and how many it has."""
    before = look_up(units, SUMS, unit.request)
    count = look_up(units, SUMS, unit.request + 1) - before
    return before * units.kv_heads + unit.kv_head * count, count.to(tl.int32)


@triton.jit
def unit_at(units: Units, SUMS: tl.constexpr, number: tl.tensor) -> Unit:
    """The one that has the task or page of this number, by binary search."""
    request, span = (number * 0).to(tl.int32), units.num_requests
    while span > 1:
        half = span // 2
        request = tl.where(look_up(units, SUMS, request + half) * units.kv_heads <= number, request + half, request)
        span -= half
    first, count = extent(units, Unit(request, request * 0), SUMS)
    return Unit(request, (number - first).to(tl.int32) // count)


@triton.jit
def round_starts(units: Units, this_round: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A round's first page and first task. After the last round, their totals."""
    page = this_round.to(tl.int64) * units.round_pages
    first_page, first_task = total(units, TABLE.pages_before), total(units, TABLE.tasks_before)
    if this_round == 0:
        first_page, first_task = page, page
    elif page < first_page:
        unit = unit_at(units, TABLE.pages_before, page)
        first_page, first_task = extent(units, unit, TABLE.pages_before)[0], extent(units, unit, TABLE.tasks_before)[0]
    return first_page, first_task.to(tl.int32)


@triton.jit
def share_of_round(units: Units, this_round: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The round's first page, and where this program's run of its workspace pages starts and stops."""
    round_start = round_starts(units, this_round)[0]
    num_pages = (round_starts(units, this_round + 1)[0] - round_start).to(tl.int32)
    share = tl.cdiv(num_pages, tl.num_programs(0))
    return round_start, tl.program_id(0) * share, tl.minimum((tl.program_id(0) + 1) * share, num_pages)


@triton.jit
def segment_at(units: Units, round_start: tl.tensor, index: tl.tensor) -> tuple[Unit, tl.tensor, tl.tensor]:
    """The unit that has this page of the workspace, its first page there, and how many it has."""
    unit = unit_at(units, TABLE.pages_before, round_start + index)
    first_page, pages = extent(units, unit, TABLE.pages_before)
    return unit, (first_page - round_start).to(tl.int32), pages
