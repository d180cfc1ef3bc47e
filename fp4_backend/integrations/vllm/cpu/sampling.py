"""PyTorch stand-ins for the sampling kernels of vLLM's model runner, for the CPU mode."""

from typing import Any

import torch


def gumbel_sample(
    logits: torch.Tensor,
    expanded_idx_mapping: torch.Tensor,
    temperature: torch.Tensor,
    seed: torch.Tensor,
    pos: torch.Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool = False,
    **features: Any,
) -> torch.Tensor:
    """One token a row. The noise depends only on the request's seed and the position."""
    if requested := [name for name, setting in features.items() if setting is not None]:
        raise ValueError(f"FP4_BACKEND_CPU=1 cannot sample with {requested[0]}; use a GPU")
    scores = logits.to(torch.float64, copy=True)
    for row, request in enumerate(expanded_idx_mapping[: len(scores)].tolist()):
        if request < 0 or temperature[request] == 0:
            continue
        if apply_temperature:
            scores[row] /= temperature[request]
        stream = hash((int(seed[request]), int(pos[row]), is_drafting))
        noise = torch.empty_like(scores[row]).exponential_(generator=torch.Generator().manual_seed(stream))
        scores[row] -= noise.log()
    return scores.argmax(-1)


def token_logprobs(logits: torch.Tensor, token_ids: torch.Tensor) -> torch.Tensor:
    return logits.float().log_softmax(-1).gather(-1, token_ids.long())


def token_ranks(
    ranks: torch.Tensor, logits: torch.Tensor, stride: int, token_ids: torch.Tensor, vocab_size: int, BLOCK_SIZE: int
) -> None:
    ranks.copy_((logits >= logits.gather(-1, token_ids.long()[:, None])).sum(-1))
