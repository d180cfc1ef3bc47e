"""A full page's summary: a quarter of each key's channels, in four bits."""

import torch

from fp4_backend.cache import PagedCache
from fp4_backend.formats import MAX_SUMMARY_VALUE, PAGE_TOKENS, SUMMARY_STEPS
from fp4_backend.reference import pages
from fp4_backend.reference.quantize import rotate

# A 16-bit word holds one channel of four tokens, a quarter of a page apart, so that a product needs no reordering.
_SHIFTS = torch.tensor([0, 4, 8, 12], dtype=torch.int16)[:, None]
_PAGES_AT_ONCE = 16


def summarize(cache: PagedCache, slots: torch.Tensor) -> None:
    """The pages that these slots have just filled, from their quantised keys."""
    assert cache.summaries is not None
    filled = slots[(slots >= 0) & (slots % PAGE_TOKENS == PAGE_TOKENS - 1)] // PAGE_TOKENS
    for some in filled.split(_PAGES_AT_ONCE) if len(filled) else ():
        every_slot = (some[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS, device=cache.device)).flatten()
        keys = rotate(pages.read(cache, every_slot, recent=every_slot < 0)[0])
        keys = keys if cache.smoothing is None else keys * cache.smoothing
        keys = keys[..., cache.summary_channels].unflatten(0, (-1, PAGE_TOKENS)).transpose(1, 2)
        keys = keys.nan_to_num(-MAX_SUMMARY_VALUE).clamp(-MAX_SUMMARY_VALUE, MAX_SUMMARY_VALUE)
        cache.summaries[some] = _encode(keys)


def read(summaries: torch.Tensor) -> torch.Tensor:
    """[..., summary bytes] to FP32 [..., token, channel]."""
    channels = summaries.shape[-1] // (PAGE_TOKENS // 2 + 4)
    words, lows, steps = summaries.split([channels * PAGE_TOKENS // 2, 2 * channels, 2 * channels], -1)
    codes = words.view(torch.int16)[..., None, :] >> _SHIFTS.to(words.device) & 15
    lows, steps = (terms.view(torch.float16).float()[..., None, :] for terms in (lows, steps))
    return codes.flatten(-2).unflatten(-1, (PAGE_TOKENS, channels)) * steps + lows


def _encode(keys: torch.Tensor) -> torch.Tensor:
    lows = keys.amin(-2, keepdim=True).half()
    steps = ((keys.amax(-2, keepdim=True) - lows) / SUMMARY_STEPS).clamp_min(torch.finfo(torch.float16).tiny).half()
    codes = ((keys - lows) / steps + 0.5).clamp(0, SUMMARY_STEPS).short().flatten(-2).unflatten(-1, (len(_SHIFTS), -1))
    words = (codes << _SHIFTS.to(keys.device)).sum(-2, dtype=torch.int16)
    return torch.cat([part.flatten(2).contiguous().view(torch.uint8) for part in (words, lows, steps)], -1)
