"""Writing and reading the summaries of pages, as sparse/reference.py lays them out."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache import formats
from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, cache_args
from fp4_backend.cache.kernels.rotation import hadamard_columns
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.softmax import INTERPRETED

_STEPS = tl.constexpr(formats.SUMMARY_STEPS)
_LARGEST = tl.constexpr(formats.MAX_SUMMARY_VALUE)
_SMALLEST_STEP = tl.constexpr(torch.finfo(torch.float16).tiny)
WORD_ROWS = tl.constexpr(PAGE_TOKENS // 4)  # a 16-bit word holds one channel of four tokens this far apart
_MASK_AND_ONE = tl.constexpr("lop3.b32 $0, $0, 0x03C003C0, 0x3C003C00, 0xEA;")  # (a & b) | c
_TOKENS_AT_ONCE = tl.constexpr(64)
_PROGRAMS_PER_MULTIPROCESSOR = 3  # that its registers have room for


class SummaryArgs(NamedTuple):
    """A cache's summaries as one kernel argument. Strides are in bytes."""

    data: torch.Tensor
    page_stride: int
    head_stride: int
    channels: torch.Tensor


def summary_args(cache: PagedCache) -> SummaryArgs:
    assert cache.summaries is not None
    assert cache.summary_channels is not None
    return SummaryArgs(cache.summaries, cache.summaries.stride(0), cache.summaries.stride(1), cache.summary_channels)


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
        CHANNELS=cache.head_size // formats.SUMMARY_RATIO,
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
    CHANNELS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    follow_previous_kernel(DEPENDENT_LAUNCH)
    token, head = tl.program_id(0) + tl.arange(0, _TOKENS_AT_ONCE).to(tl.int64) * tl.num_programs(0), tl.program_id(1)
    slot = tl.load(slots + token, token < num_tokens, -1).to(tl.int32)
    filled = tl.where((slot >= 0) & (slot % PAGE == PAGE - 1), slot // PAGE, -1)
    page = tl.max(filled)
    while page >= 0:
        channel = tl.load(summaries.channels + tl.arange(0, CHANNELS))
        rotated, factors, _, _ = load_rows(cache, page, head, page * 0, page * 0, HEAD_SIZE, PAGE, 0)
        keys = tl.dot(rotated, hadamard_columns(channel, HEAD_SIZE)) * (factors * HEAD_SIZE**-0.5)[:, None]
        if cache.smoothing is not None:
            keys *= tl.load(cache.smoothing + head * HEAD_SIZE + channel)[None, :]
        _store(summary_of(summaries, page, head), clamp_finite(keys, _LARGEST))
        page = tl.max(tl.where(filled < page, filled, -1))


@triton.jit
def clamp_finite(numbers: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    """A NaN becomes the lowest."""
    return tl.where(numbers > -largest, tl.minimum(numbers, largest), -largest)


@triton.jit
def load_lows(summaries: SummaryArgs, page: tl.tensor, head: tl.tensor, every_channel: tl.tensor) -> tl.tensor:
    return tl.load(_lows_of(summary_of(summaries, page, head), every_channel.shape[0]) + every_channel)


@triton.jit
def best_products(
    summaries: SummaryArgs, pages: tl.tensor, head: tl.tensor, queries: tl.tensor, origin: tl.tensor
) -> tl.tensor:
    """[page, row]: the largest product of FP16 [page, row, channel] queries with a page's keys, less an `origin`.

    Sums are FP16, as the stored scores are, so that one instruction takes the maxima of two.
    """
    CHANNELS: tl.constexpr = origin.shape[0]
    summary, channel = summary_of(summaries, pages, head)[:, None, None], tl.arange(0, CHANNELS)[None, :, None]
    words = tl.load(summary.to(tl.pointer_type(tl.int16)) + tl.arange(0, WORD_ROWS)[None, None, :] * CHANNELS + channel)
    terms = _lows_of(summary, CHANNELS) + channel
    spans = tl.load(terms + CHANNELS) * 16
    bases = tl.load(terms) - origin[None, :, None] - spans
    best = tl.dot(queries, _one_plus_sixteenths(words, 0) * spans + bases, out_dtype=tl.float16)
    for code in tl.static_range(1, 4):
        best = tl.maximum(
            best, tl.dot(queries, _one_plus_sixteenths(words, code) * spans + bases, out_dtype=tl.float16)
        )
    return tl.reduce(best, 2, _larger)


@triton.jit
def _larger(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """`tl.max` would widen FP16 first."""
    return tl.maximum(left, right)


@triton.jit
def _one_plus_sixteenths(words: tl.tensor, CODE: tl.constexpr) -> tl.tensor:
    """One code of each word, moved to the top of the mantissa of an FP16 1. The assembly takes two words at once."""
    if INTERPRETED:
        numbers = ((words >> 4 * CODE & 15) << 6 | 0x3C00).to(tl.int16).to(tl.float16, bitcast=True)
    else:
        MOVE: tl.constexpr = f"shf.r.wrap.b32 $0, $1, $1, {(4 * CODE + 26) % 32};"
        numbers = tl.inline_asm_elementwise(MOVE + _MASK_AND_ONE, "=r,r", [words], tl.float16, True, 2)
    return numbers


@triton.jit
def _store(summary: tl.tensor, keys: tl.tensor) -> None:
    CHANNELS: tl.constexpr = keys.shape[1]
    lows = tl.min(keys, 0).to(tl.float16)
    steps = tl.maximum((tl.max(keys, 0) - lows) / _STEPS, _SMALLEST_STEP).to(tl.float16)
    codes = tl.minimum(tl.maximum((keys - lows[None, :]) / steps[None, :] + 0.5, 0.0), _STEPS).to(tl.int32)
    codes <<= (tl.arange(0, PAGE) // WORD_ROWS * 4)[:, None]
    words = tl.sum(codes.reshape(PAGE // WORD_ROWS, WORD_ROWS * CHANNELS), 0)
    tl.store(summary.to(tl.pointer_type(tl.int16)) + tl.arange(0, WORD_ROWS * CHANNELS), words.to(tl.int16))
    tl.store(_lows_of(summary, CHANNELS) + tl.arange(0, CHANNELS), lows)
    tl.store(_lows_of(summary, CHANNELS) + CHANNELS + tl.arange(0, CHANNELS), steps)


@triton.jit
def summary_of(summaries: SummaryArgs, page: tl.tensor, head: tl.tensor) -> tl.tensor:
    return summaries.data + head.to(tl.int64) * summaries.head_stride + page.to(tl.int64) * summaries.page_stride


@triton.jit
def _lows_of(summary: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """The steps follow them."""
    return (summary + PAGE * CHANNELS // 2).to(tl.pointer_type(tl.float16))


_launch = Relauncher(summarize_kernel)
