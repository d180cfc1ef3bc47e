"""Planning a step's prefills."""

from functools import lru_cache

import numpy as np
import torch

from fp4_backend.cache.checks import check_heads
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import HostLengths, PagedBatch, split_batch
from fp4_backend.common.checks import check_batch
from fp4_backend.common.device import choose_kernels, device_for, is_capturing
from fp4_backend.common.scoring import window_reach
from fp4_backend.dense.prefill.plan import (
    PrefillPlan,
    PrefillSettings,
    PrefillShape,
    lay_out,
    prefill_settings,
)
from fp4_backend.options import MAX_SHORT_QUERIES, Kernels

_REMEMBERED_PLANS = 32  # as many as the chunks of a 256k prompt, in steps of 8k


def plan_prefill(
    batch: PagedBatch,
    heads: int,
    kv_heads: int,
    head_size: int,
    *,
    window: int | None = None,
    exact_chunks: bool = True,
    balance: bool = True,
    kernels: Kernels = "auto",
) -> PrefillPlan | None:
    """Balance a step's prefills over the GPU, once for all layers of this shape. None where no kernel needs it.

    The plan serves any batch with the same numbers of queries and no longer `kv_lens`. `exact_chunks`
    says whether attention will be given `key` and `value`. Without `balance`, each task gets a
    program of its own, as in a plain grid.
    """
    device = batch.kv_lens.device
    gpu = device_for(device, kernels)
    check_batch(batch, device)
    check_heads(heads, kv_heads, head_size)
    reach, choice = window_reach(window), choose_kernels(gpu, kernels)
    span = split_batch(batch)[1]
    if not span.tokens or span.max_query_len <= MAX_SHORT_QUERIES or choice.prefill == "reference":
        return None
    if batch.host_lengths is None:
        raise ValueError("plan_prefill needs the lengths on the host; pass host_kv_lens to PagedBatch.from_offsets")
    if is_capturing(device):
        raise ValueError("plan_prefill cannot be captured in a CUDA graph; call it before, and keep the plan")
    settings = prefill_settings(gpu, head_size, choice.tuned_prefill)
    shape = PrefillShape(span, kv_heads, heads // kv_heads, head_size, reach, exact_chunks, settings)
    return make_plan(shape, batch.host_lengths, device, balance)


def prefill_shape(params: AttentionParams, settings: PrefillSettings | None = None) -> PrefillShape:
    """That of a plan which serves this call, by default with the dense kernel's settings."""
    cache, span = params.cache, split_batch(params.batch)[1]
    layer = cache.kv_heads, params.group, cache.head_size, params.scoring.window, params.exact_chunks
    settings = settings or prefill_settings(params.gpu, cache.head_size, params.kernels.tuned_prefill)
    return PrefillShape(span, *layer, settings)


def forget_prefill_plans() -> None:
    """Free the recent plans, which are kept for batches that repeat."""
    _remembered_plan.cache_clear()


def make_plan(shape: PrefillShape, lengths: HostLengths, device: torch.device, balance: bool) -> PrefillPlan:
    requests = slice(shape.span.requests.start, shape.span.requests.stop)
    query_lens, kv_lens = lengths.query_lens[requests].tobytes(), lengths.kv_lens[requests].tobytes()
    stream = torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else None
    return _remembered_plan(shape, query_lens, kv_lens, device, balance, stream)


@lru_cache(_REMEMBERED_PLANS)
def _remembered_plan(
    shape: PrefillShape, query_lens: bytes, kv_lens: bytes, device: torch.device, balance: bool, stream: int | None
) -> PrefillPlan:
    """Only the `stream` that made a plan knows that it is ready."""
    from fp4_backend.dense.prefill import plan_kernel

    lengths = HostLengths(np.frombuffer(query_lens, np.int64), np.frombuffer(kv_lens, np.int64))
    return plan_kernel.make_plan(shape, lay_out(shape, lengths), device, balance)
