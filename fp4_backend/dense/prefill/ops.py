"""The prefill kernel's plans, of which the latest are remembered."""

from functools import lru_cache

import numpy as np
import torch

from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import HostLengths, split_batch
from fp4_backend.dense.prefill.plan import PrefillPlan, PrefillSettings, PrefillShape, lay_out, prefill_settings

_REMEMBERED_PLANS = 32  # as many as the chunks of a 256k prompt, in steps of 8k


def prefill_shape(params: AttentionParams, settings: PrefillSettings | None = None) -> PrefillShape:
    """That of a plan which serves this call, by default with the dense kernel's settings."""
    cache, span = params.cache, split_batch(params.batch)[1]
    layer = cache.kv_heads, params.group, cache.head_size, params.scoring.window, params.exact_chunks
    settings = settings or prefill_settings(
        params.gpu, cache.head_size, params.kernels.tuned_prefill, params.scoring.window
    )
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
