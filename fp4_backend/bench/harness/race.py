"""Contenders on one workload: recorded, checked against an exact output, excused if they fail, and timed together."""

import math
import sys
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from typing import Any

import torch

from fp4_backend.bench.harness.tables import Record
from fp4_backend.bench.harness.timing import Method, Timed
from fp4_backend.integrations.vllm.tools.messages import cause_of

Call = Callable[[Any], torch.Tensor]  # a kernel on one copy of its inputs, into the workload's output
Runner = tuple[str, str]  # a contender, and one of its settings

_REASON_CHARACTERS = 400  # a failed build quotes its whole log
_COMPARED_AT_ONCE = 1 << 26  # bounds the FP32 copies


class UnsupportedError(Exception):
    """A peer has no kernel for this GPU or this layer."""


@dataclass(frozen=True)
class Entry:
    """A kernel that is ready to run. Its fastest setting counts."""

    settings: Mapping[str, Call]
    caches: Sequence[Any]  # copies, which together overflow L2
    bytes_read: int


class Race:
    def __init__(self, work: Any, method: Method, exact: torch.Tensor | None = None) -> None:
        """Contenders leave their output in `work.out`. Without an `exact` one, it need only be finite."""
        self.work, self.method, self.exact = work, method, exact
        self.entries: dict[str, Entry] = {}
        self.times: dict[Runner, float] = {}  # once it has run
        self._recordings: dict[Runner, Timed] = {}
        self._errors: dict[Runner, float | None] = {}
        self._failures: dict[str, str] = {}

    def add(self, name: str, entry: Entry) -> None:
        """One of ours, whose failure ends the run."""
        for setting in entry.settings:
            self._record(name, entry, setting)

    def add_peer(self, name: str, enter: Callable[[], Entry]) -> None:
        with self.excusing(name):
            entry = enter()
            for setting in entry.settings:
                with self.excusing(name):
                    self._record(name, entry, setting)

    def add_unchecked(self, runner: Runner, call: Callable[[Any], object], inputs: Sequence[Any]) -> None:
        """Work that is timed in the same rounds but is no contender, such as planning. Its time is in `times`."""
        self._recordings[runner] = self.method.record(call, inputs)

    def run(self, flops: int | None = None) -> dict[str, Record]:
        """Each contender at its fastest setting. Its rate counts these `flops`, or else the bytes that it reads."""
        self.times = self.method.medians(self._recordings)
        return {name: self._measurement(name, flops) for name in self.entries}

    def skipped(self) -> dict[str, str]:
        """Peers, and why they did not run."""
        return {
            name: f"one setting failed: {reason}" if name in self.entries else reason
            for name, reason in self._failures.items()
        }

    @contextmanager
    def excusing(self, peer: str) -> Iterator[None]:
        try:
            with redirect_stdout(sys.stderr):
                yield
        except Exception as error:  # a peer's compiler and checks raise all kinds
            self._failures.setdefault(peer, textwrap.shorten(cause_of(error), _REASON_CHARACTERS))

    def _record(self, name: str, entry: Entry, setting: str) -> None:
        """The error is that of a replay, so it vouches for the launches that are timed."""
        recording = self.method.record(entry.settings[setting], entry.caches)
        self.work.out.zero_()
        recording.microseconds()
        error = None if self.exact is None else relative_error(self.work.out, self.exact)
        if not (self.work.out.isfinite().all() if error is None else math.isfinite(error)):
            raise ValueError(f"the output of {name} is not finite")
        self._recordings[name, setting] = recording
        self._errors[name, setting], self.entries[name] = error, entry

    def _measurement(self, name: str, flops: int | None) -> Record:
        entry = self.entries[name]
        times = {setting: self.times[name, setting] for setting in entry.settings if (name, setting) in self.times}
        time, setting = min((time, setting) for setting, time in times.items())
        found = {"microseconds": time, "relative_error": self._errors[name, setting], "setting": setting}
        if flops is None:
            return found | {"terabytes_per_second": entry.bytes_read / time / 1e6}
        return found | {"teraflops": flops / time / 1e6, "settings_us": times}


def relative_error(output: torch.Tensor, exact: torch.Tensor) -> float:
    squares = torch.zeros(2, device=exact.device)
    for found, wanted in zip(*(whole.flatten().split(_COMPARED_AT_ONCE) for whole in (output, exact)), strict=True):
        squares += torch.stack([found.float().sub(wanted).norm(), wanted.float().norm()]).square()
    return (squares[0] / squares[1]).sqrt().item()
