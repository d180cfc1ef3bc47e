"""Copying the prefill kernel's padded outputs to their place, without touching the other kernels' rows."""

import torch
import triton
import triton.language as tl

from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, as_rows, row_pointers
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.dense.prefill.tasks import TABLE

_REQUESTS_AT_ONCE = tl.constexpr(256)
_VALUES_AT_ONCE = 8192


def narrow_outputs(wide: torch.Tensor, out: torch.Tensor, batch: PagedBatch, plan: PrefillPlan) -> None:
    span, (_, heads, value_size) = plan.shape.span, out.shape
    rows = min(triton.next_power_of_2(heads), _VALUES_AT_ONCE // value_size)
    _launch(
        (len(span.tokens), triton.cdiv(heads, rows)),
        out.device,
        as_rows(wide),
        as_rows(out),
        plan.table,
        batch.query_offsets,
        span.requests.start,
        len(span.requests),
        span.tokens.start,
        HEADS=heads,
        VALUE_SIZE=value_size,
        ROWS=rows,
    )


@triton.jit(
    do_not_specialize=["first_request", "num_requests", "first_token"],
    do_not_specialize_on_alignment=["query_offsets"],
)
def narrow_kernel(
    wide: Rows,
    out: Rows,
    table: tl.tensor,
    query_offsets: tl.tensor,
    first_request: tl.tensor,
    num_requests: tl.tensor,
    first_token: tl.tensor,
    HEADS: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The grid is (token, run of heads). The plan's table has no queries for the requests of another kernel."""
    token, request = first_token + tl.program_id(0), 0
    for first in range(0, num_requests, _REQUESTS_AT_ONCE):
        other = first + tl.arange(0, _REQUESTS_AT_ONCE)
        stops = tl.load(query_offsets + first_request + other + 1, other < num_requests, token + 1)
        request += tl.sum((stops <= token).to(tl.int32))
    if tl.load(table + TABLE.query_lens * (num_requests + 1) + request, request < num_requests, 0) > 0:
        head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
        rows = tl.load(row_pointers(wide, token, head, VALUE_SIZE), head < HEADS)
        tl.store(row_pointers(out, token, head, VALUE_SIZE), rows, head < HEADS)


_launch = Relauncher(narrow_kernel)
