"""An engine's server of our own on a free local port, for benchmarks and tests."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

from fp4_backend.bench.traffic.points import Point, Request

HOST = "127.0.0.1"
_START_SECONDS, _ANSWER_SECONDS = 900, 300
# Leads the server's process group, and ends it when our end of the pipe closes: also if we are killed.
_GUARD = ("sh", "-c", "read _; kill -KILL 0")
_ERROR = re.compile(r"(?:\w+(?:Error|Exception)|\berror): .+")
_ERRORS_SHOWN, _ERROR_CHARACTERS = 3, 600
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(Exception):
    pass


@dataclass(frozen=True)
class Server:
    """vLLM's."""

    COMMAND: ClassVar[tuple[str, ...]] = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
    COUNTERS: ClassVar[dict[str, str]] = {}  # its own names, where they are not vLLM's

    process: subprocess.Popen[bytes]
    group: int
    address: str
    log: Path

    def is_running(self) -> bool:
        return self.process.poll() is None

    def is_ready(self) -> bool:
        with suppress(OSError), _DIRECT.open(f"{self.address}/health", timeout=5):
            return True
        return False

    def wait_until_ready(self, seconds: float = _START_SECONDS) -> Self:
        deadline = time.monotonic() + seconds
        while not self.is_ready():
            if not self.is_running() or time.monotonic() > deadline:
                raise ServerError(f"the server did not start:\n{self._log_text()[-6000:]}")
            time.sleep(0.2)
        return self

    def stop(self) -> None:
        """With its engine, workers and compilers."""
        with suppress(ProcessLookupError):
            os.killpg(self.group, signal.SIGKILL)
        self.process.wait()

    def open(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.address}/{route}", data, {"Content-Type": "application/json"})
        try:
            return _DIRECT.open(request, timeout=_ANSWER_SECONDS)
        except urllib.error.HTTPError as error:
            raise ServerError(f"{error}: {error.read()[:500]!r}\n{self._log_text()[-6000:]}") from None

    def post(self, route: str, **body: Any) -> Any:
        with self.open(route, body) as response:
            return json.load(response)

    def counter(self, name: str) -> float:
        lines, metric = self._metrics().splitlines(), self.COUNTERS.get(name, f"vllm:{name}")
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"{metric}_total"))

    def cache_tokens(self) -> int | None:
        found = re.search(r'\bkv_cache_size_tokens="(\d+)"', self._metrics())
        return int(found[1]) if found else None

    def logged_errors(self) -> list[str]:
        """The last few, since the very last only says that the engine failed."""
        errors = dict.fromkeys(error[:_ERROR_CHARACTERS] for error in _ERROR.findall(self._log_text()))
        return list(errors)[-_ERRORS_SHOWN:]

    def _metrics(self) -> str:
        with self.open("metrics") as response:
            return response.read().decode()

    def _log_text(self) -> str:
        return self.log.read_text(errors="replace")


Outcome = dict[str, Any] | None  # a load generator's result in vLLM's form, or None if it took too long
Send = Callable[[Mapping[str, Server], Point, Sequence[Request], float], dict[str, Outcome]]


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def as_flags(arguments: Mapping[str, Any]) -> list[str]:
    """The arguments of an engine's class, as its server takes them."""
    flags = []
    for name, value in arguments.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        elif value not in (None, []):
            items = value if isinstance(value, list) else [value]
            flags += [f"--{flag}", *(item if isinstance(item, str) else json.dumps(item) for item in items)]
    return flags


@contextmanager
def serving(
    model: str, flags: Sequence[str], log: Path, environment: Mapping[str, str], kind: type[Server] = Server
) -> Iterator[Server]:
    """It is still starting when this yields, so that several can start together."""
    port = free_port()
    with log.open("w") as output, subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0) as guard:
        process = subprocess.Popen(
            [*kind.COMMAND, model, "--host", HOST, "--port", str(port), *flags],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=guard.pid,
        )
        server = kind(process, guard.pid, f"http://{HOST}:{port}", log)
        try:
            yield server
        finally:
            server.stop()
