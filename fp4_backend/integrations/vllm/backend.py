"""What FP4_STREAM tells vLLM about itself and its cache."""

from dataclasses import replace
from typing import Any, ClassVar

import torch

from fp4_backend import formats
from fp4_backend.config import BACKEND_NAME, ResidualPlanes
from fp4_backend.integrations.vllm import support
from fp4_backend.integrations.vllm.builder import Fp4StreamBuilder
from fp4_backend.integrations.vllm.impl import Fp4StreamImpl
from fp4_backend.integrations.vllm.names import AttentionBackend, AttentionSpec, KVCacheLayout, KVQuantMode


class Fp4StreamBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    # Empty lets any through: support.check_engine tells a user's choice from a checkpoint's.
    supported_kv_cache_dtypes: ClassVar[list[str]] = []
    has_summaries = False
    residual_planes: ClassVar[ResidualPlanes | None] = None

    @staticmethod
    def get_name() -> str:
        return BACKEND_NAME

    @staticmethod
    def get_impl_cls() -> type[Fp4StreamImpl]:
        return Fp4StreamImpl

    @staticmethod
    def get_builder_cls() -> type[Fp4StreamBuilder]:
        return Fp4StreamBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: AttentionSpec | None = None) -> list[int]:
        return [formats.PAGE_TOKENS]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return formats.PAGE_TOKENS

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(1, formats.HEAD_SIZES[-1] + 1))

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @staticmethod
    def with_summaries() -> type["Fp4StreamBackend"]:
        return SummarizedBackend

    @staticmethod
    def with_residuals(planes: ResidualPlanes) -> type["Fp4StreamBackend"]:
        return KeyResidualsBackend if planes == "keys" else BothResidualsBackend

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return replace(
            spec, dtype=torch.uint8, state_content_bytes=cls.token_bytes(spec), kv_quant_mode=KVQuantMode.NONE
        )

    @classmethod
    def token_bytes(cls, spec: AttentionSpec) -> int:
        if spec.head_size_v != spec.head_size:
            raise ValueError(support.refusal(f"V head size {spec.head_size_v} beside K head size {spec.head_size}"))
        stored_size = formats.stored_head_size(spec.head_size)
        return formats.token_bytes(stored_size, summaries=cls.has_summaries, residual_planes=cls.residual_planes)

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        reasons = support.layer_refusals(layer)
        return reasons or [
            support.refusal(f"this configuration ({reason})") for reason in super().validate_configuration(**layer)
        ]

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True  # a checkpoint's FP8 cache scales go unused

    @classmethod
    def supports_device_cpu_query_lens_mismatch(cls) -> bool:
        return False  # decodes are told from prefills by the host's query lengths


# Layers with larger pages switch to one of these, since vLLM asks the class for a page's size, with no options at hand.


class SummarizedBackend(Fp4StreamBackend):
    has_summaries = True


class KeyResidualsBackend(Fp4StreamBackend):
    residual_planes = "keys"


class BothResidualsBackend(Fp4StreamBackend):
    residual_planes = "both"
