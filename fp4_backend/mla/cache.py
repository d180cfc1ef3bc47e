"""The tensors of one MLA layer's cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from fp4_backend.cache import formats
from fp4_backend.cache.tensors import MAX_PAGES, RingIndex
from fp4_backend.common.checks import check_whole
from fp4_backend.common.replay import Operands, fixed_operands
from fp4_backend.mla import formats as mla_formats


@dataclass(frozen=True)
class LatentCache:
    """One MLA layer's latents and RoPE keys, which all heads share. Slots are numbered as in `PagedCache`."""

    pages: torch.Tensor  # [pages, page bytes] uint8; the first stride is free
    residuals: torch.Tensor  # [ring rows, ring row bytes] uint8
    ring: RingIndex
    # FP32 [512]: latents are stored divided by it. Fixed while pages hold tokens.
    smoothing: torch.Tensor | None = None

    def __post_init__(self) -> None:
        pages, size = self.pages, mla_formats.PAGE_BYTES
        if pages.dtype != torch.uint8 or pages.shape[1:] != (size,) or len(pages) > MAX_PAGES:
            raise ValueError(f"pages must be uint8 [up to {MAX_PAGES}, {size}], not {pages.dtype} {list(pages.shape)}")
        if pages.stride(1) != 1 or pages.stride(0) % 16 or pages.data_ptr() % 16:
            raise ValueError(f"each page must be contiguous and 16-byte aligned; they have strides {pages.stride()}")
        if self.ring.page_rows.device != self.device:
            raise ValueError("the pages and the ring index must be on one device")
        ring_shape = self.ring.rows, mla_formats.ring_bytes(self.ring.depth)
        check_whole("residuals", self.residuals, torch.uint8, ring_shape, self.device)
        if self.smoothing is not None:
            check_whole("smoothing", self.smoothing, torch.float32, (mla_formats.LATENT_SIZE,), self.device)

    @classmethod
    def allocate(cls, num_pages: int, ring: RingIndex, *, smoothing: torch.Tensor | None = None) -> Self:
        """An empty cache on the device of `ring`."""
        if smoothing is not None:
            formats.check_smoothing(smoothing)
        pages = torch.zeros(num_pages, mla_formats.PAGE_BYTES, dtype=torch.uint8, device=ring.page_rows.device)
        return cls(pages, pages.new_zeros(ring.rows, mla_formats.ring_bytes(ring.depth)), ring, smoothing)

    @cached_property
    def operands(self) -> Operands:
        return fixed_operands(self)

    @property
    def device(self) -> torch.device:
        return self.pages.device
