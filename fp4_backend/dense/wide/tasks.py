"""What a wide task covers. A request's rows run over its queries and, within one, over the heads of the group."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, PAGE_TILES
from fp4_backend.common.kernels.combine import Partials
from fp4_backend.common.kernels.mask import Mask, cached_range, window_start
from fp4_backend.dense.decode.plan import TaskList
from fp4_backend.dense.decode.plan_kernel import BLOCK_FIELDS, NUM_SPLITS, SPLIT_FIELDS


class Work(NamedTuple):
    """The batch, and how the plan has divided it. Kernels list it in `do_not_specialize`."""

    query_offsets: torch.Tensor
    kv_lens: torch.Tensor
    window: int
    exact_chunks: int
    unread: int  # of each request's last tokens
    block_queries: int
    head_rows: int  # of a block and KV head, in whole tasks


class Scratch(NamedTuple):
    """What one call's kernels hand on. Rows lie by block, or by split, and then by KV head."""

    queries: torch.Tensor  # rotated FP16 [row, dim]
    factors: torch.Tensor  # [row]: what turns its products into scores
    chunk_log_sums: torch.Tensor  # [row], over the chunk's own keys; the output holds the rest of that result
    partials: Partials  # with BF16 outputs
    drawn: torch.Tensor  # how many tasks the workers have drawn


class QueryRows(NamedTuple):
    """Neighbouring rows of one block and KV head."""

    request: tl.tensor
    kv_head: tl.tensor
    first: tl.tensor  # within the request
    stop: tl.tensor  # of the block
    first_token: tl.tensor  # of the request
    query_len: tl.tensor
    kv_len: tl.tensor
    in_block: tl.tensor  # how many of the block's rows in the scratch lie before them
    index: tl.tensor  # in the scratch


class Task(NamedTuple):
    """Every row sees all of a plain page, and none of its tokens has a recent residual."""

    rows: QueryRows
    partial: tl.tensor  # its first row
    first_position: tl.tensor  # of the keys that some row sees
    stop_position: tl.tensor
    first_page: tl.tensor
    stop_page: tl.tensor
    first_plain: tl.tensor
    stop_plain: tl.tensor


@triton.jit
def read_rows(
    tasks: TaskList,
    work: Work,
    block: tl.tensor,
    in_block: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
) -> QueryRows:
    request, first_query = (
        tl.load(tasks.blocks + block * BLOCK_FIELDS),
        tl.load(tasks.blocks + block * BLOCK_FIELDS + 1),
    )
    first_token = tl.load(work.query_offsets + request)
    query_len = tl.load(work.query_offsets + request + 1) - first_token
    kv_head = in_block // work.head_rows
    return QueryRows(
        request,
        kv_head,
        first_query * GROUP + in_block - kv_head * work.head_rows,
        tl.minimum(first_query + work.block_queries, query_len) * GROUP,
        first_token,
        query_len,
        tl.load(work.kv_lens + request),
        in_block,
        block.to(tl.int64) * (KV_HEADS * work.head_rows) + in_block,
    )


@triton.jit
def name_rows(rows: QueryRows, row: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each row's query within the request, its head, and whether it exists. One that does not has the last query."""
    row += rows.first
    return tl.minimum(row, rows.stop - 1) // GROUP, rows.kv_head * GROUP + row % GROUP, row < rows.stop


@triton.jit
def count_tasks(tasks: TaskList, work: Work, KV_HEADS: tl.constexpr, ROWS: tl.constexpr) -> tl.tensor:
    return tl.load(tasks.counts + NUM_SPLITS) * (KV_HEADS * work.head_rows // ROWS)


@triton.jit
def read_task(
    tasks: TaskList,
    work: Work,
    number: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
    RING_DEPTH: tl.constexpr,
) -> Task:
    """Splits are planned in tiles. A page goes with its first."""
    of_split = KV_HEADS * work.head_rows // ROWS
    place = number // of_split
    split, in_block = tasks.splits + place * SPLIT_FIELDS, (number - place * of_split) * ROWS
    rows = read_rows(tasks, work, tl.load(split), in_block, KV_HEADS, GROUP)
    first_query = rows.kv_len - rows.query_len + rows.first // GROUP
    last_query = rows.kv_len - rows.query_len + (tl.minimum(rows.first + ROWS, rows.stop) - 1) // GROUP
    start = window_start(first_query, work.window)
    cached_stop = cached_range(rows.query_len, rows.kv_len, Mask(work.window, work.exact_chunks))[1]
    stop = tl.minimum(tl.minimum(cached_stop, rows.kv_len - work.unread), last_query + 1)
    first_page = tl.maximum((tl.load(split + 1) + (PAGE_TILES - 1)) // PAGE_TILES, start // PAGE)
    stop_page = tl.minimum((tl.load(split + 2) + (PAGE_TILES - 1)) // PAGE_TILES, (stop + (PAGE - 1)) // PAGE)
    return Task(
        rows,
        tl.load(split + 3).to(tl.int64) * (KV_HEADS * work.head_rows) + in_block,
        start,
        stop,
        first_page,
        tl.where((rows.first < rows.stop) & (first_page < stop_page), stop_page, first_page),
        (window_start(last_query, work.window) + (PAGE - 1)) // PAGE,
        tl.maximum(tl.minimum(tl.minimum(stop, first_query + 1), rows.kv_len - RING_DEPTH), 0) // PAGE,
    )


@triton.jit
def draw(scratch: Scratch, num_tasks: tl.tensor) -> tl.tensor:
    """The longest task that is left. Each worker starts with that of its own number."""
    number = num_tasks
    if num_tasks > tl.num_programs(0):
        number = tl.num_programs(0) + tl.atomic_add(scratch.drawn, 1, sem="relaxed")
    return number
