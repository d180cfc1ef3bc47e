"""In the engine's core: when the scales are measured. That is at start-up, and after the weights have changed."""

from typing import Any

from fp4_backend.config import BACKEND_NAME
from fp4_backend.integrations.vllm import connectors, hooks, probe, weight_changes
from fp4_backend.integrations.vllm.announce import logger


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

    def takes_step(self, core: Any) -> bool:
        """Whether the probe has used this step of the engine. It goes ahead of any request that would start now."""
        if not (self.waiting or self.stale or self.accesses_seen != hooks.weight_accesses()) or not _is_starting(core):
            return False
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
        # What is still cached was computed by the old weights.
        if self.stale and core.scheduler.reset_prefix_cache(reset_connector=True):
            self.stale = False
            self._begin()
        if not self.waiting:
            return False
        self._advance()
        return True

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
    """Whether a request is about to be scheduled on a cache of which no request holds a block."""
    scheduler = core.scheduler
    if core.is_sleeping() or core.batch_queue or not scheduler.has_unfinished_requests():
        return False
    return scheduler.get_kv_cache_usage() == 0
