"""Measuring smoothing scales on text, through the real engine: `fp4-backend calibrate`."""

from collections import defaultdict
from typing import Any

import torch

from fp4_backend.config import BACKEND_NAME, OPTIONS_KEY
from fp4_backend.formats import PAGE_TOKENS
from fp4_backend.integrations.vllm.local import explained, merge_arguments, our_layers
from fp4_backend.integrations.vllm.parents import parent_of
from fp4_backend.integrations.vllm.weights import find_rope
from fp4_backend.smoothing.calibration import Calibration
from fp4_backend.smoothing.scales import balance, channel_powers, first_local_head

# A layer's powers on one rank: its first KV head, and [queries or keys, KV head, dim].
RankPowers = tuple[int, list[Any]]


def calibrate(model: str, samples: list[list[int]], defaults: dict[str, Any], users: dict[str, Any]) -> Calibration:
    """Each sample is one whole prefill, which is exact, so the cache's error is not in the measurement."""
    length = max(map(len, samples))
    reserved = {
        "attention_backend": BACKEND_NAME,
        "enforce_eager": True,
        "enable_prefix_caching": False,
        "speculative_config": None,
        "max_num_seqs": 1,
        "max_num_batched_tokens": length + 1,
    }
    defaults = defaults | {"max_model_len": length + 1, "additional_config": {OPTIONS_KEY: {"smoothing": "off"}}}
    arguments = merge_arguments(defaults, users, reserved)
    with explained("calibration failed"):
        from vllm import LLM, SamplingParams

        from fp4_backend.integrations.vllm.smoothing import digest_of

        llm = LLM(model, **arguments)
        config = llm.llm_engine.vllm_config
        digest = digest_of(config.model_config.model, config.model_config.revision, config.load_config.download_dir)
        llm.collective_rpc(_start_measuring)
        llm.generate([{"prompt_token_ids": sample} for sample in samples], SamplingParams(max_tokens=1))
        return Calibration(model, digest, merge_ranks(llm.collective_rpc(_report_powers)))


def merge_ranks(ranks: list[dict[str, RankPowers]]) -> dict[str, torch.Tensor]:
    """Scales for all heads. Ranks that share a KV head each saw a part of its queries."""
    layers: dict[str, dict[int, list[torch.Tensor]]] = defaultdict(lambda: defaultdict(list))
    for rank in ranks:
        for name, (first_head, powers) in rank.items():
            layers[name][first_head].append(torch.tensor(powers))
    return {
        name: balance(*torch.cat([torch.stack(parts[head]).mean(0) for head in sorted(parts)], 1))
        for name, parts in layers.items()
    }


class _Meter:
    """Stands in for a layer's `forward`."""

    def __init__(self, impl: Any) -> None:
        self.attend = impl.forward
        self.powers: list[torch.Tensor] = []

    def __call__(self, layer: Any, query: torch.Tensor, key: torch.Tensor, *others: Any, **keywords: Any) -> Any:
        if len(key) > PAGE_TOKENS:
            self.powers.append(channel_powers(query, key).cpu())
        return self.attend(layer, query, key, *others, **keywords)


def _start_measuring(worker: Any) -> None:
    for impl in our_layers(worker).values():
        impl.forward = _Meter(impl)


def _report_powers(worker: Any) -> dict[str, RankPowers]:
    model, report = worker.vllm_config.model_config, {}
    for name, impl in our_layers(worker).items():
        if not impl.forward.powers:
            raise ValueError(f"{name} saw no text")
        shape = impl.shape(model.dtype)
        rope = find_rope(parent_of(impl.layers[name]), model.hf_text_config, shape.head_size)
        total = shape.kv_heads * shape.ranks if shape.kv_heads > 1 else min(shape.ranks, model.get_total_num_kv_heads())
        first_head = first_local_head(total, shape.kv_heads, shape.rank, shape.ranks)
        report[name] = first_head, rope.pool(torch.stack(impl.forward.powers).mean(0)).tolist()
    return report
