"""Linear layers in FP32, for CPUs on which PyTorch has no blocked 16-bit product and is seven times slower without."""

import torch

_MIN_ROWS = 8  # fewer do not repay widening the weight


def is_needed() -> bool:
    return not torch.ops.mkldnn._is_mkldnn_bf16_supported()


def linear(
    layer: torch.nn.Module, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    """vLLM empties a weight that it has packed for a kernel of its own."""
    if x.numel() < _MIN_ROWS * x.shape[-1] or not weight.numel():
        return layer.cpu_linear(x, weight, bias)  # type: ignore[operator]
    return torch.nn.functional.linear(x.float(), weight.float(), None if bias is None else bias.float()).to(x.dtype)
