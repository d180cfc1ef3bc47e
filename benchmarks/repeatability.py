"""How often a prefix hit, or another chunking of the prompt, changes a greedy answer with each cache."""

from functools import partial

from engines import BACKENDS, measure_each, parse_samples
from tabulate import tabulate

Answers = list[list[int]]
REQUESTS = 32
CHUNK_TOKENS = 256
ANSWER_TOKENS = 32


def answer_each_way(model: str, prompts: list[list[int]], backend: str) -> dict[str, Answers]:
    from vllm import LLM, SamplingParams

    length = len(prompts[0])
    llm = LLM(
        model,
        max_model_len=length + ANSWER_TOKENS,
        max_num_seqs=REQUESTS,
        max_num_batched_tokens=REQUESTS * length,  # so that only the threshold below cuts a prompt
        enable_prefix_caching=True,
        kv_cache_memory_bytes=4 << 30,
        gpu_memory_utilization=0.05,
        compilation_config={"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"},
        **BACKENDS[backend],
    )
    sampling = SamplingParams(temperature=0, max_tokens=ANSWER_TOKENS, ignore_eos=True)
    scheduling = llm.llm_engine.engine_core.engine_core.scheduler.scheduler_config

    def answer(batch: list[list[int]], *, hit: bool = False, chunk_tokens: int = 0) -> Answers:
        if not hit:
            llm.reset_prefix_cache()
        scheduling.long_prefill_token_threshold = chunk_tokens
        outputs = llm.generate([{"prompt_token_ids": prompt} for prompt in batch], sampling, use_tqdm=False)
        if any((output.num_cached_tokens > length // 2) != hit for output in outputs):
            raise ValueError("the prefix cache did not hold what was expected; use shorter prompts that differ")
        return [list(output.outputs[0].token_ids) for output in outputs]

    ways = {"whole": {}, "prefix hit": {"hit": True}, f"chunks of {CHUNK_TOKENS}": {"chunk_tokens": CHUNK_TOKENS}}
    answers: dict[str, Answers] = {way: [] for way in ways}
    for first in range(0, len(prompts), REQUESTS):
        for way, settings in ways.items():
            answers[way] += answer(prompts[first : first + REQUESTS], **settings)
    return answers


def changed_share(whole: Answers, other: Answers, tokens: int) -> float:
    return sum(one[:tokens] != two[:tokens] for one, two in zip(whole, other, strict=True)) / len(whole)


def main() -> None:
    model, prompts = parse_samples(__doc__, samples=256, length=800)
    found = measure_each(partial(answer_each_way, model, prompts), ["bf16", "fp8", "fp4"], together=True)
    rows = [
        [backend, way, *(changed_share(answers["whole"], answers[way], tokens) for tokens in (1, ANSWER_TOKENS))]
        for backend, answers in found.items()
        for way in answers
        if way != "whole"
    ]
    print(tabulate(rows, ["Cache", "Beside one chunk", "First token changes", "Answer changes"], floatfmt=".1%"))


if __name__ == "__main__":
    main()
