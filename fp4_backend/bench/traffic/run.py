"""The course of `bench traffic`: servers start together, and are timed one after another."""

import os
import re
import sys
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from fp4_backend.bench.harness.tables import Record
from fp4_backend.bench.serve.backends import TRAFFIC_BACKENDS, warn_of_compilation
from fp4_backend.bench.serve.lineup import Lineup
from fp4_backend.bench.serve.models import DEFAULT_MODEL, loadable
from fp4_backend.bench.traffic import sizing
from fp4_backend.bench.traffic.figures import against_best
from fp4_backend.bench.traffic.fleet import Fleet
from fp4_backend.bench.traffic.points import Point, points_of
from fp4_backend.bench.traffic.server import Send, Server, as_flags, serving
from fp4_backend.bench.traffic.workloads import Workload
from fp4_backend.integrations.vllm.tools import local
from fp4_backend.options import CPU_MODE_VARIABLE

# Given a cache's size, vLLM measures no memory, and only checks that this share is free as it starts.
_SHARE_THE_GPU = {"gpu_memory_utilization": 0.05}
_RESERVED = dict.fromkeys(["kv_cache_memory_bytes", "disable_log_stats"])  # the figures need the statistics
_SPARE_TOKENS = 256  # of a cache, for vLLM's null block and for drafts


@dataclass(frozen=True)
class Timing:
    seconds: float  # of load at each point
    timeout: float
    logs: Path | None = None


class Traffic:
    """On vLLM's servers. Checks what it can as it is made, before a server starts."""

    def __init__(self, lineup: Lineup, workloads: Mapping[str, Workload], timing: Timing) -> None:
        lineup.check(_RESERVED, "smollm2-135m --workloads chat --rates 1 --seconds 1")
        for name, workload in workloads.items():
            if taken := workload.engine_args.keys() & {"model", "attention_backend", "kv_cache_dtype", *_RESERVED}:
                raise ValueError(f"this command sets {min(taken)} itself; leave it out of {name}'s engine_args")
        self.lineup, self.timing = lineup, timing
        # Taken first, since the settings for an engine in this process are not for servers.
        self.environment = {"VLLM_USE_FLASHINFER_SAMPLER": "0", **os.environ}  # it takes minutes to compile
        model = lineup.model or DEFAULT_MODEL
        local.prepare(model, "MODEL")
        self.environment[CPU_MODE_VARIABLE] = str(int(not local.uses_gpu()))
        with loadable(model) as (self.location, loading):
            self.config = local.model_config(self.location, loading | dict(lineup.engine_arguments))
        self.labels = lineup.labels(TRAFFIC_BACKENDS, self.config)
        self.cache_bytes = sizing.cache_bytes(lineup.cache_bytes, self.config, len(self.labels), bool(loading))
        ranks = lineup.engine_arguments.get("tensor_parallel_size", 1)
        tokens = sizing.plain_tokens(self.cache_bytes, self.config, ranks)
        self.defaults = loading | _SHARE_THE_GPU | {"kv_cache_memory_bytes": self.cache_bytes}
        if loading:
            self.defaults["skip_tokenizer_init"] = True
        if tokens - _SPARE_TOKENS < self.config.max_model_len:  # or vLLM refuses the 16-bit cache
            self.defaults["max_model_len"] = tokens - _SPARE_TOKENS
        self.lay_out(workloads, self.config.max_model_len, self.config.get_vocab_size(), tokens)

    def lay_out(self, workloads: Mapping[str, Workload], model_length: int, vocabulary: int, tokens: int) -> None:
        """A 16-bit cache holds `tokens`."""
        for name, workload in workloads.items():
            _check_length(name, workload, model_length, tokens - _SPARE_TOKENS)
        self.points = [points_of(*named, self.timing.seconds, vocabulary, tokens) for named in workloads.items()]

    def start(self, label: str, extra: dict[str, Any], log: Path) -> AbstractContextManager[Server]:
        arguments = self.lineup.arguments(label, self.defaults | extra, self.config)
        if arguments["kv_cache_dtype"] == "auto":  # ours gets no flag but the backend
            del arguments["kv_cache_dtype"]
        return serving(self.location, as_flags(arguments), log, self.environment)

    def sender(self) -> Send:
        from fp4_backend.bench.traffic.load import send  # imports vLLM's load generator, while the servers start

        return send

    def run(self) -> Generator[Record, None, None]:
        """Each point's record, again whenever a server has been added to it. Closing this stops the servers."""
        warn_of_compilation(self.labels)
        waiting = self.points
        while waiting:
            first = waiting[0][0]
            alike = [points for points in waiting if points[0].workload.engine_args == first.workload.engine_args]
            waiting = [points for points in waiting if points not in alike]
            with self._fleet(first.name, first.workload.engine_args) as fleet:
                for points in alike:
                    fleet.warm_up(points[-1].warm_up())
                    for point in points:
                        yield from self._measure(fleet, point)

    @contextmanager
    def _fleet(self, name: str, extra: dict[str, Any]) -> Iterator[Fleet]:
        with ExitStack() as stack:
            folder = self.timing.logs or Path(stack.enter_context(TemporaryDirectory()))
            print(f"Starting {', '.join(self.labels)} for {name}.", file=sys.stderr)
            servers, launched = {}, time.monotonic()
            for number, label in enumerate(self.labels, 1):
                log = folder / (re.sub(r"\W+", "-", f"{name} {number} {label}")[:100] + ".log")
                servers[label] = stack.enter_context(self.start(label, extra, log))
            fleet = Fleet(servers, self.timing.timeout, self.sender())
            fleet.wait(launched)
            yield fleet

    def _measure(self, fleet: Fleet, point: Point) -> Iterator[Record]:
        requests, measured = point.requests(), dict[str, Record]()
        for label in self.labels:
            if label in fleet.servers and (found := fleet.measure(label, point, requests)):
                measured[label] = found
            peers = {name: found for name, found in measured.items() if not self.lineup.is_ours(name)}
            yield {
                "point": str(point),
                "workload": point.name,
                "rate": point.rate,
                "clients": point.clients,
                "requests": len(requests),
                "servers": dict(measured),
                "against_best_peer": {
                    name: against_best(found, peers) for name, found in measured.items() if name not in peers
                },
                "failures": dict(fleet.failures),
                "finished": label == self.labels[-1],
            }


def _check_length(name: str, workload: Workload, model_length: int, cache_tokens: int) -> None:
    longest = f"{name} has requests of {workload.longest:,} tokens"
    if workload.longest > model_length:
        raise ValueError(f"{longest}, beyond the model's {model_length:,}; choose other --workloads")
    if workload.longest > cache_tokens:
        raise ValueError(
            f"{longest}, more than a 16-bit cache holds; raise --cache-memory, or choose other --workloads"
        )
