"""In the engine's core: asking the workers for their counts, without waiting for the answers."""

import time
from concurrent.futures import Future
from typing import Any

from fp4_backend.integrations.vllm.capacity import bytes_a_token
from fp4_backend.integrations.vllm.metrics.tally import read_tally

_INTERVAL_SECONDS = 1.0


class Collector:
    def __init__(self, executor: Any, scheduler: Any) -> None:
        self.executor, self.scheduler = executor, scheduler
        workers = executor.get_kv_cache_layer_configs()  # before the first step
        specs = {name: layer.spec for layers in workers for name, layer in layers.items()}  # ranks repeat a layer
        self.token_bytes = bytes_a_token(specs.values())
        self.totals: dict[str, int] = {}
        self.published = self.totals
        self.answers: Future[list[dict[str, int]]] | None = self._ask()

    def collect(self) -> dict[str, Any] | None:
        """After a step. Workers in other processes are heard with the next one, whose results vLLM waits for anyway.

        It also asks as the last request ends, since steps then stop.
        """
        self._hear()
        is_due = time.monotonic() >= self.asked_at + _INTERVAL_SECONDS or not self.scheduler.has_unfinished_requests()
        if self.answers is None and is_due:
            self.answers = self._ask()
            self._hear()
        if self.totals == self.published:
            return None
        # Increments, since the steps of one engine may go to several front ends.
        increments = {name: total - self.published.get(name, 0) for name, total in self.totals.items()}
        self.published = self.totals
        return {"bytes_per_token": self.token_bytes, "totals": self.totals, "increments": increments}

    def _ask(self) -> Future[list[dict[str, int]]]:
        self.asked_at = time.monotonic()
        return self.executor.collective_rpc(read_tally, non_block=True)

    def _hear(self) -> None:
        if self.answers is not None and self.answers.done():
            workers, self.answers = self.answers.result(), None
            self.totals = {name: sum(worker[name] for worker in workers) for name in workers[0]}
