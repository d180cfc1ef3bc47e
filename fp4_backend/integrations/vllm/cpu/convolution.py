"""PyTorch for the one operation of vLLM's CPU build that hybrids with short convolutions, such as LFM2, need."""

import torch


def define(library: torch.library.Library) -> None:
    library.define(
        "causal_conv1d_update_cpu_vec(Tensor rows, Tensor! states, Tensor weight, Tensor? bias, str? activation, "
        "Tensor? state_rows, Tensor? query_offsets, int padding_row) -> Tensor"
    )
    library.impl("causal_conv1d_update_cpu_vec", _convolve_one_token, "CompositeExplicitAutograd")


def _convolve_one_token(
    rows: torch.Tensor,
    states: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    state_rows: torch.Tensor | None,
    query_offsets: torch.Tensor | None,
    padding_row: int,
) -> torch.Tensor:
    """`rows` is [request, channel], and `states` holds each request's earlier tokens as [row, channel, token]."""
    if activation or state_rows is None or query_offsets is not None:
        raise ValueError("FP4_BACKEND_CPU=1 does not run Mamba layers; use a GPU")
    state_rows = state_rows.flatten()
    window = torch.cat([states[state_rows], rows[..., None].to(states.dtype)], -1)
    states[state_rows] = window[..., 1:]
    return ((window.float() * weight).sum(-1) + (0 if bias is None else bias)).to(rows.dtype)
