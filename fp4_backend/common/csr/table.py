"""Block selections turned around: for each block and head, the queries that chose it."""

from typing import NamedTuple

import torch

INT32_MAX = (1 << 31) - 1


class BlockCsr(NamedTuple):
    """Row `block * heads + head` lists the queries `indices[offsets[row]:offsets[row + 1]]`."""

    indices: torch.Tensor  # int32, one for every input slot; the unused tail is -1
    offsets: torch.Tensor  # int32 [rows + 1]


class Selections(NamedTuple):
    """The checked arguments of `block_csr`, all on one device."""

    block_indices: torch.Tensor  # [batch, tiles, heads, slots]; a tile is `query_block` queries
    block_counts: torch.Tensor | None
    counted_slots: int  # one limit for every tile and head
    cu_seqlens: torch.Tensor | None
    kv_lens: torch.Tensor | None
    block_size: int
    query_block: int
    num_blocks: int  # that have rows


def pieces(lengths: torch.Tensor, size: int) -> torch.Tensor:
    """How many blocks or tiles of `size` tokens each length takes."""
    return (lengths.long() + (size - 1)) // size


def most_blocks(tiles: int, sequences: int, query_block: int, block_size: int) -> int:
    """A bound for sequences with no prefix: each that has a tile may end in a nearly empty block."""
    return (tiles * query_block + min(sequences, tiles) * (block_size - 1)) // block_size
