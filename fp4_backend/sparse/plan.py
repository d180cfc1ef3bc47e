"""A step of sparse attention, planned once for all layers of one shape.

Dense kernels do what they can, on a batch whose requests are shortened by the pages that they skip.
A decode's page table then lists the pages that each KV head kept. A prefill's lists those that every
query reads, and its old pages are added afterwards, in slices of its queries that bound the memory.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from fp4_backend.common.batch import PAGE_TOKENS, HostLengths, PagedBatch, Span
from fp4_backend.common.device import upload
from fp4_backend.common.tuning import tuning_table
from fp4_backend.dense.decode.plan import DecodePlan, TaskList
from fp4_backend.dense.routing import ChunkPlans
from fp4_backend.options import Kernels
from fp4_backend.sparse.sparsity import KEPT_PAGES, Sparsity, tile_rows


@dataclass(frozen=True)
class SparseSettings:
    score_bytes: int
    partial_bytes: int
    selection_bytes: int
    round_bytes: int
    scored_pages: dict[str, int]


@cache
def sparse_settings() -> SparseSettings:
    table = dict(tuning_table()["sparse"])
    scored_pages = table.pop("scored_pages")
    sizes = {name.replace("_mib", "_bytes"): mib << 20 for name, mib in table.items()}
    return SparseSettings(**sizes, scored_pages=scored_pages)


class Layer(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def tile_tokens(self) -> int:
        return tile_rows(self.head_size) // self.group

    @property
    def partial_bytes(self) -> int:
        """Of one token's FP32 result."""
        return 4 * self.heads * (self.head_size + 1)


class SparseBuffers(NamedTuple):
    """What a captured decode reads of its plan."""

    tasks: TaskList
    kept_lens: torch.Tensor  # int32 [requests]

    @classmethod
    def allocate(cls, max_requests: int, *, device: torch.device | str = "cpu") -> "SparseBuffers":
        """Buffers for one plan at a time."""
        tasks = TaskList.allocate(max_requests, device=device)
        return cls(tasks, torch.zeros(max_requests, dtype=torch.int32, device=device))


class Tile(NamedTuple):
    """The columns of a slice's tiles."""

    request: int
    first_token: int
    tokens: int
    first_block: int  # of its request


class Piece(NamedTuple):
    """The queries of one request that fall in one slice."""

    request: int
    tokens: range
    cached: int  # a bound on what the request had before the step


@dataclass(frozen=True)
class Slice:
    """Tiles that attend together. Their pieces are the sequences of a block CSR, whose blocks are cached pages."""

    tokens: range  # from the first piece's to the last one's, with any dense requests in between
    most_cached: int
    max_selected: int
    tiles: torch.Tensor  # int32 [tile, Tile]
    cu_seqlens: torch.Tensor  # int32 [piece + 1]
    kv_lens: torch.Tensor  # int32 [piece]
    first_tiles: torch.Tensor  # int32 [piece + 1]
    block_pages: torch.Tensor  # int32 [block]: where in the cache each lies

    @property
    def pieces(self) -> int:
        return self.kv_lens.shape[0]


class SparseDecodes(NamedTuple):
    shortened: PagedBatch
    plan: DecodePlan | None
    most_cached: int  # by the page table's width, since a captured launch may depend on no length
    most_pages: int  # that a request keeps


class SparsePrefills(NamedTuple):
    shortened: PagedBatch
    plan: ChunkPlans | None
    slices: list[Slice]


@dataclass(frozen=True)
class SparsePlan:
    batch: PagedBatch
    layer: Layer
    sparsity: Sparsity
    exact_chunks: bool
    kernels: Kernels
    decodes: SparseDecodes | None = None  # None where no kernel has any to run
    prefills: SparsePrefills | None = None


