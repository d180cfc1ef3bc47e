"""One step on a paged cache: plan once, then append and attend in each layer.

Kernel modules are imported on first use, so that CPU tensors need no Triton.
"""

import torch

from fp4_backend.cache.checks import check_pages, check_tensors
from fp4_backend.cache.reference import pages
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PagedBatch, split_batch
from fp4_backend.common.checks import check_batch, check_no_stray_rows, check_rows, check_vector
from fp4_backend.common.device import choose_general, choose_kernels, device_for
from fp4_backend.common.scoring import make_scoring
from fp4_backend.dense import reference
from fp4_backend.dense.decode.ops import _decode_shape, plan_decode
from fp4_backend.dense.decode.plan import DecodePlan
from fp4_backend.dense.decode.repair.plan import repair_share
from fp4_backend.dense.prefill.ops import attend_to_prefills
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.native.ops import attend_natively
from fp4_backend.native.plan import NativePlan
from fp4_backend.options import Kernels
from fp4_backend.sparse import reference as sparse_reference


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
        pages.append(key, value, cache, slots)
        if quarantine:
            pages.quarantine(key, value)
        if cache.summaries is not None:
            sparse_reference.summarize(cache, slots)
    elif slots.shape[0]:
        from fp4_backend.cache.kernels.append import append

        append(key, value, cache, slots, device, quarantine)
        if cache.summaries is not None:
            from fp4_backend.sparse.kernels.summaries import summarize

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
    choice = choose_kernels(device, kernels)
    check_batch(batch, cache.device)
    check_pages(batch, cache.pages)
    out = torch.empty_like(query, memory_format=torch.contiguous_format) if out is None else out
    chunk = check_tensors(query, key, value, out, lse, cache, batch)
    scoring = make_scoring(query, scale, window, soft_cap, sinks, alibi_slopes)
    if alibi_slopes is not None and (cache.residual_planes is not None or isinstance(prefill_plan, NativePlan)):
        raise ValueError("alibi_slopes do not work with repair or all-FP4 prefill; use a cache with no residual_planes")
    share = repair_share(repair, cache)
    decodes, prefills = split_batch(batch)

    if choice.general == "reference":
        others = decodes.requests if isinstance(prefill_plan, NativePlan) else None
        reference.paged_attention(query, chunk, cache, batch, scoring, out, lse, share, others)
        if isinstance(prefill_plan, NativePlan):
            attend_natively(query, chunk, cache, batch, prefill_plan, scoring, out, lse, device)
        return out

    from fp4_backend.dense.streaming import streaming_attention

    if decodes.tokens and choice.decode == "gluon":
        from fp4_backend.dense.decode.kernel import decode_attention

        layer = query.shape[1], cache.kv_heads, cache.head_size
        plan = plan or plan_decode(batch, *layer, window=window)
        if plan is None or plan.shape != _decode_shape(batch, *layer, device) or plan.tasks.parts.device != out.device:
            raise ValueError("plan was made for another batch or other heads; call plan_decode for this step")
        decode_attention(query, chunk, cache, batch, plan, scoring, out, lse, device, repair=share)
    elif decodes.tokens and cache.residual_planes is not None:
        from fp4_backend.dense.decode.mask import DecodeStep
        from fp4_backend.dense.decode.repair.portable import mark_picks

        picked = mark_picks(DecodeStep(query, cache, batch, chunk is not None, scoring, device), share)
        streaming_attention(query, chunk, cache, batch, decodes, scoring, out, lse, device, picked_tiles=picked)
    elif decodes.tokens:
        streaming_attention(query, chunk, cache, batch, decodes, scoring, out, lse, device)
    if isinstance(prefill_plan, NativePlan):
        attend_natively(query, chunk, cache, batch, prefill_plan, scoring, out, lse, device)
    elif prefills.tokens:
        attend_to_prefills(query, chunk, cache, batch, prefill_plan, scoring, out, lse, device, choice)
    return out
