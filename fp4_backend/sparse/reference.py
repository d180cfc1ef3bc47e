"""Sparse attention in PyTorch: a page's summary, the selection of pages, and attention over them.

A summary keeps every key, since minima and maxima, or means, lose a lone fact.
"""

import math

import torch

from fp4_backend.cache.formats import MAX_SUMMARY_VALUE
from fp4_backend.cache.params import AttentionParams
from fp4_backend.cache.reference import pages
from fp4_backend.cache.reference.quantize import rotate_queries
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.scoring import Scoring
from fp4_backend.common.selection import rank_of
from fp4_backend.dense.reference import attend, attend_in_blocks, read_request
from fp4_backend.sparse.plan import SparsePlan
from fp4_backend.sparse.sparsity import KEPT_PAGES, MAX_SCORE, RECENT_PAGES

# A 16-bit word holds four dims of four tokens, a quarter of a page apart, so that a product needs no reordering.
_BIT_NUMBERS = torch.arange(16, dtype=torch.int16).view(4, 4).T[:, None, None]  # [quarter, 1, 1, dim of the word]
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
        decodes, count = request in batch.short.requests, stop - start
        old, num_selected = map(int, plan.sparsity.budget(kv_len - count, None if decodes else count))
        rotated = rotate_queries(query[start:stop], cache.smoothing)
        if num_selected == old:
            attend_in_blocks(rotated, keys, values, scoring, out[start:stop], None if lse is None else lse[start:stop])
            continue
        tile_tokens = count if decodes else layer.tile_tokens
        for first in range(start, stop, tile_tokens):
            tile = slice(first, min(first + tile_tokens, stop))
            queries, visible = rotated[first - start : tile.stop - start], kv_len - (stop - tile.stop)
            seen = queries, keys[:visible], values[:visible]
            if decodes:
                summaries = cache.summaries[batch.page_table[request, : old + KEPT_PAGES]]
                ranks = rank_by_summaries(queries, summaries, scoring.scale)
            else:
                ranks = rank_by_keys(*seen, old, scoring)
            out[tile], log_sums = attend_to_selected(*seen, select_pages(ranks, num_selected), old, scoring)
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


def rank_by_summaries(queries: torch.Tensor, summaries: torch.Tensor, scale: float) -> torch.Tensor:
    """[KV head, old page], for a decode's rotated [token, head, dim] and the summaries of all its full pages."""
    return _rank(_best_scores(queries, read(summaries), scale))[:, 1:-RECENT_PAGES]


def rank_by_keys(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, old: int, scoring: Scoring
) -> torch.Tensor:
    """[KV head, old page], for a prefill's tile. The keys that it reads anyway compete as one more page."""
    kv_heads = keys.shape[1]
    old_keys = keys[PAGE_TOKENS : (old + 1) * PAGE_TOKENS].unflatten(0, (old, -1)).transpose(1, 2)
    scores = _best_scores(queries, old_keys, scoring.scale)
    if scoring.soft_cap:
        scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
    _, kept = attend_to_selected(queries, keys, values, keys.new_empty(kv_heads, 0, dtype=torch.long), old, scoring)
    return _rank(torch.nn.functional.pad(scores - _by_kv_head(kept[..., None], kv_heads), (1, 0)))[:, 1:]


def select_pages(ranks: torch.Tensor, num_selected: int) -> torch.Tensor:
    """[KV head, slot], numbered within the request and in order. Of equal ranks, the later page wins."""
    return ranks.argsort(stable=True)[:, -num_selected:].sort().values + 1


def _best_scores(queries: torch.Tensor, keys: torch.Tensor, scale: float) -> torch.Tensor:
    """[KV head, row, page], from [page, KV head, token, dim] keys. A page scores as its best key."""
    return torch.einsum("hrd,phkd->hrpk", _by_kv_head(queries, keys.shape[1]) * scale, keys).amax(-1)


def _by_kv_head(rows: torch.Tensor, kv_heads: int) -> torch.Tensor:
    """From a tile's [token, head, ...] to [KV head, row, ...]."""
    return rows.unflatten(1, (kv_heads, -1)).transpose(0, 1).flatten(1, 2)


def _rank(scores: torch.Tensor) -> torch.Tensor:
    """By the mean softmax weight over the rows.

    So a head that looks at one distant page outweighs those that look everywhere, or at the first page.
    """
    return rank_of(scores.nan_to_num(-math.inf).clamp(-MAX_SCORE, MAX_SCORE).softmax(-1).mean(1))


def summarize(cache: PagedCache, slots: torch.Tensor) -> None:
    """The pages that these slots have just filled, from their quantised keys."""
    assert cache.summaries is not None
    filled = slots[(slots >= 0) & (slots % PAGE_TOKENS == PAGE_TOKENS - 1)] // PAGE_TOKENS
    for some in filled.split(_PAGES_AT_ONCE) if len(filled) else ():
        every_slot = (some[:, None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS, device=cache.device)).flatten()
        keys = pages.read(cache, every_slot, recent=every_slot < 0)[0].unflatten(0, (-1, PAGE_TOKENS)).transpose(1, 2)
        keys = keys.nan_to_num(-MAX_SUMMARY_VALUE).clamp(-MAX_SUMMARY_VALUE, MAX_SUMMARY_VALUE)
        cache.summaries[some] = _encode(keys)


def read(summaries: torch.Tensor) -> torch.Tensor:
    """[..., summary bytes] to rotated FP32 keys as [..., token, dim]."""
    head_size = (summaries.shape[-1] - 2 * PAGE_TOKENS) // (PAGE_TOKENS // 8 + 2)
    words, mean, sizes = summaries.view(torch.float16).split(
        [PAGE_TOKENS * head_size // 16, head_size, PAGE_TOKENS], -1
    )
    bits = words.view(torch.int16).unflatten(-1, (1, -1, head_size // 4, 1)) >> _BIT_NUMBERS.to(words.device) & 1
    return (2 * bits - 1).flatten(-2).flatten(-3, -2) * sizes.float()[..., None] + mean.float()[..., None, :]


def _encode(keys: torch.Tensor) -> torch.Tensor:
    mean = keys.mean(-2, keepdim=True).half()
    rest = keys - mean
    bits = (rest > 0).short().unflatten(-2, (4, -1)).unflatten(-1, (-1, 4))
    words = (bits << _BIT_NUMBERS.to(keys.device)).sum((-4, -1), dtype=torch.int16)
    sections = words, mean, rest.abs().mean(-1).half()
    return torch.cat([section.flatten(2).contiguous().view(torch.uint8) for section in sections], -1)
