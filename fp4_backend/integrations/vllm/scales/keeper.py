"""In the engine's core: when the scales are measured. That is at start-up, and after the weights have changed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from fp4_backend.integrations.vllm import connectors, hooks
from fp4_backend.integrations.vllm.announce import logger
from fp4_backend.integrations.vllm.scales import probe, weight_changes
from fp4_backend.options import BACKEND_NAME


class ScaleKeeper:
    def __init__(self, config: Any, executor: Any) -> None:
        self.on_workers = executor.collective_rpc
        self.sequences = probe.sequences_for(config)
        self.waiting: list[list[int]] = []  # what is left of a probe under way
        self.frozen = connectors.pages_leave_the_engine(config)
        self.stale = self.measured = False
        self.accesses_seen = hooks.weight_accesses()
        self.on_workers(weight_changes.watch)
        if config.load_config.load_format != "dummy":  # a trainer sends the real weights later
            self._begin()
            while self.waiting:
                self._advance()

    def step(self, core: Any, serve: Callable[[], Any]) -> Any:
        """One step of the engine, which `serve` gives to requests. The probe goes ahead of any that would start now."""
        scheduler = core.scheduler
        if (self.waiting or self.stale or self.accesses_seen != hooks.weight_accesses()) and _is_starting(core):
            self._look_for_changes()
            if self.stale and _is_winding_down(core):
                with _admitting_none(scheduler):
                    return serve()
            # What is still cached was computed by the old weights.
            if self.stale and not scheduler.get_kv_cache_usage() and scheduler.reset_prefix_cache(reset_connector=True):
                self.stale = False
                self._begin()
            if self.waiting:
                self._advance()
                return {}, True
        return serve()

    def _look_for_changes(self) -> None:
        if self.accesses_seen != hooks.weight_accesses():
            self.accesses_seen = hooks.weight_accesses()
            self.stale |= any(self.on_workers(weight_changes.have_changed))
        if self.stale and self.frozen:
            self.stale = False
            logger.warning_once(
                "%s keeps the scales of its first weights, since pages outside this engine depend on them. "
                "Restart it to serve weights that are unlike those.",
                BACKEND_NAME,
            )

    def _begin(self) -> None:
        """A calibration file describes the first real weights, and no others."""
        self.on_workers(probe.begin, args=(not self.measured,))
        self.waiting, self.measured = list(self.sequences), True

    def _advance(self) -> None:
        self.on_workers(probe.run_sequence, args=(self.waiting.pop(0),))
        if not self.waiting:
            self.on_workers(probe.finish)
            logger.info("%s has measured its scales on a probe through the model's weights.", BACKEND_NAME)


def _is_starting(core: Any) -> bool:
    """Whether a request is about to be scheduled while none runs."""
    return not core.is_sleeping() and not core.scheduler.running and core.scheduler.has_unfinished_requests()


def _is_winding_down(core: Any) -> bool:
    """With async scheduling or offloading, a request that has ended keeps its blocks for some more steps."""
    queued = core.batch_queue or ()
    return core.scheduler.has_finished_requests() or any(step.total_num_scheduled_tokens for _, step, _ in queued)


@contextmanager
def _admitting_none(scheduler: Any) -> Iterator[None]:
    """Pausing the scheduler instead would reject the requests that arrive meanwhile."""
    most, scheduler.max_num_active_reqs = scheduler.max_num_active_reqs, 0
    try:
        yield
    finally:
        scheduler.max_num_active_reqs = most
