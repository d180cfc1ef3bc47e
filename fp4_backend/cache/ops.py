"""Planning the recent residuals, and padding heads to a size that pages have."""

import torch

from fp4_backend.cache.formats import padded_size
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
    query: torch.Tensor, key: torch.Tensor | None, value: torch.Tensor | None, value_size: int, kernels: KernelChoice
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
    """Copies of [token, head, dim] rows, all at the queries' padded size. The zeros behind them change no score."""
    tokens, _, head_size = query.shape
    given = ("query", query, head_size), ("key", key, head_size), ("value", value, value_size)
    parts = tuple(rows for _, rows, _ in given if rows is not None)
    if len(parts) == 2:
        raise ValueError("give both key and value, or neither")
    for name, rows, size in given:
        if rows is not None:
            check_rows(name, rows, tokens, rows.shape[1], size, query.device)
    heads, width = [rows.shape[1] for rows in parts], padded_size(head_size)
    if kernels.general == "reference" or not tokens:
        wide = torch.cat([torch.nn.functional.pad(rows[:tokens], (0, width - rows.shape[2])) for rows in parts], 1)
    else:
        from fp4_backend.cache.kernels.widen import widen

        wide = query.new_empty(tokens, sum(heads), width)
        widen(parts, wide)
    wide_query, *chunk = wide.split_with_sizes(heads, 1)
    return (wide_query, chunk[0], chunk[1]) if chunk else (wide_query, None, None)
