"""What both sparse prefill passes do with a tile: load its queries, and add to its partial result."""

import triton
import triton.language as tl

from fp4_backend.kernels.triton import softmax
from fp4_backend.kernels.triton.combine import Merge, Partials, add_part
from fp4_backend.kernels.triton.page_budget import Tile
from fp4_backend.kernels.triton.rows import Rows, row_pointers
from fp4_backend.kernels.triton.softmax import MINUS_INFINITY, NO_SCORE_YET


@triton.jit
def load_queries(
    query: Rows, tile: Tile, kv_head: tl.tensor, GROUP: tl.constexpr, HEAD_SIZE: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    token, head, real = _name_rows(tile, kv_head, GROUP, ROWS)
    return tl.load(row_pointers(query, token, head, HEAD_SIZE), real, 0.0)


@triton.jit
def add_to_partial(
    partials: Partials,
    first_token: tl.tensor,
    tile: Tile,
    output: tl.tensor,
    top: tl.tensor,
    totals: tl.tensor,
    GROUP: tl.constexpr,
) -> None:
    """Partials are [token from `first_token`, head, split]. The grid's last two axes are split and KV head."""
    token, head, real = _name_rows(tile, tl.program_id(2), GROUP, output.shape[0])
    row = (token - first_token).to(tl.int64) * (tl.num_programs(2) * GROUP) + head
    partial = row * tl.num_programs(1) + tl.program_id(1)
    outputs = partials.outputs + partial * output.shape[1] + tl.arange(0, output.shape[1])[None, :]
    earlier = tl.load(partials.log_sums + partial, real, MINUS_INFINITY)
    written = earlier != MINUS_INFINITY
    merge = Merge(tl.load(outputs, written, 0.0), written.to(tl.float32), tl.maximum(earlier, NO_SCORE_YET))

    inverse, log_sums = softmax.normalize(totals, top)
    merge = add_part(merge, log_sums[:, None], output * inverse[:, None])
    inverse, log_sums = softmax.normalize(merge.total, merge.top)
    tl.debug_barrier()  # several threads read each log-sum
    tl.store(outputs, merge.output * inverse, real)
    tl.store(partials.log_sums + partial, log_sums, real)


@triton.jit
def _name_rows(
    tile: Tile, kv_head: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    row = tl.arange(0, ROWS)[:, None]
    return tile.first_token + row // GROUP, kv_head * GROUP + row % GROUP, row // GROUP < tile.tokens
