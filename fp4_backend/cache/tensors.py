"""The tensors of one layer's cache: FP4 pages, and the ring of recent residuals beside them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from fp4_backend.cache import formats
from fp4_backend.cache.formats import PageFormat
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.checks import check_whole
from fp4_backend.common.replay import Operands, fixed_operands
from fp4_backend.options import RING_DEPTHS, ResidualPlanes, check_choice

# Pages this far apart share a cell of RingIndex.page_rows, which can cost a miss and nothing worse.
PAGE_ROW_CELLS = 1 << 19
MAX_RING_ROWS = 1 << 14
MAX_PAGES = (1 << 31) // PAGE_TOKENS  # the ring's tags are 32-bit slots


@dataclass(frozen=True)
class RingIndex:
    """Which slot each ring entry belongs to. Layers that share a page table share one index.

    Writers and readers find a slot's entry the same way: row `page_rows[page]`, entry
    `slot % depth`, if `entry_slots` names that slot there. So whoever rewrites a slot rewrites the
    only entry that a reader can reach.
    """

    page_rows: torch.Tensor  # [PAGE_ROW_CELLS] int32; a smaller cache needs only a cell for each page
    entry_slots: torch.Tensor  # [rows, depth] int32, -1 where empty
    last_pages: torch.Tensor  # [rows] int32, the page that each row's request wrote last
    last_used: torch.Tensor  # [rows] int64, larger is later
    broken_rows: torch.Tensor  # int32: how many rows of values the appends have quarantined. It wraps around

    @classmethod
    def allocate(
        cls, max_requests: int, *, ring_tokens: int = RING_DEPTHS[0], device: torch.device | str = "cpu"
    ) -> Self:
        check_choice("ring_tokens", ring_tokens)
        if not 1 <= max_requests <= MAX_RING_ROWS:
            raise ValueError(f"the ring serves 1 to {MAX_RING_ROWS} requests at once, not {max_requests}")
        return cls(
            page_rows=torch.zeros(PAGE_ROW_CELLS, dtype=torch.int32, device=device),
            entry_slots=torch.full((max_requests, ring_tokens), -1, dtype=torch.int32, device=device),
            last_pages=torch.full((max_requests,), -1, dtype=torch.int32, device=device),
            last_used=torch.zeros(max_requests, dtype=torch.int64, device=device),
            broken_rows=torch.zeros((), dtype=torch.int32, device=device),
        )

    @property
    def rows(self) -> int:
        return self.entry_slots.shape[0]

    @property
    def depth(self) -> int:
        return self.entry_slots.shape[1]


def allocate_residuals(
    rows: int, depth: int, kv_heads: int, page_format: PageFormat, device: torch.device
) -> torch.Tensor:
    return torch.zeros(rows, kv_heads, page_format.tiles_bytes(depth), dtype=torch.uint8, device=device)


@dataclass(frozen=True)
class PagedCache:
    """One layer's keys and values. Slot `page * 64 + offset` holds one token."""

    pages: torch.Tensor  # [pages, KV heads, page bytes] uint8; the first two strides are free
    residuals: torch.Tensor  # [ring rows, KV heads, ring row bytes] uint8
    ring: RingIndex
    head_size: int
    # FP32 [KV heads, head size]: keys are divided by it, and queries multiplied. Fixed while pages hold tokens.
    smoothing: torch.Tensor | None = None
    refit_keys: bool = True  # more accurate keys in the same format; readers need not know
    # Sparse attention selects pages by them, and the append keeps them up to date.
    summaries: torch.Tensor | None = None  # [pages, KV heads, summary bytes] uint8; the first two strides are free
    residual_planes: ResidualPlanes | None = None  # what the pages keep for repair; it makes them larger
    value_smoothing: torch.Tensor | None = None  # like `smoothing`: values are divided by it, and outputs multiplied
    value_size: int = 0  # by default the head size, which is that of keys

    def __post_init__(self) -> None:
        object.__setattr__(self, "value_size", self.format.value_size)
        pages = self.pages
        _check_blocks("pages", pages, self.format.page_bytes)
        if pages.shape[0] > MAX_PAGES:
            raise ValueError(f"a cache holds at most {MAX_PAGES} pages, not {pages.shape[0]}")
        shape = (self.ring.rows, self.kv_heads, self.format.tiles_bytes(self.ring.depth))
        residuals = self.residuals
        if residuals.dtype != torch.uint8 or residuals.shape != shape or not residuals.is_contiguous():
            raise ValueError(f"residuals must be contiguous uint8 {shape}, not {residuals.dtype} {residuals.shape}")
        if not pages.device == residuals.device == self.ring.page_rows.device:
            raise ValueError("the pages, the residuals and the ring index must be on one device")
        for name, size in ("smoothing", self.head_size), ("value_smoothing", self.value_size):
            if (scales := getattr(self, name)) is not None:
                check_whole(name, scales, torch.float32, (self.kv_heads, size), self.device)
        if self.summaries is not None:
            self._check_summaries(self.summaries)

    def _check_summaries(self, summaries: torch.Tensor) -> None:
        if self.residual_planes is not None:
            raise ValueError("sparse attention does not repair; give summaries or residual_planes, not both")
        _check_blocks("summaries", summaries, self.format.summary_bytes)
        if summaries.shape[:2] != self.pages.shape[:2] or summaries.device != self.device:
            raise ValueError(f"there must be a summary for each page and KV head, on {self.device}")

    @classmethod
    def allocate(
        cls,
        num_pages: int,
        kv_heads: int,
        head_size: int,
        ring: RingIndex,
        *,
        value_size: int | None = None,
        smoothing: torch.Tensor | None = None,
        value_smoothing: torch.Tensor | None = None,
        refit_keys: bool = True,
        summaries: bool = False,
        residual_planes: ResidualPlanes | None = None,
    ) -> Self:
        """An empty cache on the device of `ring`.

        With `summaries`, it serves sparse attention too. With `residual_planes`, attention repairs it.
        """
        page_format = PageFormat(head_size, residual_planes, summaries, value_size or head_size)
        for scales in smoothing, value_smoothing:
            if scales is not None:
                formats.check_smoothing(scales)
        device = ring.page_rows.device
        pages = torch.zeros(num_pages, kv_heads, page_format.page_bytes, dtype=torch.uint8, device=device)
        residuals = allocate_residuals(ring.rows, ring.depth, kv_heads, page_format, device)
        summarized = pages.new_zeros(num_pages, kv_heads, page_format.summary_bytes) if summaries else None
        recipe = smoothing, refit_keys, summarized, residual_planes, value_smoothing
        return cls(pages, residuals, ring, head_size, *recipe, page_format.value_size)

    @property
    def format(self) -> PageFormat:
        return PageFormat(self.head_size, self.residual_planes, self.summaries is not None, self.value_size)

    @property
    def kv_heads(self) -> int:
        return self.pages.shape[1]

    @cached_property
    def operands(self) -> Operands:
        return fixed_operands(self)

    @property
    def device(self) -> torch.device:
        return self.pages.device


def _check_blocks(name: str, blocks: torch.Tensor, size: int) -> None:
    if blocks.dtype != torch.uint8 or blocks.dim() != 3 or blocks.shape[2] != size:
        raise ValueError(f"{name} must be uint8 [pages, KV heads, {size}], not {blocks.dtype} {blocks.shape}")
    if blocks.stride(2) != 1 or blocks.stride(0) % 16 or blocks.stride(1) % 16 or blocks.data_ptr() % 16:
        raise ValueError(f"each page must be contiguous and 16-byte aligned; the {name} have strides {blocks.stride()}")
