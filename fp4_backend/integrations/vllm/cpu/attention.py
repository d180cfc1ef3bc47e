"""CPU_ATTN in PyTorch, with a 16-bit or FP8 cache: what the CPU mode compares FP4_STREAM with."""

from typing import Any, ClassVar

import torch

from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.scoring import NO_WINDOW, Scoring
from fp4_backend.dense.reference import attend, attend_in_blocks
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.builder import step_batch
from fp4_backend.integrations.vllm.names import AttentionBackend, AttentionImpl, AttentionMetadataBuilder

_FP8 = torch.float8_e4m3fn
_BLOCK_TOKENS = 16  # as on a GPU


class PlainBackend(AttentionBackend):
    forward_includes_kv_cache_update = False
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "bfloat16", "float16", "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return names.CPU_BACKEND

    @staticmethod
    def get_impl_cls() -> type:
        return PlainImpl

    @staticmethod
    def get_builder_cls() -> type:
        return PlainBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [_BLOCK_TOKENS]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return (names.KVCacheLayout.LBHNC,)


class PlainBuilder(AttentionMetadataBuilder):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> PagedBatch:
        return step_batch(common_attn_metadata.replace(causal=True))  # the layer knows whether it is


class PlainImpl(AttentionImpl):
    """The cache is [blocks, heads, tokens, key then value]. FP8 has a scale of 1, as vLLM's has by default."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        self.is_encoder = attn_type in names.UNCACHED_LAYERS
        if attn_type == "encoder_decoder" or not PlainBackend.supports_kv_cache_dtype(kv_cache_dtype):
            caches = ", ".join(PlainBackend.supported_kv_cache_dtypes)
            raise ValueError(f"FP4_BACKEND_CPU=1 runs self-attention alone, on caches of {caches}; use a GPU")
        self.num_heads, self.num_kv_heads, self.head_size, self.scale = num_heads, num_kv_heads, head_size, scale
        slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.scoring = Scoring(scale, sliding_window or NO_WINDOW, logits_soft_cap, sinks, slopes)

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        if not kv_cache.numel():
            return
        written = (slot_mapping[: len(key)] >= 0).nonzero().squeeze(1)
        rows, slots = torch.cat([key, value], -1)[written], slot_mapping[written]
        if kv_cache.itemsize == 1:
            rows = rows.clamp(-448, 448).to(_FP8).view(kv_cache.dtype)
        kv_cache[slots // _BLOCK_TOKENS, :, slots % _BLOCK_TOKENS] = rows.to(kv_cache.dtype)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: PagedBatch | None,
        output: torch.Tensor,
        **fused_quantization: None,
    ) -> torch.Tensor:
        if attn_metadata is None:
            return output.zero_()
        offsets = attn_metadata.query_offsets.tolist()
        for request, kv_len in enumerate(attn_metadata.kv_lens[: attn_metadata.num_requests].tolist()):
            tokens = slice(*offsets[request : request + 2])
            if self.is_encoder:
                queries, keys, values = (part[tokens].float() for part in (query, key, value))
                output[tokens], _ = attend(queries, keys, values, self.scoring, causal=False)
                continue
            position = torch.arange(max(0, kv_len - len(query[tokens]) - self.scoring.window + 1), kv_len)
            rows = kv_cache[attn_metadata.page_table[request, position // _BLOCK_TOKENS], :, position % _BLOCK_TOKENS]
            keys, values = (rows.view(_FP8) if rows.itemsize == 1 else rows).float().chunk(2, -1)
            attend_in_blocks(query[tokens].float(), keys, values, self.scoring, output[tokens])
        return output
