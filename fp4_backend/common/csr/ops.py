"""From the blocks that each query selected to the queries that selected each block."""

import numpy as np
import torch

from fp4_backend.common.csr import reference
from fp4_backend.common.csr.table import INT32_MAX, BlockCsr, Selections, most_blocks, pieces
from fp4_backend.common.device import choose_general, device_for
from fp4_backend.options import Kernels

INDEX_DTYPES = (torch.int32, torch.int64)


def block_csr(
    block_indices: torch.Tensor,
    block_size: int,
    *,
    block_counts: torch.Tensor | int | None = None,
    cu_seqlens: torch.Tensor | None = None,
    kv_lens: torch.Tensor | None = None,
    query_block: int = 1,
    max_blocks: int | None = None,
    kernels: Kernels = "auto",
) -> BlockCsr:
    """Invert [batch, token, head, slot] block selections: row `block * heads + head` lists who chose that block.

    Queries are numbered `batch_index * tokens + token`; on a GPU a row's order is unspecified. Rows
    number the blocks through all sequences, while `block_indices` counts from each sequence's start.
    Only the first `block_counts` slots count: one number, or one for each query and head. Duplicates
    are kept. A selection is dropped if it is negative or its block starts after the query.

    `cu_seqlens` splits a batch of 1 into sequences; queries past the last are padding. With `kv_lens`,
    queries align to the end of their sequence's keys. With a `query_block` above 1, axis 1 and the
    result count tiles of that many queries. Each sequence starts a new tile, and a tile sees what
    its last query sees. Lengths stay in tokens.

    There are rows for `max_blocks` blocks, if given. Otherwise their number is exact, except that
    `cu_seqlens` on a GPU with no `kv_lens` gives a bound from the shapes. Surplus rows are empty.
    Only `kv_lens` on a GPU without `max_blocks` waits for the GPU, and cannot be captured in a CUDA
    graph. Other lengths on a GPU go unchecked: blocks past `max_blocks` are then dropped.
    """
    _check_integers("block_indices", block_indices)
    if block_indices.dim() != 4:
        raise ValueError(f"block_indices must be [batch, tokens, heads, slots], not {list(block_indices.shape)}")
    device = block_indices.device
    implementation = choose_general(device_for(device, kernels), kernels)
    block_size, query_block = _whole("block_size", block_size, 1), _whole("query_block", query_block, 1)
    counts, counted_slots = _split_counts(block_counts, block_indices)
    _check_shapes(block_indices, cu_seqlens, kv_lens, query_block)
    _check_host_lengths(block_indices, cu_seqlens, kv_lens, query_block)
    num_blocks = _count_blocks(block_indices, cu_seqlens, kv_lens, block_size, query_block, max_blocks)
    if num_blocks * block_indices.shape[2] >= INT32_MAX:
        raise ValueError(
            f"{num_blocks} blocks of {block_indices.shape[2]} heads make more rows than int32 holds; "
            "raise block_size, lower max_blocks or split the batch"
        )

    lengths = _moved("cu_seqlens", cu_seqlens, device), _moved("kv_lens", kv_lens, device)
    selections = Selections(block_indices, counts, counted_slots, *lengths, block_size, query_block, num_blocks)
    if implementation == "reference":
        return reference.block_csr(selections)
    from fp4_backend.common.csr import kernels as csr_kernels

    return csr_kernels.block_csr(selections)


def _whole(name: str, number: int, least: int) -> int:
    if isinstance(number, bool) or not isinstance(number, (int, np.integer)) or not least <= number <= INT32_MAX:
        raise ValueError(f"{name} must be a whole number from {least} to {INT32_MAX}, not {number!r}")
    return int(number)


