"""Finding a segment's parts, and dividing a task's keys into near tiles and distant ones."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.kernels.mask import Mask, cached_range
from fp4_backend.common.scoring import NO_WINDOW
from fp4_backend.dense.prefill.distant import formats
from fp4_backend.dense.prefill.tasks import SPLIT, SPLIT_FIELDS, KeyTile, Task, VisibleKeys, Work, key_tile, read_task

TILE, TILE_PAGES = tl.constexpr(formats.TILE_TOKENS), tl.constexpr(formats.TILE_PAGES)
ROW_BYTES = tl.constexpr(4 * formats.HEAD_SIZE)  # of the workspace
_NEAR, _MOST_NEAR_PAGES = tl.constexpr(formats.NEAR_TOKENS), tl.constexpr(formats.MOST_NEAR_PAGES)
_SIZE, _NO_WINDOW = tl.constexpr(formats.HEAD_SIZE), tl.constexpr(NO_WINDOW)
_NEAR_COST = tl.constexpr(4)  # of a task's near tiles and header, in distant ones


class EightBitArgs(NamedTuple):
    scales: torch.Tensor  # FP32 [page of the workspace, keys or values]
    least_keys: int  # that a request must have for any to be distant


class Segment(NamedTuple):
    cached: tl.tensor  # tokens
    near_pages: tl.tensor
    skipped: tl.tensor  # the cached tokens after the first tile that no task reads in 16 bits
    tiles: tl.tensor  # distant ones. Number 0 is the request's second tile
    pages: tl.tensor


class Distant(NamedTuple):
    """A split's distant tiles, which it takes from the last to the first."""

    header: tl.tensor  # its page of the workspace. A tile's scales have the number of a later page
    first: tl.tensor
    stop: tl.tensor


@triton.jit
def distant_tiles(position: tl.tensor) -> tl.tensor:
    """Of a task whose first query is there."""
    return tl.maximum(position - _NEAR - TILE, 0) // TILE


@triton.jit
def describe_segment(query_len: tl.tensor, kv_len: tl.tensor, least_keys: tl.tensor) -> Segment:
    cached, pays = cached_range(query_len, kv_len, Mask(_NO_WINDOW, 1))[1], kv_len >= least_keys
    near_pages, tiles = (cached + PAGE - 1) // PAGE, tl.where(pays, distant_tiles(kv_len - 1), 0)
    near_pages = tl.where(pays, tl.minimum(near_pages, _MOST_NEAR_PAGES), near_pages)
    pages = near_pages + tl.where(tiles > 0, (tiles + 3) // 2 * TILE_PAGES, 0)
    return Segment(cached, near_pages, tl.minimum(distant_tiles(kv_len - query_len), tiles) * TILE, tiles, pages)


@triton.jit
def read_divided_task(
    work: Work, least_keys: tl.tensor, index: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[Task, Task, Distant]:
    """The task with only its near tiles, the same with only the request's first tile, and the distant ones.

    The first of these counts the tiles of both. Beside distant ones, they all go to a task's first split, and the
    others get an empty one.
    """
    task, split = read_task(work, index, GROUP, ROWS, TILE), work.splits + index * SPLIT_FIELDS
    segment = describe_segment(task.query_len, task.prefix_len + task.query_len, least_keys)
    first_page, stop_tile = tl.load(split + SPLIT.segment), tl.load(split + SPLIT.stop_tile)
    first_query, outgrown = task.visible.first_query, segment.pages > tl.load(split + SPLIT.segment_pages)
    tiles = tl.where(outgrown, 0, tl.minimum(distant_tiles(first_query), segment.tiles))
    stop = tl.maximum(tiles - tl.maximum(task.first_tile - _NEAR_COST, 0), 0)
    first = tl.maximum(tiles - tl.maximum(stop_tile - _NEAR_COST, 0), 0)

    has_distant = tiles > 0
    has_near, start = (task.first_tile == 0) | ~has_distant, tl.where(has_distant, (tiles + 1) * TILE, 0)
    near = _between(first_query, start, tl.where(has_near, task.visible.stop, start), segment.cached)
    opening = _between(first_query, start * 0, tl.where(has_near & has_distant, TILE, 0), segment.cached)
    taken = (
        tl.where(has_distant, 0, task.first_tile),
        tl.where(has_distant, tl.maximum(near.tiles + opening.tiles, 1), task.stop_tile),
    )
    return (
        _with_keys(task, near, first_page * PAGE - segment.skipped, outgrown, taken),
        _with_keys(task, opening, first_page * PAGE, outgrown, taken),
        Distant(first_page + segment.near_pages, first, stop),
    )


@triton.jit
def near_tile(task: Task, opening: Task | None, number: tl.tensor, TOKENS: tl.constexpr) -> KeyTile:
    """`key_tile`, through the task's own tiles and then those of its `opening`."""
    tile = key_tile(task, number, TOKENS)
    if opening is not None:
        other, is_own = key_tile(opening, number - task.visible.tiles, TOKENS), number < task.visible.tiles
        tile = KeyTile(
            tl.where(is_own, tile.start, other.start),
            tl.where(is_own, tile.stop, other.stop),
            tl.where(is_own, tile.exact, other.exact),
            tl.where(is_own, tile.first_row, other.first_row),
        )
    return tile


@triton.jit
def pair_row(header: tl.tensor, pair: tl.tensor) -> tl.tensor:
    return header * PAGE + (pair + 1) * TILE


@triton.jit
def header_of(workspace: tl.tensor, header: tl.tensor) -> tl.tensor:
    return workspace + header.to(tl.int64) * (PAGE * 2 * _SIZE)


@triton.jit
def place_of(workspace: tl.tensor, header: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """Of its first key's bytes. Its values' lie two heads' sizes on."""
    pair = workspace.to(tl.pointer_type(tl.int8)) + pair_row(header, tile // 2).to(tl.int64) * ROW_BYTES
    return pair + tile % 2 * _SIZE


@triton.jit
def scales_of(scales: tl.tensor, header: tl.tensor, tile: tl.tensor) -> tl.tensor:
    """That of the keys, and then that of the values. Kernels may read one tile before the first."""
    return scales + 2 * (header + TILE_PAGES + tile)


@triton.jit
def column_of(key: tl.tensor) -> tl.tensor:
    """Where a distant tile keeps a key, so that a lane scores the keys whose weights it hands to the next product."""
    return key & ~14 | (key & 2) << 2 | (key & 12) >> 1


@triton.jit
def _between(first_query: tl.tensor, start: tl.tensor, stop: tl.tensor, cached: tl.tensor) -> VisibleKeys:
    exact_start = tl.minimum(tl.maximum(cached, start), stop)
    exact_tiles = (stop - exact_start + TILE - 1) // TILE
    tiles = exact_tiles + (exact_start - start + TILE - 1) // TILE
    return VisibleKeys(first_query, start, exact_start, stop, exact_tiles, tiles)


@triton.jit
def _with_keys(task: Task, visible: VisibleKeys, shift: tl.tensor, outgrown: tl.tensor, tiles: tl.tuple) -> Task:
    return Task(
        task.kv_head,
        task.first_row,
        task.first_token,
        task.query_len,
        task.prefix_len,
        visible,
        shift,
        outgrown,
        tiles[0],
        tiles[1],
        task.partial,
    )
