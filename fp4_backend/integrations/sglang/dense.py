"""SGLang's calls to a `RadixAttention`, as those of an `AttentionLayer`."""

from typing import Any

import torch
from torch import nn

from fp4_backend.cache.formats import PageFormat
from fp4_backend.common.batch import PlannedBatch
from fp4_backend.integrations.sglang.support import module_refusals
from fp4_backend.integrations.shared.descriptions import describe_dense
from fp4_backend.integrations.shared.limits import head_refusals
from fp4_backend.integrations.shared.refusals import refusal, refuse
from fp4_backend.integrations.shared.scales import MeteredScales, rope_in
from fp4_backend.layer import AttentionLayer
from fp4_backend.options import Options
from fp4_backend.warm_up import warm_up


class Dense:
    """`block` holds `module` and its projections. A layer with an `owner` reads that one's cache."""

    cache: Any = None

    def __init__(
        self, module: Any, block: nn.Module, owner: "Dense | None", config: Any, options: Options, **common: Any
    ) -> None:
        heads, kv_heads, head_size = module.tp_q_head_num, module.tp_k_head_num, module.qk_head_dim
        refuse(module_refusals(module) + head_refusals(options, heads // kv_heads, has_alibi=False))
        self.is_owner = owner is None
        sizes = kv_heads, head_size, PageFormat.for_heads(head_size, options, module.v_head_dim).sizes
        self.scales: MeteredScales = owner.scales if owner else MeteredScales(options, *sizes, common["device"])
        if owner is None:
            self.scales.rope = rope_in(block, config.hf_text_config, head_size)
        self.sinks = next((weight for name, weight in block.named_parameters(recurse=False) if "sink" in name), None)
        window = module.sliding_window_size  # SGLang's leaves the query's own token out
        self.layer: AttentionLayer = AttentionLayer(
            heads,
            kv_heads,
            head_size,
            options=options,
            scale=float(module.scaling),
            window=window + 1 if window > 0 else None,
            soft_cap=module.logit_cap or None,
            sinks=self.sinks,
            smoothing=self.scales.key_scales,
            value_smoothing=self.scales.value_scales,
            shares_with=owner.layer if owner else None,
            value_size=module.v_head_dim,
            **common,
        )
        self.description = describe_dense(self.layer)
        self.shrinkage = (head_size + module.v_head_dim) / self.layer.format.token_bytes
        self.variant = self.layer.variant

    def warm_up(self, dtype: torch.dtype) -> None:
        warm_up(self.layer, dtype)

    def workspace_bytes(self, max_tokens: int, max_len: int) -> int:
        return self.layer.workspace_bytes(max_tokens, max_len)

    def __call__(
        self, q: torch.Tensor, k: Any, v: Any, module: Any, batch: Any, step: PlannedBatch, writes: bool, **more: Any
    ) -> torch.Tensor:
        if _address(more.pop("sinks", None)) != _address(self.sinks) or more:
            raise ValueError(refusal(f"the attention feature {next(iter(more), 'sinks')} as this model passes it"))
        if k is not None and writes != self.is_owner:
            raise ValueError(refusal("layers that write one cache twice, or write it themselves"))
        query = q.view(len(q), self.layer.kind.heads, -1)
        key, value = (k, v) if self.is_owner else (None, None)
        if self.scales.sequence_tokens:
            self.scales.observe(queries=query, keys=key, values=value)
        # A graph of prompts has an output of its own, and would copy ours there.
        out = None if batch._attn_output is None else batch._attn_output.view(*query.shape[:2], -1)
        return self.layer(query, key, value, self.cache, step, out=out).flatten(1)


def _address(tensor: torch.Tensor | None) -> int | None:
    """A graph of prompts passes aliases of the tensors that it was given."""
    return None if tensor is None else tensor.data_ptr()
