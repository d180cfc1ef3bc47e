"""Measuring smoothing scales on text, through the real engine: `fp4-backend calibrate`."""

from typing import Any

import torch

from fp4_backend.integrations.vllm.scales.checkpoint import checkpoint_folder
from fp4_backend.integrations.vllm.scales.probe import our_layers
from fp4_backend.integrations.vllm.tools.local import explained, merge_arguments
from fp4_backend.options import BACKEND_NAME, OPTIONS_KEY
from fp4_backend.smoothing.calibration import Calibration, checkpoint_digest
from fp4_backend.smoothing.scales import first_local_head

# A layer's key scales on one rank: its first KV head, and [KV head, dim].
RankScales = tuple[int, list[Any]]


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

        from fp4_backend.integrations.vllm.scales import probe

        llm = LLM(model, **arguments)
        digest = checkpoint_digest(checkpoint_folder(llm.llm_engine.vllm_config))
        llm.collective_rpc(probe.measure, args=(min(map(len, samples)),))
        llm.generate([{"prompt_token_ids": sample} for sample in samples], SamplingParams(max_tokens=1))
        return Calibration(model, digest, merge_ranks(llm.collective_rpc(_report_scales)))


def merge_ranks(ranks: list[dict[str, RankScales]]) -> dict[str, torch.Tensor]:
    """Scales for all heads. Ranks that share a KV head have the same."""
    layers = {name: dict(rank[name] for rank in ranks if name in rank) for rank in ranks for name in rank}
    return {name: torch.cat([torch.tensor(parts[head]) for head in sorted(parts)]) for name, parts in layers.items()}


def _report_scales(worker: Any) -> dict[str, RankScales]:
    from fp4_backend.integrations.vllm import names
    from fp4_backend.integrations.vllm.scales import probe

    rank, ranks = names.get_tensor_model_parallel_rank(), names.get_tensor_model_parallel_world_size()
    powers, report = probe.measured_powers(worker), {}
    for name, impl in our_layers(worker).items():
        if name not in powers:
            raise ValueError(f"the text's keys did not reach {name}, or were not finite")
        heads = impl.num_kv_heads
        total = heads * ranks if heads > 1 else min(ranks, worker.vllm_config.model_config.get_total_num_kv_heads())
        report[name] = first_local_head(total, heads, rank, ranks), impl.smoothing.balance(powers[name]).tolist()
    return report
