"""One step on a paged cache: plan once, then append and attend in each layer.

Kernel modules are imported on first use, so that CPU tensors need no Triton.
"""

import torch

from fp4_backend.cache import PagedCache, RingIndex
from fp4_backend.config import MAX_SHORT_QUERIES, Kernels
from fp4_backend.device import DeviceInfo, choose_general, choose_kernels
from fp4_backend.metadata.native import NativePlan
from fp4_backend.metadata.prefill_plan import PrefillPlan
from fp4_backend.metadata.repair import bytes_for_each_tile
from fp4_backend.metadata.task_list import DecodePlan, DecodeShape, TaskList
from fp4_backend.metadata.varlen import PagedBatch
from fp4_backend.ops.checks import (
    check_batch,
    check_heads,
    check_no_stray_rows,
    check_pages,
    check_rows,
    check_tensors,
    check_vector,
    device_for,
    make_scoring,
    repair_share,
    window_reach,
)
from fp4_backend.ops.native import attend_natively
from fp4_backend.ops.prefill import attend_to_prefills, split_batch
from fp4_backend.reference import attention as reference_attention
from fp4_backend.reference import pages as reference_pages
from fp4_backend.reference import ring as reference_ring
from fp4_backend.reference import summaries as reference_summaries
from fp4_backend.tuning import decode_settings, repair_bytes


def plan_ring(ring: RingIndex, batch: PagedBatch, *, kernels: Kernels = "auto") -> None:
    """Give each request's latest tokens a place in the ring. Call it once a step, before any append."""
    device = device_for(ring.page_rows.device, kernels)
    check_batch(batch, ring.page_rows.device)
    if batch.num_requests > ring.rows:
        raise ValueError(f"{batch.num_requests} requests do not fit a ring of {ring.rows}; raise its max_requests")
    if choose_general(device, kernels) == "reference":
        reference_ring.plan_ring(ring, batch)
    else:
        from fp4_backend.kernels.triton import ring as triton_ring

        triton_ring.plan_ring(ring, batch)


def plan_decode(
    batch: PagedBatch,
    heads: int,
    kv_heads: int,
    head_size: int,
    *,
    window: int | None = None,
    tasks: TaskList | None = None,
    kernels: Kernels = "auto",
) -> DecodePlan | None:
    """Balance a step's decodes over the GPU, once for all layers of this shape. None where no kernel needs it.

    Call it when the batch's tensors are final. Give `tasks` to plan outside a CUDA graph that attends.
    """
    place = batch.kv_lens.device
    device = device_for(place, kernels)
    check_batch(batch, place)
    check_heads(heads, kv_heads, head_size)
    reach, requests = window_reach(window), len(batch.short.requests)
    if tasks is not None and (tasks.max_requests < requests or tasks.parts.device != place):
        raise ValueError(f"tasks must be allocated for at least {requests} requests on {place}")
    if not requests or choose_kernels(device, head_size, kernels).decode != "gluon":
        return None
    from fp4_backend.kernels.triton import decode_plan

    tasks = tasks or TaskList.allocate(requests, device=place)
    plan = DecodePlan(_decode_shape(batch, heads, kv_heads, head_size, device), tasks)
    decode_plan.plan_decode(plan, batch, reach)
    return plan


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
    check_pages(batch, cache, writes=True)
    check_no_stray_rows(batch, key=key, value=value)
    append_to_slots(key, value, cache, batch.slots[: batch.num_tokens], quarantine=quarantine, kernels=kernels)


