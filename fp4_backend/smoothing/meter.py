"""Measuring the power of each channel of an attention layer's inputs."""

from collections import defaultdict

import torch

from fp4_backend.common.batch import PAGE_TOKENS

Powers = dict[str, torch.Tensor]  # "queries", "keys" and "values": FP32 [KV head, dim] on the CPU


class Meter:
    """Takes whole sequences of [token, head, dim] rows, and leaves out their first, which is often far the largest."""

    def __init__(self, kv_heads: int) -> None:
        self.kv_heads = kv_heads
        self._seen: dict[str, list[torch.Tensor]] = defaultdict(list)

    def add(self, side: str, rows: torch.Tensor) -> None:
        """Mean squares. Those of keys are taken within pages, whose anchors remove what a page's keys share."""
        rows = rows[1:].float()
        if side == "keys":
            rows = torch.cat([page - page.mean(0) for page in rows.split(PAGE_TOKENS)])
        self._seen[side].append(rows.square().unflatten(1, (self.kv_heads, -1)).mean((0, 2)))

    def powers(self) -> Powers:
        return {side: torch.stack(seen).mean(0).cpu() for side, seen in self._seen.items()}


def are_finite(powers: Powers) -> bool:
    return all(side.isfinite().all() for side in powers.values())


def pool_ranks(own: Powers, ranks: list[Powers]) -> Powers:
    """The mean over the ranks that hold the same KV heads, each of which saw a part of their queries."""
    alike = [rank for rank in ranks if torch.allclose(rank["keys"], own["keys"], rtol=0.01, atol=0, equal_nan=True)]
    return {side: torch.stack([rank[side] for rank in alike]).mean(0) for side in own}
