"""Inverting block selections by a stable sort, so that every row ascends."""

import torch

from fp4_backend.common.csr.table import BlockCsr, Selections, pieces


def block_csr(selections: Selections) -> BlockCsr:
    batch, tiles, heads, slots = selections.block_indices.shape
    blocks = selections.block_indices.reshape(batch * tiles, heads, slots).long()
    first_blocks, visible_blocks = _locate_tiles(selections)
    blocks = blocks[: len(first_blocks)]  # the rest is padding

    slot = torch.arange(slots, device=blocks.device)
    kept = (blocks >= 0) & (blocks < visible_blocks[:, None, None]) & (slot < selections.counted_slots)
    if selections.block_counts is not None:
        kept &= slot < selections.block_counts.reshape(batch * tiles, heads, 1)[: len(blocks)]
    tile, head, _ = kept.nonzero(as_tuple=True)
    rows, order = ((first_blocks[tile] + blocks[kept]) * heads + head).sort(stable=True)

    indices = blocks.new_full((selections.block_indices.numel(),), -1, dtype=torch.int32)
    indices[: len(rows)] = tile[order]
    every_row = torch.arange(selections.num_blocks * heads + 1, device=blocks.device)
    return BlockCsr(indices, torch.searchsorted(rows, every_row, out_int32=True))


def _locate_tiles(selections: Selections) -> tuple[torch.Tensor, torch.Tensor]:
    """For each tile of a sequence: the sequence's first block, and how many blocks the tile's last query sees."""
    batch, tiles = selections.block_indices.shape[:2]
    if selections.cu_seqlens is None:
        query_lens = selections.block_indices.new_full((batch,), tiles * selections.query_block, dtype=torch.int64)
    else:
        query_lens = selections.cu_seqlens.long().diff()
    kv_lens = query_lens if selections.kv_lens is None else selections.kv_lens.long()
    tile_counts, block_counts = pieces(query_lens, selections.query_block), pieces(kv_lens, selections.block_size)
    first_tiles, first_blocks = tile_counts.cumsum(0) - tile_counts, block_counts.cumsum(0) - block_counts

    sequence = torch.repeat_interleave(tile_counts)
    tiles_so_far = torch.arange(len(sequence), device=sequence.device) - first_tiles[sequence] + 1
    later_queries = (query_lens[sequence] - tiles_so_far * selections.query_block).clamp(min=0)
    return first_blocks[sequence], pieces(kv_lens[sequence] - later_queries, selections.block_size)
