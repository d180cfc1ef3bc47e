"""Merging the partial results of attention that was split over the keys."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, as_rows, row_starts
from fp4_backend.common.kernels.softmax import LOG2_E, MINUS_INFINITY, NO_SCORE_YET, SoftmaxState

_FEW_SPLITS = 8
_MANY_SPLITS = 64


class Partials(NamedTuple):
    outputs: torch.Tensor  # FP32 [..., dim], each normalised
    log_sums: torch.Tensor  # FP32 [...], base 2; minus infinity marks an unwritten output


class Results(NamedTuple):
    out: Rows
    lse: torch.Tensor | None
    partials: Partials


def allocate_partials(shape: tuple[int, ...], out: torch.Tensor) -> Partials:
    return Partials(
        out.new_empty((*shape, out.shape[2]), dtype=torch.float32), out.new_empty(shape, dtype=torch.float32)
    )


def combine(
    partials: Partials,
    first_token: int,
    sinks: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    gpu: DeviceInfo,
) -> None:
    """Of partials laid out as [token, head, split]."""
    tokens, heads, splits, head_size = partials.outputs.shape
    few = splits <= _FEW_SPLITS
    _launch(
        (tokens, heads),
        out.device,
        partials,
        splits,
        first_token,
        sinks,
        as_rows(out),
        lse,
        HEAD_SIZE=head_size,
        SPLITS_AT_ONCE=_FEW_SPLITS if few else _MANY_SPLITS,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=1 if few else 8,
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit(do_not_specialize=["num_splits", "first_token"], do_not_specialize_on_alignment=["sinks", "lse"])
def combine_kernel(
    partials: Partials,
    num_splits: tl.tensor,
    first_token: tl.tensor,
    sinks: tl.tensor | None,
    out: Rows,
    lse: tl.tensor | None,
    HEAD_SIZE: tl.constexpr,
    SPLITS_AT_ONCE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    token, head, heads = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    first_partial = (token * heads + head) * num_splits
    one_head, dim = head + tl.zeros((1, 1, 1), tl.int32), tl.arange(0, HEAD_SIZE)[None, None, :]
    merge = start_merge(one_head, dim)
    if DEPENDENT_LAUNCH:
        gdc_wait()

    for first_split in range(0, num_splits, SPLITS_AT_ONCE):
        split = (first_split + tl.arange(0, SPLITS_AT_ONCE))[None, :, None]
        log_sums = tl.load(partials.log_sums + first_partial + split, split < num_splits, MINUS_INFINITY)
        outputs = tl.load(partials.outputs + (first_partial + split) * HEAD_SIZE + dim, split < num_splits, 0.0)
        merge = add_splits(merge, log_sums, outputs)
    sink = None if sinks is None else tl.load(sinks + one_head)
    store_merge(merge, sink, out, lse, first_token + token, one_head, dim, heads)


@triton.jit
def start_merge(head: tl.tensor, dim: tl.tensor) -> SoftmaxState:
    """Zeros are made from the indices, whose layout they then have when Gluon calls this."""
    zeros = (head * 0).to(tl.float32)
    return SoftmaxState(zeros + (dim * 0).to(tl.float32), zeros, zeros + NO_SCORE_YET)


@triton.jit
def add_splits(merge: SoftmaxState, log_sums: tl.tensor, outputs: tl.tensor) -> SoftmaxState:
    """Of [head, split, 1] and [head, split, dim]."""
    row_max = tl.maximum(merge.row_max, tl.max(log_sums, 1, keep_dims=True))
    decay, weights = tl.exp2(merge.row_max - row_max), tl.exp2(log_sums - row_max)
    output = tl.sum(tl.where(log_sums == MINUS_INFINITY, 0.0, outputs) * weights, 1, keep_dims=True)
    return SoftmaxState(
        merge.output * decay + output, merge.totals * decay + tl.sum(weights, 1, keep_dims=True), row_max
    )


@triton.jit
def add_split(merge: SoftmaxState, log_sums: tl.tensor, output: tl.tensor) -> SoftmaxState:
    """Of [row, 1] and [row, dim]."""
    row_max = tl.maximum(merge.row_max, log_sums)
    decay, weights = tl.exp2(merge.row_max - row_max), tl.exp2(log_sums - row_max)
    return SoftmaxState(merge.output * decay + output * weights, merge.totals * decay + weights, row_max)


@triton.jit
def store_merge(
    merge: SoftmaxState,
    sinks: tl.tensor | None,
    out: Rows,
    lse: tl.tensor | None,
    token: tl.tensor,
    head: tl.tensor,
    dim: tl.tensor,
    heads: tl.tensor,
    real: tl.tensor | None = None,
) -> None:
    share, log_sums = softmax.normalize(merge.totals, merge.row_max)
    if sinks is not None:
        kept, log_sums = softmax.add_sinks(log_sums, sinks)
        share *= kept
    tl.store(row_starts(out, token, head) + dim, merge.output * share, real)
    store_lse(lse, token, head, heads, log_sums, real)


@triton.jit
def store_lse(
    lse: tl.tensor | None, token: tl.tensor, head: tl.tensor, heads: tl.tensor, logs: tl.tensor, real: tl.tensor | None
) -> None:
    """Base-2 log-sums go out as natural ones."""
    if lse is not None:
        tl.store(lse + token.to(tl.int64) * heads + head, logs / LOG2_E, real)


_launch = Relauncher(combine_kernel)
