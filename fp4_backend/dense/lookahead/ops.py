"""A step's spans of such tokens, and the call that adds what lies ahead of each query."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.device import upload
from fp4_backend.common.scoring import NO_WINDOW
from fp4_backend.dense import reference

Ranges = Mapping[int, Sequence[tuple[int, int]]]  # by request, the first and last position of each; they do not overlap


class LookaheadPlan(NamedTuple):
    spans: list[range]  # of the step's tokens
    bounds: torch.Tensor  # their starts and stops, as int32 [span, 2]


def plan_lookahead(batch: PagedBatch, ranges: Ranges) -> LookaheadPlan | None:
    """None where no query has a later token of its range in this step."""
    if not any(ranges.values()):
        return None
    if batch.host_lengths is None:
        raise ValueError("tokens that attend both ways need the lengths on the host; pass host_kv_lens")
    (query_lens, kv_lens), spans = batch.host_lengths, []
    stops = query_lens.cumsum()
    for request, own in ranges.items():
        stop = int(stops[request])
        start, shift = stop - int(query_lens[request]), stop - int(kv_lens[request])
        spans += [range(max(first + shift, start), min(last + shift + 1, stop)) for first, last in own]
    if not (spans := [span for span in spans if len(span) > 1]):
        return None
    bounds = np.array([(span.start, span.stop) for span in spans], np.int32)
    return LookaheadPlan(spans, upload(bounds, batch.kv_lens.device))


def look_ahead(params: AttentionParams, plan: LookaheadPlan) -> None:
    """Updates `out` and `lse`, which hold the results of causal attention."""
    if params.chunk is None:
        raise ValueError("attending both ways needs this step's keys and values; give them to the cache's own layer")
    if params.kernels.general != "reference":
        from fp4_backend.dense.lookahead.kernel import merge_lookahead

        return merge_lookahead(params, plan.bounds, max(map(len, plan.spans)))
    query, chunk, scoring, out, lse = params.query, params.chunk, params.scoring, params.out, params.lse
    assert lse is not None
    scoring = replace(scoring, window=NO_WINDOW, sinks=None)
    for span in plan.spans:
        # Backwards and shifted by one, it is causal attention.
        rows, later = slice(span.start, span.stop - 1), slice(span.start + 1, span.stop)
        queries, keys, values = (each.float().flip(0) for each in (query[rows], chunk[0][later], chunk[1][later]))
        ahead, log_sums = queries.new_empty(out[rows].shape), torch.empty_like(lse[rows])
        reference.attend_in_blocks(queries, keys, values, scoring, ahead, log_sums)
        total = lse[rows].logaddexp(log_sums.flip(0))
        out[rows] = ahead.flip(0).lerp(out[rows].float(), (lse[rows] - total).exp()[..., None])
        lse[rows] = total
    return None
