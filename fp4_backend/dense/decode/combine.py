"""Finishing a decode: each request's partial results, and the exact keys of its own chunk, become its output.

Tensors are [head, split, dim]. Layouts are explicit so that each thread sums over splits on its own.
"""

from typing import NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra.cuda import gdc_wait

from fp4_backend.cache.kernels.operands import dim_at
from fp4_backend.cache.kernels.tiles import along
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import Partials, add_splits, start_merge, store_merge
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.mask import window_start
from fp4_backend.common.kernels.rows import Rows, as_rows, load_padded, padded, row_starts
from fp4_backend.common.kernels.softmax import MINUS_INFINITY, SoftmaxState
from fp4_backend.common.scoring import ScoreArgs, Scoring
from fp4_backend.dense.decode.plan import DecodePlan, TaskList
from fp4_backend.dense.decode.plan_kernel import MANY_SPLITS
from fp4_backend.dense.decode.tasks import divide

_WARPS = gl.constexpr(4)
_REGISTERS = 80  # enough to keep every load of a pass in flight
_SPLITS_AT_ONCE = gl.constexpr(8)  # by each thread
_KEYS_AT_ONCE = gl.constexpr(4)
_DEEP_DIMS = gl.constexpr(32)  # one line of L2
_DEEP_GROUPS = gl.constexpr(16)
_DEEP_PROGRAMS_PER_MULTIPROCESSOR = 4


class Step(NamedTuple):
    """The kernel's arguments, as its functions take them."""

    partials: Partials
    max_splits: gl.tensor
    first_partials: gl.tensor
    query_offsets: gl.tensor
    query: Rows
    key: Rows | None
    value: Rows | None
    scoring: ScoreArgs
    out: Rows
    lse: gl.tensor | None


class Request(NamedTuple):
    first_token: gl.tensor
    queries: gl.tensor
    first_partial: gl.tensor
    num_splits: gl.tensor


def combine_decodes(
    partials: Partials,
    query: torch.Tensor,
    chunk: tuple[torch.Tensor, torch.Tensor] | None,
    query_offsets: torch.Tensor,
    tokens: int,
    plan: DecodePlan,
    scoring: Scoring,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    gpu: DeviceInfo,
) -> None:
    """Of partials as `results.store_partial` lays them out."""
    shape, (_, heads, value_size) = plan.shape, out.shape
    max_tokens = shape.requests * shape.queries
    slices = max_tokens * heads * value_size // _DEEP_DIMS.value
    deep_programs = min(gpu.multiprocessors * _DEEP_PROGRAMS_PER_MULTIPROCESSOR, slices)
    _launch(
        (deep_programs + max_tokens * triton.cdiv(heads, _WARPS.value),),
        query.device,
        partials,
        shape.max_splits,
        plan.tasks,
        query_offsets,
        shape.requests,
        shape.queries,
        shape.few_splits,
        tokens,
        deep_programs,
        as_rows(query),
        as_rows(chunk[0]) if chunk else None,
        as_rows(chunk[1]) if chunk else None,
        scoring.args,
        as_rows(out),
        lse,
        HEADS=heads,
        GROUP=shape.group,
        HEAD_SIZE=query.shape[2],
        VALUE_SIZE=value_size,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=_WARPS.value,
        maxnreg=_REGISTERS,
        launch_pdl=gpu.has_dependent_launch,
    )


