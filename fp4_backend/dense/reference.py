"""Causal attention over a paged cache."""

from collections.abc import Callable
from functools import partial

import torch

from fp4_backend.cache.params import AttentionParams
from fp4_backend.cache.reference import pages
from fp4_backend.cache.reference.quantize import rotate_keys, rotate_queries
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.scoring import NO_WINDOW, Scoring
from fp4_backend.dense.decode.repair.reference import repaired_tokens

_QUERIES_AT_ONCE = 256  # bounds the memory of the scores


def paged_attention(params: AttentionParams, repair: float, requests: range | None = None) -> None:
    query, chunk, cache, batch, scoring, out, lse, *_ = params
    offsets, kv_lens = batch.query_offsets.tolist(), batch.kv_lens.tolist()
    for request in range(batch.num_requests) if requests is None else requests:
        start, stop = offsets[request : request + 2]
        if start == stop:
            continue
        queries, kv_len = rotate_queries(query[start:stop], cache.smoothing), kv_lens[request]
        select = None
        if request in batch.short.requests:
            select = partial(_select_for_repair, queries, kv_len, cache.ring.depth, scoring, repair)
        page_row = batch.page_table[request]
        keys, values = read_request(chunk, cache, page_row, slice(start, stop), kv_len, scoring.window, select)
        attend_in_blocks(queries, keys, values, scoring, out[start:stop], None if lse is None else lse[start:stop])


def read_request(
    chunk: tuple[torch.Tensor, torch.Tensor] | None,
    cache: PagedCache,
    page_row: torch.Tensor,
    tokens: slice,
    kv_len: int,
    window: int = NO_WINDOW,
    select: Callable[[torch.Tensor, torch.Tensor], torch.Tensor] | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rotated keys, and the values, that any of a request's `tokens` sees.

    Every token is repaired that can be, or those that `select` marks, given their keys and positions.
    """
    first_query = kv_len - (tokens.stop - tokens.start)
    exact = chunk if tokens.stop - tokens.start > 1 else None
    position = torch.arange(max(0, first_query - window + 1), first_query if exact else kv_len, device=cache.device)
    slots = pages.slots_at(page_row, position)
    recent, repaired = position >= kv_len - cache.ring.depth, None
    if cache.residual_planes is not None and len(position):
        repaired = select(pages.read(cache, slots, recent)[0], position) if select else (position >= 0)[:, None]
    keys, values = pages.read(cache, slots, recent, repaired)
    pages.quarantine(keys, values)
    if exact:
        keys = torch.cat([keys, rotate_keys(exact[0][tokens], cache.smoothing)])
        values = torch.cat([values, exact[1][tokens].float()])
    return keys, values


def attend_in_blocks(
    query: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    scoring: Scoring,
    out: torch.Tensor,
    lse: torch.Tensor | None = None,
) -> None:
    """`attend` in bounded memory."""
    for start in range(0, len(query), _QUERIES_AT_ONCE):
        tokens = slice(start, min(start + _QUERIES_AT_ONCE, len(query)))
        visible = len(keys) - (len(query) - tokens.stop)
        out[tokens], log_sums = attend(query[tokens], keys[:visible], values[:visible], scoring)
        if lse is not None:
            lse[tokens] = log_sums


def attend(
    query: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scoring: Scoring, causal: bool = True
) -> tuple[torch.Tensor, torch.Tensor]:
    """Output and natural log-sum-exp of [token, head, dim] queries that align with the last keys."""
    kv_heads = keys.shape[1]
    scores = _scores(query, keys, len(keys) - len(query), scoring, causal)
    if scoring.sinks is not None:
        sinks = scoring.sinks.to(scores.dtype).view(1, kv_heads, -1, 1)
        scores = torch.cat([scores, sinks.expand(len(query), -1, -1, -1)], -1)
    out = torch.einsum("qhgk,khd->qhgd", scores.softmax(-1)[..., : len(keys)], values)
    return out.flatten(1, 2), scores.logsumexp(-1).flatten(1)


def _scores(
    query: torch.Tensor, keys: torch.Tensor, first_query: int, scoring: Scoring, causal: bool = True
) -> torch.Tensor:
    """[query, KV head, member, key]. Positions count from the first key."""
    scores = torch.einsum("qhgd,khd->qhgk", query.unflatten(1, (keys.shape[1], -1)), keys) * scoring.scale
    if scoring.soft_cap:
        scores = (scores / scoring.soft_cap).tanh() * scoring.soft_cap
    position = first_query + torch.arange(len(query), device=query.device)
    age = position[:, None, None, None] - torch.arange(len(keys), device=query.device)
    if not causal:
        age = age.abs()
    if scoring.slopes is not None:
        scores = scores - scoring.slopes.view(keys.shape[1], -1, 1) * age
    return scores.masked_fill((age < 0) | (age >= scoring.window), -torch.inf)


def _select_for_repair(
    query: torch.Tensor,
    kv_len: int,
    ring_depth: int,
    scoring: Scoring,
    share: float,
    keys: torch.Tensor,
    position: torch.Tensor,
) -> torch.Tensor:
    scores = _scores(query, keys, kv_len - len(query) - int(position[0]), scoring)
    return repaired_tokens(scores, position, kv_len - ring_depth, share)
