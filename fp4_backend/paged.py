"""A layer's append and attention as separate operations, which check every argument in each call."""

import torch

from fp4_backend.cache.checks import check_pages, checked_params
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.checks import check_batch, check_no_stray_rows
from fp4_backend.common.device import choose_kernels, device_for
from fp4_backend.dense.decode.plan import DecodePlan
from fp4_backend.dense.decode.repair.plan import repair_share
from fp4_backend.dense.routing import ChunkPlans
from fp4_backend.layer import DensePlans, append, attend
from fp4_backend.native.plan import NativePlan
from fp4_backend.options import Kernels


def paged_append(
    key: torch.Tensor,
    value: torch.Tensor,
    cache: PagedCache,
    batch: PagedBatch,
    *,
    quarantine: bool = False,
    kernels: Kernels = "auto",
) -> None:
    """Quantise this step's [token, KV head, dim] keys and values into the cache.

    With `quarantine`, a row of `value` that is not finite is then zeroed in place, and its row of
    `key` set to NaN. Attention then loses only the queries that see it, and none of those before it.
    """
    check_batch(batch, cache.device)
    check_pages(batch, cache.pages, writes=True)
    check_no_stray_rows(batch, key=key, value=value)
    device, slots = device_for(cache.device, kernels), batch.slots[: batch.num_tokens]
    append(key, value, cache, slots, device, choose_kernels(device, kernels), quarantine=quarantine)


def paged_attention(
    query: torch.Tensor,
    cache: PagedCache,
    batch: PagedBatch,
    *,
    key: torch.Tensor | None = None,
    value: torch.Tensor | None = None,
    scale: float | None = None,
    window: int | None = None,
    soft_cap: float | None = None,
    sinks: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    plan: DecodePlan | None = None,
    prefill_plan: ChunkPlans | NativePlan | None = None,
    repair: float | None = None,
    kernels: Kernels = "auto",
) -> torch.Tensor:
    """Causal attention of [token, head, dim] queries over a cache that already holds this step's tokens.

    Given this step's `key` and `value`, a request with several queries reads its own chunk from
    them, exactly. `window` counts the query's own token. `sinks` is one logit a head, and
    `alibi_slopes` what a head's score loses for each token of its key's age. An FP32 [token, head]
    `lse` receives the natural log-sum-exp of the scores, sinks included. Without this step's `plan`
    from `plan_decode`, and `prefill_plan` from `plan_prefill`, the call makes its own, which costs
    launches.

    On a cache with residual planes, a decode repairs the share `repair` of its tiles, 1/16 by
    default, and a prefill all of them.
    """
    params = checked_params(
        query,
        key,
        value,
        cache,
        batch,
        scale=scale,
        window=window,
        soft_cap=soft_cap,
        sinks=sinks,
        slopes=alibi_slopes,
        out=out,
        lse=lse,
        kernels=kernels,
    )
    if alibi_slopes is not None and (cache.residual_planes is not None or isinstance(prefill_plan, NativePlan)):
        raise ValueError("alibi_slopes do not work with repair or all-FP4 prefill; use a cache with no residual_planes")
    if isinstance(prefill_plan, NativePlan) and cache.value_size != cache.head_size:
        raise ValueError("all-FP4 prefill takes keys and values of one size; pad the values, or use plan_prefill")
    attend(params, DensePlans(plan, prefill_plan), repair_share(repair, cache))
    return params.out
