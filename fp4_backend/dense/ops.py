"""Choosing the kernels that attend to a step's decodes and prefills."""

import torch

from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import split_batch
from fp4_backend.common.device import is_capturing
from fp4_backend.dense.decode.ops import decode_shape, plan_decode
from fp4_backend.dense.decode.plan import DecodePlan
from fp4_backend.dense.prefill.ops import make_plan, prefill_shape
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.options import MAX_SHORT_QUERIES, REPAIR_SHARE


def attend_to_decodes(
    params: AttentionParams,
    plan: DecodePlan | None,
    repair: float = REPAIR_SHARE,
    head_tables: torch.Tensor | None = None,
) -> None:
    """`head_tables`, as [request, KV head, page], replaces the batch's page table."""
    cache, batch = params.cache, params.batch
    if params.kernels.decode == "gluon":
        from fp4_backend.dense.decode.kernel import decode_attention

        heads = params.query.shape[1], cache.kv_heads, cache.head_size
        plan = plan or plan_decode(batch, *heads, window=params.scoring.window)
        shape = decode_shape(batch, *heads, params.gpu)
        if plan is None or plan.shape != shape or plan.tasks.splits.device != cache.device:
            raise ValueError("plan was made for another batch or other heads; call plan_decode for this step")
        decode_attention(params, plan, head_tables, repair)
        return
    from fp4_backend.dense.decode.repair.portable import mark_selected
    from fp4_backend.dense.streaming import streaming_attention

    selected = None if cache.residual_planes is None else mark_selected(params, repair)
    streaming_attention(params, split_batch(batch)[0], head_tables=head_tables, selected_tiles=selected)


def attend_to_prefills(params: AttentionParams, plan: PrefillPlan | None) -> None:
    """Pages are streamed, with no workspace, for a few queries and where the host cannot know the lengths."""
    from fp4_backend.dense.prefill.rounds import prefill_attention
    from fp4_backend.dense.streaming import streaming_attention

    cache, lengths, shape = params.cache, params.batch.host_lengths, prefill_shape(params)
    span = shape.span
    if plan is not None:
        if plan.shape != shape or plan.splits.device != cache.device or not plan.covers(lengths):
            raise ValueError("prefill_plan was made for another batch, heads, window or exact_chunks; plan this step")
        prefill_attention(params, plan)
    elif span.max_query_len <= MAX_SHORT_QUERIES or lengths is None or is_capturing(cache.device):
        streaming_attention(params, span)
    else:
        # The batch's tensors may have changed in place since the host saw them.
        params, plan = params.keeping_query(), make_plan(shape, lengths, cache.device, balance=True)
        prefill_attention(params, plan)
        streaming_attention(params, span, planned=plan)
