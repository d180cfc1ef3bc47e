"""The sparse prefill's pass over queries. In each round, the pages that any tile selected are unpacked once.

A tile then attends to its own among them. Old pages are whole and precede every query, so nothing is masked.
"""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, cache_args
from fp4_backend.cache.kernels.rotation import hadamard_signs
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.csr.table import BlockCsr
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels import softmax
from fp4_backend.common.kernels.combine import Partials
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.common.scoring import Scoring
from fp4_backend.dense.prefill.plan import pages_in, prefill_settings
from fp4_backend.dense.prefill.workspace import allocate_workspace, store_rows, unpack_tiling
from fp4_backend.sparse.kernels.budget import load_tile_queries
from fp4_backend.sparse.kernels.tiles import SLOTS_AT_ONCE, add_to_partial, find_selected
from fp4_backend.sparse.plan import Slice, sparse_settings
from fp4_backend.sparse.sparsity import tile_rows


def query_pass(
    query: torch.Tensor,
    cache: PagedCache,
    query_slice: Slice,
    selected: torch.Tensor,
    csr: BlockCsr,
    scoring: Scoring,
    partials: Partials,
    gpu: DeviceInfo,
    tuned: bool,
) -> None:
    blocks, kv_heads, head_size = query_slice.block_pages.shape[0], cache.kv_heads, cache.head_size
    rounds = -(-blocks // max(pages_in(sparse_settings().round_bytes, head_size) // kv_heads, 1))
    round_blocks = -(-blocks // rounds)
    workspace = allocate_workspace(round_blocks * kv_heads, query)
    tokens, programs, registers = unpack_tiling(head_size)
    attend = _attend_portably
    if tuned:
        from fp4_backend.sparse.kernels import hopper_query_pass

        attend = hopper_query_pass.attend if tile_rows(head_size) == hopper_query_pass.ROWS else attend
    for first in range(0, blocks, round_blocks):
        count = min(round_blocks, blocks - first)
        _unpack(
            (min(count * kv_heads, programs * gpu.multiprocessors),),
            query.device,
            workspace,
            cache_args(cache),
            csr.offsets,
            query_slice.block_pages,
            first,
            count,
            KV_HEADS=kv_heads,
            HEAD_SIZE=head_size,
            TOKENS=tokens,
            num_warps=4,
            maxnreg=registers,
        )
        lists = query_slice.tiles, selected, selected.shape[2], first, count
        rest = *lists, scoring.args.scale, scoring.args.soft_cap, partials, query_slice.tokens.start
        attend((selected.shape[0], partials.log_sums.shape[2], kv_heads), query, workspace, rest, gpu)


def _attend_portably(
    grid: tuple[int, int, int],
    query: torch.Tensor,
    workspace: torch.Tensor,
    rest: tuple[object, ...],
    gpu: DeviceInfo,
) -> None:
    """`rest` is the kernel's arguments after the workspace."""
    (_, _, kv_heads), (_, heads, head_size) = grid, query.shape
    settings = prefill_settings(gpu, head_size, tuned=False)
    _attend(
        grid,
        query.device,
        as_rows(query),
        workspace,
        *rest,
        GROUP=heads // kv_heads,
        HEAD_SIZE=head_size,
        ROWS=tile_rows(head_size),
        TOKENS=settings.tile_tokens,
        num_warps=8,
        num_stages=settings.stages,
    )


@triton.jit(do_not_specialize=["first_block", "blocks"], do_not_specialize_on_alignment=["offsets", "block_pages"])
def unpack_selected_kernel(
    workspace: tl.tensor,
    cache: CacheArgs,
    offsets: tl.tensor,
    block_pages: tl.tensor,
    first_block: tl.tensor,
    blocks: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    """The workspace's pages are [KV head, block of the round]. Those of the CSR's empty rows stay unwritten."""
    signs = hadamard_signs(min(HEAD_SIZE, 128))
    index = tl.program_id(0)
    while index < blocks * KV_HEADS:
        kv_head, block = index // blocks, first_block + index % blocks
        row = offsets + block * KV_HEADS + kv_head
        page, first = tl.load(block_pages + block), index * 0
        stop = tl.where(tl.load(row) < tl.load(row + 1), PAGE, 0)
        while first < stop:
            rows = load_rows(cache, page, kv_head, first, first, TOKENS, 0)
            store_rows(workspace, index * PAGE + first, rows, signs, cache, kv_head)
            first += TOKENS
        index += tl.num_programs(0)


@triton.jit(
    do_not_specialize=["slots", "first_block", "blocks", "first_token"], do_not_specialize_on_alignment=["tiles"]
)
def query_pass_kernel(
    query: Rows,
    workspace: tl.tensor,
    tiles: tl.tensor,
    selected: tl.tensor,
    slots: tl.tensor,
    first_block: tl.tensor,
    blocks: tl.tensor,
    scale: tl.tensor,
    soft_cap: tl.tensor | None,
    partials: Partials,
    first_token: tl.tensor,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    selection = find_selected(tiles, selected, slots, first_block, blocks, tl.arange(0, SLOTS_AT_ONCE))
    if selection.count <= 0:
        return

    row, dim = tl.arange(0, ROWS)[:, None], tl.arange(0, HEAD_SIZE)[None, :]
    queries = load_tile_queries(query, selection.tile, tl.program_id(2), row, dim, GROUP)
    output, row_max, totals = softmax.start(ROWS, HEAD_SIZE)
    unit = scale if soft_cap is None else 1.0
    within = tl.arange(0, TOKENS)[:, None] * (2 * HEAD_SIZE) + dim
    for first in range(0, selection.count * PAGE, TOKENS):  # counted through the selected pages
        slot = first // PAGE
        index = tl.load(selection.pages + slot) + selection.shift
        keys = workspace + ((index - slot) * PAGE + first).to(tl.int64) * (2 * HEAD_SIZE) + within
        scores = softmax.product(queries, tl.load(keys).T, None)
        if soft_cap is not None:
            scores = softmax.cap_scores(scores * scale, soft_cap)
        output, row_max, totals = softmax.add_values(output, row_max, totals, scores, tl.load(keys + HEAD_SIZE), unit)
    add_to_partial(partials, first_token, selection.tile, row, dim, output, row_max * unit, totals, GROUP)


_unpack, _attend = Relauncher(unpack_selected_kernel), Relauncher(query_pass_kernel)
