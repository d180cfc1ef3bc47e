"""One step on an MLA model's latent cache: plan once, then append and decode, or gather a prefill's context."""

import math

import torch

from fp4_backend.cache.checks import check_pages
from fp4_backend.cache.reference import pages as reference_pages
from fp4_backend.cache.tensors import RingIndex
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.checks import (
    check_batch,
    check_matrix,
    check_no_stray_rows,
    check_page_table,
    check_positive,
    check_rows,
    check_vector,
    check_whole,
)
from fp4_backend.common.device import DeviceInfo, Implementation, choose_general, choose_latent_decode, device_for
from fp4_backend.mla import reference
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.formats import LATENT_SIZE, ROPE_SIZE
from fp4_backend.mla.plan import LatentPlan, LatentShape, LatentShares, latent_settings
from fp4_backend.mla.shards import WHOLE, Shard
from fp4_backend.options import Kernels


def latent_append(
    latent: torch.Tensor,
    rope_key: torch.Tensor,
    cache: LatentCache,
    batch: PagedBatch,
    *,
    quarantine: bool = False,
    kernels: Kernels = "auto",
) -> None:
    """Quantise this step's [token, latent dim] latents and [token, 64] RoPE keys into the cache, after `plan_ring`.

    `quarantine` is as in `paged_append`, with the latent as the value.
    """
    check_batch(batch, cache.device)
    check_pages(batch, cache.pages, writes=True)
    check_no_stray_rows(batch, latent=latent, rope_key=rope_key)
    append_latents_to_slots(
        latent, rope_key, cache, batch.slots[: batch.num_tokens], quarantine=quarantine, kernels=kernels
    )


def append_latents_to_slots(
    latent: torch.Tensor,
    rope_key: torch.Tensor,
    cache: LatentCache,
    slots: torch.Tensor,
    *,
    quarantine: bool = False,
    shard: Shard = WHOLE,
    kernels: Kernels = "auto",
) -> None:
    """`latent_append` with the slots alone, of which negative ones are skipped: padding, and other shards' tokens."""
    gpu = device_for(cache.device, kernels)
    check_vector("slots", slots, torch.int64, 0, cache.device)
    check_matrix("latent", latent, len(slots), cache.format.size, cache.device)
    check_matrix("rope_key", rope_key, len(slots), ROPE_SIZE, cache.device)
    if choose_general(gpu, kernels) == "reference":
        reference.append(latent, rope_key, cache, slots)
        if quarantine:
            reference_pages.count_broken(latent, cache.ring, slots)
            reference_pages.quarantine(rope_key, latent)
    elif len(slots):
        from fp4_backend.mla.kernels.append import append

        append(latent, rope_key, cache, slots, gpu, quarantine, shard)


def plan_latent_decode(
    batch: PagedBatch,
    heads: int,
    ring: RingIndex,
    *,
    latent_size: int = LATENT_SIZE,
    shares: LatentShares | None = None,
    kernels: Kernels = "auto",
) -> LatentPlan | None:
    """Balance a step's decodes over the GPU, once for all layers. None where no kernel needs it.

    Call it when the batch's tensors are final. Give `shares` to plan outside a CUDA graph that attends.
    """
    device = ring.page_rows.device
    gpu = device_for(device, kernels)
    _check_decodes(batch, heads, ring)
    if shares is not None and (shares.max_requests < batch.num_requests or shares.tokens.device != device):
        raise ValueError(f"shares must be allocated for at least {batch.num_requests} requests on {device}")
    choice = decode_kernel(gpu, latent_size, kernels)
    if choice == "reference" or not batch.num_requests:
        return None
    from fp4_backend.mla.kernels.plan import plan_decode

    shares = shares or LatentShares.allocate(batch.num_requests, device=device)
    plan = LatentPlan(decode_shape(batch, heads, latent_size, gpu, choice), shares)
    plan_decode(plan, batch)
    return plan


def latent_decode(
    latent_query: torch.Tensor,
    rope_query: torch.Tensor,
    cache: LatentCache,
    batch: PagedBatch,
    *,
    scale: float,
    out: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    plan: LatentPlan | None = None,
    kernels: Kernels = "auto",
) -> torch.Tensor:
    """Causal attention over a cache that already holds this step's tokens, as [token, head, dim] latents.

    The queries are [token, head, latent dim], with the keys' up-projection absorbed, and [token, head, 64]. A
    request has at most as many as the ring is deep. Without this step's `plan`, the call makes its own.
    `lse` is FP32 [token, head], and gets the natural log-sum-exp of the scores.
    """
    gpu, tokens, size = device_for(cache.device, kernels), batch.num_tokens, cache.format.size
    out = check_queries(latent_query, rope_query, cache, batch, out, lse)
    heads = out.shape[1]
    _check_decodes(batch, heads, cache.ring)
    _check_whole_pages(cache)
    check_positive("scale", scale)
    choice = decode_kernel(gpu, size, kernels)
    if choice == "reference":
        reference.decode(torch.cat([latent_query[:tokens], rope_query[:tokens]], -1), cache, batch, scale, out, lse)
    if choice == "reference" or not tokens:
        return out
    plan = plan or plan_latent_decode(batch, heads, cache.ring, latent_size=size, kernels=kernels)
    shape = decode_shape(batch, heads, size, gpu, choice)
    if plan is None or plan.shape != shape or plan.shares.tokens.device != cache.device:
        raise ValueError("plan was made for another batch, heads or latent_size; call plan_latent_decode for this step")
    run_decode((latent_query, rope_query), cache, batch, plan, scale, out, lse, gpu)
    return out


