"""An evaluation's tasks and sizes. The command line reads this, so it imports nothing heavy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

TASKS = ("perplexity", "lookup", "gsm8k")
FP8 = "fp8"  # the label of the cache that KL ratios refer to
MIN_SAMPLE_LENGTH = 80  # with fewer tokens, nearly all would be read through the ring
MAX_LOOKUP_KEYS = 16
_LEAST_HALVED_LENGTH = 512


@dataclass(frozen=True)
class Sizes:
    samples: int
    length: int
    lookup_samples: int
    problems: int
    max_tokens: int
    shots: int = 4
    max_length: int = 0  # by default, the model's limit
    lookup_lengths: Sequence[int] = ()  # by default, the limit and its halves
    lookup_keys: int = MAX_LOOKUP_KEYS

    def fitted(self, given: Mapping[str, Any], model_limit: int) -> Self:
        """With the user's sizes, which must fit, and the other lengths cut to the limit."""
        limit = given.get("max_length", model_limit)
        if limit > model_limit:
            raise ValueError(f"--max-length {limit} is beyond the model's {model_limit} tokens; lower it")
        asked = {"--length": given.get("length", 0), "--lookup-lengths": max(given.get("lookup_lengths", [0]))}
        for flag, length in asked.items():
            if length > limit:
                raise ValueError(f"{flag} {length} is beyond the limit of {limit} tokens; lower it")
        halved = [limit >> times for times in (3, 2, 1) if limit >> times >= _LEAST_HALVED_LENGTH]
        lookup_lengths = self.lookup_lengths if self.lookup_lengths and "max_length" not in given else [*halved, limit]
        fitted = {"length": min(self.length, limit), "max_length": limit, "lookup_lengths": lookup_lengths}
        sizes = replace(self, **(fitted | dict(given)))
        if sizes.length < MIN_SAMPLE_LENGTH:
            raise ValueError(f"samples need at least {MIN_SAMPLE_LENGTH} tokens to test the cache; raise --length")
        if sizes.lookup_keys > MAX_LOOKUP_KEYS:
            raise ValueError(f"a document holds at most {MAX_LOOKUP_KEYS} keys; lower --lookup-keys")
        return sizes


GPU_SIZES = Sizes(samples=16, length=4096, lookup_samples=8, problems=200, max_tokens=256)
CPU_SIZES = Sizes(samples=2, length=96, lookup_samples=2, problems=2, max_tokens=48, shots=0, lookup_lengths=[256])
