"""How many requests that arrive together an engine can decode at once, with none preempted."""

from bisect import bisect_left
from dataclasses import dataclass

SPARE_STEPS = 4  # the scheduler runs ahead of the outputs
CACHE = "cache"


@dataclass(frozen=True)
class Obstacle:
    limit: str  # the cache, or one of vLLM's settings
    message: str  # with the remedy


@dataclass(frozen=True)
class Capacity:
    blocks: int
    block_tokens: int
    step_tokens: int  # max_num_batched_tokens
    max_requests: int  # max_num_seqs
    max_length: int

    def most_requests(self, context: int, decode_steps: int) -> int:
        counts = range(1, self.max_requests + 1)
        return bisect_left(counts, True, key=lambda count: self.obstacle(count, context, decode_steps) is not None)

    def obstacle(self, requests: int, context: int, decode_steps: int) -> Obstacle | None:
        """Why they cannot all decode for that long after the last one's prefill."""
        if requests > min(self.max_requests, self.step_tokens):
            limit = "max_num_seqs" if requests > self.max_requests else "max_num_batched_tokens"
            return Obstacle(limit, f"{requests} requests are too many for one step; raise {limit} in --engine-args")
        ends = self._prefill_ends(requests, context)
        # Early requests generate a token in every step while later ones prefill.
        lengths = [context + ends[-1] - end + decode_steps + SPARE_STEPS for end in ends]
        if lengths[0] > self.max_length:
            reached = f"{lengths[0]} tokens of the {self.max_length} allowed"
            return Obstacle("max_model_len", f"a request would reach {reached}; pass smaller --shapes")
        needed = sum(-(-length // self.block_tokens) for length in lengths) + 1  # vLLM keeps one block empty
        if needed > self.blocks:
            held = f"{self.blocks * self.block_tokens:,} tokens of the {needed * self.block_tokens:,} needed"
            return Obstacle(CACHE, f"the cache holds {held}; pass smaller --shapes or more --cache-memory")
        return None

    def _prefill_ends(self, requests: int, context: int) -> list[int]:
        """The step in which each request gets its first token. Decodes come first in a step's budget."""
        ends: list[int] = []
        step = prefilled = 0
        while len(ends) < requests:
            step, prefilled = step + 1, prefilled + self.step_tokens - len(ends)
            ends += [step] * (min(prefilled // context, requests) - len(ends))
        return ends
