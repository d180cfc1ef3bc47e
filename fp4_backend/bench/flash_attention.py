"""vLLM's FlashAttention as a peer, with a BF16 or an FP8 cache."""

from functools import partial
from typing import Any

import torch

from fp4_backend.bench.contender import Call, Entry, UnsupportedError
from fp4_backend.bench.timing import copies_to_overflow_l2
from fp4_backend.bench.workload import Workload, keys_and_values
from fp4_backend.formats import PAGE_TOKENS
from fp4_backend.integrations.vllm import names

_GRAPH_SPLITS = 32  # vLLM's limit under CUDA graphs


def flash_attention_version() -> int:
    if not torch.cuda.is_available():
        raise ValueError("bench decode times GPU kernels, and no GPU was found; `fp4-backend doctor` says more")
    return 3 if torch.cuda.get_device_capability()[0] == 9 else 2


def exact_output(work: Workload) -> torch.Tensor:
    return _attention(work, torch.bfloat16, splits=0, scheduled=False)(work.pages)


def enter(work: Workload, dtype: torch.dtype) -> Entry:
    """With its own choice of splits, with none and with vLLM's, each with and without a schedule made beforehand."""
    settings = {"automatic splits": _attention(work, dtype, splits=0, scheduled=False)}
    if flash_attention_version() == 3:
        settings |= {
            "automatic splits, scheduled": _attention(work, dtype, splits=0, scheduled=True),
            "unsplit": _attention(work, dtype, splits=1, scheduled=False),
            "unsplit, scheduled": _attention(work, dtype, splits=1, scheduled=True),
            f"{_GRAPH_SPLITS} splits": _attention(work, dtype, _GRAPH_SPLITS, scheduled=False),
            f"{_GRAPH_SPLITS} splits, scheduled": _attention(work, dtype, _GRAPH_SPLITS, scheduled=True),
        }
    bytes_read = work.rows_read * 2 * work.heads.size * dtype.itemsize
    caches = [work.pages.to(dtype, copy=copy > 0) for copy in range(copies_to_overflow_l2(bytes_read))]
    return Entry(settings, caches, bytes_read)


def with_write(work: Workload, bf16: Entry) -> Entry:
    """The same calls, each after vLLM's write of this step's keys and values."""
    key, value = work.rows_at(work.batch.slots)
    unit = torch.ones((), device=key.device)

    def write_and_attend(attend: Call, cache: torch.Tensor) -> torch.Tensor:
        names.reshape_and_cache_flash(key, value, *keys_and_values(cache), work.batch.slots, "auto", unit, unit)
        return attend(cache)

    settings = {setting: partial(write_and_attend, attend) for setting, attend in bf16.settings.items()}
    return Entry(settings, bf16.caches, bf16.bytes_read)


def _attention(work: Workload, dtype: torch.dtype, splits: int, scheduled: bool) -> Call:
    batch, heads, attention, version = work.batch, work.heads, work.attention, flash_attention_version()
    if version < 3 and (dtype != torch.bfloat16 or attention.sinks):
        raise UnsupportedError("FP8 and sinks need FlashAttention-3, which runs on Hopper only")
    shared: dict[str, Any] = {
        "max_seqlen_q": attention.queries,
        "max_seqlen_k": batch.max_kv_len,
        "cu_seqlens_q": batch.query_offsets,
        "causal": True,
        "window_size": (attention.window_left, 0) if attention.window else (-1, -1),
        "num_splits": splits,
    }
    extra: dict[str, Any] = {}
    if scheduled:
        extra["scheduler_metadata"] = names.get_scheduler_metadata(
            batch_size=batch.num_requests,
            num_heads_q=heads.query,
            num_heads_kv=heads.kv,
            headdim=heads.size,
            cache_seqlens=batch.kv_lens,
            qkv_dtype=dtype,
            page_size=PAGE_TOKENS,
            has_softcap=attention.soft_cap is not None,
            **shared,
        )
    if dtype != torch.bfloat16:
        unit = torch.ones(batch.num_requests, heads.kv, device=work.query.device)
        extra |= {"q_descale": unit, "k_descale": unit, "v_descale": unit}
    query, out = work.query.to(dtype), torch.empty_like(work.query)  # an engine can fuse this cast into RoPE

    def attend(cache: torch.Tensor) -> torch.Tensor:
        return names.flash_attn_varlen_func(
            query,
            *keys_and_values(cache),
            seqused_k=batch.kv_lens,
            block_table=batch.page_table,
            softcap=attention.soft_cap or 0.0,
            s_aux=work.sinks,
            out=out,
            fa_version=version,
            **shared,
            **extra,
        )

    return attend
