"""A `vllm serve` of our own on a free local port, for the scripts here and for tests."""

import json
import os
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

_START_SECONDS, _ANSWER_SECONDS = 900, 300


class ServerError(Exception):
    pass


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    address: str
    log: Path

    def wait_until_ready(self) -> Self:
        deadline = time.monotonic() + _START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(OSError), urllib.request.urlopen(f"{self.address}/health", timeout=5):
                return self
            time.sleep(0.2)
        raise ServerError(f"the server did not start:\n{self.log.read_text()[-6000:]}")

    def open(self, route: str, body: Mapping[str, Any] | None = None) -> Any:
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"{self.address}/{route}", data, {"Content-Type": "application/json"})
        try:
            return urllib.request.urlopen(request, timeout=_ANSWER_SECONDS)
        except urllib.error.HTTPError as error:
            raise ServerError(f"{error}: {error.read()[:500]!r}\n{self.log.read_text()[-6000:]}") from None

    def post(self, route: str, **body: Any) -> Any:
        with self.open(route, body) as response:
            return json.load(response)

    def counter(self, name: str) -> float:
        with self.open("metrics") as response:
            lines = response.read().decode().splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}_total"))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def serving(model: str, flags: Sequence[str], log: Path, environment: Mapping[str, str]) -> Iterator[Server]:
    """It is still starting when this yields, so that several can start together."""
    port = free_port()
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1"]
    with log.open("w") as output:
        process = subprocess.Popen(
            [*command, "--port", str(port), *flags],
            env=environment,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        yield Server(process, f"http://127.0.0.1:{port}", log)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
