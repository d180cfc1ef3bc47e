"""Storing what a decode task found: a partial result for the combine, or the request's whole output."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4_backend.cache.kernels.operands import BY_ROW, dim_at
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import Partials, store_lse
from fp4_backend.common.kernels.rows import Rows, row_starts
from fp4_backend.dense.decode.tasks import Task, name_rows


class PartialPointers(NamedTuple):
    """Pointers to a task's partial result, each followed by which rows exist."""

    outputs: gl.tensor
    output_rows: gl.tensor
    log_sums: gl.tensor
    log_sum_rows: gl.tensor


@gluon.jit
def unsmooth(output: gl.tensor, scales: gl.tensor | None, kv_head: gl.tensor) -> gl.tensor:
    """[row, stored index] times the values' scales."""
    if scales is not None:
        dim = dim_at(gl.arange(0, output.shape[1], gl.SliceLayout(0, output.type.layout))[None, :], output.shape[1])
        output *= gl.load(scales + kv_head * output.shape[1] + dim)
    return output


@gluon.jit
def partial_pointers(
    output: gl.tensor,
    task: Task,
    partials: Partials,
    partial: gl.tensor,
    max_splits: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> PartialPointers:
    """Outputs lie as [query of the request, split, head, stored index], and log-sums as [query, head, split]."""
    LAYOUT: gl.constexpr = output.type.layout
    in_chunk, head, real = name_rows(task, gl.arange(0, output.shape[0], gl.SliceLayout(1, LAYOUT))[:, None], GROUP)
    row = (in_chunk * max_splits + partial).to(gl.int64) * (KV_HEADS * GROUP) + head
    index = gl.arange(0, output.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    outputs = partials.outputs + row * output.shape[1] + index

    in_chunk, head, real_sums = name_rows(task, gl.arange(0, output.shape[0], BY_ROW), GROUP)
    row = (in_chunk * (KV_HEADS * GROUP) + head).to(gl.int64)
    return PartialPointers(outputs, real, partials.log_sums + row * max_splits + partial, real_sums)


@gluon.jit
def store_partial(pointers: PartialPointers, output: gl.tensor, log_sums: gl.tensor) -> None:
    gl.store(pointers.outputs, output, pointers.output_rows)
    gl.store(pointers.log_sums, log_sums, pointers.log_sum_rows)


@gluon.jit
def load_partial(pointers: PartialPointers) -> tuple[gl.tensor, gl.tensor]:
    return gl.load(pointers.outputs, pointers.output_rows, 0.0), gl.load(pointers.log_sums, pointers.log_sum_rows, 0.0)


@gluon.jit
def store_result(
    output: gl.tensor,
    log_sums: gl.tensor,
    task: Task,
    token: gl.tensor,
    sinks: gl.tensor | None,
    out: Rows,
    lse: gl.tensor | None,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = output.type.layout
    _, head, real = name_rows(task, gl.arange(0, output.shape[0], gl.SliceLayout(1, LAYOUT)), GROUP)
    log_sums = gl.convert_layout(log_sums, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    if sinks is not None:
        kept, log_sums = softmax.add_sinks(log_sums, gl.load(sinks + head, real, 0.0))
        output *= kept[:, None]
    dim = dim_at(gl.arange(0, output.shape[1], gl.SliceLayout(0, LAYOUT))[None, :], output.shape[1])
    gl.store(row_starts(out, token, head)[:, None] + dim, output, real[:, None])
    store_lse(lse, token, head, KV_HEADS * GROUP, log_sums, real)
