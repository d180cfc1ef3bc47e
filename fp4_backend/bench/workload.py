"""One layer's step: the queries, keys, values and shuffled pages that every contender is given."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch

from fp4_backend import PagedBatch
from fp4_backend.bench.harness.timing import copies_to_overflow_l2
from fp4_backend.bench.shapes import Shape
from fp4_backend.cache.formats import PageFormat
from fp4_backend.cache.tensors import MAX_RING_ROWS
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.scoring import NO_WINDOW
from fp4_backend.mla.formats import LATENT_SIZE, ROW_SIZE
from fp4_backend.mla.reference import attend
from fp4_backend.options import MAX_SHORT_QUERIES

MLA_SCALE = 192**-0.5  # DeepSeek's, before its projections are absorbed


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    size: int
    value_size: int = 0  # by default the size of the others

    def __post_init__(self) -> None:
        object.__setattr__(self, "value_size", self.pages.value_size)
        if self.query % self.kv:
            raise ValueError(f"--heads {self.query} must be a multiple of --kv-heads {self.kv}")

    @property
    def pages(self) -> PageFormat:
        return PageFormat(self.size, value_size=self.value_size)

    @property
    def dims(self) -> int:
        """Of a key and a value together."""
        return self.size + self.value_size

    def keys_and_values(self, pages: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return pages[..., : self.size], pages[..., self.size :]


@dataclass(frozen=True)
class Attention:
    """What the layer computes."""

    queries: int = 1  # of each decoding request
    window: int | None = None
    sinks: bool = False
    soft_cap: float | None = None

    def __post_init__(self) -> None:
        if not 1 <= self.queries <= MAX_SHORT_QUERIES:
            raise ValueError(f"--queries must be from 1 to {MAX_SHORT_QUERIES}, not {self.queries}")
        if self.window is not None and not 1 <= self.window <= NO_WINDOW:
            raise ValueError(f"--window must be from 1 to {NO_WINDOW}, not {self.window}")
        if self.soft_cap is not None and not 0 < self.soft_cap < math.inf:
            raise ValueError(f"--soft-cap must be above 0, not {self.soft_cap}; leave it out for no cap")

    def check(self, shape: Shape) -> None:
        if shape.requests > MAX_RING_ROWS:
            raise ValueError(f"{shape} has more than {MAX_RING_ROWS} requests; pass smaller --shapes")
        if any(group.shortest < self.queries for group in shape.groups):
            raise ValueError(f"{shape} has contexts shorter than --queries {self.queries}; pass longer --shapes")

    def tokens_seen(self, length: int, queries: int | None = None) -> int:
        """By any of a request's queries."""
        return min(length, self.window + (queries or self.queries) - 1) if self.window else length

    def pairs_seen(self, length: int, queries: int) -> int:
        """The pairs of a request's query and a key that it sees."""

        def of_first(tokens: int) -> int:
            growing = min(tokens, self.window or tokens)
            return growing * (growing + 1) // 2 + (tokens - growing) * growing

        return of_first(length) - of_first(length - queries)

    @property
    def window_left(self) -> int:
        """The window as peers count it: without the query's own token, and -1 for none."""
        return self.window - 1 if self.window else -1


@dataclass(frozen=True)
class Workload:
    heads: Heads
    attention: Attention
    lengths: list[int]
    earlier: PagedBatch  # the step that wrote the context
    batch: PagedBatch
    pages: torch.Tensor  # BF16 [page, token, KV head, key then value]: vLLM's default layout
    query: torch.Tensor
    sinks: torch.Tensor | None

    @classmethod
    def draw(
        cls,
        lengths: list[int],
        heads: Heads,
        attention: Attention,
        device: torch.device | str,
        query_lens: list[int] | None = None,
    ) -> Self:
        """Gaussian data."""
        torch.manual_seed(0)
        query_lens = query_lens or [attention.queries] * len(lengths)
        seen, ends = list(map(attention.tokens_seen, lengths, query_lens)), torch.tensor(lengths)
        first_pages = (ends - torch.tensor(seen)) // PAGE_TOKENS
        table = shuffled_page_table(lengths, seen).to(device)

        def gaussian(*size: int) -> torch.Tensor:
            return torch.randn(size, dtype=torch.bfloat16, device=device)

        pages = gaussian(1 + int(table.max()), PAGE_TOKENS, heads.kv, heads.dims)
        cached = ends - torch.tensor(query_lens)
        return cls(
            heads,
            attention,
            lengths,
            earlier=PagedBatch.from_lengths((cached - first_pages * PAGE_TOKENS).tolist(), cached.tolist(), table),
            batch=PagedBatch.from_lengths(query_lens, lengths, table),
            pages=pages,
            query=gaussian(sum(query_lens), heads.query, heads.size),
            # They weigh about as much as the context, so that a contender that drops them shows.
            sinks=gaussian(heads.query) + math.log(min(seen)) if attention.sinks else None,
        )

    @cached_property
    def out(self) -> torch.Tensor:
        """Every contender writes here: a prefill's output can take gigabytes."""
        return self.query.new_empty(*self.query.shape[:2], self.heads.value_size)

    @cached_property
    def query_lens(self) -> list[int]:
        return self.batch.query_offsets.diff().tolist()

    @property
    def tokens_seen(self) -> list[int]:
        return list(map(self.attention.tokens_seen, self.lengths, self.query_lens))

    @property
    def rows_read(self) -> int:
        """The pairs of a token and a KV head that attention must read."""
        return sum(self.tokens_seen) * self.heads.kv

    @property
    def flops(self) -> int:
        """Of both matrix products, without what the causal mask and the window hide."""
        pairs = sum(map(self.attention.pairs_seen, self.lengths, self.query_lens))
        return 2 * pairs * self.heads.query * self.heads.dims

    @property
    def has_prefix(self) -> bool:
        return self.lengths != self.query_lens

    def prefill_copies(self, bytes_read: int) -> int:
        """An engine finds a prefix in memory, but fresh prompts where it has just written them, which may be L2."""
        return copies_to_overflow_l2(bytes_read) if self.has_prefix else 1

    def rows_at(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self.heads.keys_and_values(self.pages.flatten(0, 1))
        return keys[slots].contiguous(), values[slots].contiguous()


@dataclass
class LatentWorkload:
    """An MLA layer's decode step."""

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
        query = torch.randn(queries * len(lengths), heads, ROW_SIZE, device=device) / (MLA_SCALE * ROW_SIZE**0.5)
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
                attend(query.float(), self.pages[pages].flatten(0, 1)[:length].float(), MLA_SCALE)
                for query, pages, length in requests
            ]
        )

    def rows_at(self, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return halves(self.pages.flatten(0, 1)[slots])


def shuffled_page_table(lengths: list[int], seen: list[int]) -> torch.Tensor:
    """As in vLLM, pages before a request's last `seen` tokens are given up, and point at page 0."""
    ends, columns = torch.tensor(lengths)[:, None], torch.arange(-(-max(lengths) // PAGE_TOKENS))
    held = (columns >= (ends - torch.tensor(seen)[:, None]) // PAGE_TOKENS) & (columns * PAGE_TOKENS < ends)
    table = torch.zeros(held.shape, dtype=torch.int32)
    table[held] = 1 + torch.randperm(int(held.sum()), dtype=torch.int32)
    return table


def halves(rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The latent dims and the RoPE dims."""
    return rows[..., :LATENT_SIZE], rows[..., LATENT_SIZE:]
