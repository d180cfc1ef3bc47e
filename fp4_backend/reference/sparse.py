"""Causal attention over the pages that each tile of queries and KV head selects."""

import torch

from fp4_backend.cache import PagedCache
from fp4_backend.config import MAX_SHORT_QUERIES
from fp4_backend.formats import PAGE_TOKENS
from fp4_backend.metadata.scoring import Scoring
from fp4_backend.metadata.sparse_plan import SparsePlan
from fp4_backend.metadata.sparsity import KEPT_PAGES
from fp4_backend.reference import summaries
from fp4_backend.reference.attention import attend, attend_in_blocks, read_request
from fp4_backend.reference.quantize import rotate_queries
from fp4_backend.reference.selection import page_ranks, pick_pages


def sparse_attention(
    query: torch.Tensor,
    chunk: tuple[torch.Tensor, torch.Tensor] | None,
    cache: PagedCache,
    plan: SparsePlan,
    scoring: Scoring,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    assert cache.summaries is not None
    batch, layer = plan.batch, plan.layer
    offsets = batch.query_offsets.tolist()
    for request, kv_len in enumerate(batch.kv_lens[: batch.num_requests].tolist()):
        start, stop = offsets[request : request + 2]
        if start == stop:
            continue
        keys, values = read_request(chunk, cache, batch.page_table[request], slice(start, stop), kv_len)
        old, picks = map(int, plan.sparsity.budget(kv_len - (stop - start)))
        rotated = rotate_queries(query[start:stop], cache.smoothing)
        if picks == old:
            attend_in_blocks(rotated, keys, values, scoring, out[start:stop], None if lse is None else lse[start:stop])
            continue
        summarized = summaries.read(cache.summaries[batch.page_table[request, : old + KEPT_PAGES]])
        tile_tokens = MAX_SHORT_QUERIES if request in batch.short.requests else layer.tile_tokens
        for first in range(start, stop, tile_tokens):
            tile = slice(first, min(first + tile_tokens, stop))
            voters = query[tile][..., cache.summary_channels].unflatten(1, (layer.kv_heads, -1))
            picked = pick_pages(page_ranks(voters, summarized, scoring.scale), picks)
            seen = kv_len - (stop - tile.stop)
            queries = rotated[first - start : tile.stop - start]
            out[tile], log_sums = attend_to_picks(queries, keys[:seen], values[:seen], picked, old, scoring)
            if lse is not None:
                lse[tile] = log_sums


def attend_to_picks(
    queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, picked: torch.Tensor, old: int, scoring: Scoring
) -> tuple[torch.Tensor, torch.Tensor]:
    """`attend`, without the old pages that a KV head has not picked."""
    place, kv_heads = keys.device, keys.shape[1]
    early = torch.nn.functional.pad(picked, (1, 0))[..., None] * PAGE_TOKENS + torch.arange(PAGE_TOKENS, device=place)
    late = torch.arange((old + 1) * PAGE_TOKENS, len(keys), device=place).expand(kv_heads, -1)
    kept = torch.cat([early.flatten(1), late], 1).T, torch.arange(kv_heads, device=place)
    return attend(queries, keys[kept], values[kept], scoring)
