"""Kimi Linear's and Kimi K3's MLA layer, whose own kernels would write BF16 into our pages."""

from typing import Any

import torch

from fp4_backend.integrations.vllm import names


def is_kimis(block: Any) -> bool:
    """Only without RoPE, which those kernels also apply."""
    kind = type(block)
    return f"{kind.__module__}.{kind.__name__}" == names.KIMI_ATTENTION and block.rotary_emb is None


def take_over_writes(layer: Any) -> None:
    layer.__class__ = type(type(layer).__name__, (WritesThroughBackend, type(layer)), {})


class WritesThroughBackend:
    """Replaces the two methods that touch the cache."""

    def process_weights_after_loading(self: Any) -> None:
        self.impl.process_weights_after_loading(self.act_dtype)
        super().process_weights_after_loading()  # type: ignore[misc]

    def _decode_concat_cache(
        self: Any,
        latent_query: torch.Tensor,
        rope_query: torch.Tensor,
        latent: torch.Tensor,
        rope_key: torch.Tensor,
        positions: None,
        angles: None,
        slots: torch.Tensor,
    ) -> Any:
        self.impl.do_kv_cache_update(latent, rope_key, self.kv_cache, slots)
        query = latent_query, rope_query
        return query if self.dcp_world_size == 1 else torch.cat(query, -1)

    def _forward_prefill_fused(
        self: Any,
        query: torch.Tensor,
        latent: torch.Tensor,
        rope_key: torch.Tensor,
        positions: None,
        angles: None,
        slots: torch.Tensor,
        metadata: Any,
        out: torch.Tensor,
    ) -> None:
        self.impl.do_kv_cache_update(latent, rope_key, self.kv_cache, slots)
        self.impl.forward_mha(query, latent, rope_key, self.kv_cache, metadata, self._k_scale, out)
