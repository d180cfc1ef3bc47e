"""Gathering each group's queries, and merging what they found in its prefix into their own results."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl

from fp4_backend.common.cascade.groups import Cascade, Groups
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.combine import add_split, start_merge, store_merge
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.rows import Rows, as_rows, below, load_heads, padded, row_pointers
from fp4_backend.common.kernels.softmax import LOG2_E

_VALUES_AT_ONCE = 2048


def gather_queries(cascade: Cascade, query: torch.Tensor, gpu: DeviceInfo) -> torch.Tensor:
    gathered = query.new_empty(cascade.prefixes.num_tokens, *query.shape[1:])
    _for_grouped_rows(_launch_gather, cascade, gathered, gpu, as_rows(query))
    return gathered


def merge_prefixes(
    cascade: Cascade,
    of_prefixes: tuple[torch.Tensor, torch.Tensor],
    of_suffixes: tuple[torch.Tensor, torch.Tensor],
    gpu: DeviceInfo,
) -> None:
    """Each is an output and its log-sum-exp. The second pair gets the result."""
    out, lse = of_suffixes
    _for_grouped_rows(_launch_merge, cascade, of_prefixes[0], gpu, of_prefixes[1], as_rows(out), lse)


def _for_grouped_rows(
    launch: Callable[..., None], cascade: Cascade, grouped: torch.Tensor, gpu: DeviceInfo, *arguments: Any
) -> None:
    (tokens, heads, size), dependent = grouped.shape, gpu.has_dependent_launch
    rows = min(triton.next_power_of_2(heads), _VALUES_AT_ONCE // triton.next_power_of_2(size))
    grid, common = (tokens, triton.cdiv(heads, rows)), (cascade.groups, cascade.prefixes.num_requests, as_rows(grouped))
    settings = {"HEADS": heads, "SIZE": size, "ROWS": rows, "DEPENDENT_LAUNCH": dependent, "launch_pdl": dependent}
    launch(grid, grouped.device, *common, *arguments, **settings)


@triton.jit(do_not_specialize=["requests"])
def gather_queries_kernel(
    groups: Groups,
    requests: tl.tensor,
    gathered: Rows,
    query: Rows,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    place, token, head, real = _name_rows(groups, requests, HEADS, ROWS)
    follow_previous_kernel(DEPENDENT_LAUNCH)
    queries, dim = load_heads(query, token, head, SIZE, real), tl.arange(0, padded(SIZE))[None, :]
    tl.store(row_pointers(gathered, place, head, padded(SIZE)), queries, below(dim, SIZE, head < HEADS))


@triton.jit(do_not_specialize=["requests"], do_not_specialize_on_alignment=["lse"])
def merge_prefixes_kernel(
    groups: Groups,
    requests: tl.tensor,
    prefix_out: Rows,
    prefix_lse: tl.tensor,
    out: Rows,
    lse: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    place, token, head, real = _name_rows(groups, requests, HEADS, ROWS)
    follow_previous_kernel(DEPENDENT_LAUNCH)
    dim = tl.arange(0, SIZE)[None, :]
    merge = add_split(start_merge(head, dim), *_load_result(prefix_out, prefix_lse, place, head, real, HEADS, SIZE))
    merge = add_split(merge, *_load_result(out, lse, token, head, real, HEADS, SIZE))
    tl.debug_barrier()  # several warps read a row's log-sum-exp, and one of them replaces it
    store_merge(merge, None, out, lse, token, head, dim, HEADS, real)


@triton.jit
def _name_rows(
    groups: Groups, requests: tl.tensor, HEADS: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The program's place among the groups' queries, that query's token, its heads, and which rows exist."""
    place, head = tl.program_id(0), tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    is_used = place < tl.load(groups.query_offsets + requests)
    return place, tl.load(groups.tokens + place, is_used, 0), head, is_used & (head < HEADS)


@triton.jit
def _load_result(
    out: Rows,
    lse: tl.tensor,
    token: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    log_sums = tl.load(lse + token.to(tl.int64) * HEADS + head, real, 0.0) * LOG2_E
    return log_sums, tl.load(row_pointers(out, token, head, SIZE), real, 0.0).to(tl.float32)


_launch_gather, _launch_merge = Relauncher(gather_queries_kernel), Relauncher(merge_prefixes_kernel)
