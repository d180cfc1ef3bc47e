"""CPU_ATTN in PyTorch, with a 16-bit or FP8 cache: what the CPU mode compares FP4_STREAM with."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch

from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.scoring import NO_WINDOW, Scoring
from fp4_backend.dense.reference import attend, attend_in_blocks
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.builder import step_batch
from fp4_backend.integrations.vllm.names import AttentionBackend, AttentionImpl, AttentionMetadataBuilder

_FP8 = torch.float8_e4m3fn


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
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[Any]:
        return [names.MultipleOf(16)]  # as on a GPU

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[Any, ...]:
        return names.KVCacheLayout.LBHNC, names.KVCacheLayout.BLHNC


@dataclass
class PlainStep:
    batch: PagedBatch
    images: dict[int, list[tuple[int, int]]]  # by request: the first and last positions of those that attend both ways


class PlainBuilder(AttentionMetadataBuilder):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> PlainStep:
        batch = step_batch(common_attn_metadata.replace(causal=True, mm_req_doc_ranges=None))  # the layer applies them
        return PlainStep(batch, common_attn_metadata.mm_req_doc_ranges or {})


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
        block_tokens = kv_cache.shape[2]
        kv_cache[slots // block_tokens, :, slots % block_tokens] = rows.to(kv_cache.dtype)

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: PlainStep | None,
        output: torch.Tensor,
        **fused_quantization: None,
    ) -> torch.Tensor:
        if attn_metadata is None:
            return output.zero_()
        batch, offsets = attn_metadata.batch, attn_metadata.batch.query_offsets.tolist()
        for request, kv_len in enumerate(batch.kv_lens[: batch.num_requests].tolist()):
            tokens = slice(*offsets[request : request + 2])
            queries, out, page_row = query[tokens].float(), output[tokens], batch.page_table[request]
            if self.is_encoder:
                out[:], _ = attend(queries, key[tokens].float(), value[tokens].float(), self.scoring, causal=False)
                continue
            first_query, window = kv_len - len(queries), self.scoring.window
            attend_in_blocks(
                queries, *self._read(kv_cache, page_row, first_query - window + 1, kv_len), self.scoring, out
            )
            for first, last in attn_metadata.images.get(request, ()) if layer.use_mm_prefix else ():
                for position in range(max(first, first_query), stop := min(last + 1, kv_len)):
                    start = position - window + 1
                    start = start if layer.mm_prefix_clamp_sliding_window else min(start, first)
                    seen, row = self._read(kv_cache, page_row, start, stop), position - first_query
                    out[row] = attend(queries[row, None], *seen, replace(self.scoring, window=NO_WINDOW))[0]
        return output

    def _read(
        self, kv_cache: torch.Tensor, page_row: torch.Tensor, start: int, stop: int
    ) -> tuple[torch.Tensor, torch.Tensor]:
        position, block_tokens = torch.arange(max(start, 0), stop), kv_cache.shape[2]
        rows = kv_cache[page_row[position // block_tokens], :, position % block_tokens]
        rows = (rows.view(_FP8) if rows.itemsize == 1 else rows).float()
        return rows[..., : self.head_size], rows[..., self.head_size :]
