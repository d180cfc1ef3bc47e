"""Planning the recent residuals, and padding heads to a size that pages have."""

import torch

from fp4_backend.cache.formats import stored_head_size
from fp4_backend.cache.reference import ring as reference_ring
from fp4_backend.cache.tensors import RingIndex
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.checks import check_batch, check_rows
from fp4_backend.common.device import KernelChoice, choose_general, device_for
from fp4_backend.options import Kernels


def plan_ring(ring: RingIndex, batch: PagedBatch, *, kernels: Kernels = "auto") -> None:
    """Give each request's latest tokens a place in the ring. Call it once a step, before any append."""
    device = device_for(ring.page_rows.device, kernels)
    check_batch(batch, ring.page_rows.device)
    if batch.num_requests > ring.rows:
        raise ValueError(f"{batch.num_requests} requests do not fit a ring of {ring.rows}; raise its max_requests")
    if choose_general(device, kernels) == "reference":
        reference_ring.plan_ring(ring, batch)
    else:
        from fp4_backend.cache.kernels import ring as cache_ring

        cache_ring.plan_ring(ring, batch)


def widen_heads(
    query: torch.Tensor, key: torch.Tensor | None, value: torch.Tensor | None, kernels: KernelChoice
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Copies of [token, head, dim] rows at the next size that a cache has. The zeros behind them change no score."""
    given = {name: rows for name, rows in (("query", query), ("key", key), ("value", value)) if rows is not None}
    parts, (tokens, _, head_size) = tuple(given.values()), query.shape
    if len(parts) == 2:
        raise ValueError("give both key and value, or neither")
    for name, rows in given.items():
        check_rows(name, rows, tokens, rows.shape[1], head_size, query.device)
    heads, stored_size = [rows.shape[1] for rows in parts], stored_head_size(head_size)
    if kernels.general == "reference" or not tokens:
        wide = torch.nn.functional.pad(torch.cat([rows[:tokens] for rows in parts], 1), (0, stored_size - head_size))
    else:
        from fp4_backend.cache.kernels.widen import widen

        wide = query.new_empty(tokens, sum(heads), stored_size)
        widen(parts, wide)
    wide_query, *chunk = wide.split_with_sizes(heads, 1)
    return (wide_query, chunk[0], chunk[1]) if chunk else (wide_query, None, None)
