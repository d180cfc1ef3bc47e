"""A plan, as data and as text."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fp4_backend.integrations.vllm.tools.messages import printable
from fp4_backend.options import BACKEND_NAME

CACHES = {"fp4": BACKEND_NAME, "fp8": "FP8", "bf16": "BF16"}


def _by_cache() -> dict[str, Any]:
    return dict.fromkeys(CACHES)


@dataclass
class Plan:
    supported: bool = False
    problems: list[str] = field(default_factory=list)
    # By cache, and None where it cannot be had. Requests are of `max_model_len` tokens, which vLLM may fit to each.
    tokens: dict[str, int | None] = field(default_factory=_by_cache)
    requests: dict[str, float | None] = field(default_factory=_by_cache)
    max_model_len: dict[str, int | None] = field(default_factory=_by_cache)
    estimated: bool = False  # whether the cache's size rests on an estimate
    gpu: str | None = None
    memory: dict[str, int] | None = None  # FP4_STREAM's bytes, on the GPU with the least room
    layers: dict[str, list[str]] = field(default_factory=dict)  # the attention layers of each backend
    start_up: list[str] = field(default_factory=list)  # what FP4_STREAM will log
    notes: list[str] = field(default_factory=list)
    command: str | None = None

    def render(self) -> str:
        verdict = "Supported." if self.supported else "Not supported."
        sections = [
            [verdict, *(f"Fix: {problem}" for problem in self.problems), *self.start_up],
            self._capacity(),
            [*self._memory(), *self.notes],
            ["Run:" if self.supported else "Checked:", f"    {self.command}"] if self.command else [],
        ]
        return "\n\n".join(filter(None, ("\n".join(map(printable, lines)) for lines in sections)))

    def _capacity(self) -> Iterator[str]:
        if not any(self.tokens.values()):
            return
        row = "{:12}{:>14}{:>10}{:>12}{:>12}".format
        yield row("Cache", "Tokens", "x BF16", "Requests", "of tokens")
        for cache, label in CACHES.items():
            if (tokens := self.tokens[cache]) is not None:
                gain = f"{tokens / stock:.2f}" if (stock := self.tokens["bf16"]) else ""
                count = f"{'about ' * self.estimated}{tokens:,}"
                yield row(label, count, gain, f"{self.requests[cache]:,.1f}", f"{self.max_model_len[cache]:,}")

    def _memory(self) -> Iterator[str]:
        if self.memory:
            *counted, guess = (f"{name.replace('_', ' ')} {size / 2**30:.2f}" for name, size in self.memory.items())
            yield f"GiB on each GPU: {', '.join(counted)} and, as an estimate, {guess}."