def cut_into_slices(
    span: Span, lengths: HostLengths, layer: Layer, sparsity: Sparsity, settings: SparseSettings
) -> Iterator[list[Piece]]:
    """The span's requests that may skip a page. A piece starts on a tile of its request."""
    query_lens, kv_lens = (lens[span.requests.start : span.requests.stop] for lens in lengths)
    cached, starts = kv_lens - query_lens, span.tokens.start + query_lens.cumsum() - query_lens
    selects = (query_lens >= sparsity.min_chunk) & (cached >= sparsity.dense_below)
    chosen = np.flatnonzero(selects & (sparsity.budget(cached).old > 0))
    if not len(chosen):
        return
    # In bytes: a tile's selection and its CSR indices; a block's offsets, and its page with what looks that up.
    tile_cost, block_cost = 8 * layer.kv_heads * sparsity.max_selected(int(cached.max())), 4 * layer.kv_heads + 32
    most_tokens = settings.partial_bytes // layer.partial_bytes
    pieces: list[Piece] = []
    bytes_left = settings.selection_bytes
    for index in chosen.tolist():
        start, stop = int(starts[index]), int(starts[index] + query_lens[index])
        blocks_cost = block_cost * (int(kv_lens[index]) // PAGE_TOKENS + 1)
        while start < stop:
            tokens_left = most_tokens - (start - pieces[0].tokens.start if pieces else 0)
            tiles = min((bytes_left - blocks_cost) // tile_cost, tokens_left // layer.tile_tokens)
            if tiles < 1 and pieces:
                yield pieces
                pieces, bytes_left = [], settings.selection_bytes
                continue
            tokens = range(start, min(start + max(tiles, 1) * layer.tile_tokens, stop))
            pieces.append(Piece(span.requests.start + index, tokens, int(cached[index])))
            bytes_left -= blocks_cost + tile_cost * -(-len(tokens) // layer.tile_tokens)
            start = tokens.stop
    yield pieces


def make_slice(pieces: list[Piece], layer: Layer, sparsity: Sparsity, page_table: torch.Tensor) -> Slice:
    tile_tokens, device = layer.tile_tokens, page_table.device
    requests, starts, stops, cached = np.array([(p.request, p.tokens.start, p.tokens.stop, p.cached) for p in pieces]).T
    kv_lens = cached + stops - starts
    blocks, tile_counts = -(-kv_lens // PAGE_TOKENS), -(-(stops - starts) // tile_tokens)
    first_blocks, piece = _running_sum(blocks), np.repeat(np.arange(len(pieces)), tile_counts)
    first_tiles = _running_sum(tile_counts)
    first_tokens = starts[piece] + (np.arange(len(piece)) - first_tiles[piece]) * tile_tokens
    tokens = np.minimum(stops[piece] - first_tokens, tile_tokens)
    tiles = np.stack([requests[piece], first_tokens, tokens, first_blocks[piece]], 1)
    block_pieces = np.repeat(np.arange(len(pieces)), blocks)
    # A bound on a length may pass the table's end. No query selects such a block.
    columns = np.minimum(np.arange(first_blocks[-1]) - first_blocks[block_pieces], page_table.shape[1] - 1)
    arrays = [tiles, _running_sum(stops - starts), kv_lens, first_tiles, requests[block_pieces], columns]
    table, offsets, lens, firsts, rows, table_columns = _upload_together(arrays, device)
    covered, most_cached = range(pieces[0].tokens.start, pieces[-1].tokens.stop), int(cached.max())
    return Slice(
        covered,
        most_cached,
        sparsity.max_selected(most_cached),
        table,
        offsets,
        lens,
        firsts,
        page_table[rows, table_columns],
    )


def shorten_prefills(batch: PagedBatch, sparse_requests: np.ndarray) -> PagedBatch:
    """These requests lose all their old pages, and the dense prefill is left with the batch's `long` span."""
    batch = replace(batch, decodes=batch.short, prefills=batch.long, drafts=None)
    if not len(sparse_requests):
        return batch
    assert batch.host_lengths is not None
    (query_lens, bounds), requests, table = batch.host_lengths, batch.num_requests, batch.page_table
    is_sparse = np.isin(np.arange(requests), sparse_requests)
    bounds = np.where(is_sparse, query_lens + (KEPT_PAGES + 1) * PAGE_TOKENS - 1, bounds)

    # The device knows the true lengths, of which the host may have bounds only.
    chosen, queries = _upload_together([is_sparse, query_lens], table.device)
    old = ((batch.kv_lens[:requests] - queries) // PAGE_TOKENS - KEPT_PAGES).clamp_min(0) * chosen
    width = -(-int(bounds[batch.prefills.requests.start :].max()) // PAGE_TOKENS)
    columns = (torch.arange(width, device=table.device) + old[:, None]).clamp_max(table.shape[1] - 1)
    columns[:, 0] = 0
    kv_lens, lengths = batch.kv_lens[:requests] - old * PAGE_TOKENS, HostLengths(query_lens, bounds)
    return replace(batch, kv_lens=kv_lens, page_table=table.gather(1, columns), host_lengths=lengths)


def _upload_together(arrays: list[np.ndarray], device: torch.device) -> list[torch.Tensor]:
    """As int32, in one copy."""
    packed = np.concatenate([array.ravel() for array in arrays], dtype=np.int32)
    views = upload(packed, device).split([array.size for array in arrays])
    return [view.view(array.shape) for view, array in zip(views, arrays, strict=True)]


def _running_sum(counts: np.ndarray) -> np.ndarray:
    return np.append(0, counts.cumsum())
