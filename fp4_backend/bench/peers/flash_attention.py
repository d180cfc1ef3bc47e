"""vLLM's FlashAttention as a peer, with a BF16 or an FP8 cache, or on keys and values that are not paged."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from fp4_backend import PagedBatch
from fp4_backend.bench.harness.race import Call, Entry, UnsupportedError
from fp4_backend.bench.harness.timing import copies_to_overflow_l2
from fp4_backend.bench.peers import fp8
from fp4_backend.bench.workload import Attention, Heads, Workload
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.integrations.vllm import names

_MOST_DIMS_OF_3 = 256
_GRAPH_SPLITS = 32  # vLLM's limit under CUDA graphs


class Setting(NamedTuple):
    splits: int  # 0 leaves the choice to FlashAttention
    scheduled: bool  # beforehand, outside the timed call


def _with_and_without_schedule(name: str, splits: int) -> dict[str, Setting]:
    return {name: Setting(splits, scheduled=False), f"{name}, scheduled": Setting(splits, scheduled=True)}


_PLAIN = Setting(splits=0, scheduled=False)  # all that FlashAttention-2 gets
PREFILL_SETTINGS = _with_and_without_schedule("automatic splits", 0) | _with_and_without_schedule("unsplit", 1)
DECODE_SETTINGS = PREFILL_SETTINGS | _with_and_without_schedule(f"{_GRAPH_SPLITS} splits", _GRAPH_SPLITS)


def flash_attention_version() -> int:
    return 3 if torch.cuda.get_device_capability()[0] == 9 else 2


def version_for(heads: Heads, attention: Attention) -> int:
    """On Hopper, vLLM takes version 4 for the layers that 3 cannot."""
    beyond_3 = heads.size > _MOST_DIMS_OF_3 or (attention.sinks and heads.value_size != heads.size)
    return 4 if beyond_3 and flash_attention_version() == 3 else flash_attention_version()


def exact_output(work: Workload) -> torch.Tensor:
    return _attention(work, work.query, _PLAIN)(work.pages).clone()


def enter(work: Workload, dtype: torch.dtype) -> Entry:
    """With its own choice of splits, with none and with vLLM's, each with and without a schedule made beforehand."""
    return _enter_paged(work, dtype, DECODE_SETTINGS, copies_to_overflow_l2)


def enter_prefill(work: Workload, dtype: torch.dtype, settings: Mapping[str, Setting]) -> Entry:
    return _enter_paged(work, dtype, settings, work.prefill_copies)


def enter_quantizing(work: Workload, settings: Mapping[str, Setting]) -> Entry:
    query = work.query.to(fp8.FP8)
    calls = {name: _attention(work, query, setting) for name, setting in _usable(settings, work)}
    return fp8.quantizing(work, query, calls)


def enter_unpaged(work: Workload, settings: Mapping[str, Setting]) -> Entry:
    """On the keys and values that the queries see, gathered beforehand."""
    seen = PagedBatch.from_lengths(work.tokens_seen, work.lengths, work.batch.page_table)
    calls = {
        name: _attention(work, work.query, setting, seen.query_offsets) for name, setting in _usable(settings, work)
    }
    bytes_read = _bytes_read(work, torch.bfloat16)
    return Entry(calls, [work.rows_at(seen.slots) for _ in range(work.prefill_copies(bytes_read))], bytes_read)


def with_write(work: Workload, bf16: Entry) -> Entry:
    """The same calls, each after vLLM's write of this step's keys and values."""
    key, value = work.rows_at(work.batch.slots)
    slots, unit = work.batch.slots, torch.ones((), device=key.device)

    def write_and_attend(attend: Call, cache: torch.Tensor) -> torch.Tensor:
        if key.shape == value.shape:
            names.reshape_and_cache_flash(key, value, *work.heads.keys_and_values(cache), slots, "auto", unit, unit)
        else:
            names.triton_reshape_and_cache_flash_diffkv(key, value, cache, slots, "auto", unit, unit)
        return attend(cache)

    settings = {setting: partial(write_and_attend, attend) for setting, attend in bf16.settings.items()}
    return Entry(settings, bf16.caches, bf16.bytes_read)


def _enter_paged(
    work: Workload, dtype: torch.dtype, settings: Mapping[str, Setting], copies: Callable[[int], int]
) -> Entry:
    query = work.query.to(dtype)  # an engine can fuse this cast into RoPE
    calls = {name: _attention(work, query, setting) for name, setting in _usable(settings, work)}
    bytes_read = _bytes_read(work, dtype)
    return Entry(calls, [work.pages.to(dtype, copy=copy > 0) for copy in range(copies(bytes_read))], bytes_read)


def _usable(settings: Mapping[str, Setting], work: Workload) -> list[tuple[str, Setting]]:
    version = version_for(work.heads, work.attention)
    return [
        (name, setting)
        for name, setting in settings.items()
        if setting == _PLAIN or version == 3 or (version == 4 and not setting.scheduled)
    ]


def _bytes_read(work: Workload, dtype: torch.dtype) -> int:
    return work.rows_read * work.heads.dims * dtype.itemsize


def _attention(work: Workload, query: torch.Tensor, setting: Setting, key_offsets: torch.Tensor | None = None) -> Call:
    """The call takes pages, or with `key_offsets` a pair of contiguous keys and values."""
    batch, heads, attention, version = work.batch, work.heads, work.attention, version_for(work.heads, work.attention)
    if version < 3 and (query.dtype != torch.bfloat16 or attention.sinks):
        raise UnsupportedError("FP8 and sinks need FlashAttention-3, which runs on Hopper only")
    paged = key_offsets is None
    shared: dict[str, Any] = {
        "max_seqlen_q": max(work.query_lens),
        "max_seqlen_k": batch.max_kv_len if paged else max(work.tokens_seen),
        "cu_seqlens_q": batch.query_offsets,
        "causal": True,
        "window_size": (attention.window_left, 0) if attention.window else (-1, -1),
        "num_splits": setting.splits,
    }
    extra: dict[str, Any] = (
        {"seqused_k": batch.kv_lens, "block_table": batch.page_table} if paged else {"cu_seqlens_k": key_offsets}
    )
    if setting.scheduled:
        extra["scheduler_metadata"] = names.get_scheduler_metadata(
            batch_size=batch.num_requests,
            num_heads_q=heads.query,
            num_heads_kv=heads.kv,
            headdim=heads.size,
            headdim_v=heads.value_size,
            cache_seqlens=batch.kv_lens if key_offsets is None else key_offsets.diff(),
            qkv_dtype=query.dtype,
            page_size=PAGE_TOKENS if paged else None,
            has_softcap=attention.soft_cap is not None,
            **shared,
        )
    if query.dtype != torch.bfloat16:
        unit = torch.ones(batch.num_requests, heads.kv, device=query.device)
        extra |= {"q_descale": unit, "k_descale": unit, "v_descale": unit}

    def attend(cache: Any) -> torch.Tensor:
        return names.flash_attn_varlen_func(
            query,
            *(work.heads.keys_and_values(cache) if paged else cache),
            softcap=attention.soft_cap or 0.0,
            s_aux=work.sinks,
            out=work.out,
            fa_version=version,
            **shared,
            **extra,
        )

    return attend
