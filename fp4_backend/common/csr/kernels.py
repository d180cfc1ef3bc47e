"""common/csr/reference.py as a counting sort, with no host sync and no variant for any size.

The first launch finds each tile's sequence and clears the offsets. The second counts each row's
selections, and a prefix sum turns the counts into the rows' ends. The third fills every row from
its end, which leaves the offsets at the rows' starts.
"""

import torch
import triton
import triton.language as tl

from fp4_backend.common.csr.table import INT32_MAX, BlockCsr, Selections
from fp4_backend.common.kernels.launch import Relauncher

LOCATE_WIDTH = tl.constexpr(256)
SORT_WIDTH = tl.constexpr(512)
_MAX_LOCATE_PROGRAMS = 256  # each repeats the sums over the sequences
_MAX_LENGTH = tl.constexpr(INT32_MAX)


def block_csr(selections: Selections) -> BlockCsr:
    blocks, counts, counted_slots, cu_seqlens, kv_lens, block_size, query_block, num_blocks = selections
    batch, tiles, heads, slots = blocks.shape
    device, num_tiles, num_entries, num_rows = blocks.device, batch * tiles, blocks.numel(), num_blocks * heads
    indices = torch.empty(num_entries, dtype=torch.int32, device=device)
    offsets = torch.empty(num_rows + 1, dtype=torch.int32, device=device)
    if not num_entries:
        return BlockCsr(indices, offsets.zero_())

    sequences = batch if cu_seqlens is None else cu_seqlens.shape[0] - 1
    scratch = torch.empty(2 * (num_tiles + sequences), dtype=torch.int32, device=device)
    grid = (min(max(num_tiles, num_rows) // LOCATE_WIDTH.value + 1, _MAX_LOCATE_PROGRAMS),)
    sizes = sequences, tiles, num_tiles, query_block, block_size, num_blocks, num_rows
    _locate(grid, device, cu_seqlens, kv_lens, scratch, offsets, *sizes)

    grid = ((num_entries - 1) // SORT_WIDTH.value + 1,)
    strides = *blocks.stride(), *((0, 0, 0) if counts is None else counts.stride())
    arguments = blocks, counts, scratch, offsets, indices, *strides, tiles, heads, slots, counted_slots
    _sort(grid, device, *arguments, num_entries, num_rows, SCATTER=False)
    offsets.cumsum_(0)
    _sort(grid, device, *arguments, num_entries, num_rows, SCATTER=True)
    return BlockCsr(indices, offsets)


@triton.jit(
    do_not_specialize=[
        *("scratch", "offsets"),
        *("sequences", "tiles", "num_tiles", "query_block", "block_size", "num_blocks", "num_rows"),
    ],
    do_not_specialize_on_alignment=["cu_seqlens", "kv_lens"],
)
def block_csr_locate_kernel(
    cu_seqlens: tl.tensor,
    kv_lens: tl.tensor,
    scratch: tl.tensor,
    offsets: tl.tensor,
    sequences: tl.tensor,
    tiles: tl.tensor,
    num_tiles: tl.tensor,
    query_block: tl.tensor,
    block_size: tl.tensor,
    num_blocks: tl.tensor,
    num_rows: tl.tensor,
) -> None:
    """Begin `scratch` with a pair for each tile: its sequence's first block, and how many blocks it may select."""
    lanes = tl.arange(0, LOCATE_WIDTH)
    start, step = tl.program_id(0).to(tl.int64) * LOCATE_WIDTH, tl.num_programs(0) * LOCATE_WIDTH
    row = start
    while row <= num_rows:
        tl.store(offsets + row + lanes, 0, row + lanes <= num_rows)
        row += step
    if start >= num_tiles:
        return

    # Every program writes the same sums to the same place, so none has to wait for another.
    tile_ends = scratch + 2 * num_tiles.to(tl.int64)
    first_blocks = tile_ends + sequences
    done, tiles_before, blocks_before = tl.zeros((), tl.int64), tl.zeros((), tl.int64), tl.zeros((), tl.int64)
    while done < sequences:
        sequence = done + lanes
        real = sequence < sequences
        query_len, kv_len = _lengths(cu_seqlens, kv_lens, sequence, real, tiles * query_block)
        own_tiles, own_blocks = tl.cdiv(query_len, query_block), tl.cdiv(kv_len, block_size)
        tile_end = tiles_before + tl.cumsum(own_tiles, 0)
        first_block = blocks_before + tl.cumsum(own_blocks, 0) - own_blocks
        tl.store(tile_ends + sequence, tl.minimum(tile_end, num_tiles), real)
        tl.store(first_blocks + sequence, tl.minimum(first_block, num_blocks), real)
        tiles_before += tl.sum(own_tiles)
        blocks_before += tl.sum(own_blocks)
        done += LOCATE_WIDTH
    tl.debug_barrier()

    while start < num_tiles:
        tile = start + lanes
        sequence = _count_up_to(tile, tile_ends, sequences)
        real = sequence < sequences
        query_len, kv_len = _lengths(cu_seqlens, kv_lens, sequence, real, tiles * query_block)
        tiles_so_far = tile - tl.load(tile_ends + sequence - 1, real & (sequence > 0), 0) + 1
        visible_keys = kv_len - tl.maximum(query_len - tiles_so_far * query_block, 0)
        own_first_block = tl.load(first_blocks + sequence, real, 0)
        # Blocks that have no row are dropped here, so the sort stays in bounds whatever the lengths.
        visible_blocks = tl.minimum(tl.cdiv(tl.maximum(visible_keys, 0), block_size), num_blocks - own_first_block)
        tl.store(scratch + 2 * tile, own_first_block, tile < num_tiles)
        tl.store(scratch + 2 * tile + 1, visible_blocks, tile < num_tiles)
        start += step


@triton.jit
def _lengths(
    cu_seqlens: tl.tensor, kv_lens: tl.tensor, sequence: tl.tensor, real: tl.tensor, dense_len: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Of queries and of keys, as int64. The host has not seen them, so they may be anything."""
    if cu_seqlens is None:
        query_len = tl.where(real, dense_len, 0).to(tl.int64)
    else:
        query_len = tl.load(cu_seqlens + sequence + 1, real, 0).to(tl.int64) - tl.load(cu_seqlens + sequence, real, 0)
    kv_len = query_len if kv_lens is None else tl.load(kv_lens + sequence, real, 0).to(tl.int64)
    return tl.minimum(tl.maximum(query_len, 0), _MAX_LENGTH), tl.minimum(tl.maximum(kv_len, 0), _MAX_LENGTH)


@triton.jit
def _count_up_to(limit: tl.tensor, ascending: tl.tensor, length: tl.tensor) -> tl.tensor:
    """How many of the numbers are at most each limit, by binary search."""
    count, span = tl.zeros(limit.shape, tl.int64), length
    while span > 0:
        probe = count + (span - span // 2)  # these steps add up to the length
        count = tl.where(tl.load(ascending + probe - 1) <= limit, probe, count)
        span //= 2
    return count


@triton.jit(
    do_not_specialize=[
        *("scratch", "offsets", "indices"),
        *("batch_stride", "tile_stride", "head_stride", "slot_stride"),
        *("count_batch_stride", "count_tile_stride", "count_head_stride"),
        *("tiles", "heads", "slots", "counted_slots", "num_entries", "num_rows"),
    ],
    do_not_specialize_on_alignment=["blocks", "counts"],
)
def block_csr_sort_kernel(
    blocks: tl.tensor,
    counts: tl.tensor,
    scratch: tl.tensor,
    offsets: tl.tensor,
    indices: tl.tensor,
    batch_stride: tl.int64,
    tile_stride: tl.int64,
    head_stride: tl.int64,
    slot_stride: tl.int64,
    count_batch_stride: tl.int64,
    count_tile_stride: tl.int64,
    count_head_stride: tl.int64,
    tiles: tl.tensor,
    heads: tl.tensor,
    slots: tl.tensor,
    counted_slots: tl.tensor,
    num_entries: tl.tensor,
    num_rows: tl.tensor,
    SCATTER: tl.constexpr,
) -> None:
    """A program takes a run of the flattened input, so its lanes are busy whatever the number of slots."""
    # Rows fill from their ends, so going backwards leaves them nearly in order.
    entry = num_entries - 1 - (tl.program_id(0) * SORT_WIDTH + tl.arange(0, SORT_WIDTH))
    selection = entry // slots
    tile = selection // heads
    slot, head = (entry % slots).to(tl.int64), (selection % heads).to(tl.int64)
    batch_index, own_tile = (tile // tiles).to(tl.int64), (tile % tiles).to(tl.int64)

    kept = (entry >= 0) & (slot < counted_slots)
    if counts is not None:
        count_at = batch_index * count_batch_stride + own_tile * count_tile_stride + head * count_head_stride
        kept &= slot < tl.load(counts + count_at, kept, 0)
    block_at = batch_index * batch_stride + own_tile * tile_stride + head * head_stride + slot * slot_stride
    block, pair = tl.load(blocks + block_at, kept, -1), scratch + 2 * tile.to(tl.int64)
    first_block, visible_blocks = tl.load(pair, kept, 0), tl.load(pair + 1, kept, 0)
    kept &= (block >= 0) & (block < visible_blocks)
    offset = offsets + (first_block + block.to(tl.int64)) * heads + head

    if SCATTER:
        tl.store(indices + tl.atomic_add(offset, -1, kept, sem="relaxed") - 1, tile, kept)
        tl.store(indices + entry, -1, entry >= tl.load(offsets + num_rows))
    else:
        tl.atomic_add(offset, 1, kept, sem="relaxed")


_locate = Relauncher(block_csr_locate_kernel)
_sort = Relauncher(block_csr_sort_kernel)
