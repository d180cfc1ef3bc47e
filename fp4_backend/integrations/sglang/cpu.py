"""The CPU mode: a platform on which SGLang runs its PyTorch code, as its wheel has kernels only for GPUs."""

from importlib import import_module
from itertools import pairwise
from typing import Any

import torch

from fp4_backend.integrations.sglang import names
from fp4_backend.integrations.shared.patching import patch

_CACHE_TOKENS = 16384  # SGLang would take most of the machine's memory


class Fp4CpuPlatform(names.CpuSRTPlatform):
    _enum = names.PlatformEnum.OOT
    capabilities = names.PlatformCapabilities()

    def get_device(self, device_id: int = 0) -> str:
        return "cpu"

    def apply_server_args_defaults(self, server_args: Any) -> None:
        server_args.max_total_tokens = server_args.max_total_tokens or _CACHE_TOKENS

    def supports_speculative_algorithm(self, algorithm: str) -> bool:
        return True

    def init_backend(self) -> None:
        for module in names.DRAFT_MODULES:
            setattr(import_module(module), names.TRITON_SWITCH, True)
        vars(names)["flash_attn_varlen_func"] = _flash_attention
        patch(import_module(names.LOGITS_MODULE), "fused_softcap", _cap_logits)
        patch(torch.cuda, "synchronize", lambda *_: None)  # some models call it as they load
        ropes = import_module(names.ROPE_MODULE)
        patch(ropes, "get_rope_cpu", lambda _, *arguments: ropes.get_rope(*arguments[:-1]))  # it knows only one kind


def _cap_logits(_: Any, logits: torch.Tensor, cap: float) -> torch.Tensor:
    return logits.div_(cap).tanh_().mul_(cap)


def _flash_attention(
    query: Any, key: Any, value: Any, query_offsets: Any, key_offsets: Any, *_: int, **how: Any
) -> tuple[torch.Tensor, torch.Tensor]:
    """As an MLA prefill calls it."""
    outputs, lses = [], []
    for queries, keys in zip(pairwise(query_offsets.tolist()), pairwise(key_offsets.tolist()), strict=True):
        own_query, own_key, own_value = query[slice(*queries)], key[slice(*keys)], value[slice(*keys)]
        scores = torch.einsum("qhd,khd->hqk", own_query.float(), own_key.float()) * how["softmax_scale"]
        if how["causal"]:
            scores += torch.full_like(scores[0], -torch.inf).triu(1)
        outputs.append(torch.einsum("hqk,khd->qhd", scores.softmax(2), own_value.float()))
        lses.append(scores.logsumexp(2))
    return torch.cat(outputs).to(query.dtype), torch.cat(lses, 1)
