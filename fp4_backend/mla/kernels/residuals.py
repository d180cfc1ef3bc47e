"""A residual plane for each of a step's latents, so that sparse MLA reads its own chunk nearly exactly."""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels import quantize
from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.kernels.unpack import PLANE_UNIT
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.kernels import layout
from fp4_backend.mla.kernels.append import load_rotated, store_plane, tokens_a_program
from fp4_backend.mla.kernels.layout import LatentArgs, latent_args

ROWS_ALONE = tl.constexpr(1)  # as a ring's depth, where only the rows of residuals matter


def quantize_residuals(latent: torch.Tensor, cache: LatentCache, batch: PagedBatch, gpu: DeviceInfo) -> torch.Tensor:
    """What the pages lost of this step's latents. The ring has room only for each request's latest."""
    tokens, at_once = batch.num_tokens, tokens_a_program(gpu)
    residuals = cache.residuals.new_empty(tokens, cache.format.in_ring.terms)
    given = latent, latent.stride(0), latent_args(cache), cache.mean, batch.slots, tokens
    _launch((-(-tokens // at_once),), cache.device, *given, residuals, TOKENS=at_once)
    return residuals


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["slots"])
def latent_residuals_kernel(
    latent: tl.tensor,
    latent_stride: tl.tensor,
    cache: LatentArgs,
    mean: tl.tensor | None,
    slots: tl.tensor,
    num_tokens: tl.tensor,
    residuals: tl.tensor,
    TOKENS: tl.constexpr,
) -> None:
    token = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    real = token < num_tokens
    slot = tl.load(slots + token, real, -1).to(tl.int32)
    tile = layout.load_tile(cache, tl.maximum(slot, 0) // PAGE, slot & (PAGE - 1), slot >= 0)
    rotated = load_rotated(latent + token * latent_stride, slot >= 0, cache, mean)
    rest = rotated * quantize.reciprocal(tl.where(slot >= 0, tile.factors[:, None], 1.0)) - tile.latents.to(tl.float32)
    store_plane(cache, residuals, token, real, quantize.quantize_plane(rest * PLANE_UNIT, 0, 0), ROWS_ALONE)


_launch = Relauncher(latent_residuals_kernel)
