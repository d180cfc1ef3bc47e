"""What the benchmarks of a layer with keys and values share: its description, and FlashAttention as the baseline."""

import sys
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass, replace
from typing import ClassVar

from fp4_backend.bench.harness.benchmark import AnyShape, Benchmark
from fp4_backend.bench.harness.race import Race
from fp4_backend.bench.harness.tables import Record
from fp4_backend.bench.harness.timing import Method
from fp4_backend.bench.labels import BF16, BF16_WITH_WRITE, FLASHINFER_PEERS
from fp4_backend.bench.peers import flash_attention
from fp4_backend.bench.workload import Attention, Heads, Workload


@dataclass(frozen=True)
class AttentionBenchmark(Benchmark[AnyShape]):
    heads: Heads
    attention: Attention
    peers: Sequence[str]

    all_peers: ClassVar[Sequence[str]]

    def prepare(self, shapes: Sequence[AnyShape]) -> tuple[str, Record]:
        heads, attention = self.heads, self.attention
        if set(self.peers) & set(FLASHINFER_PEERS):
            quick = f"--peers {' '.join(name for name in self.all_peers if name not in FLASHINFER_PEERS)}"
            print(f"FlashInfer compiles its kernels on first use, for minutes; {quick} leaves it out.", file=sys.stderr)
        traits = [
            f"{heads.query} query and {heads.kv} KV heads of size {heads.size}",
            heads.value_size != heads.size and f"values of {heads.value_size}",
            attention.queries > 1 and f"{attention.queries} queries a request",
            attention.window and f"window {attention.window}",
            attention.sinks and "sinks",
            attention.soft_cap and f"soft cap {attention.soft_cap:g}",
        ]
        peer = f"FlashAttention-{flash_attention.version_for(heads, attention)}"
        fields = {"heads": asdict(heads), "attention": asdict(attention), "peer": peer, "peers": self.peers}
        return f"{', '.join(str(trait) for trait in traits if trait)}; FA is {peer}", fields


def start_race(work: Workload, method: Method) -> Race:
    """Errors are from FlashAttention's BF16 output, where it can run the layer."""
    race = Race(work, method)
    with race.excusing(BF16):
        race.exact = flash_attention.exact_output(work)
    return race


def add_bf16_with_write(race: Race, settings: Collection[str] = flash_attention.DECODE_SETTINGS) -> None:
    if bf16 := race.entries.get(BF16):
        calls = {name: call for name, call in bf16.settings.items() if name in settings}
        race.add_peer(BF16_WITH_WRITE, lambda: flash_attention.with_write(race.work, replace(bf16, settings=calls)))
