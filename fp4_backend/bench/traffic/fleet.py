"""Servers that run side by side. One that fails is stopped and noted, and the others go on."""

import sys
import time
from collections.abc import Mapping
from http.client import HTTPException

from fp4_backend.bench.harness.tables import Record
from fp4_backend.bench.serve.backends import OURS
from fp4_backend.bench.traffic import figures
from fp4_backend.bench.traffic.points import Point, Request
from fp4_backend.bench.traffic.server import Send, Server, ServerError

_UNREACHABLE = (OSError, HTTPException, ServerError)
_COUNTERS = ("prompt_tokens_cached", "num_preemptions")


class Fleet:
    def __init__(self, servers: Mapping[str, Server], timeout: float, send: Send) -> None:
        self.servers, self.timeout, self.send = dict(servers), timeout, send
        self.failures: dict[str, str] = {}

    def wait(self, launched: float) -> None:
        """For all, since one that is still starting would disturb the others' times. Without ours, the run ends."""
        starting = dict(self.servers)
        while starting:
            time.sleep(0.2)
            for label, server in list(starting.items()):
                waited = time.monotonic() - launched
                if server.is_ready():
                    print(f"{label} is ready after {waited:.0f} s.", file=sys.stderr)
                elif not server.is_running():
                    self._drop(label, "ended as it started")
                elif waited > self.timeout:
                    self._drop(label, f"did not start within --timeout, {self.timeout:g} s")
                else:
                    continue
                del starting[label]
            if OURS in self.failures:
                raise ValueError(f"the {OURS} server {self.failures[OURS]}")

    def warm_up(self, point: Point) -> None:
        """All at once, as nothing is timed."""
        requests = point.requests()
        for label, outcome in self.send(self.servers, point, requests, point.seconds + self.timeout).items():
            if outcome is None:
                self._drop(label, f"did not warm up for {point.name} within --timeout, {self.timeout:g} s")
            elif errors := figures.summarize(outcome, requests)["errors"]:
                counts = ", ".join(f"{count} x {error}" for error, count in errors.items())
                self._drop(label, f"failed requests as it warmed up for {point.name} ({counts})")

    def measure(self, label: str, point: Point, requests: list[Request]) -> Record | None:
        server, found = self.servers[label], None
        try:
            cache_tokens, before = server.cache_tokens(), [server.counter(name) for name in _COUNTERS]
            if (outcome := self.send({label: server}, point, requests, point.seconds + self.timeout)[label]) is None:
                self._drop(label, f"did not finish {point}, within --timeout, {self.timeout:g} s")
                return None
            found = figures.summarize(outcome, requests)
            found |= {"cache_tokens": cache_tokens, "cached_share": None, "preemptions": None}
            cached, preempted = (server.counter(name) - old for name, old in zip(_COUNTERS, before, strict=True))
            prompt_tokens = sum(len(request.prompt) for request in requests)
            found |= {"cached_share": cached / prompt_tokens, "preemptions": round(preempted)}
        except _UNREACHABLE:
            self._drop(label, f"stopped answering at {point}")
        return found

    def _drop(self, label: str, what_happened: str) -> None:
        server = self.servers.pop(label)
        server.stop()
        self.failures[label] = "; ".join([what_happened, *server.logged_errors()])