def append_to_slots(
    key: torch.Tensor,
    value: torch.Tensor,
    cache: PagedCache,
    slots: torch.Tensor,
    *,
    quarantine: bool = False,
    kernels: Kernels = "auto",
) -> None:
    """`paged_append` for an engine that has only the slots at hand. A negative slot is skipped.

    A page fills from its first slot on, and the tokens of one page follow each other in order, as
    they do in `PagedBatch.slots`.
    """
    device = device_for(cache.device, kernels)
    check_vector("slots", slots, torch.int64, 0, cache.device)
    for name, rows in ("key", key), ("value", value):
        check_rows(name, rows, slots.shape[0], cache.kv_heads, cache.head_size, cache.device)
    if choose_general(device, kernels) == "reference":
        reference_pages.append(key, value, cache, slots)
        if quarantine:
            reference_pages.quarantine(key, value)
        if cache.summaries is not None:
            reference_summaries.summarize(cache, slots)
    elif slots.shape[0]:
        from fp4_backend.kernels.triton.append import append

        append(key, value, cache, slots, device, quarantine)
        if cache.summaries is not None:
            from fp4_backend.kernels.triton.summaries import summarize

            summarize(cache, slots, device)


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
    prefill_plan: PrefillPlan | NativePlan | None = None,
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
    device = device_for(cache.device, kernels)
    choice = choose_kernels(device, cache.head_size, kernels)
    check_batch(batch, cache.device)
    check_pages(batch, cache)
    out = torch.empty_like(query, memory_format=torch.contiguous_format) if out is None else out
    chunk = check_tensors(query, key, value, out, lse, cache, batch)
    scoring = make_scoring(query, scale, window, soft_cap, sinks, alibi_slopes)
    if alibi_slopes is not None and (cache.residual_planes is not None or isinstance(prefill_plan, NativePlan)):
        raise ValueError("alibi_slopes do not work with repair or all-FP4 prefill; use a cache with no residual_planes")
    share = repair_share(repair, cache)
    decodes, prefills = split_batch(batch)

    if choice.general == "reference":
        others = decodes.requests if isinstance(prefill_plan, NativePlan) else None
        reference_attention.paged_attention(query, chunk, cache, batch, scoring, out, lse, share, others)
        if isinstance(prefill_plan, NativePlan):
            attend_natively(query, chunk, cache, batch, prefill_plan, scoring, out, lse, device)
        return out

    from fp4_backend.kernels.triton.streaming import streaming_attention

    if decodes.tokens and choice.decode == "gluon":
        from fp4_backend.kernels.gluon.decode import decode_attention

        layer = query.shape[1], cache.kv_heads, cache.head_size
        plan = plan or plan_decode(batch, *layer, window=window)
        if plan is None or plan.shape != _decode_shape(batch, *layer, device) or plan.tasks.parts.device != out.device:
            raise ValueError("plan was made for another batch or other heads; call plan_decode for this step")
        decode_attention(query, chunk, cache, batch, plan, scoring, out, lse, device, repair=share)
    elif decodes.tokens and cache.residual_planes is not None:
        from fp4_backend.kernels.triton.decode_sight import DecodeStep
        from fp4_backend.kernels.triton.tile_masses import mark_picks

        picked = mark_picks(DecodeStep(query, cache, batch, chunk is not None, scoring, device), share)
        streaming_attention(query, chunk, cache, batch, decodes, scoring, out, lse, device, picked_tiles=picked)
    elif decodes.tokens:
        streaming_attention(query, chunk, cache, batch, decodes, scoring, out, lse, device)
    if isinstance(prefill_plan, NativePlan):
        attend_natively(query, chunk, cache, batch, prefill_plan, scoring, out, lse, device)
    elif prefills.tokens:
        attend_to_prefills(query, chunk, cache, batch, prefill_plan, scoring, out, lse, device, choice)
    return out


def repair_workspace_bytes(heads: int, kv_heads: int, most_tiles: int, most_requests: int) -> int:
    """The most that a layer's selection for repair allocates, where a page table has room for `most_tiles`."""
    request_bytes = kv_heads * most_tiles * bytes_for_each_tile(MAX_SHORT_QUERIES * heads // kv_heads)
    return min(max(repair_bytes(), request_bytes), most_requests * request_bytes)


def _decode_shape(batch: PagedBatch, heads: int, kv_heads: int, head_size: int, device: DeviceInfo) -> DecodeShape:
    short, group = batch.short, heads // kv_heads
    settings = decode_settings(device, head_size, short.max_query_len * group)
    return DecodeShape(len(short.requests), short.max_query_len, kv_heads, group, settings)
