"""`bench decode --mla --top-k`: a sparse MLA layer's step, in which each query reads a random list of tokens."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch

from fp4_backend.bench.harness.timing import copies_to_overflow_l2
from fp4_backend.bench.ours import Copy, Step, latent_step
from fp4_backend.bench.workload import MLA_SCALE, LatentWorkload, halves
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.mla.reference import attend
from fp4_backend.mla.sparse import sparse_latent_attention


@dataclass
class SparseLatentWorkload(LatentWorkload):
    """Both lists are int32 [token, choice], and end in -1 where a query sees too few tokens."""

    positions: torch.Tensor
    slots: torch.Tensor

    @classmethod
    def choose(cls, work: LatentWorkload, top_k: int) -> Self:
        seen = [length - later for length in work.lengths for later in reversed(range(work.queries))]
        positions = torch.full((len(seen), top_k), -1, dtype=torch.int32, device=work.query.device)
        for own, tokens in zip(positions, seen, strict=True):
            own[:tokens] = torch.randperm(tokens, device=own.device)[:top_k]
        table = work.batch.page_table.repeat_interleave(work.queries, 0)
        slots = table.gather(1, positions.clamp_min(0).long() // PAGE_TOKENS) * PAGE_TOKENS + positions % PAGE_TOKENS
        return cls(**vars(work), positions=positions, slots=slots.where(positions >= 0, -1))

    @property
    def rows_read(self) -> int:
        return int((self.slots >= 0).sum())

    def exact_output(self) -> torch.Tensor:
        rows, lists = self.pages.flatten(0, 1), zip(self.query.float().split(1), self.slots, strict=True)
        return torch.cat([attend(query, rows[slots[slots >= 0]].float(), MLA_SCALE) for query, slots in lists])


def sparse_latent_step(work: SparseLatentWorkload) -> Step:
    dense, out = latent_step(work, token_major=True), torch.empty_like(work.out)
    query = [half.contiguous() for half in halves(work.query)]
    cache, rows = dense.copies[0]
    bytes_read = work.rows_read * cache.format.token_bytes
    copies = [Copy(replace(cache, pages=cache.pages.clone()), rows) for _ in range(copies_to_overflow_l2(bytes_read))]

    def run(plan: Any, copy: Copy) -> torch.Tensor:
        work.out = out
        return sparse_latent_attention(
            query[0], query[1], work.positions, copy.cache, work.batch, scale=MLA_SCALE, out=out
        )

    return Step(work.batch, copies, bytes_read, dense.append, lambda: None, run, None)
