"""Storing what a decode task found: a partial result for the combine, or the request's whole output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from fp4_backend.kernels.gluon.operands import BY_ROW, dim_at
from fp4_backend.kernels.gluon.tasks import Task, name_rows
from fp4_backend.kernels.triton import softmax
from fp4_backend.kernels.triton.combine import Partials
from fp4_backend.kernels.triton.rows import Rows, row_starts
from fp4_backend.kernels.triton.softmax import LOG2_E


@gluon.jit
def store_partial(
    output: gl.tensor,
    log_sums: gl.tensor,
    task: Task,
    partials: Partials,
    partial: gl.tensor,
    max_parts: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    outputs, real = _partial_outputs(output, task, partials, partial, max_parts, KV_HEADS, GROUP)
    gl.store(outputs, output, real)
    sums, real = _partial_log_sums(output, task, partials, partial, max_parts, KV_HEADS, GROUP)
    gl.store(sums, log_sums, real)


@gluon.jit
def load_partial(
    like: gl.tensor,
    task: Task,
    partials: Partials,
    partial: gl.tensor,
    max_parts: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """What `store_partial` stored of an output `like` this one."""
    outputs, real_rows = _partial_outputs(like, task, partials, partial, max_parts, KV_HEADS, GROUP)
    sums, real = _partial_log_sums(like, task, partials, partial, max_parts, KV_HEADS, GROUP)
    return gl.load(outputs, real_rows, 0.0), gl.load(sums, real, 0.0)


@gluon.jit
def _partial_outputs(
    like: gl.tensor,
    task: Task,
    partials: Partials,
    partial: gl.tensor,
    max_parts: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """They lie as [query of the request, part, head, stored place]."""
    LAYOUT: gl.constexpr = like.type.layout
    in_chunk, head, real = name_rows(task, gl.arange(0, like.shape[0], gl.SliceLayout(1, LAYOUT))[:, None], GROUP)
    row = (in_chunk * max_parts + partial).to(gl.int64) * (KV_HEADS * GROUP) + head
    return partials.outputs + row * like.shape[1] + gl.arange(0, like.shape[1], gl.SliceLayout(0, LAYOUT))[
        None, :
    ], real


@gluon.jit
def _partial_log_sums(
    like: gl.tensor,
    task: Task,
    partials: Partials,
    partial: gl.tensor,
    max_parts: gl.tensor,
    KV_HEADS: gl.constexpr,
    GROUP: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """They lie as [query of the request, head, part]."""
    in_chunk, head, real = name_rows(task, gl.arange(0, like.shape[0], BY_ROW), GROUP)
    return partials.log_sums + (in_chunk * (KV_HEADS * GROUP) + head).to(gl.int64) * max_parts + partial, real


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
    if lse is not None:
        gl.store(lse + token.to(gl.int64) * (KV_HEADS * GROUP) + head, log_sums / LOG2_E, real)
