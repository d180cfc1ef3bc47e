"""What the sparse prefill does with a tile: find its selected pages, and add to its partial result.

Callers give the indices, as [row, 1] and [1, dim], so that Gluon can give them a layout.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import Partials, add_split
from fp4_backend.common.kernels.softmax import MINUS_INFINITY, NO_SCORE_YET, SoftmaxState
from fp4_backend.sparse.kernels.budget import Tile, read_tile, row_tokens

SLOTS_AT_ONCE = tl.constexpr(512)


class SelectedPages(NamedTuple):
    """Those of one tile and KV head that a program attends to in one round of the pass over queries."""

    tile: Tile
    pages: tl.tensor  # points to the first
    count: tl.tensor
    shift: tl.tensor  # from a page's number to its index in the workspace


@triton.jit
def find_selected(
    tiles: tl.tensor, selected: tl.tensor, slots: tl.tensor, first_block: tl.tensor, blocks: tl.tensor, lanes: tl.tensor
) -> SelectedPages:
    """The grid is (tile, split, KV head), so that programs which run together share their pages in L2."""
    tile, kv_head = read_tile(tiles, tl.program_id(0)), tl.program_id(2)
    selected += (tl.program_id(0) * tl.num_programs(2) + kv_head).to(tl.int64) * slots
    first_page = first_block - tile.first_block  # of the round, within the request
    start, stop = 0, 0
    for first in range(0, slots, SLOTS_AT_ONCE):
        page = tl.load(selected + first + lanes, first + lanes < slots, -1)
        start += tl.sum(((page >= 0) & (page < first_page)).to(tl.int32))
        stop += tl.sum(((page >= 0) & (page < first_page + blocks)).to(tl.int32))
    share = tl.cdiv(stop - start, tl.num_programs(1))
    start += tl.program_id(1) * share
    return SelectedPages(tile, selected + start, tl.minimum(share, stop - start), kv_head * blocks - first_page)


@triton.jit
def add_to_partial(
    partials: Partials,
    first_token: tl.tensor,
    tile: Tile,
    row: tl.tensor,
    dim: tl.tensor,
    output: tl.tensor,
    row_max: tl.tensor,
    totals: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    """Partials are [token from `first_token`, head, split]. The grid's last two axes are split and KV head."""
    token, real = row_tokens(tile, row, GROUP)
    head = tl.program_id(2) * GROUP + row % GROUP
    token_and_head = (token - first_token).to(tl.int64) * (tl.num_programs(2) * GROUP) + head
    partial = token_and_head * tl.num_programs(1) + tl.program_id(1)
    outputs = partials.outputs + partial * output.shape[1] + dim
    earlier = tl.load(partials.log_sums + partial, real, MINUS_INFINITY)
    written = earlier != MINUS_INFINITY
    merge = SoftmaxState(tl.load(outputs, written, 0.0), written.to(tl.float32), tl.maximum(earlier, NO_SCORE_YET))

    inverse, log_sums = softmax.normalize(totals, row_max)
    merge = add_split(merge, log_sums[:, None], output * inverse[:, None])
    inverse, log_sums = softmax.normalize(merge.totals, merge.row_max)
    tl.debug_barrier()  # several threads read each log-sum
    tl.store(outputs, merge.output * inverse, real)
    tl.store(partials.log_sums + partial, log_sums, real)
