"""One MLA layer's decode step: the queries, latents and shuffled pages that every contender is given."""

from dataclasses import dataclass
from typing import Self

import torch

from fp4_backend.bench.workload import shuffled_page_table
from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch
from fp4_backend.mla.formats import LATENT_SIZE, ROW_SIZE
from fp4_backend.mla.reference import attend

SCALE = 192**-0.5  # DeepSeek's, before its projections are absorbed


@dataclass
class LatentWorkload:
    lengths: list[int]
    earlier: PagedBatch  # the step that wrote the context
    batch: PagedBatch
    pages: torch.Tensor  # BF16 [page, token, latent then RoPE key]
    query: torch.Tensor  # [token, head, latent then RoPE dims]
    out: torch.Tensor  # the latest contender's, since some allocate their own

    @classmethod
    def draw(cls, lengths: list[int], heads: int, queries: int, device: torch.device | str) -> Self:
        """Gaussian data, with scores of unit variance."""
        torch.manual_seed(0)
        table, cached = shuffled_page_table(lengths, lengths).to(device), [length - queries for length in lengths]
        pages = torch.randn(int(table.max()) + 1, PAGE_TOKENS, ROW_SIZE, dtype=torch.bfloat16, device=device)
        query = torch.randn(queries * len(lengths), heads, ROW_SIZE, device=device) / (SCALE * ROW_SIZE**0.5)
        earlier = PagedBatch.from_lengths(cached, cached, table)
        batch = PagedBatch.from_lengths([queries] * len(lengths), lengths, table)
        return cls(lengths, earlier, batch, pages, query.bfloat16(), pages.new_empty(*query.shape[:2], LATENT_SIZE))

    @property
    def heads(self) -> int:
        return self.query.shape[1]

    @property
    def queries(self) -> int:
        return len(self.query) // len(self.lengths)

    def exact_output(self) -> torch.Tensor:
        requests = zip(self.query.split(self.queries), self.batch.page_table, self.lengths, strict=True)
        return torch.cat(
            [
                attend(query.float(), self.pages[pages].flatten(0, 1)[:length].float(), SCALE)
                for query, pages, length in requests
            ]
        )


def halves(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The latent dims and the RoPE dims."""
    return rows[..., :LATENT_SIZE], rows[..., LATENT_SIZE:]
