"""sparse/sparsity.py on the device: a request's budget of pages, and a tile's rows."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, row_starts
from fp4_backend.common.selection import SHARE_UNIT
from fp4_backend.sparse import plan, sparsity
from fp4_backend.sparse.sparsity import Sparsity

KEPT_PAGES = tl.constexpr(sparsity.KEPT_PAGES)
MAX_SCORE = tl.constexpr(sparsity.MAX_SCORE)
_SHARE_UNIT = tl.constexpr(SHARE_UNIT)
_TILE_COLUMNS = tl.constexpr(len(plan.Tile._fields))
_BLOCK = tl.constexpr(256)


class Tile(NamedTuple):
    """A row of a slice's tiles."""

    request: tl.tensor
    first_token: tl.tensor
    tokens: tl.tensor
    first_block: tl.tensor


class Chooser(NamedTuple):
    """A tile, or a whole decode, with its request's budget."""

    request: tl.tensor
    first_token: tl.tensor
    tokens: tl.tensor
    old: tl.tensor
    num_selected: tl.tensor


class Requests(NamedTuple):
    """A batch and its rule, as one kernel argument. Kernels list it in `do_not_specialize`."""

    query_offsets: torch.Tensor
    kv_lens: torch.Tensor
    page_table: torch.Tensor
    table_stride: int
    most_pages: int  # the full pages that buffers have room for
    fixed_share: int
    dense_below: int


def shorten_decodes(kept_lens: torch.Tensor, batch: PagedBatch, rule: Sparsity) -> None:
    """Each decode's length without the pages that it skips."""
    requests = len(batch.short.requests)
    arguments = kept_lens, batch.query_offsets, batch.kv_lens, requests, rule.fixed_share, rule.dense_below
    _launch((-(-requests // _BLOCK.value),), kept_lens.device, *arguments)


@triton.jit(
    do_not_specialize=["requests", "fixed_share", "dense_below"],
    do_not_specialize_on_alignment=["kept_lens", "query_offsets", "kv_lens"],
)
def shorten_kernel(
    kept_lens: tl.tensor,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    requests: tl.tensor,
    fixed_share: tl.tensor,
    dense_below: tl.tensor,
) -> None:
    request = tl.minimum(tl.program_id(0) * _BLOCK + tl.arange(0, _BLOCK), requests - 1)
    kv_len = tl.load(kv_lens + request)
    queries = tl.load(query_offsets + request + 1) - tl.load(query_offsets + request)
    old, num_selected = _budget(kv_len - queries, fixed_share, dense_below)
    tl.store(kept_lens + request, kv_len - (old - num_selected) * PAGE)


@triton.jit
def read_tile(tiles: tl.tensor, number: tl.tensor) -> Tile:
    row = tiles + number * _TILE_COLUMNS
    return Tile(tl.load(row), tl.load(row + 1), tl.load(row + 2), tl.load(row + 3))


@triton.jit
def read_chooser(tiles: tl.tensor | None, number: tl.tensor, requests: Requests) -> Chooser:
    """Without `tiles`, `number` is a request."""
    request = number if tiles is None else read_tile(tiles, number).request
    first_token = tl.load(requests.query_offsets + request)
    tokens = tl.load(requests.query_offsets + request + 1) - first_token
    cached = tl.minimum(tl.load(requests.kv_lens + request) - tokens, requests.most_pages * PAGE + PAGE - 1)
    old, num_selected = _budget(cached, requests.fixed_share, requests.dense_below)
    if tiles is not None:
        tile = read_tile(tiles, number)
        first_token, tokens = tile.first_token, tile.tokens
    return Chooser(request, first_token, tokens, old, num_selected)


@triton.jit
def row_tokens(tile: Tile | Chooser, row: tl.tensor, GROUP: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Each row's token, and whether there is one. Rows run over the group first."""
    return tile.first_token + row // GROUP, row // GROUP < tile.tokens


@triton.jit
def load_tile_queries(
    query: Rows, tile: Tile | Chooser, kv_head: tl.tensor, row: tl.tensor, dim: tl.tensor, GROUP: tl.constexpr
) -> tl.tensor:
    """For [row, 1] and [1, dim]."""
    token, active = row_tokens(tile, row, GROUP)
    return tl.load(row_starts(query, token, kv_head * GROUP + row % GROUP) + dim, active, 0.0)


@triton.jit
def _budget(cached: tl.tensor, fixed_share: tl.tensor, dense_below: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    full = tl.maximum(cached, 0) // PAGE
    old = tl.maximum(full - KEPT_PAGES, 0)
    share = tl.cdiv(full.to(tl.int64) * fixed_share, _SHARE_UNIT).to(tl.int32)
    return old, tl.minimum(tl.maximum(tl.maximum(share, dense_below // PAGE) - KEPT_PAGES, 1), old)


_launch = Relauncher(shorten_kernel)
