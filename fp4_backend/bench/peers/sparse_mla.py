"""The sparse MLA kernels that vLLM ships for Hopper. Slots and padded heads are made outside the timing."""

from collections.abc import Callable

import torch
from torch.nn.functional import pad

from fp4_backend.bench.harness.race import Call, Entry, UnsupportedError
from fp4_backend.bench.harness.timing import copies_to_overflow_l2
from fp4_backend.bench.labels import FA_MLA, FLASHMLA, FLASHMLA_FP8
from fp4_backend.bench.peers.flash_attention import flash_attention_version
from fp4_backend.bench.sparse_mla import SparseLatentWorkload
from fp4_backend.bench.workload import MLA_SCALE, halves
from fp4_backend.integrations.vllm import names
from fp4_backend.mla.formats import LATENT_SIZE

_SCALED_DIMS = 128  # that share a scale in FlashMLA's FP8 cache


def enter(peer: str, work: SparseLatentWorkload) -> Entry:
    if flash_attention_version() != 3:
        raise UnsupportedError("it runs on Hopper alone")
    cache = _in_fp8(work.pages) if peer == FLASHMLA_FP8 else work.pages
    bytes_read = work.rows_read * cache[0, 0].nbytes
    caches = [cache[:, :, None].clone() for _ in range(copies_to_overflow_l2(bytes_read))]
    return Entry({"default": _CALLS[peer](work)}, caches, bytes_read)


def _in_fp8(pages: torch.Tensor) -> torch.Tensor:
    """A token's 656 bytes: its FP8 latent, FP32 scales and BF16 RoPE key. Gaussian latents need no scale but 1."""
    latents, rope_keys = halves(pages)
    scales = torch.ones(*pages.shape[:2], LATENT_SIZE // _SCALED_DIMS, device=pages.device)
    return torch.cat([part.view(torch.uint8) for part in (latents.to(torch.float8_e4m3fn), scales, rope_keys)], -1)


def _padded_query(work: SparseLatentWorkload, *head_counts: int) -> torch.Tensor:
    heads = next((heads for heads in head_counts if heads >= work.heads), work.heads)
    return pad(work.query, (0, 0, 0, heads - work.heads))


def _flashmla(work: SparseLatentWorkload) -> Call:
    query = _padded_query(work, 8, 16, 32, 64, 128)

    def attend(cache: torch.Tensor) -> torch.Tensor:
        work.out = names.flash_mla_sparse_fwd(query, cache.flatten(0, 1), work.slots[:, None], MLA_SCALE)[0][
            :, : work.heads
        ]
        return work.out

    return attend


def _flashmla_fp8(work: SparseLatentWorkload) -> Call:
    query, slots = (rows.unflatten(0, (-1, work.queries)) for rows in (_padded_query(work, 64, 128), work.slots))
    own = {"tile_scheduler_metadata": names.get_mla_metadata()[0], "is_fp8_kvcache": True, "indices": slots}

    def attend(cache: torch.Tensor) -> torch.Tensor:
        out, _ = names.flash_mla_with_kvcache(query, cache, None, None, LATENT_SIZE, softmax_scale=MLA_SCALE, **own)
        work.out = out.flatten(0, 1)[:, : work.heads]
        return work.out

    return attend


def _flash_attention(work: SparseLatentWorkload) -> Call:
    """Each query is a request, whose pages hold one token."""
    (latent_query, rope_query), slots = halves(work.query), work.slots
    offsets = torch.arange(len(slots) + 1, dtype=torch.int32, device=slots.device)
    step = {"max_seqlen_q": 1, "cu_seqlens_q": offsets, "max_seqlen_k": slots.shape[1], "block_table": slots}
    step |= {"seqused_k": (slots >= 0).sum(1).int(), "softmax_scale": MLA_SCALE, "causal": True, "fa_version": 3}

    def attend(cache: torch.Tensor) -> torch.Tensor:
        latents, rope_keys = halves(cache.flatten(0, 1)[:, None])
        work.out = names.flash_attn_varlen_func(rope_query, rope_keys, latents, q_v=latent_query, **step)
        return work.out

    return attend


_CALLS: dict[str, Callable[[SparseLatentWorkload], Call]] = {
    FLASHMLA: _flashmla,
    FA_MLA: _flash_attention,
    FLASHMLA_FP8: _flashmla_fp8,
}
