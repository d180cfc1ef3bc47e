"""PyTorch for what vLLM runs beside MLA attention on a GPU: merging context-parallel shards, and the sparse indexer."""

from typing import Any

import torch

from fp4_backend.cache.reference.pages import slots_at
from fp4_backend.integrations.shared.patching import replace_name
from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.cpu.attention import PlainBuilder

_FP8 = torch.float8_e4m3fn


def install() -> None:
    stand_ins = {
        names.WEIGH_SHARD: _weigh_shard,
        names.QUANTIZE_INDEX_QUERIES: _quantize,
        names.INDEXER_BUILDER: PlainBuilder,
        names.SELECT_TOKENS: _select_tokens,
    }
    for qualified_name, stand_in in stand_ins.items():
        replace_name(qualified_name, stand_in)


def _weigh_shard(
    out: torch.Tensor, lses: torch.Tensor, rank: int, context: Any, is_lse_base_on_e: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """This rank's term of the whole output, given every rank's natural log-sum-exp."""
    return out.mul_(lses.softmax(0)[rank, ..., None].nan_to_num()), lses.logsumexp(0)


def _quantize(rows: torch.Tensor, *group: Any, **layout: Any) -> tuple[torch.Tensor, torch.Tensor]:
    """FP8, with a power of two for each row."""
    scales = (rows.float().abs().amax(-1, keepdim=True).clamp_min(1e-4) / torch.finfo(_FP8).max).log2().ceil().exp2()
    return (rows / scales).to(_FP8), scales


def _select_tokens(
    indexer: Any, hidden: torch.Tensor, queries: torch.Tensor, keys: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    """Caches the keys, and writes the positions of each query's best. A cached row is a key, then its FP32 scale."""
    chosen, steps = indexer.topk_indices_buffer, names.get_forward_context().attn_metadata
    if steps is None:
        return chosen
    batch, cache = steps[indexer.k_cache.prefix].batch, indexer.k_cache.kv_cache.flatten(0, 1)
    slots, offsets = batch.slots[: batch.num_tokens], batch.query_offsets.tolist()
    rows = torch.cat([part.view(torch.uint8) for part in _quantize(keys[: len(slots)])], 1)
    cache[slots[slots >= 0]] = rows[slots >= 0]
    chosen[: len(hidden)] = -1
    for request, kv_len in enumerate(batch.kv_lens[: batch.num_requests].tolist()):
        tokens, position = slice(*offsets[request : request + 2]), torch.arange(kv_len)
        codes, scales = cache[slots_at(batch.page_table[request], position)].tensor_split([keys.shape[1]], 1)
        cached = codes.view(_FP8).float() * scales.view(torch.float32)
        scores = ((queries[tokens].float() @ cached.T).relu() * weights[tokens, :, None]).sum(1)
        own = position[kv_len - len(scores) :, None]
        best = scores.masked_fill(position > own, -torch.inf).topk(min(kv_len, indexer.topk_tokens)).indices
        chosen[tokens, : best.shape[1]] = best.where(best <= own, -1)
    return chosen
