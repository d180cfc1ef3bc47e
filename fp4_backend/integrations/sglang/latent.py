"""MLA models. SGLang's own code absorbs the projections, and projects a prefix in chunks; the cache is ours."""

from typing import Any

import torch

from fp4_backend.common.batch import PlannedBatch
from fp4_backend.common.device import HOPPER, describe
from fp4_backend.integrations.sglang import names
from fp4_backend.integrations.shared.descriptions import describe_latent
from fp4_backend.integrations.shared.refusals import refusal
from fp4_backend.integrations.shared.scales import LatentSmoothing
from fp4_backend.mla.formats import ROPE_SIZE
from fp4_backend.mla.fused_a.ops import fused_a_gemm
from fp4_backend.mla.layer import LatentAttentionLayer
from fp4_backend.mla.ops import gather_latents
from fp4_backend.options import Options


class Latent:
    """For a block's two `RadixAttention`s: `attn_mqa` reads the cache, and `attn_mha` is given projected keys."""

    cache: Any = None

    def __init__(self, block: Any, options: Options, **common: Any) -> None:
        gpu = describe(common["device"])
        if not isinstance(block, names.DeepseekMHAForwardMixin):
            raise ValueError(refusal(f"{type(block).__name__}, whose own code writes the MLA cache"))
        if (gpu.capability or HOPPER) > HOPPER:
            raise ValueError(refusal(f"MLA in SGLang on {gpu.name}, where FlashAttention-3 cannot prefill"))
        self.block, self.size = block, block.kv_lora_rank
        self.scales = LatentSmoothing(options, self.size, common["device"])
        self.layer = LatentAttentionLayer(
            block.attn_mqa.tp_q_head_num,
            scale=block.attn_mqa.scaling,
            options=options,
            latent_size=self.size,
            smoothing=self.scales.scales,
            mean=self.scales.mean,
            **common,
        )
        self.description = describe_latent(self.size, False, options, gpu)
        self.shrinkage = (self.size + ROPE_SIZE) / self.layer.format.token_bytes
        self.variant = self.layer.kind

    def warm_up(self, dtype: torch.dtype) -> None:
        self.layer.warm_up(dtype)

    def workspace_bytes(self, max_tokens: int, max_len: int) -> int:
        return 0  # a prefill's is SGLang's own, as with any backend

    def __call__(
        self, q: torch.Tensor, k: Any, v: Any, module: Any, batch: Any, step: PlannedBatch, writes: bool, **more: Any
    ) -> Any:
        if more:
            raise ValueError(refusal(f"the attention feature {next(iter(more))} for MLA"))
        if module is self.block.attn_mha:
            return _attend_to_projected(q, k, v, module.scaling, batch, step)
        latent, rope_key = k[:, 0].tensor_split([self.size], 1)
        self.scales.observe_latents(latent, self.block.kv_b_proj)
        query, rope_query = q.tensor_split([self.size], 2)
        return self.layer((query, rope_query), latent, rope_key, self.cache, step).flatten(1)

    def write(self, latent: torch.Tensor, rope_key: torch.Tensor, step: PlannedBatch) -> None:
        self.scales.observe_latents(latent, self.block.kv_b_proj)
        self.layer.append(latent, rope_key[:, 0], self.cache, step.slots)

    def read(self, batch: Any, step: PlannedBatch, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """The latents and RoPE keys of the chunk of prefixes that SGLang has come to."""
        chunk, kernels = batch.prefix_chunk_idx, self.layer.options.kernels
        rows = step.slots.new_empty(batch.prefix_chunk_num_tokens[chunk], self.size + ROPE_SIZE, dtype=dtype)
        starts, offsets = batch.prefix_chunk_starts[chunk].contiguous(), batch.prefix_chunk_cu_seq_lens[chunk]
        gather_latents(self.cache, step.page_table, starts, offsets, rows, kernels=kernels)
        return rows[:, : self.size].contiguous(), rows[:, None, self.size :]


def _attend_to_projected(q: Any, k: Any, v: Any, scale: float, batch: Any, step: PlannedBatch) -> Any:
    """To a prompt's own tokens, or to a chunk of its prefix. SGLang merges them by their log-sum-exp."""
    queries = keys = step.query_offsets, max(batch.extend_seq_lens_cpu)
    if to_prefix := batch.attn_attend_prefix_cache:
        chunk = batch.prefix_chunk_idx
        keys = batch.prefix_chunk_cu_seq_lens[chunk], batch.prefix_chunk_max_seq_lens[chunk]
    lengths = queries[0], keys[0], queries[1], keys[1]
    how = {"softmax_scale": scale, "causal": not to_prefix, "return_softmax_lse": True}
    out, lse, *_ = names.flash_attn_varlen_func(q, k, v, *lengths, **how)
    return (out, lse.T.contiguous()) if batch.mha_return_lse else out


def choose_method(block: Any, batch: Any) -> Any:
    """A prefill projects its whole prefix, which costs more than decoding as many queries as the ring holds."""
    layer, _ = names.get_attn_backend().step_of(block.attn_mqa)
    is_prompt = batch.forward_mode.is_extend_without_speculative()
    is_long = is_prompt and max(batch.extend_seq_lens_cpu) > layer.layer.options.ring_tokens
    return names.AttnForwardMethod.MHA_CHUNKED_KV if is_long else names.AttnForwardMethod.MLA


def write_cache(block: Any, _: torch.Tensor, latent: torch.Tensor, rope_key: torch.Tensor, batch: Any) -> None:
    layer, step = names.get_attn_backend().step_of(block.attn_mha)
    layer.write(latent, rope_key, step)


def read_cache(block: Any, _: torch.Tensor, dtype: torch.dtype, batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    layer, step = names.get_attn_backend().step_of(block.attn_mha)
    return layer.read(batch, step, dtype)


def project(_: Any, tokens: torch.Tensor, weight: torch.Tensor, output: Any = None, **__: Any) -> torch.Tensor:
    """In place of SGLang's GEMM for a few tokens' down-projection, and for the queries' up-projection."""
    return fused_a_gemm(tokens, weight, output, constant_b=True)
