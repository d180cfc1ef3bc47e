"""`bench decode --mla`: one MLA layer's decode attention beside vLLM's kernels, on the same latents and pages."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from fp4_backend.bench import decode
from fp4_backend.bench.harness.benchmark import Benchmark
from fp4_backend.bench.harness.race import Race
from fp4_backend.bench.harness.tables import Record, of, peer_column
from fp4_backend.bench.harness.timing import Method, copies_to_overflow_l2
from fp4_backend.bench.labels import MLA_HEADINGS, MLA_PEERS, OURS
from fp4_backend.bench.ours import latent_step
from fp4_backend.bench.peers import mla, sparse_mla
from fp4_backend.bench.shapes import Shape
from fp4_backend.bench.sparse_mla import SparseLatentWorkload, sparse_latent_step
from fp4_backend.bench.workload import Attention, LatentWorkload
from fp4_backend.mla.formats import ROW_SIZE


@dataclass(frozen=True)
class MlaDecode(Benchmark[Shape]):
    heads: int
    queries: int
    peers: Sequence[str]
    top_k: int | None = None  # tokens that each query reads, in sparse MLA

    kind, headings = "bench decode mla", MLA_HEADINGS
    legend = "Peers: microseconds, and FP4's speed-up. error: relative, from attention in FP32."
    columns = (
        *decode.SPEED_COLUMNS,
        *decode.COST_COLUMNS,
        *(peer_column(MLA_HEADINGS[name], name, of(OURS), 13) for name in MLA_PEERS),
    )

    def check(self, shape: Shape) -> None:
        Attention(self.queries).check(shape)

    def bytes_needed(self, shape: Shape) -> int:
        """The BF16 rows, a cache for each BF16 peer, and the smaller ones. Short lists take copies to overflow L2."""
        lengths, row_bytes = shape.lengths(), 2 * ROW_SIZE
        listed = self.top_k and self.queries * sum(min(length, self.top_k) for length in lengths)
        return (4 * copies_to_overflow_l2(listed * row_bytes) + 2 if listed else 4) * sum(lengths) * row_bytes

    def prepare(self, shapes: Sequence[Shape]) -> tuple[str, Record]:
        queries = f", {self.queries} queries a request" if self.queries > 1 else ""
        lists = f", each query reading {self.top_k} tokens" if self.top_k else ""
        return f"MLA with {self.heads} heads{queries}{lists}", asdict(self)

    def measure(self, shape: Shape) -> Record:
        work: Any = LatentWorkload.draw(shape.lengths(), self.heads, self.queries, self.device)
        work = SparseLatentWorkload.choose(work, self.top_k) if self.top_k else work
        race = Race(work, Method(rounds=21, shuffled=True), work.exact_output())
        decode.add_ours(race, sparse_latent_step(work) if self.top_k else latent_step(work))
        for peer in self.peers:
            race.add_peer(peer, partial(sparse_mla.enter if self.top_k else mla.enter, peer, work))
        return decode.finish(race, shape)
