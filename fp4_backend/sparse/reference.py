"""Sparse attention in PyTorch: a page's summary, the selection of pages, and attention over them.

A summary keeps every key, since minima and maxima, or means, lose a lone fact.
"""

import math

import torch

from fp4_backend.cache.formats import MAX_SUMMARY_VALUE, SUMMARY_STEPS
from fp4_backend.cache.params import AttentionParams
from fp4_backend.cache.reference import pages
from fp4_backend.cache.reference.quantize import rotate, rotate_queries
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.scoring import Scoring
from fp4_backend.common.selection import rank_of
from fp4_backend.dense.reference import attend, attend_in_blocks, read_request
from fp4_backend.options import MAX_SHORT_QUERIES
from fp4_backend.sparse.plan import SparsePlan
from fp4_backend.sparse.sparsity import KEPT_PAGES, MAX_SCORE, RECENT_PAGES, scoring_stride

# A 16-bit word holds one channel of four tokens, a quarter of a page apart, so that a product needs no reordering.
_SHIFTS = torch.tensor([0, 4, 8, 12], dtype=torch.int16)[:, None]
_PAGES_AT_ONCE = 16


def sparse_attention(params: AttentionParams, plan: SparsePlan) -> None:
    query, chunk, cache, _, scoring, out, lse, *_ = params
    assert cache.summaries is not None
    batch, layer = plan.batch, plan.layer
    offsets = batch.query_offsets.tolist()
    for request, kv_len in enumerate(batch.kv_lens[: batch.num_requests].tolist()):
        start, stop = offsets[request : request + 2]
        if start == stop:
            continue
        keys, values = read_request(chunk, cache, batch.page_table[request], slice(start, stop), kv_len)
        old, num_selected = map(int, plan.sparsity.budget(kv_len - (stop - start)))
        rotated = rotate_queries(query[start:stop], cache.smoothing)
        if num_selected == old:
            attend_in_blocks(rotated, keys, values, scoring, out[start:stop], None if lse is None else lse[start:stop])
            continue
        summarized = read(cache.summaries[batch.page_table[request, : old + KEPT_PAGES]])
        tile_tokens = MAX_SHORT_QUERIES if request in batch.short.requests else layer.tile_tokens
        for first in range(start, stop, tile_tokens):
            tile = slice(first, min(first + tile_tokens, stop))
            scoring_queries = query[tile][..., cache.summary_channels].unflatten(1, (layer.kv_heads, -1))
            selected = select_pages(page_ranks(scoring_queries, summarized, scoring.scale), num_selected)
            visible = kv_len - (stop - tile.stop)
            queries = rotated[first - start : tile.stop - start]
            out[tile], log_sums = attend_to_selected(queries, keys[:visible], values[:visible], selected, old, scoring)
            if lse is not None:
                lse[tile] = log_sums


def attend_to_selected(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, selected: torch.Tensor, old: int, scoring: Scoring
) -> tuple[torch.Tensor, torch.Tensor]:
    """`attend`, without the old pages that a KV head has not selected."""
    device, kv_heads = keys.device, keys.shape[1]
    early = torch.nn.functional.pad(selected, (1, 0))[..., None] * PAGE_TOKENS + torch.arange(
        PAGE_TOKENS, device=device
    )
    late = torch.arange((old + 1) * PAGE_TOKENS, len(keys), device=device).expand(kv_heads, -1)
    kept = torch.cat([early.flatten(1), late], 1).T, torch.arange(kv_heads, device=device)
    return attend(queries, keys[kept], values[kept], scoring)


def page_ranks(queries: torch.Tensor, summarized: torch.Tensor, scale: float) -> torch.Tensor:
    """[KV head, page], from a tile's [token, KV head, member, channel] and [page, KV head, token, channel].

    A page scores as its best key. Pages rank by their mean softmax weight over the scoring rows, so
    a head that looks at one distant page outweighs those that look everywhere, or at the first page.
    """
    scoring_queries = queries.flip(0)[:: scoring_stride(len(queries), queries.shape[2])].float()
    scores = torch.einsum("qhgc,phkc->hqgpk", scoring_queries * scale, summarized).amax(-1).flatten(1, 2)
    return rank_of(scores.nan_to_num(-math.inf).clamp(-MAX_SCORE, MAX_SCORE).softmax(-1).mean(1))


def select_pages(ranks: torch.Tensor, num_selected: int) -> torch.Tensor:
    """[KV head, slot], in order. Of equal ranks, the later page wins."""
    return ranks[:, 1:-RECENT_PAGES].argsort(stable=True)[:, -num_selected:].sort().values + 1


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
    return torch.cat([section.flatten(2).contiguous().view(torch.uint8) for section in (words, lows, steps)], -1)
