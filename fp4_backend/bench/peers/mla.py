"""The MLA decode kernels that vLLM ships for Hopper. Their schedules, and FP8 queries, are made outside the timing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from fp4_backend.bench.harness.race import Call, Entry, UnsupportedError
from fp4_backend.bench.harness.timing import copies_to_overflow_l2
from fp4_backend.bench.labels import FA_MLA, FLASHMLA, FLASHMLA_FP8
from fp4_backend.bench.peers.flash_attention import DECODE_SETTINGS, Setting, flash_attention_version
from fp4_backend.bench.workload import MLA_SCALE, LatentWorkload, halves
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.vllm import names
from fp4_backend.mla.formats import LATENT_SIZE, ROPE_SIZE, ROW_SIZE


def enter(peer: str, work: LatentWorkload) -> Entry:
    if flash_attention_version() != 3:
        raise UnsupportedError("it runs on Hopper alone")
    dtype = torch.float8_e4m3fn if peer == FLASHMLA_FP8 else torch.bfloat16
    bytes_read = sum(work.lengths) * ROW_SIZE * dtype.itemsize
    caches = [work.pages[:, :, None].to(dtype, copy=True) for _ in range(copies_to_overflow_l2(bytes_read))]
    return Entry(_SETTINGS[peer](work), caches, bytes_read)


def _flashmla(work: LatentWorkload) -> dict[str, Call]:
    schedule, _ = names.get_mla_metadata()  # its first call fills it
    return _flashmla_call(work, names.flash_mla_with_kvcache, work.query, tile_scheduler_metadata=schedule)


def _flashmla_fp8(work: LatentWorkload) -> dict[str, Call]:
    schedule, splits = names.get_mla_metadata_dense_fp8(work.batch.kv_lens, work.queries * work.heads, 1)
    unit, query = torch.ones(1, device=work.query.device), work.query.to(torch.float8_e4m3fn)
    own = {"tile_scheduler_metadata": schedule, "num_splits": splits, "descale_q": unit, "descale_k": unit}
    return _flashmla_call(work, names.flash_mla_with_kvcache_fp8, query, **own)


def _flashmla_call(work: LatentWorkload, kernel: Any, query: torch.Tensor, **own: Any) -> dict[str, Call]:
    query, batch = query.unflatten(0, (len(work.lengths), -1)), work.batch

    def attend(cache: torch.Tensor) -> torch.Tensor:
        out, _ = kernel(
            query, cache, batch.page_table, batch.kv_lens, LATENT_SIZE, softmax_scale=MLA_SCALE, causal=True, **own
        )
        work.out = out.flatten(0, 1)
        return work.out

    return {"default": attend}


def _flash_attention(work: LatentWorkload) -> dict[str, Call]:
    return {
        name: partial(_attend_by_flash_attention, work, _arguments(work, at)) for name, at in DECODE_SETTINGS.items()
    }


def _arguments(work: LatentWorkload, setting: Setting) -> dict[str, Any]:
    batch = work.batch
    step = {"max_seqlen_q": work.queries, "max_seqlen_k": batch.max_kv_len, "cu_seqlens_q": batch.query_offsets}
    step |= {"causal": True, "num_splits": setting.splits}
    if setting.scheduled:
        layer = {"num_heads_q": work.heads, "num_heads_kv": 1, "headdim": ROPE_SIZE, "headdim_v": LATENT_SIZE}
        step["scheduler_metadata"] = names.get_scheduler_metadata(
            batch_size=len(work.lengths), cache_seqlens=batch.kv_lens, page_size=PAGE_TOKENS, **layer, **step
        )
    step |= {"seqused_k": batch.kv_lens, "block_table": batch.page_table}
    return step | {"softmax_scale": MLA_SCALE, "fa_version": 3}


def _attend_by_flash_attention(work: LatentWorkload, arguments: dict[str, Any], cache: torch.Tensor) -> torch.Tensor:
    (latent_query, rope_query), (latents, rope_keys) = halves(work.query), halves(cache)
    work.out = names.flash_attn_varlen_func(rope_query, rope_keys, latents, q_v=latent_query, **arguments)
    return work.out


_SETTINGS: dict[str, Callable[[LatentWorkload], dict[str, Call]]] = {
    FLASHMLA: _flashmla,
    FA_MLA: _flash_attention,
    FLASHMLA_FP8: _flashmla_fp8,
}
