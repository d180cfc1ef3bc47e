"""An evaluation's settings, tasks and sizes. The command line reads this, so it imports nothing heavy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

from fp4_backend.evals.facts import KINDS, MAX_QUESTIONS

TEXTS = ("perplexity", "replies")
LOOKUPS = tuple(KINDS)
SCORED = (*LOOKUPS, "gsm8k")
TASKS = (*TEXTS, *SCORED)
FP8 = "fp8"  # the label of the cache that KL ratios refer to
OURS = "fp4"  # the first word of the label of every FP4_STREAM row
MIN_SAMPLE_LENGTH = 80  # with fewer tokens, nearly all would be read through the ring
LOOKUP_KEYS = 16
_LEAST_HALVED_LENGTH = 512
_LEAST_DOCUMENTS = 2


@dataclass(frozen=True)
class Settings:
    model: str
    tasks: Sequence[str] | None = None  # None: all whose inputs can be had
    text: str | None = None
    problems_file: str | None = None
    sizes: Mapping[str, Any] = field(default_factory=dict)  # fields of Sizes that replace the device's defaults
    seed: int = 0
    prefill: bool = True
    variants: Sequence[Mapping[str, Any]] = ()  # of FP4_STREAM's options
    compares_presets: bool = False  # whether other presets get rows too
    peers: Sequence[str] = ()
    engine_arguments: Mapping[str, Any] = field(default_factory=dict)
    parallel: bool = False
    look_alikes: bool = True
    chat_template: bool = True  # for GSM8K, if the model has one


@dataclass(frozen=True)
class Sizes:
    samples: int
    length: int
    replies: int
    shortest_documents: int
    problems: int
    max_tokens: int
    reasoning_tokens: int  # max_tokens through a chat template
    shots: int = 4
    max_length: int = 0  # by default, the model's limit
    contexts: Sequence[int] = (0,)  # of prose that is prefilled before a sample; each has `samples` of them
    lookup_lengths: Sequence[int] = ()  # by default, the limit and its halves
    lookup_samples: int = 0  # by default, fewer as they grow longer
    lookup_keys: int = LOOKUP_KEYS

    def fitted(self, given: Mapping[str, Any], model_limit: int, *, in_chat: bool = False) -> Self:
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
        if in_chat:
            fitted |= {"shots": 0, "max_tokens": min(self.reasoning_tokens, limit // 2)}
        sizes = replace(self, **(fitted | dict(given)))
        if sizes.length < MIN_SAMPLE_LENGTH:
            raise ValueError(f"samples need at least {MIN_SAMPLE_LENGTH} tokens to test the cache; raise --length")
        if (longest := max(sizes.contexts) + sizes.length) > limit:
            raise ValueError(f"--contexts and --length make {longest} tokens, beyond the limit of {limit}; lower one")
        if sizes.lookup_keys > MAX_QUESTIONS:
            raise ValueError(f"a document holds at most {MAX_QUESTIONS} keys; lower --lookup-keys")
        return sizes

    @property
    def documents(self) -> dict[int, int]:
        """How many of each length a look-up has. By default, the lengths cost about as many tokens each."""
        tokens = self.shortest_documents * min(self.lookup_lengths)
        lengths = sorted(self.lookup_lengths)
        return {length: self.lookup_samples or max(_LEAST_DOCUMENTS, round(tokens / length)) for length in lengths}


GPU_SIZES = Sizes(
    samples=16, length=4096, replies=64, shortest_documents=8, problems=200, max_tokens=256, reasoning_tokens=4096
)
CPU_SIZES = Sizes(
    samples=2,
    length=96,
    replies=2,
    shortest_documents=2,
    problems=2,
    max_tokens=48,
    reasoning_tokens=48,
    shots=0,
    lookup_lengths=[256],
)
