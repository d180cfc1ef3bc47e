"""Turning cached tokens back into latents and RoPE keys of the model's type, for a prefill to project."""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.kernels.rotation import hadamard_signs
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.kernels import layout
from fp4_backend.mla.kernels.layout import ROPE_SIZE, ROTATED_BLOCK, LatentArgs, latent_args

_TOKENS = tl.constexpr(16)


def gather(
    cache: LatentCache, page_table: torch.Tensor, starts: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor
) -> None:
    grid, table = (-(-len(out) // _TOKENS.value),), (page_table, page_table.stride(0))
    rows = out, out.stride(0), len(out)
    _launch(grid, out.device, latent_args(cache), cache.mean, *table, starts, offsets, len(starts), *rows)


@triton.jit(
    do_not_specialize=["table_stride", "num_requests", "num_rows"],
    do_not_specialize_on_alignment=["page_table", "starts", "offsets"],
)
def latent_gather_kernel(
    cache: LatentArgs,
    mean: tl.tensor | None,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    starts: tl.tensor,
    offsets: tl.tensor,
    num_requests: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    num_rows: tl.tensor,
) -> None:
    row = (tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS))[:, None]
    request = find_request(offsets, num_requests, row)
    wanted = (row >= tl.load(offsets)) & (row < tl.minimum(tl.load(offsets + num_requests), num_rows))
    position = tl.load(starts + request) + row - tl.load(offsets + request)
    page = tl.load(page_table + request.to(tl.int64) * table_stride + position // PAGE, wanted, 0)
    tile = layout.load_tile(cache, page, position & (PAGE - 1), wanted)

    signs, dim = hadamard_signs(ROTATED_BLOCK), tl.arange(0, cache.size)[None, :]
    latents = layout.rotate_operand(tile.latents, signs) * tile.factors[:, None]
    if cache.smoothing is not None:
        latents *= tl.load(cache.smoothing + dim)
    if mean is not None:
        latents += tl.load(mean + dim)
    targets = out + row.to(tl.int64) * out_stride
    tl.store(targets + dim, latents, wanted)
    rope = layout.rotate_operand(tile.rope, signs) * tile.factors[:, None]
    tl.store(targets + cache.size + tl.arange(0, ROPE_SIZE)[None, :], rope, wanted)


@triton.jit
def find_request(offsets: tl.tensor, num_requests: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The last that starts at or before the row."""
    request, left = tl.zeros_like(row), num_requests
    while left > 1:
        middle = request + left // 2
        request = tl.where(tl.load(offsets + middle) <= row, middle, request)
        left -= left // 2
    return request


_launch = Relauncher(latent_gather_kernel)
