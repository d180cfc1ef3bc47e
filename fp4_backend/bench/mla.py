"""`bench decode --mla`: one MLA layer's decode attention beside vLLM's kernels, on the same latents and pages."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial

from fp4_backend.bench import decode
from fp4_backend.bench.harness.benchmark import Benchmark
from fp4_backend.bench.harness.race import Race
from fp4_backend.bench.harness.tables import Record, of, peer_column
from fp4_backend.bench.harness.timing import Method
from fp4_backend.bench.labels import MLA_HEADINGS, MLA_PEERS, OURS
from fp4_backend.bench.ours import latent_step
from fp4_backend.bench.peers import mla
from fp4_backend.bench.shapes import Shape
from fp4_backend.bench.workload import Attention, LatentWorkload
from fp4_backend.mla.formats import ROW_SIZE


@dataclass(frozen=True)
class MlaDecode(Benchmark[Shape]):
    heads: int
    queries: int
    peers: Sequence[str]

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
        """The BF16 rows, a cache for each BF16 peer, and the smaller ones."""
        return 4 * sum(shape.lengths()) * 2 * ROW_SIZE

    def prepare(self, shapes: Sequence[Shape]) -> tuple[str, Record]:
        queries = f", {self.queries} queries a request" if self.queries > 1 else ""
        return f"MLA with {self.heads} heads{queries}", asdict(self)

    def measure(self, shape: Shape) -> Record:
        work = LatentWorkload.draw(shape.lengths(), self.heads, self.queries, self.device)
        race = Race(work, Method(rounds=21, shuffled=True), work.exact_output())
        decode.add_ours(race, latent_step(work))
        for peer in self.peers:
            race.add_peer(peer, partial(mla.enter, peer, work))
        return decode.finish(race, shape)
