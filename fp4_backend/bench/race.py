"""Contenders on one workload: recorded, checked against an exact output, and excused if they fail."""

import math
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from typing import Any

import torch

from fp4_backend.bench import flash_attention
from fp4_backend.bench.contender import Call, Entry
from fp4_backend.bench.labels import BF16, BF16_WITH_WRITE
from fp4_backend.bench.timing import Timed
from fp4_backend.integrations.vllm.tools.messages import cause_of

Runner = tuple[str, str]  # a contender, and one of its settings

_REASON_CHARACTERS = 400  # a failed build quotes its whole log
_COMPARED_AT_ONCE = 1 << 26  # bounds the FP32 copies


class Race:
    """The recordings that are timed together, and what is known of each contender."""

    def __init__(
        self, work: Any, recorder: Callable[[Call, Sequence[Any]], Timed], exact: torch.Tensor | None = None
    ) -> None:
        """Contenders leave their output in `work.out`. With no `exact` one, FlashAttention's is taken."""
        self.work, self.recorder = work, recorder
        self.recordings: dict[Runner, Timed] = {}
        self.errors: dict[Runner, float | None] = {}
        self.entries: dict[str, Entry] = {}
        self.failures: dict[str, str] = {}
        self.exact = exact
        if exact is None:
            with self._excusing(BF16):
                self.exact = flash_attention.exact_output(work)

    @property
    def out(self) -> torch.Tensor:
        return self.work.out

    def add(self, name: str, entry: Entry) -> None:
        """One of ours, whose failure ends the run."""
        for setting in entry.settings:
            self._record(name, entry, setting)

    def add_peer(self, name: str, enter: Callable[[], Entry]) -> None:
        with self._excusing(name):
            entry = enter()
            for setting in entry.settings:
                with self._excusing(name):
                    self._record(name, entry, setting)

    def add_bf16_with_write(self) -> None:
        if BF16 in self.entries:
            self.add_peer(BF16_WITH_WRITE, partial(flash_attention.with_write, self.work, self.entries[BF16]))

    def times_of(self, name: str, times: Mapping[Runner, float]) -> dict[str, float]:
        """By setting."""
        return {setting: times[name, setting] for setting in self.entries[name].settings if (name, setting) in times}

    def fastest(self, name: str, times: Mapping[Runner, float]) -> tuple[float, str]:
        return min((time, setting) for setting, time in self.times_of(name, times).items())

    def skipped(self) -> dict[str, str]:
        return {
            name: f"one setting failed: {reason}" if name in self.entries else reason
            for name, reason in self.failures.items()
        }

    @contextmanager
    def _excusing(self, peer: str) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):
                yield
        except Exception as error:  # a peer's compiler and checks raise all kinds
            self.failures.setdefault(peer, textwrap.shorten(cause_of(error), _REASON_CHARACTERS))

    def _record(self, name: str, entry: Entry, setting: str) -> None:
        """The error is that of a replay, so it vouches for the launches that are timed."""
        recording = self.recorder(entry.settings[setting], entry.caches)
        self.out.zero_()
        recording.microseconds()
        error = None if self.exact is None else relative_error(self.out, self.exact)
        if not (self.out.isfinite().all() if error is None else math.isfinite(error)):
            raise ValueError(f"the output of {name} is not finite")
        self.recordings[name, setting] = recording
        self.errors[name, setting], self.entries[name] = error, entry


def relative_error(output: torch.Tensor, exact: torch.Tensor) -> float:
    squares = torch.zeros(2, device=exact.device)
    for found, wanted in zip(*(whole.flatten().split(_COMPARED_AT_ONCE) for whole in (output, exact)), strict=True):
        squares += torch.stack([found.float().sub(wanted).norm(), wanted.float().norm()]).square()
    return (squares[0] / squares[1]).sqrt().item()


@contextmanager
def refusing_too_large(shape: object) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise too_large(shape) from None


def too_large(shape: object) -> ValueError:
    return ValueError(f"{shape} does not fit this GPU's free memory; pass smaller --shapes")
