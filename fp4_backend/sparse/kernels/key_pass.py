"""The sparse prefill's pass over keys. A program owns a run of one request's pages, and needs no workspace.

It unpacks each page once, for all the tiles in its row of the block CSR. A tile's result stays in
registers until the tile changes, so the pass is at its best where a request has one tile.
"""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, cache_args
from fp4_backend.cache.kernels.rotation import unsmooth
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.csr.table import BlockCsr
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import Partials
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.common.scoring import Scoring
from fp4_backend.dense.prefill.plan import prefill_settings
from fp4_backend.dense.streaming_loops import rotated_operand
from fp4_backend.sparse.kernels.budget import read_tile
from fp4_backend.sparse.kernels.tiles import add_to_partial, load_queries
from fp4_backend.sparse.plan import Slice
from fp4_backend.sparse.sparsity import tile_rows


def key_pass(
    query: torch.Tensor,
    cache: PagedCache,
    query_slice: Slice,
    csr: BlockCsr,
    scoring: Scoring,
    partials: Partials,
    gpu: DeviceInfo,
) -> None:
    _launch(
        (query_slice.pieces, partials.log_sums.shape[2], cache.kv_heads),
        query.device,
        as_rows(query),
        cache_args(cache),
        query_slice.tiles,
        query_slice.first_blocks,
        query_slice.block_pages,
        *csr,
        scoring.args.scale,
        scoring.args.soft_cap,
        partials,
        query_slice.tokens.start,
        GROUP=query.shape[1] // cache.kv_heads,
        HEAD_SIZE=cache.head_size,
        ROWS=tile_rows(cache.head_size),
        TOKENS=prefill_settings(gpu, cache.head_size, tuned=False).tile_tokens,
        num_warps=8,
    )


@triton.jit(
    do_not_specialize=["first_token"],
    do_not_specialize_on_alignment=["tiles", "first_blocks", "block_pages", "indices", "offsets"],
)
def key_pass_kernel(
    query: Rows,
    cache: CacheArgs,
    tiles: tl.tensor,
    first_blocks: tl.tensor,
    block_pages: tl.tensor,
    indices: tl.tensor,
    offsets: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor | None,
    partials: Partials,
    first_token: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The grid is (piece, run, KV head). A run leaves one partial result for each tile."""
    kv_head = tl.program_id(2)
    block, stop = tl.load(first_blocks + tl.program_id(0)), tl.load(first_blocks + tl.program_id(0) + 1)
    run = tl.cdiv(stop - block, tl.num_programs(1))
    block += tl.program_id(1) * run
    stop = tl.minimum(block + run, stop)

    row, dim = tl.arange(0, ROWS)[:, None], tl.arange(0, HEAD_SIZE)[None, :]
    current = tl.full((), -1, tl.int32)
    queries, query_factors = tl.zeros((ROWS, HEAD_SIZE), tl.float16), tl.zeros((ROWS,), tl.float32)
    output, row_max, totals = softmax.start(ROWS, HEAD_SIZE)
    while block < stop:
        csr_row = offsets + block * tl.num_programs(2) + kv_head
        first_entry, entry_stop = tl.load(csr_row), tl.load(csr_row + 1)
        page, first = tl.load(block_pages + block), tl.where(first_entry < entry_stop, 0, PAGE)
        while first < PAGE:
            keys, key_factors, values, factors = load_rows(cache, page, kv_head, first, first, HEAD_SIZE, TOKENS, 0)
            factor_logs, inverses = softmax.log_and_inverse(factors)
            entry = first_entry
            while entry < entry_stop:
                number = tl.load(indices + entry)
                if number != current:
                    if current >= 0:
                        tile, output = read_tile(tiles, current), unsmooth(output, cache.value_smoothing, kv_head)
                        add_to_partial(partials, first_token, tile, row, dim, output, row_max, totals, GROUP)
                        tl.debug_barrier()  # the tile's next visit reads what other threads stored
                    rows = load_queries(query, read_tile(tiles, number), row, dim, GROUP)
                    queries, query_factors = rotated_operand(rows, cache.smoothing, kv_head, scale)
                    output, row_max, totals = softmax.start(ROWS, HEAD_SIZE)
                    current = number
                scores = tl.dot(queries, keys.T) * key_factors[None, :] * query_factors[:, None]
                scores = softmax.cap_scores(scores, soft_cap)
                scores += factor_logs[None, :]
                output, row_max, totals = softmax.add_cached_values(output, row_max, totals, scores, values, inverses)
                entry += 1
            first += TOKENS
        block += 1
    if current >= 0:
        output = unsmooth(output, cache.value_smoothing, kv_head)
        add_to_partial(partials, first_token, read_tile(tiles, current), row, dim, output, row_max, totals, GROUP)


_launch = Relauncher(key_pass_kernel)
