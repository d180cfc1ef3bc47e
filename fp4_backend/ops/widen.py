"""Heads of other sizes than the cache's are padded with zeros, which change no score."""

import torch

from fp4_backend.config import Kernels
from fp4_backend.device import choose_general
from fp4_backend.formats import stored_head_size
from fp4_backend.ops.checks import check_rows, device_for


def widen_heads(
    query: torch.Tensor, chunk: tuple[torch.Tensor, torch.Tensor] | None, *, kernels: Kernels = "auto"
) -> tuple[torch.Tensor, tuple[torch.Tensor, torch.Tensor] | None]:
    """Copies of [token, head, dim] queries, and of any keys and values, at the next size that a cache has."""
    parts, (tokens, _, head_size) = (query, *(chunk or ())), query.shape
    for name, rows in zip(("query", "key", "value"), parts, strict=False):
        check_rows(name, rows, tokens, rows.shape[1], head_size, query.device)
    heads, stored_size = [rows.shape[1] for rows in parts], stored_head_size(head_size)
    if choose_general(device_for(query.device, kernels), kernels) == "reference" or not tokens:
        wide = torch.nn.functional.pad(torch.cat([rows[:tokens] for rows in parts], 1), (0, stored_size - head_size))
    else:
        from fp4_backend.kernels.triton.widen import widen

        wide = query.new_empty(tokens, sum(heads), stored_size)
        widen(parts, wide)
    widened = wide.split_with_sizes(heads, 1)
    return widened[0], (widened[1], widened[2]) if chunk else None
