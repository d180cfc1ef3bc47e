"""PyTorch in place of the peers' kernels, taking the same arguments."""

from itertools import pairwise

import torch


def attend(query, key, value, window_left, soft_cap, sinks):
    """One request, whose queries align with its last keys."""
    key, value = (rows.float().repeat_interleave(query.shape[1] // rows.shape[1], 1) for rows in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query.float(), key) * key.shape[-1] ** -0.5
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    age = torch.arange(len(key) - len(query), len(key))[:, None] - torch.arange(len(key))
    weights = scores.exp() * ((age >= 0) & (age <= (window_left if window_left >= 0 else len(key))))
    total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.float().exp()[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights / total, value)


def scheduler_metadata(*, cache_seqlens, page_size, num_splits, **_):
    return cache_seqlens.tolist(), page_size, num_splits


def flash_attention(query, keys, values, *, cu_seqlens_q, window_size, softcap, s_aux, out, **given):
    if paged := "block_table" in given:
        lengths = given["seqused_k"].tolist()
        key_rows, value_rows = (
            [
                pages.float()[row].flatten(0, 1)[:length]
                for row, length in zip(given["block_table"], lengths, strict=True)
            ]
            for pages in (keys, values)
        )
    else:
        assert keys.is_contiguous()
        lengths = given["cu_seqlens_k"].diff().tolist()
        key_rows, value_rows = keys.split(lengths), values.split(lengths)
    assert (given["max_seqlen_q"], given["max_seqlen_k"]) == (cu_seqlens_q.diff().max(), max(lengths))
    schedule = lengths, keys.shape[1] if paged else None, given["num_splits"]
    assert given.get("scheduler_metadata", schedule) == schedule
    for (start, stop), key, value in zip(pairwise(cu_seqlens_q.tolist()), key_rows, value_rows, strict=True):
        out[start:stop] = attend(query[start:stop], key, value, window_size[0], softcap, s_aux)
    return out


def write_to_cache(key, value, keys, values, slots, *_):
    for rows, pages in (key, keys), (value, values):
        rows = rows.to(torch.float8_e4m3fn).view(torch.uint8) if pages.dtype == torch.uint8 else rows
        pages[slots // pages.shape[1], slots % pages.shape[1]] = rows


def write_to_joint_cache(key, value, cache, slots, *_):
    write_to_cache(key, value, *cache.tensor_split([key.shape[2]], 3), slots)


def cast_to_fp8(rows, scale, output):
    output.copy_(rows / scale)


class FlashInferPrefill:
    def __init__(self, workspace, layout, backend):
        assert (layout, backend) == ("NHD", "fa3")

    def plan(self, query_offsets, starts, pages, last_page_tokens, *, causal, window_left, logits_soft_cap, **_):
        assert causal
        owned = pages.split(starts.diff().tolist())
        self.requests = list(zip(pairwise(query_offsets.tolist()), owned, last_page_tokens.tolist(), strict=True))
        self.scoring = window_left, logits_soft_cap, None

    def run(self, query, cache, out):
        cache = [pages.float() for pages in cache]
        for (start, stop), owned, last in self.requests:
            rows = (torch.cat([pages[owned[:-1]].flatten(0, 1), pages[owned[-1], :last]]) for pages in cache)
            out[start:stop] = attend(query[start:stop], *rows, *self.scoring)
        return out
