"""Running the kernels that a step's plans name. What has no plan makes its own."""

import torch

from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import split_batch
from fp4_backend.common.device import is_capturing, upload
from fp4_backend.dense.decode.plan import DecodePlan
from fp4_backend.dense.prefill.ops import make_plan, prefill_shape
from fp4_backend.dense.routing import (
    ChunkPlans,
    choose_wide,
    chunk_settings,
    decode_shape,
    plan_all_wide,
    plan_short,
    without,
)
from fp4_backend.options import MAX_SHORT_QUERIES, REPAIR_SHARE


def attend_to_decodes(
    params: AttentionParams,
    plan: DecodePlan | None,
    repair: float = REPAIR_SHARE,
    head_tables: torch.Tensor | None = None,
) -> None:
    """`head_tables`, as [request, KV head, page], replaces the batch's page table."""
    cache, batch, repairs = params.cache, params.batch, params.cache.residual_planes is not None
    layer = params.query.shape[1], cache.kv_heads, cache.head_size, params.gpu, params.kernels
    shape = decode_shape(batch, *layer, repairs)
    if plan is not None and plan.shape != shape and plan.shape == decode_shape(batch, *layer, not repairs):
        plan = None  # it is this step's, but for the other kernel
    plan = plan or plan_short(shape, batch, params.scoring.window, None)
    if plan.shape != shape or plan.tasks.splits.device != cache.device:
        raise ValueError("plan was made for another batch or other heads; call plan_decode for this step")
    if shape.settings.wide:
        from fp4_backend.dense.decode.repair.portable import mark_selected
        from fp4_backend.dense.wide.ops import wide_attention

        wide_attention(
            params, plan, split_batch(batch)[0], head_tables, mark_selected(params, repair) if repairs else None
        )
    else:
        from fp4_backend.dense.decode.kernel import decode_attention

        decode_attention(params, plan, head_tables, repair)


def attend_to_prefills(params: AttentionParams, plans: ChunkPlans | None) -> None:
    from fp4_backend.dense.prefill.rounds import prefill_attention
    from fp4_backend.dense.wide.ops import wide_attention

    if plans is None:
        params, plans = params.keeping_query(), _plan_for_call(params)
    elif not plans.serves(prefill_shape(params), params.batch.host_lengths, params.cache.device):
        raise ValueError("prefill_plan was made for another batch, heads, window or exact_chunks; plan this step")
    if plans.prefill is not None:
        prefill_attention(params, plans.prefill)
    if plans.wide is not None:
        wide_attention(params, plans.wide, plans.shape.span)


def _plan_for_call(params: AttentionParams) -> ChunkPlans:
    """The batch's tensors may have changed in place since the host saw them. Such requests take the wide kernel."""
    batch, device, shape = params.batch, params.cache.device, prefill_shape(params)
    lengths, settings = batch.host_lengths, chunk_settings(shape, params.gpu, params.kernels)
    if lengths is None or shape.span.max_query_len <= MAX_SHORT_QUERIES or is_capturing(device):
        return plan_all_wide(shape, batch, settings)
    rest, requests = without(lengths, choose_wide(shape, settings, lengths)[0]), shape.span.requests
    query_lens, kv_lens = (upload(each[requests.start :], device) for each in rest)
    now = batch.query_offsets[requests.start : requests.stop + 1].diff(), batch.kv_lens[requests.start : requests.stop]
    wide = plan_all_wide(shape, batch, settings, (now[0] != query_lens) | (now[1] > kv_lens)).wide
    has_rest = rest.query_lens[requests.start :].any()
    return ChunkPlans(shape, wide, make_plan(shape, rest, device, balance=True) if has_rest else None)
