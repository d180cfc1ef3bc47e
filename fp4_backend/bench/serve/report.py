"""The results of `bench serve`, their ratios and their tables."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from tabulate import tabulate

from fp4_backend.bench.serve.backends import BF16, FP8_BACKENDS
from fp4_backend.bench.serve.capacity import CACHE
from fp4_backend.integrations.vllm.tools.messages import printable

_BASELINES = {"bf16": (BF16,), "best_fp8": FP8_BACKENDS}
_RATES = ("decode_tokens_per_second", "prefill_tokens_per_second")
_RATIO_HEADINGS = ("vs\nBF16", "vs best\nFP8")
_HEADINGS = (
    *("cache\ntokens", "\nrequests", "decode\nstep, ms"),
    *("decode\ntokens/s", *_RATIO_HEADINGS),
    *("prefill\ntokens/s", *_RATIO_HEADINGS),
)


@dataclass(frozen=True)
class ShapeResult:
    requests: int
    context: int
    decode_step_ms: float
    decode_tokens_per_second: float
    prefill_tokens_per_second: float
    limited_by: str | None = None  # of a full shape: the cache, or the setting that kept it from filling

    def render(self) -> str:
        limit = "" if self.limited_by in (None, CACHE) else f" (all that {self.limited_by} allows)"
        return (
            f"{self.requests} requests{limit}, {self.decode_step_ms:.2f} ms a step; tokens/s: "
            f"{self.decode_tokens_per_second:,.0f} in decode, {self.prefill_tokens_per_second:,.0f} in prefill"
        )


@dataclass(frozen=True)
class EngineResult:
    cache_tokens: int | None = None
    shapes: dict[str, ShapeResult] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)  # shapes, and why
    failure: str | None = None  # of the whole engine

    def render(self, label: str) -> str:
        if self.failure:
            return printable(self.failure)
        lines = [f"{label}: a cache of {self.cache_tokens:,} tokens"]
        lines += [f"  {shape}: {found.render()}" for shape, found in self.shapes.items()]
        return "\n".join(lines + [f"  {shape}: {printable(reason)}" for shape, reason in self.skipped.items()])


def ratios(results: Mapping[str, EngineResult], label: str, shape: str, rate: str) -> dict[str, float | None]:
    """An engine's rate over BF16's, and over that of the FP8 engine with the highest."""
    rates = {name: getattr(result.shapes[shape], rate) for name, result in results.items() if shape in result.shapes}
    best = {baseline: max(rates.get(name, 0) for name in group) for baseline, group in _BASELINES.items()}
    return {baseline: rates[label] / theirs if theirs else None for baseline, theirs in best.items()}


def as_data(results: Mapping[str, EngineResult]) -> dict[str, Any]:
    data = {label: asdict(result) for label, result in results.items()}
    for label, engine in data.items():
        for shape, found in engine["shapes"].items():
            found["ratios"] = {rate: ratios(results, label, shape, rate) for rate in _RATES}
    return data


def render(results: Mapping[str, EngineResult], shapes: Sequence[str]) -> str:
    """A table for each shape."""
    return "\n\n".join(
        tabulate(
            [[label, *(_cells(results, label, shape) or "-" * len(_HEADINGS))] for label in results],
            [f"\n{shape}", *_HEADINGS],
            disable_numparse=True,
            colalign=["left"] + ["right"] * len(_HEADINGS),
        )
        for shape in shapes
    )


def _cells(results: Mapping[str, EngineResult], label: str, shape: str) -> list[str]:
    if not (found := results[label].shapes.get(shape)):
        return []
    cells = [f"{results[label].cache_tokens:,}", str(found.requests), f"{found.decode_step_ms:.2f}"]
    for rate in _RATES:
        cells.append(f"{getattr(found, rate):,.0f}")
        cells += [f"{ratio:.2f}x" if ratio else "-" for ratio in ratios(results, label, shape, rate).values()]
    return cells
