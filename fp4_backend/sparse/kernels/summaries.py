"""Writing and reading the summaries of pages, as sparse/reference.py lays them out."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache import formats
from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, cache_args
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel

_LARGEST = tl.constexpr(formats.MAX_SUMMARY_VALUE)
WORD_ROWS = tl.constexpr(PAGE_TOKENS // 4)  # a 16-bit word holds four dims of four tokens this far apart
_TOKENS_AT_ONCE = tl.constexpr(64)
_PROGRAMS_PER_MULTIPROCESSOR = 3  # that its registers have room for


class SummaryArgs(NamedTuple):
    """A cache's summaries as one kernel argument. Strides are in bytes."""

    data: torch.Tensor
    page_stride: int
    head_stride: int


def summary_args(cache: PagedCache) -> SummaryArgs:
    assert cache.summaries is not None
    return SummaryArgs(cache.summaries, cache.summaries.stride(0), cache.summaries.stride(1))


def summarize(cache: PagedCache, slots: torch.Tensor, gpu: DeviceInfo) -> None:
    """The pages that these slots have just filled."""
    tokens, resident = slots.shape[0], _PROGRAMS_PER_MULTIPROCESSOR * gpu.multiprocessors // cache.kv_heads
    # Tokens go round robin. An odd count spreads a prompt's last tokens of pages, as it does neighbouring decodes.
    programs = max(-(-tokens // _TOKENS_AT_ONCE.value), min(tokens, resident)) | 1
    _launch(
        (programs, cache.kv_heads),
        slots.device,
        cache_args(cache),
        summary_args(cache),
        slots,
        tokens,
        HEAD_SIZE=cache.head_size,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=4 if cache.head_size <= 128 else 8,
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["slots"])
def summarize_kernel(
    cache: CacheArgs,
    summaries: SummaryArgs,
    slots: tl.tensor,
    num_tokens: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    follow_previous_kernel(DEPENDENT_LAUNCH)
    token, head = tl.program_id(0) + tl.arange(0, _TOKENS_AT_ONCE).to(tl.int64) * tl.num_programs(0), tl.program_id(1)
    slot = tl.load(slots + token, token < num_tokens, -1).to(tl.int32)
    filled = tl.where((slot >= 0) & (slot % PAGE == PAGE - 1), slot // PAGE, -1)
    page = tl.max(filled)
    while page >= 0:
        rotated, factors, _, _ = load_rows(cache, page, head, page * 0, page * 0, PAGE, 0)
        _store(summary_of(summaries, page, head), clamp_finite(rotated.to(tl.float32) * factors[:, None], _LARGEST))
        page = tl.max(tl.where(filled < page, filled, -1))


@triton.jit
def clamp_finite(numbers: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    """A NaN becomes the lowest."""
    return tl.where(numbers > -largest, tl.minimum(numbers, largest), -largest)


@triton.jit
def load_signs(summary: tl.tensor, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    """FP16 [token, dim], each 1 or -1."""
    words = tl.load(summary.to(tl.pointer_type(tl.int16)) + _word_offsets(HEAD_SIZE))
    is_set = words[None, :, :, None].to(tl.int32) >> _bit_numbers() & 1
    return tl.where(is_set == 1, 1.0, -1.0).to(tl.float16).reshape(PAGE, HEAD_SIZE)


@triton.jit
def _store(summary: tl.tensor, keys: tl.tensor) -> None:
    HEAD_SIZE: tl.constexpr = keys.shape[1]
    mean = (tl.sum(keys, 0) / PAGE).to(tl.float16)
    keys -= mean[None, :]
    bits = (keys > 0).to(tl.int32).reshape(PAGE // WORD_ROWS, WORD_ROWS, HEAD_SIZE // 4, 4) << _bit_numbers()
    tl.store(summary.to(tl.pointer_type(tl.int16)) + _word_offsets(HEAD_SIZE), tl.sum(tl.sum(bits, 3), 0).to(tl.int16))
    tl.store(mean_of(summary, HEAD_SIZE) + tl.arange(0, HEAD_SIZE), mean)
    tl.store(sizes_of(summary, HEAD_SIZE) + tl.arange(0, PAGE), (tl.sum(tl.abs(keys), 1) / HEAD_SIZE).to(tl.float16))


@triton.jit
def _word_offsets(HEAD_SIZE: tl.constexpr) -> tl.tensor:
    return tl.arange(0, WORD_ROWS)[:, None] * (HEAD_SIZE // 4) + tl.arange(0, HEAD_SIZE // 4)[None, :]


@triton.jit
def _bit_numbers() -> tl.tensor:
    """[quarter of the page, 1, 1, dim of the word]"""
    return tl.arange(0, 4)[:, None, None, None] + 4 * tl.arange(0, 4)[None, None, None, :]


@triton.jit
def summary_of(summaries: SummaryArgs, page: tl.tensor, head: tl.tensor) -> tl.tensor:
    start = summaries.data + head.to(tl.int64) * summaries.head_stride + page.to(tl.int64) * summaries.page_stride
    return start.to(tl.pointer_type(tl.float16))


@triton.jit
def mean_of(summary: tl.tensor, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    return summary + PAGE * HEAD_SIZE // 16


@triton.jit
def sizes_of(summary: tl.tensor, HEAD_SIZE: tl.constexpr) -> tl.tensor:
    return mean_of(summary, HEAD_SIZE) + HEAD_SIZE


_launch = Relauncher(summarize_kernel)
