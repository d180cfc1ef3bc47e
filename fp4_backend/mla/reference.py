"""The latent cache in PyTorch: the format's arithmetic, which the append kernel repeats bit for bit, and attention."""

from dataclasses import dataclass

import torch

from fp4_backend.cache import formats
from fp4_backend.cache.formats import MIN_ROW_FACTOR
from fp4_backend.cache.reference.pages import quarantine, slots_at
from fp4_backend.cache.reference.quantize import (
    Plane,
    largest_size,
    make_anchor,
    pairwise_sum,
    quantize_plane,
    rotate,
    two_planes,
)
from fp4_backend.cache.reference.ring import find_entries
from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch
from fp4_backend.mla import formats as mla_formats
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.formats import ROPE_SIZE, LatentOffsets

_TOKENS_AT_ONCE = 256  # bounds the memory of the scale search


@dataclass(frozen=True)
class QuantizedLatents:
    factors: torch.Tensor  # BF16 [token, 1]
    base: Plane
    residual: Plane
    rope_steps: torch.Tensor  # FP16 [token, 1]
    rope: torch.Tensor  # whole numbers [token, dim]


def rotate_blocks(rows: torch.Tensor) -> torch.Tensor:
    """Its own inverse."""
    return rotate(rows.float().unflatten(-1, (-1, mla_formats.ROTATED_BLOCK))).flatten(-2)


def rotate_latents(latents: torch.Tensor, cache: LatentCache) -> torch.Tensor:
    latents = latents.float() if cache.mean is None else latents.float() - cache.mean
    return rotate_blocks(latents if cache.smoothing is None else latents * cache.smoothing.reciprocal())


def unrotate_latents(rotated: torch.Tensor, cache: LatentCache) -> torch.Tensor:
    latents = rotate_blocks(rotated) if cache.smoothing is None else rotate_blocks(rotated) * cache.smoothing
    return latents if cache.mean is None else latents + cache.mean


def make_latent_anchor(rotated: torch.Tensor) -> torch.Tensor:
    return (make_anchor(rotated).float() * mla_formats.ANCHOR_SIZE).half()


def quantize_latents(rotated: torch.Tensor, rotated_rope: torch.Tensor, anchors: torch.Tensor) -> QuantizedLatents:
    """A row's factor is also its weight on the anchor, so that a reader adds the anchor as it applies the scales."""
    anchors = anchors.float()
    norms = pairwise_sum(anchors * anchors)
    weights = pairwise_sum(rotated * anchors) / norms.where(norms != 0, 1)
    least = torch.maximum(
        largest_size(rotated) * (1 / mla_formats.LATENT_REACH),
        largest_size(rotated_rope) * (1 / mla_formats.ROPE_REACH),
    ).clamp_min(MIN_ROW_FACTOR)
    factors = torch.where(weights > least, weights, least).bfloat16()
    inverses = factors.float().reciprocal()

    rope = rotated_rope * inverses
    steps = (largest_size(rope) * (1 / mla_formats.ROPE_STEPS)).half()
    rope = rope * steps.float().where(steps != 0, 1).reciprocal()
    rope = rope.nan_to_num().clamp(-mla_formats.ROPE_STEPS, mla_formats.ROPE_STEPS).round()
    planes = two_planes((rotated * inverses - anchors) * mla_formats.PLANE_UNIT)
    return QuantizedLatents(factors, *planes, steps, rope)


def restore_latents(planes: torch.Tensor, factors: torch.Tensor, anchors: torch.Tensor) -> torch.Tensor:
    """Rotated latents, from the sum of their planes' values."""
    return (anchors.float() + planes / mla_formats.PLANE_UNIT) * factors.float()


def append(latent: torch.Tensor, rope_key: torch.Tensor, cache: LatentCache, slots: torch.Tensor) -> None:
    written = (slots >= 0).nonzero().squeeze(1)
    for tokens in written.split(_TOKENS_AT_ONCE) if len(written) else ():
        _append_tokens(latent[tokens], rope_key[tokens], cache, slots[tokens])


