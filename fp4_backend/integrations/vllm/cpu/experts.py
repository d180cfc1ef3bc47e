"""PyTorch for the mixture-of-experts operations of vLLM's CPU build, which the CPU mode lacks."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn import functional


def _gated(gate: Callable[[torch.Tensor], torch.Tensor], rows: torch.Tensor) -> torch.Tensor:
    gates, values = rows.chunk(2, -1)
    return gate(gates) * values


def _clamped_swiglu(rows: torch.Tensor) -> torch.Tensor:
    """gpt-oss's, whose gates and values alternate."""
    gates, values = rows[..., 0::2].clamp_max(7), rows[..., 1::2].clamp(-7, 7)
    return gates * (1.702 * gates).sigmoid() * (values + 1)


_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": partial(_gated, functional.silu),
    "gelu": partial(_gated, functional.gelu),
    "gelu_tanh": partial(_gated, partial(functional.gelu, approximate="tanh")),
    "swigluoai": _clamped_swiglu,
}


def define(library: torch.library.Library) -> None:
    library.define("prepack_moe_weight(Tensor weight, Tensor! packed, str isa) -> ()")
    library.impl("prepack_moe_weight", _keep_layout, "CompositeExplicitAutograd")
    library.define(
        "cpu_fused_moe(Tensor! out, Tensor rows, Tensor up, Tensor down, Tensor? up_bias, Tensor? down_bias, "
        "Tensor weights, Tensor chosen, bool weighted_already, str activation, str isa) -> ()"
    )
    library.impl("cpu_fused_moe", _run_experts, "CompositeExplicitAutograd")


def _keep_layout(weight: torch.Tensor, packed: torch.Tensor, isa: str) -> None:
    packed.copy_(weight)


def _run_experts(
    out: torch.Tensor,
    rows: torch.Tensor,
    up: torch.Tensor,
    down: torch.Tensor,
    up_bias: torch.Tensor | None,
    down_bias: torch.Tensor | None,
    weights: torch.Tensor,
    chosen: torch.Tensor,
    weighted_already: bool,
    activation: str,
    isa: str,
) -> None:
    if activation not in _ACTIVATIONS:
        raise ValueError(f"FP4_BACKEND_CPU=1 runs experts with {', '.join(_ACTIVATIONS)}, not {activation}; use a GPU")
    total = torch.zeros_like(out, dtype=torch.float32)
    for expert in chosen.unique().tolist():
        token, choice = (chosen == expert).nonzero(as_tuple=True)
        biases = [None if bias is None else bias[expert] for bias in (up_bias, down_bias)]
        hidden = _ACTIVATIONS[activation](functional.linear(rows[token], up[expert], biases[0]))
        answer = functional.linear(hidden, down[expert], biases[1]).float()
        total.index_add_(0, token, answer if weighted_already else answer * weights[token, choice, None])
    out.copy_(total)
