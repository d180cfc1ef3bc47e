"""What FP4_STREAM tells vLLM about itself and its cache."""

from dataclasses import replace
from functools import cache
from typing import Any, ClassVar

import torch

from fp4_backend.cache import formats
from fp4_backend.cache.formats import PageFormat
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.shared.refusals import refusal
from fp4_backend.integrations.vllm import placement, support
from fp4_backend.integrations.vllm.builder import Fp4ChunkedBuilder, Fp4StreamBuilder
from fp4_backend.integrations.vllm.impl import Fp4StreamImpl
from fp4_backend.integrations.vllm.names import AttentionBackend, AttentionSpec, KVCacheLayout, KVQuantMode
from fp4_backend.options import BACKEND_NAME, Options


class Fp4StreamBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    # Empty lets any through: a checkpoint may name one, which FP4 replaces.
    supported_kv_cache_dtypes: ClassVar[list[str]] = []
    options = Options()
    unit_head_size: ClassVar[int | None] = None  # pages are padded to a multiple of this head size's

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
        return [PAGE_TOKENS]

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        return PAGE_TOKENS

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(range(1, formats.HEAD_SIZES[-1] + 1))

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return placement.obstacle_in(placement.Traits(head_size, head_size_v)) is None

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return KVCacheLayout.LBHNC, KVCacheLayout.BLHNC

    @classmethod
    def customize_spec(cls, spec: AttentionSpec) -> AttentionSpec:
        return replace(
            spec, dtype=torch.uint8, state_content_bytes=cls.token_bytes(spec), kv_quant_mode=KVQuantMode.NONE
        )

    @classmethod
    def token_bytes(cls, spec: AttentionSpec) -> int:
        if cls.unit_head_size is None:
            return PageFormat.for_heads(spec.head_size, cls.options, spec.head_size_v).token_bytes
        unit = PageFormat.for_heads(cls.unit_head_size, cls.options)
        return formats.padded_size(spec.head_size) // unit.head_size * unit.token_bytes

    @classmethod
    def validate_configuration(cls, **layer: Any) -> list[str]:
        reasons = support.layer_refusals(layer)
        return reasons or [
            refusal(f"this configuration ({reason})") for reason in super().validate_configuration(**layer)
        ]

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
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


@cache
def chunked_backend(chunk_size: int) -> type[Fp4StreamBackend]:
    """In place of vLLM's wrapper, which waits for the GPU in every step and hides the requests from the ring."""
    builder = type(Fp4ChunkedBuilder.__name__, (Fp4ChunkedBuilder,), {"chunk_size": chunk_size, "__module__": __name__})
    members = {"get_builder_cls": staticmethod(lambda: builder)}
    return type(f"Fp4ChunkedBackend_{chunk_size}", (Fp4StreamBackend,), members)


@cache
def with_pages(backend: Any, options: Options, unit_head_size: int | None) -> type[Fp4StreamBackend]:
    """A layer switches to this subclass, since vLLM asks the class for a page's size, with no options at hand."""
    sections = options.sparse_share != "off", options.stored_planes, options.native_prefill
    name = "_".join(map(str, [backend.__name__, *sections, unit_head_size]))
    return type(name, (backend,), {"options": options, "unit_head_size": unit_head_size})
