"""Cutting prose into samples of equal length."""

import sys

from fp4_backend.evals.settings import MIN_SAMPLE_LENGTH
from fp4_backend.integrations.vllm.local import ModelFacts

_MAX_CHARACTERS_PER_TOKEN = 16  # on average; it spares tokenising all of a large file


def tokenize(model: ModelFacts, prose: str, wanted: int) -> list[int]:
    tokens = model.encode(prose[: wanted * _MAX_CHARACTERS_PER_TOKEN])[:wanted]
    if len(tokens) < MIN_SAMPLE_LENGTH:
        raise ValueError(f"the text has {len(tokens)} tokens, and needs {MIN_SAMPLE_LENGTH}; give a longer --text")
    return tokens


def cut_samples(model: ModelFacts, tokens: list[int], count: int, length: int) -> list[list[int]]:
    """Consecutive parts of the text. A short one gives fewer, then shorter, samples, and says so."""
    opening = model.opening()
    step = min(length - len(opening), len(tokens))
    samples = [opening + tokens[index * step : (index + 1) * step] for index in range(min(count, len(tokens) // step))]
    if (len(samples), len(samples[0])) != (count, length):
        print(f"The text gives {len(samples)} x {len(samples[0])} tokens, not {count} x {length}.", file=sys.stderr)
    return samples