def run_decode(
    query: tuple[torch.Tensor, torch.Tensor],
    cache: LatentCache,
    batch: PagedBatch,
    plan: LatentPlan,
    scale: float,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    gpu: DeviceInfo,
) -> None:
    """The launches of `latent_decode`, whose arguments have been checked. The output may be the latent query."""
    from fp4_backend.mla.kernels import combine, portable, queries
    from fp4_backend.mla.kernels.workspace import LatentStep, Workspace

    step = LatentStep(cache, batch, plan, Workspace.allocate(batch.num_tokens, plan.shape, cache.device), gpu)
    queries.prepare(step, *query, scale * math.log2(math.e), lse)
    if plan.shape.settings.tuned:
        from fp4_backend.mla.hopper import kernel

        kernel.attend_to_pages(step)
    else:
        portable.attend_to_pages(step)
    combine.combine(step, out, lse)


def gather_latents(
    cache: LatentCache,
    page_table: torch.Tensor,
    starts: torch.Tensor,
    offsets: torch.Tensor,
    out: torch.Tensor,
    *,
    kernels: Kernels = "auto",
) -> torch.Tensor:
    """Cached latents, each followed by its RoPE key, for a prefill to project and attend to.

    Rows `offsets[r]:offsets[r + 1]` of the [row, latent then RoPE dims] `out` get request `r`'s tokens from position
    `starts[r]` on. Both vectors are int32, and are read on the device.
    """
    gpu = device_for(cache.device, kernels)
    _check_whole_pages(cache)
    check_vector("starts", starts, torch.int32, 0, cache.device)
    check_vector("offsets", offsets, torch.int32, len(starts) + 1, cache.device)
    check_page_table(page_table, len(starts), cache.device)
    check_matrix("out", out, 0, cache.format.size + ROPE_SIZE, cache.device)
    if choose_general(gpu, kernels) == "reference":
        reference.gather(cache, page_table, starts, offsets, out)
    elif len(starts) and len(out):
        from fp4_backend.mla.kernels.gather import gather

        gather(cache, page_table, starts, offsets, out)
    return out


def decode_kernel(gpu: DeviceInfo, latent_size: int, kernels: Kernels) -> Implementation:
    """The Hopper kernels' layouts fit one size of latent."""
    return (choose_latent_decode if latent_size == LATENT_SIZE else choose_general)(gpu, kernels)


def check_queries(
    latent_query: torch.Tensor,
    rope_query: torch.Tensor,
    cache: LatentCache,
    batch: PagedBatch,
    out: torch.Tensor | None,
    lse: torch.Tensor | None = None,
) -> torch.Tensor:
    """Returns `out`, or a new tensor for it."""
    heads, size = latent_query.shape[1] if latent_query.dim() == 3 else 1, cache.format.size
    out = torch.empty_like(latent_query, memory_format=torch.contiguous_format) if out is None else out
    sized = ("latent_query", latent_query, size), ("rope_query", rope_query, ROPE_SIZE), ("out", out, size)
    for name, rows, dims in sized:
        check_rows(name, rows, batch.num_tokens, heads, dims, cache.device)
    if lse is not None:
        check_whole("lse", lse, torch.float32, (len(out), heads), cache.device)
    check_pages(batch, cache.pages)
    check_no_stray_rows(batch, latent_query=latent_query, rope_query=rope_query)
    return out


def _check_whole_pages(cache: LatentCache) -> None:
    if cache.format.token_major:
        raise ValueError("a token-major cache is for sparse_latent_attention; allocate this one without token_major")


def _check_decodes(batch: PagedBatch, heads: int, ring: RingIndex) -> None:
    check_batch(batch, ring.page_rows.device)
    if heads < 1:
        raise ValueError(f"there must be at least one head, not {heads}")
    if batch.prefills.max_query_len > ring.depth:
        raise ValueError(
            f"a latent decode takes at most {ring.depth} queries a request, not {batch.prefills.max_query_len}; "
            "prefill longer chunks from gather_latents"
        )


def decode_shape(batch: PagedBatch, heads: int, size: int, gpu: DeviceInfo, choice: Implementation) -> LatentShape:
    """A few drafts among many decodes take several passes, and do not widen the kernel."""
    mostly_single = 2 * len(batch.decodes.requests) > batch.num_requests
    queries = 1 if mostly_single else max(batch.prefills.max_query_len, 1)
    return LatentShape(heads, size, latent_settings(gpu, queries * heads, choice == "gluon"))