def _check_integers(name: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise ValueError(f"{name} must be an int32 or int64 tensor, not {type(tensor).__name__}")
    if tensor.dtype not in INDEX_DTYPES:
        raise ValueError(f"{name} must be int32 or int64, not {tensor.dtype}")


def _split_counts(counts: torch.Tensor | int | None, blocks: torch.Tensor) -> tuple[torch.Tensor | None, int]:
    """The counts that vary, and the limit common to all."""
    if counts is None:
        return None, blocks.shape[3]
    if not isinstance(counts, torch.Tensor):
        return None, _whole("block_counts", counts, 0)
    _check_integers("block_counts", counts)
    if counts.shape != blocks.shape[:3]:
        raise ValueError(
            f"block_counts must be an int or have shape {list(blocks.shape[:3])}, not {list(counts.shape)}"
        )
    if counts.device != blocks.device:
        raise ValueError(f"block_counts is on {counts.device}; move it to {blocks.device}, where block_indices is")
    return counts, blocks.shape[3]


def _check_shapes(
    blocks: torch.Tensor, cu_seqlens: torch.Tensor | None, kv_lens: torch.Tensor | None, query_block: int
) -> None:
    sequences, tiles = blocks.shape[:2]
    if blocks.numel() > INT32_MAX:
        raise ValueError(f"block_indices has {blocks.numel()} slots, more than int32 offsets reach; split the batch")
    if cu_seqlens is not None:
        _check_lengths("cu_seqlens", cu_seqlens, blocks.device)
        if sequences != 1:
            raise ValueError(f"with cu_seqlens the batch must be 1, not {sequences}; join the sequences on axis 1")
        sequences = cu_seqlens.shape[0] - 1
        if sequences < 0:
            raise ValueError("cu_seqlens is empty; it must hold 0 and then the end of each sequence")
    elif tiles * query_block > INT32_MAX:
        raise ValueError(f"{tiles} tiles of {query_block} queries are more than int32 holds; lower query_block")
    if kv_lens is not None:
        _check_lengths("kv_lens", kv_lens, blocks.device)
        if kv_lens.shape[0] != sequences:
            raise ValueError(f"kv_lens must have one length a sequence, {sequences}, not {kv_lens.shape[0]}")


def _check_lengths(name: str, lengths: torch.Tensor, device: torch.device) -> None:
    _check_integers(name, lengths)
    if lengths.dim() != 1:
        raise ValueError(f"{name} must have one axis, not shape {list(lengths.shape)}")
    if lengths.device != device and not lengths.is_cpu:
        raise ValueError(f"{name} is on {lengths.device}; move it to {device}, where block_indices is")


def _check_host_lengths(
    blocks: torch.Tensor, cu_seqlens: torch.Tensor | None, kv_lens: torch.Tensor | None, query_block: int
) -> None:
    tiles = blocks.shape[1]
    fewest_keys: torch.Tensor | int = tiles * query_block if cu_seqlens is None else 0
    if cu_seqlens is not None and cu_seqlens.is_cpu:
        if cu_seqlens[0] != 0 or (cu_seqlens[1:] < cu_seqlens[:-1]).any() or cu_seqlens[-1] > INT32_MAX:
            raise ValueError("cu_seqlens must start at 0, never decrease and fit int32; give running sums of lengths")
        fewest_keys = cu_seqlens.diff()
        if (needed := int(pieces(fewest_keys, query_block).sum())) > tiles:
            raise ValueError(
                f"cu_seqlens needs {needed} entries on axis 1 of block_indices with a query_block of {query_block}, "
                f"but there are {tiles}; each sequence starts a new tile"
            )
    if kv_lens is not None and kv_lens.is_cpu and ((kv_lens < fewest_keys) | (kv_lens > INT32_MAX)).any():
        raise ValueError(
            "kv_lens must fit int32 and be at least each sequence's number of queries; "
            "count the queries' own keys too, and give cu_seqlens if a last tile is not full"
        )


def _count_blocks(
    blocks: torch.Tensor,
    cu_seqlens: torch.Tensor | None,
    kv_lens: torch.Tensor | None,
    block_size: int,
    query_block: int,
    max_blocks: int | None,
) -> int:
    """How many blocks get rows."""
    batch, tiles = blocks.shape[:2]
    max_blocks = None if max_blocks is None else _whole("max_blocks", max_blocks, 0)
    if kv_lens is not None:
        if not kv_lens.is_cpu:
            if max_blocks is not None:
                return max_blocks
            if torch.cuda.is_current_stream_capturing():
                raise ValueError("kv_lens cannot be read while a CUDA graph is captured; give max_blocks")
            kv_lens = kv_lens.cpu()
            _check_host_lengths(blocks, cu_seqlens, kv_lens, query_block)
        exact = int(pieces(kv_lens, block_size).sum())
    elif cu_seqlens is None:
        exact = batch * -(-tiles * query_block // block_size)
    elif cu_seqlens.is_cpu:
        exact = int(pieces(cu_seqlens.diff(), block_size).sum())
    else:
        return most_blocks(tiles, len(cu_seqlens) - 1, query_block, block_size) if max_blocks is None else max_blocks
    if max_blocks is not None and max_blocks < exact:
        raise ValueError(f"the sequences have {exact} blocks, but max_blocks is {max_blocks}; raise it")
    return exact if max_blocks is None else max_blocks


def _moved(name: str, lengths: torch.Tensor | None, device: torch.device) -> torch.Tensor | None:
    if lengths is None:
        return None
    if lengths.device == device:
        return lengths.contiguous()
    if torch.cuda.is_current_stream_capturing():
        raise ValueError(f"a CUDA graph cannot read {name} from the CPU; move it to {device}")
    # A copy of our own: the caller may overwrite a pinned tensor before the GPU has read it.
    return lengths.clone(memory_format=torch.contiguous_format).to(device, non_blocking=True)
