"""The tensors of one MLA layer's cache."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from fp4_backend.cache import formats
from fp4_backend.cache.tensors import MAX_PAGES, RingIndex
from fp4_backend.common.checks import check_whole
from fp4_backend.common.replay import Operands, fixed_operands
from fp4_backend.mla.formats import BY_PAGE_BYTES, LATENT_SIZE, LatentFormat


@dataclass(frozen=True)
class LatentCache:
    """One MLA layer's latents and RoPE keys, which all heads share. Slots are numbered as in `PagedCache`."""

    pages: torch.Tensor  # [pages, page bytes] uint8; the first stride is free
    residuals: torch.Tensor  # [ring rows, ring row bytes] uint8
    ring: RingIndex
    # FP32 [latent dim]: latents are stored less the mean, divided by the smoothing. Fixed while pages hold tokens.
    smoothing: torch.Tensor | None = None
    mean: torch.Tensor | None = None

    def __post_init__(self) -> None:
        pages = self.pages
        if (
            pages.dtype != torch.uint8
            or pages.dim() != 2
            or pages.shape[1] not in BY_PAGE_BYTES
            or len(pages) > MAX_PAGES
        ):
            shape = f"[up to {MAX_PAGES}, {' or '.join(map(str, BY_PAGE_BYTES))}]"
            raise ValueError(f"pages must be uint8 {shape}, not {pages.dtype} {list(pages.shape)}")
        if pages.stride(1) != 1 or pages.stride(0) % 16 or pages.data_ptr() % 16:
            raise ValueError(f"each page must be contiguous and 16-byte aligned; they have strides {pages.stride()}")
        if self.ring.page_rows.device != self.device:
            raise ValueError("the pages and the ring index must be on one device")
        ring_shape = self.ring.rows, self.format.ring_bytes(self.ring.depth)
        check_whole("residuals", self.residuals, torch.uint8, ring_shape, self.device)
        for name, channels in ("smoothing", self.smoothing), ("mean", self.mean):
            if channels is not None:
                check_whole(name, channels, torch.float32, (self.format.size,), self.device)

    @classmethod
    def allocate(
        cls,
        num_pages: int,
        ring: RingIndex,
        *,
        latent_size: int = LATENT_SIZE,
        token_major: bool = False,
        smoothing: torch.Tensor | None = None,
        mean: torch.Tensor | None = None,
    ) -> Self:
        """An empty cache on the device of `ring`. Make it `token_major` for `sparse_latent_attention`."""
        check_statistics(smoothing, mean)
        latents = LatentFormat(latent_size, token_major)
        pages = torch.zeros(num_pages, latents.page_bytes, dtype=torch.uint8, device=ring.page_rows.device)
        return cls(pages, pages.new_zeros(ring.rows, latents.ring_bytes(ring.depth)), ring, smoothing, mean)

    @property
    def format(self) -> LatentFormat:
        return BY_PAGE_BYTES[self.pages.shape[1]]

    @cached_property
    def operands(self) -> Operands:
        return fixed_operands(self)

    @property
    def device(self) -> torch.device:
        return self.pages.device


def check_statistics(smoothing: torch.Tensor | None, mean: torch.Tensor | None) -> None:
    """It waits for the GPU."""
    if smoothing is not None:
        formats.check_smoothing(smoothing)
    if mean is not None and not mean.isfinite().all():
        raise ValueError("mean must be finite")
