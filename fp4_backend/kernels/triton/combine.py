"""Merging the partial results of attention that was split over the keys."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from fp4_backend.device import DeviceInfo
from fp4_backend.kernels.triton import softmax
from fp4_backend.kernels.triton.rows import Rows, as_rows, row_pointers
from fp4_backend.kernels.triton.softmax import LOG2_E, MINUS_INFINITY, NO_SCORE_YET

_FEW_SPLITS = 8
_MANY_SPLITS = 64


class Partials(NamedTuple):
    outputs: torch.Tensor  # FP32 [token, head, split, dim], each normalised
    log_sums: torch.Tensor  # FP32 [token, head, split], base 2; minus infinity marks an unwritten output


def allocate_partials(tokens: int, splits: int, query: torch.Tensor) -> Partials:
    _, heads, head_size = query.shape
    return Partials(
        query.new_empty((tokens, heads, splits, head_size), dtype=torch.float32),
        query.new_empty((tokens, heads, splits), dtype=torch.float32),
    )


def combine(
    partials: Partials,
    first_token: int,
    sinks: torch.Tensor | None,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    device: DeviceInfo,
) -> None:
    tokens, heads, splits, head_size = partials.outputs.shape
    few = splits <= _FEW_SPLITS
    combine_kernel[tokens, heads](
        partials,
        splits,
        first_token,
        sinks,
        as_rows(out),
        lse,
        HEAD_SIZE=head_size,
        SPLITS_AT_ONCE=_FEW_SPLITS if few else _MANY_SPLITS,
        DEPENDENT_LAUNCH=device.has_dependent_launch,
        num_warps=1 if few else 8,
        launch_pdl=device.has_dependent_launch,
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
    dim = tl.arange(0, HEAD_SIZE)
    top = tl.full((), NO_SCORE_YET, tl.float32)
    total = tl.full((), 0, tl.float32)
    merged = tl.zeros((HEAD_SIZE,), tl.float32)
    if DEPENDENT_LAUNCH:
        gdc_wait()

    for first_split in range(0, num_splits, SPLITS_AT_ONCE):
        split = (first_split + tl.arange(0, SPLITS_AT_ONCE))[:, None]
        log_sums = tl.load(partials.log_sums + first_partial + split, split < num_splits, MINUS_INFINITY)
        outputs = tl.load(partials.outputs + (first_partial + split) * HEAD_SIZE + dim, split < num_splits, 0.0)
        new_top = tl.maximum(top, tl.max(log_sums))
        decay, weights = tl.exp2(top - new_top), tl.exp2(log_sums - new_top)
        merged = merged * decay + tl.sum(tl.where(log_sums == MINUS_INFINITY, 0.0, outputs) * weights, 0)
        total = total * decay + tl.sum(weights)
        top = new_top

    share, log_sum = softmax.normalize(total, top)
    if sinks is not None:
        kept, log_sum = softmax.add_sinks(log_sum, tl.load(sinks + head))
        share *= kept
    token += first_token
    tl.store(row_pointers(out, token, head, HEAD_SIZE), merged[None, :] * share)
    if lse is not None:
        tl.store(lse + token * heads + head, log_sum / LOG2_E)
