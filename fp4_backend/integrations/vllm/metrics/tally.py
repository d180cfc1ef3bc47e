"""Inside a worker: what its layers have counted. Reading it never waits for the GPU."""

from typing import Any

import torch

from fp4_backend.dense.decode.repair.counters import RepairCounters
from fp4_backend.integrations.vllm.built_model import is_served, keeps_keys
from fp4_backend.layer import AttentionLayer
from fp4_backend.sparse.counters import PageCounters


class Tally:
    """Pages and tiles are counted as a step is planned, which is outside its CUDA graph."""

    def __init__(self, modules: list[Any]) -> None:
        impls = [module.impl for module in modules if keeps_keys(module) and is_served(module)]
        self.pages, self.tiles = PageCounters(), RepairCounters()
        for layer in (impl.layer for impl in impls if isinstance(impl.layer, AttentionLayer)):
            layer.counters = layer.counters or self.pages  # an evaluation keeps its own
            layer.repair_counters = self.tiles if layer.options.stored_planes else None
        self.on_device = list({id(impl.ring): impl.ring.broken_rows for impl in impls if impl.ring}.values())
        pinned = any(count.is_cuda for count in self.on_device)
        self.on_host = torch.zeros(len(self.on_device), dtype=torch.int32, device="cpu", pin_memory=pinned)
        self.last_seen, self.broken_rows = 0, 0

    def totals(self) -> dict[str, int]:
        """A GPU's rows are those of the latest copy that has arrived, which is mostly the previous call's."""
        for count, copy in zip(self.on_device, self.on_host, strict=True):
            copy.copy_(count, non_blocking=True)
        seen = int(self.on_host.sum())
        self.last_seen, self.broken_rows = seen, self.broken_rows + (seen - self.last_seen) % (1 << 32)
        return {
            "non_finite_rows": self.broken_rows,
            "pages_cached": sum(self.pages.cached.values()),
            "pages_read": sum(self.pages.read.values()),
            "tiles_repairable": self.tiles.old,
            "tiles_repaired": self.tiles.repaired,
        }


def read_tally(worker: Any) -> dict[str, int]:
    """Counting starts with the first call, so it leaves out the steps of vLLM's warm-up."""
    if not hasattr(worker, "fp4_tally"):
        worker.fp4_tally = Tally(list(worker.vllm_config.compilation_config.static_forward_context.values()))
    return worker.fp4_tally.totals()
