"""Running an MLA layer's fused Q and KV down-projection through `fused_a_gemm`."""

from typing import Any

import torch
from torch import nn

from fp4_backend.integrations.shared.refusals import refusal
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.announce import logger
from fp4_backend.integrations.vllm.names import DequantLinearMethod, UnquantizedLinearMethod
from fp4_backend.mla.fused_a.ops import fused_a_gemm, warm_up_fused_a, why_matmul
from fp4_backend.options import BACKEND_NAME, MAX_FUSED_A_TOKENS, OPTIONS_KEY, Options


class FusedAMethod(UnquantizedLinearMethod):
    def process_weights_after_loading(self, layer: Any) -> None:
        if reason := why_matmul(layer.weight.T):
            logger.info_once("%s leaves the fused Q/KV down-projection to torch's matmul: %s.", BACKEND_NAME, reason)
            return
        warm_up_fused_a(layer.weight.T)
        logger.info_once(
            "%s runs the fused Q/KV down-projection (%d x %d) on its own kernel, for up to %d tokens.",
            BACKEND_NAME,
            *layer.weight.shape,
            MAX_FUSED_A_TOKENS,
        )

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        out = fused_a_gemm(x.reshape(-1, x.shape[-1]), layer.weight.T, constant_b=True).unflatten(0, x.shape[:-1])
        return out if bias is None else out + bias


def take_over_down_projection(block: nn.Module | None, options: Options) -> None:
    """Call it before the weights load. Models with no low-rank queries have no such projection."""
    projection: Any = getattr(block, "fused_qkv_a_proj", None)
    if not hasattr(projection, "quant_method"):
        return
    if isinstance(projection.quant_method, UnquantizedLinearMethod):
        projection.quant_method = FusedAMethod()
    elif options.dequantize_fused_a:
        if not DequantLinearMethod.wrap(projection):
            what = "dequantize_fused_a for weights that the checkpoint does not hold in FP8"
            raise ValueError(refusal(what, "leave the option out"))
        projection.quant_method.bf16_method = FusedAMethod()
        logger.info_once("%s dequantises the fused Q/KV down-projection as it loads.", BACKEND_NAME)
    else:
        logger.info_once(
            "%s leaves the quantised Q/KV down-projection to vLLM. If it is FP8, the %s option dequantize_fused_a "
            "moves it to our kernel.",
            BACKEND_NAME,
            OPTIONS_KEY,
        )
        return
    setattr(projection, names.FUSED_A_SWITCH, False)
