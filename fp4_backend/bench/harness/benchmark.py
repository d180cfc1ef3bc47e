"""What a command says of itself, and the one loop that runs it."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Generic, TypeVar

import torch

from fp4_backend.bench.harness.machine import describe_machine, require_gpu
from fp4_backend.bench.harness.tables import Column, Record, header, line

AnyShape = TypeVar("AnyShape")
Save = Callable[[str, Record], None]  # takes the report's kind and its content
Plot = Callable[[Sequence[Record], str], None]  # takes the results and their title


class Benchmark(ABC, Generic[AnyShape]):
    """Results are records in the layout of the JSON report, whose fields are fixed by its version."""

    kind: ClassVar[str]
    legend: ClassVar[str]
    columns: ClassVar[Sequence[Column]]
    headings: ClassVar[Mapping[str, str]]  # of the contenders
    device: ClassVar[str] = "cuda"

    def check(self, shape: AnyShape) -> None:
        """Refuses what no GPU could run."""

    @abstractmethod
    def bytes_needed(self, shape: AnyShape) -> int:
        """Roughly, so that a shape that is too large is refused before the first is timed."""

    @abstractmethod
    def prepare(self, shapes: Sequence[AnyShape]) -> tuple[str, Record]:
        """Runs once, when the shapes are known to fit. Returns the title and the report's own fields."""

    @abstractmethod
    def measure(self, shape: AnyShape) -> Record:
        """One race. The result has `skipped`, and any `failures` fail the command."""

    def render(self, result: Record) -> str:
        return line(self.columns, result)

    def summarize(self, results: Sequence[Record]) -> list[str]:
        """What is printed at the end."""
        return []

    def run(self, shapes: Sequence[AnyShape], save: Save, plot: Plot) -> int:
        """Saves each result before it prints it, and plots at any end, so that a run that is cut short keeps them."""
        for shape in shapes:
            self.check(shape)
        require_gpu()
        for shape in shapes:
            if self.bytes_needed(shape) > torch.cuda.mem_get_info()[0]:
                raise _too_large(shape)
        (subject, fields), machine = self.prepare(shapes), describe_machine()
        title = f"{machine['device']}; {subject}"
        print(*filter(None, [title, self.legend, header(self.columns)]), sep="\n", flush=True)
        results: list[Record] = []
        try:
            for shape in shapes:
                try:
                    results.append(self.measure(shape))
                except torch.OutOfMemoryError:
                    raise _too_large(shape) from None
                save(self.kind, {**machine, **fields, "results": results})
                for name, reason in results[-1]["skipped"].items():
                    if all(earlier["skipped"].get(name) != reason for earlier in results[:-1]):
                        print(f"{self.headings[name]}: {reason}", file=sys.stderr)
                print(self.render(results[-1]), flush=True)
        finally:
            if results:
                plot(results, title)
        for text in self.summarize(results):
            print(text, flush=True)
        return int(any(result.get("failures") for result in results))


def _too_large(shape: object) -> ValueError:
    return ValueError(f"{shape} does not fit this GPU's free memory; pass smaller --shapes")