def read(
    cache: LatentCache, slots: torch.Tensor, recent: torch.Tensor | None = None, given: torch.Tensor | None = None
) -> torch.Tensor:
    """FP32 [token, latent then RoPE key], as the model gave them.

    Tokens marked `recent` use the ring. Those whose latents are `given` get a residual plane from them.
    """
    page, offset, in_page = slots // PAGE_TOKENS, slots % PAGE_TOKENS, cache.format.page_offsets(cache.device)
    planes, terms = _read_plane(cache.pages, page, offset, in_page)
    residuals = torch.zeros_like(planes)
    if recent is not None:
        held, row = find_entries(cache.ring, slots)
        in_ring = cache.format.ring_offsets(cache.ring.depth, cache.device)
        residuals, ring_terms = _read_plane(cache.residuals, row, slots % cache.ring.depth, in_ring)
        residuals = residuals.where((recent & held & (terms == ring_terms).all(-1))[:, None], 0)
    if cache.format.token_major:
        codes, scales = (
            cache.pages[page[offset == 0, None], at] for at in cache.format.first_residual_offsets(cache.device)
        )
        residuals[offset == 0] = Plane(formats.unpack_codes(codes), scales).values()
    steps, factors = terms.view(torch.float16)[:, :1].float(), terms.view(torch.bfloat16)[:, 1:].float()
    anchors = _read_anchors(cache, page)
    if given is not None:
        rest = (rotate_latents(given, cache) * factors.reciprocal() - anchors.float()) * mla_formats.PLANE_UNIT
        residuals = quantize_plane(rest - planes, range(1)).values()
    latents = restore_latents(planes + residuals, factors, anchors)
    rope = (cache.pages[page[:, None], in_page.rope[offset]].float() - mla_formats.ROPE_ZERO) * steps * factors
    return torch.cat([unrotate_latents(latents, cache), rotate_blocks(rope)], -1)


def gather(
    cache: LatentCache, page_table: torch.Tensor, starts: torch.Tensor, offsets: torch.Tensor, out: torch.Tensor
) -> None:
    bounds = offsets.tolist()
    for request, first in enumerate(starts.tolist()):
        start, stop = bounds[request : request + 2]
        position = first + torch.arange(stop - start, device=cache.device)
        out[start:stop] = read(cache, slots_at(page_table[request], position))


def decode(
    query: torch.Tensor,
    cache: LatentCache,
    batch: PagedBatch,
    scale: float,
    out: torch.Tensor,
    lse: torch.Tensor | None,
) -> None:
    """`query` is [token, head, latent then RoPE dims]."""
    offsets = batch.query_offsets.tolist()
    out[: batch.num_tokens] = 0
    for request, kv_len in enumerate(batch.kv_lens[: batch.num_requests].tolist()):
        tokens, rows = slice(*offsets[request : request + 2]), _read_request(cache, batch.page_table[request], kv_len)
        scores, values = _score(query[tokens].float(), rows, scale)
        out[tokens] = scores.softmax(-1) @ values
        if lse is not None:
            lse[tokens] = scores.logsumexp(-1)


def attend_to_positions(
    query: torch.Tensor,
    positions: torch.Tensor,
    cache: LatentCache,
    batch: PagedBatch,
    scale: float,
    latent: torch.Tensor | None,
    out: torch.Tensor,
) -> None:
    """With this step's `latent`, each of its tokens has a residual."""
    offsets = batch.query_offsets.tolist()
    out[: batch.num_tokens] = 0
    for request, kv_len in enumerate(batch.kv_lens[: batch.num_requests].tolist()):
        start, stop = offsets[request : request + 2]
        rows = _read_request(cache, batch.page_table[request], kv_len)
        if latent is not None:
            own = torch.arange(kv_len - (stop - start), kv_len, device=cache.device)
            rows[own] = read(cache, slots_at(batch.page_table[request], own), given=latent[start:stop])
        for token in range(start, stop):
            chosen = positions[token]
            chosen = chosen[(chosen >= 0) & (chosen <= kv_len - stop + token)]
            out[token] = attend(query[token, None].float(), rows[chosen], scale)[0]


