"""Writing tokens into pages and the ring, and reading them back."""

import torch

from fp4_backend.cache import formats
from fp4_backend.cache.formats import RowOffsets
from fp4_backend.cache.reference.quantize import Plane, make_anchor, quantize_keys, quantize_rows, rotate_keys
from fp4_backend.cache.reference.ring import find_entries
from fp4_backend.cache.tensors import PagedCache, RingIndex
from fp4_backend.common.batch import PAGE_TOKENS

_TOKENS_AT_ONCE = 256  # bounds the memory of the scale search


def slots_at(page_row: torch.Tensor, position: torch.Tensor) -> torch.Tensor:
    return page_row[position // PAGE_TOKENS].long() * PAGE_TOKENS + position % PAGE_TOKENS


def append(key: torch.Tensor, value: torch.Tensor, cache: PagedCache, slots: torch.Tensor) -> None:
    written = (slots >= 0).nonzero().squeeze(1)
    for tokens in written.split(_TOKENS_AT_ONCE) if len(written) else ():
        _append_tokens(key[tokens], value[tokens].float(), cache, slots[tokens])


def count_broken(value: torch.Tensor, ring: RingIndex, slots: torch.Tensor) -> None:
    ring.broken_rows.add_((~value[slots >= 0].isfinite().all(-1)).sum())


def quarantine(key: torch.Tensor, value: torch.Tensor) -> None:
    """In place: a value that is not finite becomes zero, and its key NaN.

    A mask removes a score whatever it is, whereas a weight of 0 times a NaN is NaN. So only the
    queries that see such a token are lost, and not those before it, whose pages other requests share.
    """
    broken = ~value.isfinite().all(-1, keepdim=True)
    key.masked_fill_(broken, torch.nan)
    value.masked_fill_(broken, 0)


def read(
    cache: PagedCache, slots: torch.Tensor, recent: torch.Tensor, repaired: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Smoothed and rotated keys, and values, as FP32 [token, KV head, dim].

    Tokens marked `recent` use the ring. Those marked in the [token, KV head] `repaired` use the
    residuals that their page has.
    """
    page, offset = slots // PAGE_TOKENS, slots % PAGE_TOKENS
    in_ring, ring_row = find_entries(cache.ring, slots)
    listed = (recent & in_ring).nonzero().squeeze(1)
    ring_row, entry = ring_row[listed], slots[listed] % cache.ring.depth
    based = [_read_rows(cache.pages, page, offset, side) for side in _offsets(cache, PAGE_TOKENS)]
    fine = [_read_rows(cache.residuals, ring_row, entry, side) for side in _offsets(cache, cache.ring.depth)]

    # The ring's copy of the row terms exposes pages that were replaced without an append.
    page_terms, ring_terms = (torch.cat([terms for _, terms in rows], -1) for rows in (based, fine))
    current = (page_terms[listed] == ring_terms).all(-1, keepdim=True)
    residuals = [
        torch.zeros_like(base).index_copy(0, listed, rows.where(current, 0))
        for (base, _), (rows, _) in zip(based, fine, strict=True)
    ]
    if repaired is not None:
        for side, in_page in enumerate(_residual_offsets(cache)):
            residuals[side] = _read_rows(cache.pages, page, offset, in_page)[0].where(
                repaired[..., None], residuals[side]
            )
    keys, values = (base + residual for (base, _), residual in zip(based, residuals, strict=True))
    weights, key_factors, value_factors = page_terms.view(torch.bfloat16).float().split(1, -1)
    if cache.value_smoothing is not None:
        values = values * cache.value_smoothing
    return keys * key_factors + weights * _anchors(cache)[page].float(), values * value_factors


def _append_tokens(key: torch.Tensor, value: torch.Tensor, cache: PagedCache, slots: torch.Tensor) -> None:
    page, offset = slots // PAGE_TOKENS, slots % PAGE_TOKENS
    key = rotate_keys(key, cache.smoothing)
    if cache.value_smoothing is not None:
        value = value * cache.value_smoothing.reciprocal()
    anchors = _anchors(cache)
    anchors[page[offset == 0]] = make_anchor(key[offset == 0])
    quantized = quantize_keys(key, anchors[page], cache.refit_keys), quantize_rows(value)

    held, ring_row = find_entries(cache.ring, slots)
    entry = slots[held] % cache.ring.depth
    sides = zip(_offsets(cache, PAGE_TOKENS), _offsets(cache, cache.ring.depth), strict=True)
    for (row_terms, base, residual), (in_page, in_ring) in zip(quantized, sides, strict=True):
        terms = row_terms.view(torch.uint8)
        _write_rows(cache.pages, page, offset, in_page, base, terms)
        residual = Plane(residual.codes[held], residual.scales[held])
        _write_rows(cache.residuals, ring_row[held], entry, in_ring, residual, terms[held])
    for (row_terms, _, residual), in_page in zip(quantized, _residual_offsets(cache), strict=False):
        _write_rows(cache.pages, page, offset, in_page, residual, row_terms.view(torch.uint8))


def _offsets(cache: PagedCache, tokens: int) -> tuple[RowOffsets, RowOffsets]:
    return cache.format.row_offsets(tokens, cache.device)


def _residual_offsets(cache: PagedCache) -> tuple[RowOffsets, ...]:
    return cache.format.residual_offsets(cache.device)


def _anchors(cache: PagedCache) -> torch.Tensor:
    return cache.pages[..., cache.format.anchor].view(torch.float16)


def _index(storage: torch.Tensor, block: torch.Tensor, offsets: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Selects [token, KV head, byte] from pages or ring rows."""
    head = torch.arange(storage.shape[1], device=storage.device)
    return block[:, None, None], head[None, :, None], offsets[:, None, :]


def _write_rows(
    storage: torch.Tensor, block: torch.Tensor, token: torch.Tensor, side: RowOffsets, plane: Plane, terms: torch.Tensor
) -> None:
    storage[_index(storage, block, side.codes[token])] = formats.pack_codes(plane.codes)
    storage[_index(storage, block, side.scales[token])] = plane.scales
    storage[_index(storage, block, side.terms[token])] = terms


def _read_rows(
    storage: torch.Tensor, block: torch.Tensor, token: torch.Tensor, side: RowOffsets
) -> tuple[torch.Tensor, torch.Tensor]:
    """The plane's values, and the bytes of the row terms."""
    codes, scales, terms = (
        storage[_index(storage, block, offsets[token])] for offsets in (side.codes, side.scales, side.terms)
    )
    return Plane(formats.unpack_codes(codes), scales).values(), terms
