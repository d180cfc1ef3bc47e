"""Writing and reading the summaries of pages, as reference/summaries.py lays them out."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend import formats
from fp4_backend.cache import PagedCache
from fp4_backend.device import DeviceInfo
from fp4_backend.kernels.triton.launch import Relauncher
from fp4_backend.kernels.triton.layout import PAGE, CacheArgs, cache_args
from fp4_backend.kernels.triton.rotation import hadamard_columns
from fp4_backend.kernels.triton.unpack import load_rows

_STEPS = tl.constexpr(formats.SUMMARY_STEPS)
_LARGEST = tl.constexpr(formats.MAX_SUMMARY_VALUE)
_SMALLEST_STEP = tl.constexpr(torch.finfo(torch.float16).tiny)
# A code in the lowest bits of this FP16 number adds itself to it.
_BIAS, _BIAS_PAIR = tl.constexpr(1024.0), tl.constexpr(0x64006400)
_TOKENS_AT_ONCE = 4  # few, since the decodes of a step may all fill a page together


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


def summarize(cache: PagedCache, slots: torch.Tensor, device: DeviceInfo) -> None:
    """The pages that these slots have just filled."""
    tokens = _TOKENS_AT_ONCE if device.is_gpu else formats.PAGE_TOKENS  # the interpreter's time goes by programs
    _launch(
        (-(-slots.shape[0] // tokens), cache.kv_heads),
        slots.device,
        cache_args(cache),
        summary_args(cache),
        slots,
        slots.shape[0],
        HEAD_SIZE=cache.head_size,
        CHANNELS=cache.head_size // formats.SUMMARY_RATIO,
        TOKENS=tokens,
        num_warps=4 if cache.head_size <= 128 else 8,
    )


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["slots"])
def summarize_kernel(
    cache: CacheArgs,
    summaries: SummaryArgs,
    slots: tl.tensor,
    num_tokens: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    CHANNELS: tl.constexpr,
    TOKENS: tl.constexpr,
) -> None:
    token, head = tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS), tl.program_id(1)
    slot = tl.load(slots + token, token < num_tokens, -1).to(tl.int32)
    filled = tl.where((slot >= 0) & (slot % PAGE == PAGE - 1), slot // PAGE, -1)
    page = tl.max(filled)
    while page >= 0:
        channel = tl.load(summaries.channels + tl.arange(0, CHANNELS))
        rotated, factors, _, _ = load_rows(cache, page, head, page * 0, page * 0, HEAD_SIZE, PAGE, 0)
        keys = tl.dot(rotated, hadamard_columns(channel, HEAD_SIZE)) * (factors * HEAD_SIZE**-0.5)[:, None]
        if cache.smoothing is not None:
            keys *= tl.load(cache.smoothing + head * HEAD_SIZE + channel)[None, :]
        _store(_summary_of(summaries, page, head), clamp_finite(keys, _LARGEST))
        page = tl.max(tl.where(filled < page, filled, -1))


@triton.jit
def clamp_finite(numbers: tl.tensor, largest: tl.constexpr) -> tl.tensor:
    """A NaN becomes the lowest."""
    return tl.where(numbers > -largest, tl.minimum(numbers, largest), -largest)


@triton.jit
def load_lows(summaries: SummaryArgs, page: tl.tensor, head: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    return tl.load(_lows_of(_summary_of(summaries, page, head), CHANNELS) + tl.arange(0, CHANNELS))


@triton.jit
def load_keys(summaries: SummaryArgs, pages: tl.tensor, head: tl.tensor, origin: tl.tensor) -> tl.tensor:
    """Some pages' keys as FP16 [page and token, channel], less an `origin` in each channel."""
    PAGES: tl.constexpr = pages.shape[0]
    CHANNELS: tl.constexpr = origin.shape[0]
    starts = _summary_of(summaries, pages, head)[:, None]
    words = tl.load(starts.to(tl.pointer_type(tl.int32)) + tl.arange(0, PAGE * CHANNELS // 8)[None, :])
    terms = _lows_of(starts, CHANNELS) + tl.arange(0, CHANNELS)[None, :]
    lows, steps = tl.load(terms) - origin[None, :], tl.load(terms + CHANNELS)

    pairs = tl.join(tl.join(words, words >> 8), tl.join(words >> 4, words >> 12)) & 0x000F000F | _BIAS_PAIR
    codes = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True) - _BIAS
    keys = codes.reshape(PAGES, PAGE, CHANNELS) * steps[:, None, :] + lows[:, None, :]
    return keys.reshape(PAGES * PAGE, CHANNELS)


@triton.jit
def _store(summary: tl.tensor, keys: tl.tensor) -> None:
    CHANNELS: tl.constexpr = keys.shape[1]
    lows = tl.min(keys, 0).to(tl.float16)
    steps = tl.maximum((tl.max(keys, 0) - lows) / _STEPS, _SMALLEST_STEP).to(tl.float16)
    codes = tl.minimum(tl.maximum((keys - lows[None, :]) / steps[None, :] + 0.5, 0.0), _STEPS).to(tl.int32)
    channel = tl.arange(0, CHANNELS)
    codes <<= (channel % 2 * 16 + channel % 8 // 2 * 4)[None, :]
    words = tl.sum(codes.reshape(PAGE * CHANNELS // 8, 8), 1)
    tl.store(summary.to(tl.pointer_type(tl.int32)) + tl.arange(0, PAGE * CHANNELS // 8), words)
    tl.store(_lows_of(summary, CHANNELS) + channel, lows)
    tl.store(_lows_of(summary, CHANNELS) + CHANNELS + channel, steps)


@triton.jit
def _summary_of(summaries: SummaryArgs, page: tl.tensor, head: tl.tensor) -> tl.tensor:
    return summaries.data + head.to(tl.int64) * summaries.head_stride + page.to(tl.int64) * summaries.page_stride


@triton.jit
def _lows_of(summary: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """The steps follow them."""
    return (summary + PAGE * CHANNELS // 2).to(tl.pointer_type(tl.float16))


_launch = Relauncher(summarize_kernel)
