"""`bench decode`: one layer's decode attention beside FlashAttention and FlashInfer, on the same pages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter

import torch

from fp4_backend.bench.attention import AttentionBenchmark, add_bf16_with_write, start_race
from fp4_backend.bench.harness.race import Entry, Race
from fp4_backend.bench.harness.tables import Column, Record, of, peer_column, table, that_ran
from fp4_backend.bench.harness.timing import Method
from fp4_backend.bench.labels import BF16, BF16_WITH_WRITE, FP8, HEADINGS, NVFP4, OURS, PEERS, XQA_FP8
from fp4_backend.bench.ours import Step, decode_step
from fp4_backend.bench.peers import flash_attention, flash_infer
from fp4_backend.bench.shapes import Shape, evened, write_share
from fp4_backend.bench.workload import Attention, Heads, Workload
from fp4_backend.options import Options

_ENTER: dict[str, Callable[[Workload], Entry]] = {
    BF16: partial(flash_attention.enter, dtype=torch.bfloat16),
    FP8: partial(flash_attention.enter, dtype=torch.float8_e4m3fn),
    XQA_FP8: flash_infer.enter_xqa,
    NVFP4: flash_infer.enter_nvfp4,
}
_WITH_APPEND, _PLANS, _UNIFORM = (OURS, "with append"), (OURS, "plans"), (OURS, "uniform")

SPEED_COLUMNS = (
    Column("shape", "shape", width=12),
    Column("FP4, us", of(OURS), "{:.1f}"),
    Column("TB/s", of(OURS, "terabytes_per_second"), "{:.2f}"),
)
COST_COLUMNS = (
    Column("+append", "with_append_us", "{:.1f}"),
    Column("plan", "plan_us", "{:.1f}", 5),
    Column("error", of(OURS, "relative_error"), "{:.3f}"),
)


@dataclass(frozen=True)
class Decode(AttentionBenchmark[Shape]):
    options: Options = field(default_factory=Options)

    kind, headings, all_peers = "bench decode", HEADINGS, PEERS
    legend = (
        "Peers: microseconds, and FP4's speed-up; +write is set against +append. "
        "even: share of a uniform batch's bandwidth."
    )
    columns = (
        *SPEED_COLUMNS,
        Column("even", "share_of_uniform", "{:.0%}"),
        *COST_COLUMNS,
        *(
            peer_column(heading, name, itemgetter("with_append_us") if name == BF16_WITH_WRITE else of(OURS), 13)
            for name, heading in HEADINGS.items()
            if name != OURS
        ),
    )

    def check(self, shape: Shape) -> None:
        self.attention.check(shape)

    def bytes_needed(self, shape: Shape) -> int:
        """Filling our cache takes the BF16 one and a copy of it."""
        return 2 * bf16_cache_bytes(shape, self.heads, self.attention)

    def prepare(self, shapes: Sequence[Shape]) -> tuple[str, Record]:
        (title, fields), options = super().prepare(shapes), self.options
        if options.repair_share != "off":
            title += f"; FP4 repairs {write_share(options.repair_share)} of its tiles ({options.residual_planes})"
        return title, fields | {"repair_share": options.repair_share, "residual_planes": options.stored_planes}

    def measure(self, shape: Shape) -> Record:
        lengths, uniform = shape.lengths(), None
        work = Workload.draw(lengths, self.heads, self.attention, self.device)
        race = start_race(work, Method())
        add_ours(race, decode_step(work, self.options))
        if len(set(lengths)) > 1:  # ours on as many requests and tokens of one length
            uniform = decode_step(Workload.draw(evened(lengths), self.heads, self.attention, self.device), self.options)
            race.add_unchecked(_UNIFORM, uniform.attend, uniform.copies)
        for peer in self.peers:
            race.add_peer(peer, partial(_ENTER[peer], work))
        add_bf16_with_write(race)

        result = finish(race, shape)
        ours, uniform_us = result["contenders"][OURS], race.times.get(_UNIFORM)
        bandwidth = ours["terabytes_per_second"]
        return result | {
            "batch": len(lengths),
            "context": round(sum(lengths) / len(lengths)),
            "attention_us": ours["microseconds"],
            "terabytes_per_second": bandwidth,
            "relative_error": ours["relative_error"],
            "flash_bf16_us": of(BF16)(result),
            "flash_fp8_us": of(FP8)(result),
            "uniform_us": uniform_us,
            "share_of_uniform": bandwidth / (uniform.bytes_read / race.times[_UNIFORM] / 1e6) if uniform else None,
        }

    def summarize(self, results: Sequence[Record]) -> list[str]:
        def cell(name: str, result: Record) -> str | None:
            error = Column("", of(name, "relative_error"), "{:.3f}").cell(result)
            return f"{of(name, 'terabytes_per_second')(result):.2f} ({error})" if name in result["contenders"] else None

        columns = [Column(HEADINGS[name], partial(cell, name)) for name in that_ran((OURS, *PEERS), results)]
        bandwidths = table([Column("shape", "shape"), *columns], results)
        return ["\nTB/s (and the relative error from FA BF16's output):", bandwidths]


def bf16_cache_bytes(shape: Shape, heads: Heads, attention: Attention) -> int:
    return sum(map(attention.tokens_seen, shape.lengths())) * heads.kv * 2 * heads.dims


def add_ours(race: Race, step: Step) -> None:
    """From the unrotated query to the output; the same after the append; and the plans, made once for all layers."""
    race.add(OURS, step.entry())
    race.add_unchecked(_WITH_APPEND, step.append_and_attend, step.copies)
    race.add_unchecked(_PLANS, step.make_plans, step.copies[:1])


def finish(race: Race, shape: Shape) -> Record:
    """Runs a race that `add_ours` has entered."""
    contenders = race.run()
    return {
        "shape": str(shape),
        "tokens": sum(shape.lengths()),
        "with_append_us": race.times[_WITH_APPEND],
        "plan_us": race.times[_PLANS],
        "contenders": contenders,
        "skipped": race.skipped(),
    }
