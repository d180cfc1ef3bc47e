"""A `vllm serve` of our own on a free local port, for benchmarks and tests."""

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
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

HOST = "127.0.0.1"
_START_SECONDS, _ANSWER_SECONDS = 900, 300
_COMMAND = (sys.executable, "-m", "vllm.entrypoints.cli.main", "serve")
# Leads the server's process group, and ends it when our end of the pipe closes: also if we are killed.
_GUARD = ("sh", "-c", "read _; kill -KILL 0")
_ERROR = re.compile(r"(?:\w+(?:Error|Exception)|\berror): .+")
_ERRORS_SHOWN, _ERROR_CHARACTERS = 3, 600
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class ServerError(Exception):
    pass


@dataclass(frozen=True)
class Server:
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
        lines = self._metrics().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}_total"))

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


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


def as_flags(arguments: Mapping[str, Any]) -> list[str]:
    """The arguments of vLLM's LLM(...), as `vllm serve` takes them."""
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
def serving(model: str, flags: Sequence[str], log: Path, environment: Mapping[str, str]) -> Iterator[Server]:
    """It is still starting when this yields, so that several can start together."""
    port = free_port()
    with log.open("w") as output, subprocess.Popen(_GUARD, stdin=subprocess.PIPE, process_group=0) as guard:
        process = subprocess.Popen(
            [*_COMMAND, model, "--host", HOST, "--port", str(port), *flags],
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            process_group=guard.pid,
        )
        server = Server(process, guard.pid, f"http://{HOST}:{port}", log)
        try:
            yield server
        finally:
            server.stop()
