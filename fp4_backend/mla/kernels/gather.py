"""Turning cached tokens back into latents and RoPE keys of the model's type, for a prefill to project."""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.kernels.rotation import hadamard_signs
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.kernels import layout
from fp4_backend.mla.kernels.layout import LATENT_SIZE, ROPE_SIZE, ROTATED_BLOCK, LatentArgs, latent_args

_TOKENS = tl.constexpr(16)


def gather(
    cache: LatentCache, page_table: torch.Tensor, starts: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor
) -> None:
    grid, table = (-(-len(out) // _TOKENS.value),), (page_table, page_table.stride(0))
    _launch(grid, out.device, latent_args(cache), *table, starts, offsets, len(starts), out, out.stride(0), len(out))


@triton.jit(
    do_not_specialize=["table_stride", "num_requests", "num_rows"],
    do_not_specialize_on_alignment=["page_table", "starts", "offsets"],
)
def latent_gather_kernel(
    cache: LatentArgs,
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
    request, left = tl.zeros_like(row), num_requests
    while left > 1:  # the last request that starts at or before the row
        middle = request + left // 2
        request = tl.where(tl.load(offsets + middle) <= row, middle, request)
        left -= left // 2
    wanted = (row >= tl.load(offsets)) & (row < tl.minimum(tl.load(offsets + num_requests), num_rows))
    position = tl.load(starts + request) + row - tl.load(offsets + request)
    page = tl.load(page_table + request.to(tl.int64) * table_stride + position // PAGE, wanted, 0)
    tile = layout.load_tile(cache, page, position & (PAGE - 1), wanted)

    signs, dim = hadamard_signs(ROTATED_BLOCK), tl.arange(0, LATENT_SIZE)[None, :]
    latents = layout.rotate_operand(tile.latents, signs) * tile.factors[:, None]
    if cache.smoothing is not None:
        latents *= tl.load(cache.smoothing + dim)
    targets = out + row.to(tl.int64) * out_stride
    tl.store(targets + dim, latents, wanted)
    rope = layout.rotate_operand(tile.rope, signs) * tile.factors[:, None]
    tl.store(targets + LATENT_SIZE + tl.arange(0, ROPE_SIZE)[None, :], rope, wanted)


_launch = Relauncher(latent_gather_kernel)