def attend(query: torch.Tensor, rows: torch.Tensor, scale: float) -> torch.Tensor:
    """Causal attention of queries that align with the last rows. A row is the key, and its latent the value."""
    scores, values = _score(query, rows, scale)
    return scores.softmax(-1) @ values


def _read_request(cache: LatentCache, pages: torch.Tensor, kv_len: int) -> torch.Tensor:
    position = torch.arange(kv_len, device=cache.device)
    return read(cache, slots_at(pages, position), position >= kv_len - cache.ring.depth)


def _score(query: torch.Tensor, rows: torch.Tensor, scale: float) -> tuple[torch.Tensor, torch.Tensor]:
    own = torch.arange(len(rows) - len(query), len(rows), device=rows.device)
    unseen = torch.arange(len(rows), device=rows.device) > own[:, None, None]
    keys, values = rows.clone(), rows[:, :-ROPE_SIZE].clone()
    quarantine(keys, values)
    return (query @ keys.T * scale).masked_fill(unseen, -torch.inf), values


def _append_tokens(latent: torch.Tensor, rope_key: torch.Tensor, cache: LatentCache, slots: torch.Tensor) -> None:
    page, offset, in_page = slots // PAGE_TOKENS, slots % PAGE_TOKENS, cache.format.page_offsets(cache.device)
    rotated, opens = rotate_latents(latent, cache), offset == 0
    if not cache.format.token_major:
        places = cache.format.anchor_places(cache.device)
        _anchors(cache)[page[opens, None], places] = make_latent_anchor(rotated[opens])
    rows = quantize_latents(rotated, rotate_blocks(rope_key), _read_anchors(cache, page))
    terms = torch.cat([rows.rope_steps.view(torch.uint8), rows.factors.view(torch.uint8)], -1)
    _write_plane(cache.pages, page, offset, in_page, rows.base, terms)
    cache.pages[page[:, None], in_page.rope[offset]] = (rows.rope + mla_formats.ROPE_ZERO).byte()
    if cache.format.token_major:
        codes, scales = cache.format.first_residual_offsets(cache.device)
        cache.pages[page[opens, None], codes] = formats.pack_codes(rows.residual.codes[opens])
        cache.pages[page[opens, None], scales] = rows.residual.scales[opens]

    held, row = find_entries(cache.ring, slots)
    residual, depth = Plane(rows.residual.codes[held], rows.residual.scales[held]), cache.ring.depth
    in_ring = cache.format.ring_offsets(depth, cache.device)
    _write_plane(cache.residuals, row[held], slots[held] % depth, in_ring, residual, terms[held])


def _anchors(cache: LatentCache) -> torch.Tensor:
    start, stop = cache.format.anchor_start, cache.format.in_page.terms
    return cache.pages[:, start * PAGE_TOKENS : stop * PAGE_TOKENS].view(torch.float16)


def _read_anchors(cache: LatentCache, page: torch.Tensor) -> torch.Tensor:
    if cache.format.token_major:
        return cache.pages.new_zeros(len(page), cache.format.size, dtype=torch.float16)
    return _anchors(cache)[page[:, None], cache.format.anchor_places(cache.device)]


def _write_plane(
    storage: torch.Tensor,
    block: torch.Tensor,
    token: torch.Tensor,
    offsets: LatentOffsets,
    plane: Plane,
    terms: torch.Tensor,
) -> None:
    storage[block[:, None], offsets.codes[token]] = formats.pack_codes(plane.codes)
    storage[block[:, None], offsets.scales[token]] = plane.scales
    storage[block[:, None], offsets.terms[token]] = terms


def _read_plane(
    storage: torch.Tensor, block: torch.Tensor, token: torch.Tensor, offsets: LatentOffsets
) -> tuple[torch.Tensor, torch.Tensor]:
    """The plane's values, and the bytes of the row terms."""
    codes, scales, terms = (storage[block[:, None], at[token]] for at in (offsets.codes, offsets.scales, offsets.terms))
    return Plane(formats.unpack_codes(codes), scales).values(), terms
