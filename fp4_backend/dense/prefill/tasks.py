"""What a prefill task covers. The plan and both prefill kernels read tasks through these functions.

Kernels take the lengths from the batch, so a plan's own need only be upper bounds.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.kernels.mask import Mask, cached_range, window_start
from fp4_backend.dense.prefill import plan
from fp4_backend.dense.prefill.plan import CutTask, Split, Table


def number_columns(table: Any) -> tuple[tl.constexpr, tl.constexpr]:
    """Of a named tuple: each column's number under its name, and how many there are."""
    numbers = {name: number for number, name in enumerate(table._fields)}
    columns = tl.constexpr(table(**numbers))
    vars(columns).update(numbers)  # the compiler looks inside a constexpr, and the interpreter does not
    return columns, tl.constexpr(len(numbers))


TABLE, _ = number_columns(Table)
SPLIT, SPLIT_FIELDS = number_columns(Split)
CUT, CUT_FIELDS = number_columns(CutTask)
TILE_COST, TASK_COST = tl.constexpr(plan.TILE_COST), tl.constexpr(plan.TASK_COST)
NO_STOP = tl.constexpr(1 << 30)  # the stop tile of a task's last split


class Work(NamedTuple):
    """A plan's splits, and the batch that they refer to."""

    splits: tl.tensor
    query_offsets: tl.tensor
    kv_lens: tl.tensor
    mask: Mask


class VisibleKeys(NamedTuple):
    """The positions that a tile of rows sees: cached ones up to `exact_start`, then the chunk's own."""

    first_query: tl.tensor
    start: tl.tensor
    exact_start: tl.tensor
    stop: tl.tensor
    exact_tiles: tl.tensor
    tiles: tl.tensor


class Task(NamedTuple):
    kv_head: tl.tensor
    first_row: tl.tensor
    first_token: tl.tensor  # of the request
    query_len: tl.tensor
    prefix_len: tl.tensor
    visible: VisibleKeys
    segment_shift: tl.tensor  # from a position to its row of the workspace
    outgrown: tl.tensor  # whether the request has more cached tokens than its segment was planned for
    first_tile: tl.tensor
    stop_tile: tl.tensor  # beyond `first_tile`, even where no key is left
    partial: tl.tensor


class KeyTile(NamedTuple):
    start: tl.tensor
    stop: tl.tensor
    exact: tl.tensor
    first_row: tl.tensor  # of the chunk's tensors if it is exact, or else of the workspace


@triton.jit
def visible_keys(
    first_row: tl.tensor,
    query_len: tl.tensor,
    kv_len: tl.tensor,
    mask: Mask,
    group: tl.tensor,
    rows: tl.tensor,
    tile_tokens: tl.tensor,
) -> VisibleKeys:
    first_query = kv_len - query_len + first_row // group
    stop = tl.minimum(kv_len - query_len + (first_row + rows - 1) // group + 1, kv_len)
    start = tl.minimum(window_start(first_query, mask.window), stop)
    exact_start = tl.minimum(tl.maximum(cached_range(query_len, kv_len, mask)[1], start), stop)
    cached_tiles = (exact_start - start + tile_tokens - 1) // tile_tokens
    exact_tiles = (stop - exact_start + tile_tokens - 1) // tile_tokens
    return VisibleKeys(first_query, start, exact_start, stop, exact_tiles, cached_tiles + exact_tiles)


@triton.jit
def read_task(work: Work, index: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr, TOKENS: tl.constexpr) -> Task:
    split, mask = work.splits + index * SPLIT_FIELDS, work.mask
    request, first_row = tl.load(split + SPLIT.request), tl.load(split + SPLIT.first_row)
    first_token, kv_len = tl.load(work.query_offsets + request), tl.load(work.kv_lens + request)
    query_len = tl.load(work.query_offsets + request + 1) - first_token
    visible = visible_keys(first_row, query_len, kv_len, mask, GROUP, ROWS, TOKENS)
    cached_start, cached_stop = cached_range(query_len, kv_len, mask)
    first_page = cached_start // PAGE
    outgrown = (cached_stop > cached_start) & (cached_stop > (first_page + tl.load(split + SPLIT.segment_pages)) * PAGE)
    first_tile = tl.load(split + SPLIT.first_tile)
    return Task(
        tl.load(split + SPLIT.kv_head),
        first_row,
        first_token,
        query_len,
        kv_len - query_len,
        visible,
        (tl.load(split + SPLIT.segment) - first_page) * PAGE,
        outgrown,
        first_tile,
        tl.maximum(tl.minimum(tl.load(split + SPLIT.stop_tile), tl.where(outgrown, 0, visible.tiles)), first_tile + 1),
        tl.load(split + SPLIT.partial),
    )


@triton.jit
def key_tile(task: Task, tile: tl.tensor, TOKENS: tl.constexpr) -> KeyTile:
    """Tiles count back from the diagonal. The chunk and the prefix may each start with a short one."""
    visible = task.visible
    exact = tile < visible.exact_tiles
    stop = tl.where(exact, visible.stop, visible.exact_start + visible.exact_tiles * TOKENS) - tile * TOKENS
    start = tl.maximum(stop - TOKENS, tl.where(exact, visible.exact_start, visible.start))
    stop = tl.where(task.outgrown, start, tl.maximum(stop, start))
    return KeyTile(start, stop, exact, start + tl.where(exact, task.first_token - task.prefix_len, task.segment_shift))


@triton.jit
def needs_mask(task: Task, tile: KeyTile, window: tl.tensor, TOKENS: tl.constexpr) -> tl.tensor:
    is_short = tile.stop - tile.start < TOKENS
    return is_short | (tile.stop > task.visible.first_query + 1) | (tile.start < task.visible.stop - window)


@triton.jit
def name_rows(task: Task, row: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """For rows of a task: the query's index in its chunk, its head, and whether it exists."""
    row += task.first_row
    return row // GROUP, task.kv_head * GROUP + row % GROUP, row < task.query_len * GROUP
