"""What a prefill's products lose, through vLLM: KL from BF16 with every token of a prompt scored, and a look-up.

A sample of prose is one chunk, so it attends to no cached token; `fp4-backend eval` measures the cache. A look-up's
questions and answers end its prompt, which takes several chunks. The row for 8 bits takes them at every length.
"""

from functools import partial
from random import Random
from typing import Any, NamedTuple

import numpy as np
from engines import measure_each, parse_samples
from tabulate import tabulate
from transformers import AutoConfig, AutoTokenizer

from fp4_backend.common.scoring import NO_WINDOW
from fp4_backend.common.tuning import tuning_table
from fp4_backend.evals import stats
from fp4_backend.evals.caches import Cache, baseline_caches, our_caches
from fp4_backend.evals.facts import KINDS, MAX_QUESTIONS
from fp4_backend.evals.figures import drift_figures, measure_drift
from fp4_backend.evals.haystack import Haystack, make_haystack
from fp4_backend.integrations.vllm.tools.replay import TOP_TOKENS
from fp4_backend.integrations.vllm.tools.requests import Predictions

SIXTEEN, EIGHT = "fp4, 16 bits", "fp4, 8 bits"
LEAST_KEYS = {SIXTEEN: NO_WINDOW, EIGHT: 0}  # for 8 bits, so that one engine gives both rows
LOOKUPS, LOOKUP_TOKENS, CHUNK_TOKENS = ("lookup", "keys") * 2, 32 << 10, 8 << 10
PARTS = 4  # of a sample, to show any drift with position


class Scores(NamedTuple):
    prose: list[Predictions]
    right: list[np.ndarray]  # of each document's questions


def predict(llm: Any, tokens: list[int], listed: int) -> Predictions:
    """Of every token but the first."""
    from vllm import SamplingParams

    sampling = SamplingParams(max_tokens=1, prompt_logprobs=listed, flat_logprobs=True, detokenize=False)
    scored = llm.generate({"prompt_token_ids": tokens}, sampling, use_tqdm=False)[0].prompt_logprobs
    columns = np.array(scored.token_ids, np.int32), np.array(scored.logprobs, np.float32)
    return Predictions(*(column.reshape(len(tokens) - 1, listed + 1) for column in columns))


def look_up(llm: Any, document: Haystack) -> np.ndarray:
    tokens = predict(llm, document.tokens, 1).tokens
    was_likeliest = tokens[:, 0] == tokens[:, 1]
    starts = len(document.context) - 1 + np.cumsum([0, *(len(question.tokens) for question in document.questions)])
    pairs = zip(starts[:-1], document.questions, strict=True)
    return np.array([was_likeliest[start + np.array(question.answer)].all() for start, question in pairs])


def score(
    model: str, samples: list[list[int]], documents: list[Haystack], caches: dict[str, Cache], engine: str
) -> dict[str, Scores]:
    from vllm import LLM

    llm = LLM(
        model,
        dtype="bfloat16",
        hf_overrides={"head_dtype": "float32"},
        max_model_len=max(len(samples[0]), len(documents[0].tokens)) + 1,
        max_num_batched_tokens=max(len(samples[0]), CHUNK_TOKENS),
        max_num_seqs=1,
        max_logprobs=TOP_TOKENS,
        enable_prefix_caching=False,
        enforce_eager=True,
        kv_cache_memory_bytes=4 << 30,
        gpu_memory_utilization=0.05,
        **caches[engine].engine_arguments(),
    )
    rows = {}
    for row, keys in (LEAST_KEYS if caches[engine].options else {engine: NO_WINDOW}).items():
        tuning_table()["prefill"]["eight_bit_keys"] = keys
        prose = [predict(llm, sample, TOP_TOKENS) for sample in samples]
        rows[row] = Scores(prose, [look_up(llm, document) for document in documents])
    return rows


def make_documents(model: str, prose: list[int]) -> list[Haystack]:
    length = min(LOOKUP_TOKENS, AutoConfig.from_pretrained(model).max_position_embeddings - 1)
    make = partial(make_haystack, AutoTokenizer.from_pretrained(model), [], prose, length, most_keys=MAX_QUESTIONS)
    return [make(Random(seed), KINDS[kind]) for seed, kind in enumerate(LOOKUPS)]


def with_interval(estimate: stats.Estimate | None) -> str | None:
    return estimate and f"{estimate.value:.3f} ({estimate.low:.3f} to {estimate.high:.3f})"


def main() -> None:
    model, samples = parse_samples(__doc__, samples=8, length=4000)
    documents = make_documents(model, [token for sample in samples for token in sample])
    caches = baseline_caches("bfloat16") | our_caches([{}])
    engines = measure_each(partial(score, model, samples, documents, caches), list(caches), together=True)
    rows = {row: scores for engine in engines.values() for row, scores in engine.items()}

    drifts, table = measure_drift({row: scores.prose for row, scores in rows.items()}), []
    for row, figures in drift_figures(drifts).items():
        parts = np.array_split(1e3 * np.mean([text.kl for text in drifts[row]], 0), PARTS)
        table.append([row, 1e3 * figures["kl"].value, with_interval(figures.get("kl_ratio")), *map(np.mean, parts)])
    headings = [f"{len(samples)} x {len(samples[0])} tokens", "KL x 1000", "over FP8's"]
    print(tabulate(table, [*headings, *(f"part {number + 1}" for number in range(PARTS))], floatfmt=".3f"), end="\n\n")

    table = [
        [row, np.concatenate(scores.right).mean(), with_interval(stats.paired(scores.right, rows[SIXTEEN].right))]
        for row, scores in rows.items()
    ]
    title = f"{sum(len(document.questions) for document in documents)} questions at {len(documents[0].tokens)} tokens"
    print(tabulate(table, [title, "right", f"less {SIXTEEN}"], floatfmt=".3f"))


if __name__ == "__main__":
    main()
