"""`bench decode --mla`: one MLA layer's decode attention beside vLLM's kernels, on the same latents and pages."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from fp4_backend.bench import latent_peers
from fp4_backend.bench.contender import Entry
from fp4_backend.bench.decode import measure
from fp4_backend.bench.decode_report import Measurement, peer_cell
from fp4_backend.bench.labels import MLA_HEADINGS, MLA_PEERS, OURS
from fp4_backend.bench.latent_workload import SCALE, LatentWorkload, halves
from fp4_backend.bench.layer_report import line
from fp4_backend.bench.race import Race, refusing_too_large, too_large
from fp4_backend.bench.shapes import Shape
from fp4_backend.bench.timing import Recording, copies_to_overflow_l2, time_in_shuffled_turns
from fp4_backend.cache.ops import plan_ring
from fp4_backend.cache.tensors import RingIndex
from fp4_backend.mla import formats
from fp4_backend.mla.cache import LatentCache
from fp4_backend.mla.ops import latent_append, latent_decode, plan_latent_decode

_COLUMNS = {"shape": 12, "FP4, us": 7, "TB/s": 4, "+append": 7, "plan": 5, "error": 5}
_COLUMNS |= {MLA_HEADINGS[name]: 13 for name in MLA_PEERS}
LEGEND = "Peers: microseconds, and FP4's speed-up. error: relative, from attention in FP32."
HEADER = line(_COLUMNS, _COLUMNS)
_ROUNDS = 21
_WITH_APPEND, _PLANS = (OURS, "with append"), (OURS, "plans")


@dataclass(frozen=True)
class LatentResult:
    shape: str
    tokens: int
    with_append_us: float
    plan_us: float  # once a step, for all layers
    contenders: dict[str, Measurement]  # ours from the unrotated query to the output, every launch counted
    skipped: dict[str, str]

    def render(self) -> str:
        ours = self.contenders[OURS]
        own = f"{ours.microseconds:.1f}", f"{ours.terabytes_per_second:.2f}", f"{self.with_append_us:.1f}"
        theirs = [peer_cell(self.contenders.get(name), ours.microseconds) for name in MLA_PEERS]
        return line([self.shape, *own, f"{self.plan_us:.1f}", f"{ours.relative_error:.3f}", *theirs], _COLUMNS)


class OurLatentStep:
    """A filled cache, in copies that overflow L2, and the calls of one step on it."""

    def __init__(self, work: LatentWorkload) -> None:
        device, self.work, self.out = work.query.device, work, torch.empty_like(work.out)
        ring = RingIndex.allocate(len(work.lengths), device=device)
        cache = LatentCache.allocate(len(work.pages), ring, smoothing=torch.ones(self.out.shape[2], device=device))
        for step in work.earlier, work.batch:
            self.rows = halves(work.pages.flatten(0, 1)[step.slots])
            plan_ring(ring, step)
            latent_append(*self.rows, cache, step)
        self.queries = [part.contiguous() for part in halves(work.query)]
        self.plan = plan_latent_decode(work.batch, work.heads, ring)
        self.bytes_read = sum(work.lengths) * formats.TOKEN_BYTES
        copies = range(copies_to_overflow_l2(self.bytes_read))
        self.caches = [replace(cache, pages=cache.pages.clone(), residuals=cache.residuals.clone()) for _ in copies]

    def make_plans(self, cache: LatentCache) -> None:
        plan_ring(cache.ring, self.work.batch)
        plan_latent_decode(self.work.batch, self.work.heads, cache.ring)

    def attend(self, cache: LatentCache) -> torch.Tensor:
        latent_query, rope_query = self.queries
        self.work.out = self.out
        return latent_decode(
            latent_query, rope_query, cache, self.work.batch, scale=SCALE, out=self.out, plan=self.plan
        )

    def append_and_attend(self, cache: LatentCache) -> torch.Tensor:
        latent_append(*self.rows, cache, self.work.batch)
        return self.attend(cache)


def check_fits(shape: Shape) -> None:
    """The BF16 rows, a cache for each BF16 peer, and the smaller ones."""
    if 4 * sum(shape.lengths()) * 2 * formats.ROW_SIZE > torch.cuda.mem_get_info()[0]:
        raise too_large(shape)


def bench_shape(
    shape: Shape, heads: int, queries: int = 1, peers: Sequence[str] = MLA_PEERS, device: str = "cuda"
) -> LatentResult:
    with refusing_too_large(shape):
        work = LatentWorkload.draw(shape.lengths(), heads, queries, device)
        race, ours = Race(work, Recording, work.exact_output()), OurLatentStep(work)
        race.add(OURS, Entry({"default": ours.attend}, ours.caches, ours.bytes_read))
    race.recordings[_WITH_APPEND] = Recording(ours.append_and_attend, ours.caches)
    race.recordings[_PLANS] = Recording(ours.make_plans, ours.caches[:1])
    for peer in peers:
        race.add_peer(peer, partial(latent_peers.enter, peer, work))
    times = time_in_shuffled_turns(race.recordings, _ROUNDS)
    found = {name: measure(race, name, times) for name in race.entries}
    return LatentResult(str(shape), sum(work.lengths), times[_WITH_APPEND], times[_PLANS], found, race.skipped())
