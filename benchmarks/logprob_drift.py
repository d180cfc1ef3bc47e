"""How far each quantised cache moves log-probabilities from BF16's, with every token reading the cache.

A prefill attends to its own chunk exactly, so the text is fed one token a step.
"""

import json
from functools import partial
from typing import Any

import torch
from engines import BACKENDS, measure_each, parse_samples


def score(model: str, samples: list[list[int]], backend: str) -> tuple[list[float], list[int]]:
    """The log-probability of every token but the first of each sample, and the likeliest token there."""
    from vllm import LLM, SamplingParams

    llm = LLM(
        model,
        max_model_len=len(samples[0]) + 1,
        max_num_seqs=len(samples),
        long_prefill_token_threshold=1,
        enable_prefix_caching=False,
        kv_cache_memory_bytes=2 << 30,
        gpu_memory_utilization=0.05,
        **BACKENDS[backend],
    )
    scheduler = llm.llm_engine.engine_core.engine_core.scheduler
    schedule = scheduler.schedule

    def schedule_one_token_each(*arguments: Any, **keywords: Any) -> Any:
        step = schedule(*arguments, **keywords)
        if any(tokens != 1 for tokens in step.num_scheduled_tokens.values()):
            raise RuntimeError(f"a step held several tokens of one request: {step.num_scheduled_tokens}")
        return step

    scheduler.schedule = schedule_one_token_each
    prompts = [{"prompt_token_ids": sample} for sample in samples]
    outputs = llm.generate(prompts, SamplingParams(max_tokens=1, prompt_logprobs=1), use_tqdm=False)
    scored = [
        (token, choices)
        for output in outputs
        for token, choices in zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    ]
    likeliest = [min(choices, key=lambda token: choices[token].rank) for _, choices in scored]
    return [choices[token].logprob for token, choices in scored], likeliest


def main() -> None:
    model, samples = parse_samples(__doc__, samples=24, length=1024)

    scores = measure_each(partial(score, model, samples), ["bf16", "fp8", "fp4"], together=True)
    exact, exact_top = map(torch.tensor, scores.pop("bf16"))
    report = {
        backend: {
            "tokens": len(exact),
            "mean_abs_change": (torch.tensor(logprobs) - exact).abs().mean().item(),
            "nll_change": (exact - torch.tensor(logprobs)).mean().item(),
            "same_top_token": (torch.tensor(top) == exact_top).float().mean().item(),
        }
        for backend, (logprobs, top) in scores.items()
    }
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