@gluon.jit(
    do_not_specialize=["max_splits", "requests", "max_queries", "few_splits", "tokens", "deep_programs", "scoring"],
    do_not_specialize_on_alignment=["query_offsets", "lse"],
)
def decode_combine_kernel(
    partials: Partials,
    max_splits: gl.tensor,
    tasks: TaskList,
    query_offsets: gl.tensor,
    requests: gl.tensor,
    max_queries: gl.tensor,
    few_splits: gl.tensor,
    tokens: gl.tensor,
    deep_programs: gl.tensor,
    query: Rows,
    key: Rows | None,
    value: Rows | None,
    scoring: ScoreArgs,
    out: Rows,
    lse: gl.tensor | None,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    VALUE_SIZE: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> None:
    """Deep programs share out the requests with many splits, a few dims each. A wide one takes a head a warp."""
    step = Step(partials, max_splits, tasks.first_partials, query_offsets, query, key, value, scoring, out, lse)
    if gl.program_id(0) < deep_programs:
        SLICES: gl.constexpr = VALUE_SIZE // _DEEP_DIMS
        items = gl.load(tasks.counts + MANY_SPLITS) * max_queries * (HEADS * SLICES)
        for item in range(gl.program_id(0), items, deep_programs):
            listed, in_chunk = divide(item // (HEADS * SLICES), max_queries)
            request = _read_request(step, gl.load(tasks.many_splits + listed))
            if in_chunk < request.queries:
                _finish_deep(
                    step,
                    request,
                    in_chunk,
                    item % (HEADS * SLICES),
                    HEADS,
                    GROUP,
                    HEAD_SIZE,
                    VALUE_SIZE,
                    DEPENDENT_LAUNCH,
                )
    else:
        WIDE: gl.constexpr = gl.BlockedLayout([1, 1, min(VALUE_SIZE // 32, 4)], [1, 1, 32], [_WARPS, 1, 1], [2, 1, 0])
        BLOCKS: gl.constexpr = (HEADS + _WARPS - 1) // _WARPS
        token, block = (gl.program_id(0) - deep_programs) // BLOCKS, (gl.program_id(0) - deep_programs) % BLOCKS
        number, in_chunk = divide(token, max_queries)
        request, real_tokens = _read_request(step, number), gl.load(query_offsets + requests)
        # Heads past the last repeat it, and store what it stores.
        head = gl.minimum(block * _WARPS + along(0, _WARPS, WIDE), HEADS - 1)
        index = along(2, VALUE_SIZE, WIDE)
        finished = (request.num_splits == 1) & (max_queries == 1)  # by the decode kernel
        if (request.num_splits <= few_splits) & (in_chunk < request.queries) & ~finished:
            _finish_wide(step, request, in_chunk, head, index, HEADS, GROUP, HEAD_SIZE, VALUE_SIZE, DEPENDENT_LAUNCH)
        padding = (token >= real_tokens) & (token < tokens)  # of a captured step; later layers compute on it
        if DEPENDENT_LAUNCH:  # noqa: SIM102 - this test is made at compile time
            # One program always waits, so that this kernel never ends before the decode.
            if padding | (gl.program_id(0) == gl.num_programs(0) - 1):
                gdc_wait()
        if padding:
            gl.store(row_starts(out, token, head) + index, 0.0)


@gluon.jit
def _finish_wide(
    step: Step,
    request: Request,
    in_chunk: gl.tensor,
    head: gl.tensor,
    index: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    VALUE_SIZE: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> None:
    dim = dim_at(index, VALUE_SIZE)
    sink = None if step.scoring.sinks is None else gl.load(step.scoring.sinks + head)
    merge = _begin(step, request, in_chunk, head, dim, GROUP, HEAD_SIZE, DEPENDENT_LAUNCH)
    if request.num_splits <= _SPLITS_AT_ONCE // 2:  # masked splits cost instructions too, which large batches feel
        half = along(1, _SPLITS_AT_ONCE // 2, index.type.layout)
        merge = _add_partials(merge, step, request, in_chunk, head, 0, half, index, HEADS, VALUE_SIZE)
    else:
        split = along(1, _SPLITS_AT_ONCE, index.type.layout)
        for first in range(0, request.num_splits, _SPLITS_AT_ONCE):
            merge = _add_partials(merge, step, request, in_chunk, head, first, split, index, HEADS, VALUE_SIZE)
    store_merge(merge, sink, step.out, step.lse, request.first_token + in_chunk, head, dim, HEADS)


@gluon.jit
def _finish_deep(
    step: Step,
    request: Request,
    in_chunk: gl.tensor,
    slice_number: gl.tensor,
    HEADS: gl.constexpr,
    GROUP: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    VALUE_SIZE: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> None:
    """Groups of eight lanes stand in for heads and take splits of their own. Their results are the last splits."""
    GROUPS: gl.constexpr = gl.BlockedLayout([1, 1, 4], [4, 1, 8], [_WARPS, 1, 1], [2, 0, 1])
    LAST: gl.constexpr = gl.BlockedLayout([1, 1, 4], [1, 4, 8], [1, _WARPS, 1], [2, 1, 0])
    SLICES: gl.constexpr = VALUE_SIZE // _DEEP_DIMS
    head_number, first_index = slice_number // SLICES, slice_number % SLICES * _DEEP_DIMS
    head = head_number + along(0, 1, LAST)
    dim = dim_at(first_index + along(2, _DEEP_DIMS, LAST), VALUE_SIZE)
    sink = None if step.scoring.sinks is None else gl.load(step.scoring.sinks + head)
    merge = _begin(step, request, in_chunk, head, dim, GROUP, HEAD_SIZE, DEPENDENT_LAUNCH)

    group, index = along(0, _DEEP_GROUPS, GROUPS), first_index + along(2, _DEEP_DIMS, GROUPS)
    groups, split = start_merge(group, index), group + along(1, _SPLITS_AT_ONCE, GROUPS) * _DEEP_GROUPS
    for first in range(0, request.num_splits, _DEEP_GROUPS * _SPLITS_AT_ONCE):
        groups = _add_partials(groups, step, request, in_chunk, head_number, first, split, index, HEADS, VALUE_SIZE)
    inverse, log_sums = softmax.normalize(groups.totals, groups.row_max)
    outputs = gl.convert_layout((groups.output * inverse).permute(1, 0, 2), LAST, assert_trivial=True)
    merge = add_splits(merge, gl.convert_layout(log_sums.permute(1, 0, 2), LAST, assert_trivial=True), outputs)
    store_merge(merge, sink, step.out, step.lse, request.first_token + in_chunk, head, dim, HEADS)


@gluon.jit
def _read_request(step: Step, number: gl.tensor) -> Request:
    first_token, first_partial = gl.load(step.query_offsets + number), gl.load(step.first_partials + number)
    queries = gl.load(step.query_offsets + number + 1) - first_token
    return Request(first_token, queries, first_partial, gl.load(step.first_partials + number + 1) - first_partial)


@gluon.jit
def _begin(
    step: Step,
    request: Request,
    in_chunk: gl.tensor,
    head: gl.tensor,
    dim: gl.tensor,
    GROUP: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    DEPENDENT_LAUNCH: gl.constexpr,
) -> SoftmaxState:
    """Everything that needs no partial result, and then the wait for those."""
    merge = start_merge(head, dim)
    if step.key is not None:  # noqa: SIM102 - this test is made at compile time
        if request.queries > 1:
            merge = _add_chunk(merge, step, request.first_token, in_chunk, head, dim, GROUP, HEAD_SIZE)
    if DEPENDENT_LAUNCH:
        gdc_wait()
    return merge


@gluon.jit
def _add_partials(
    merge: SoftmaxState,
    step: Step,
    request: Request,
    in_chunk: gl.tensor,
    head: gl.tensor,
    first: gl.tensor,
    split: gl.tensor,
    index: gl.tensor,
    HEADS: gl.constexpr,
    VALUE_SIZE: gl.constexpr,
) -> SoftmaxState:
    real, first = split < request.num_splits - first, request.first_partial + first
    outputs = step.partials.outputs + ((in_chunk * step.max_splits + first).to(gl.int64) * HEADS + head) * VALUE_SIZE
    log_sums = step.partials.log_sums + ((in_chunk * HEADS + head).to(gl.int64) * step.max_splits + first)
    outputs = gl.load(outputs + index + split * (HEADS * VALUE_SIZE), real, 0.0)
    return add_splits(merge, gl.load(log_sums + split, real, MINUS_INFINITY), outputs)


@gluon.jit
def _add_chunk(
    merge: SoftmaxState,
    step: Step,
    first_token: gl.tensor,
    in_chunk: gl.tensor,
    head: gl.tensor,
    dim: gl.tensor,
    GROUP: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
) -> SoftmaxState:
    """One key is a split too: its score is the log-sum-exp, and its value the output."""
    every_dim = along(2, padded(HEAD_SIZE), dim.type.layout)
    queries = load_padded(row_starts(step.query, first_token + in_chunk, head) + every_dim, every_dim, HEAD_SIZE)
    queries = queries.to(gl.float32)
    for first in range(window_start(in_chunk, step.scoring.window), in_chunk + 1, _KEYS_AT_ONCE):
        position = first + along(1, _KEYS_AT_ONCE, dim.type.layout)
        token = first_token + gl.minimum(position, in_chunk)
        keys = load_padded(row_starts(step.key, token, head // GROUP) + every_dim, every_dim, HEAD_SIZE)
        values = gl.load(row_starts(step.value, token, head // GROUP) + dim)
        scores = gl.sum(queries * keys.to(gl.float32), 2, keep_dims=True) * step.scoring.scale
        scores = softmax.cap_scores(scores, step.scoring.soft_cap)
        if step.scoring.slopes is not None:
            scores -= softmax.load_slopes(step.scoring.slopes, head) * (in_chunk - position)
        merge = add_splits(merge, gl.where(position <= in_chunk, scores, MINUS_INFINITY), values.to(gl.float32))
    return merge


_launch = Relauncher(decode_combine_kernel)
