from contextlib import nullcontext
from functools import partial
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from fp4_backend.bench.harness import race, timing
from fp4_backend.bench.harness.timing import Method


@pytest.mark.parametrize(("microseconds", "calls", "rounds"), [(5, 128, 15), (70, 57, 15), (14e3, 1, 7), (230e3, 1, 3)])
def test_longer_calls_are_made_less_often(microseconds, calls, rounds):
    assert Method.for_calls_of(microseconds) == Method(calls, rounds, shuffled=True)


@pytest.mark.parametrize(("calls", "captured"), [(None, "abc" * 5), (1, "a"), (4, "abca")])
def test_a_recording_warms_up_once_and_cycles_through_its_inputs(monkeypatch, calls, captured):
    for name in "CUDAGraph", "current_stream", "stream", "graph":
        monkeypatch.setattr(torch.cuda, name, nullcontext)
    monkeypatch.setattr(timing, "_between_events", lambda _: 60.0)
    given = []
    recording = Method(calls).record(given.append, "abc")
    recording.graph = SimpleNamespace(replay=None)
    assert ("".join(given), recording.microseconds()) == ("a" + captured, 60 / len(captured))


def test_shuffled_rounds_vary_who_runs_before_and_keep_each_median():
    ran = []

    def run(name):
        ran.append(name)
        return name * 100 + ran.count(name)

    recordings = {name: SimpleNamespace(microseconds=partial(run, name)) for name in range(6)}
    assert Method(rounds=7, shuffled=True).medians(recordings) == {name: name * 100 + 4 for name in range(6)}
    assert all(sorted(ran[start : start + 6]) == list(range(6)) for start in range(0, 42, 6))
    assert all(len({before for before, after in pairwise(ran) if after == name}) > 1 for name in recordings)
    Method(rounds=2).medians(recordings)
    assert ran[42:] == [*range(6)] * 2


def test_the_host_is_timed_between_waits_and_the_gpu_behind_a_spin(monkeypatch):
    log = []
    events = [SimpleNamespace(record=partial(log.append, "event"), synchronize=list, elapsed_time=lambda _: 0.004)]
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: events[0])
    monkeypatch.setattr(torch.cuda, "synchronize", partial(log.append, "wait"))
    monkeypatch.setattr(torch.cuda, "_sleep", lambda _: log.append("spin"))
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: len(log)))
    call, prepare = partial(log.append, "call"), partial(log.append, "prepare")
    assert timing.host_microseconds(call, prepare) == 1e6
    assert log[:4] == ["prepare", "wait", "call", "prepare"]
    assert timing.device_microseconds(call, prepare, 100) == 4
    assert log[-5:] == ["prepare", "spin", "event", "call", "event"]


def test_the_error_in_parts_is_that_of_the_whole_and_changes_neither_side(monkeypatch):
    monkeypatch.setattr(race, "_COMPARED_AT_ONCE", 100)
    output, exact = torch.randn(2, 7, 3, 64).bfloat16()
    whole = float((output.float() - exact).norm() / exact.float().norm())
    assert race.relative_error(output, exact) == race.relative_error(output, exact) == pytest.approx(whole, rel=1e-5)


def test_queued_calls_go_on_through_their_inputs_and_are_repeated_if_the_host_was_late(monkeypatch):
    given, spins, spin_has_ended = [], [], iter([True, False, False])
    event = SimpleNamespace(record=list, synchronize=list, elapsed_time=lambda _: 0.008, query=spin_has_ended.__next__)
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: event)
    monkeypatch.setattr(torch.cuda, "synchronize", list)
    monkeypatch.setattr(torch.cuda, "_sleep", spins.append)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: len(given) / 1e4))
    queued = Method(2, captured=False).record(given.append, "abc")
    assert queued.microseconds() == queued.microseconds() == 4
    assert ("".join(given), spins) == ("abcabcabca", [1_200_000, 2_400_000, 1_200_000])


def test_a_peak_leaves_out_what_was_allocated_before(monkeypatch):
    held = [900, 100]
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", partial(held.pop, 0))
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda: held[-1])
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda: max(held))
    assert timing.peak_bytes(partial(held.extend, [350, 100])) == 250
