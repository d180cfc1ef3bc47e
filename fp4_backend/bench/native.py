"""`bench native`: all-FP4 prefill at several shares of repair, beside the default prefill and its peers."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from fp4_backend.bench.harness.race import Entry
from fp4_backend.bench.harness.tables import Column, Record, table
from fp4_backend.bench.labels import BF16_PREFILL_PEERS, OURS, PREFILL_HEADINGS
from fp4_backend.bench.ours import Step
from fp4_backend.bench.prefill import Prefill
from fp4_backend.bench.shapes import PrefillShape, write_share
from fp4_backend.bench.workload import Workload
from fp4_backend.common.device import describe
from fp4_backend.native.ops import check_support, plan_native
from fp4_backend.native.plan import Recipe, Repair


@dataclass(frozen=True)
class Native(Prefill):
    shares: Sequence[float]
    terms: int

    kind = "bench native"
    legend = "Unpacking a prefix, packing and selecting are counted. Errors are relative, from FA BF16's output."
    columns = ()  # each shape has its own table

    def prepare(self, shapes: Sequence[PrefillShape]) -> tuple[str, Record]:
        (title, fields), device = super().prepare(shapes), describe(torch.device(self.device))
        check_support(self.heads.size, device, "`fp4-backend bench prefill` times the default")
        if emulated := not device.multiplies_fp4:
            print(f"{device.name} emulates FP4 products, so these times say nothing of Blackwell's.", file=sys.stderr)
        fields |= {"shares": self.shares, "terms": self.terms, "emulated": emulated}
        return f"{title}; {self.terms} terms", fields

    def our_entries(self, work: Workload, step: Step) -> dict[str, Entry]:
        heads, entries = self.heads, {OURS: step.entry()}
        make_plan = partial(plan_native, work.batch, heads.query, heads.kv, heads.size, window=self.attention.window)
        for share in self.shares:
            repair = Repair((share,), self.terms)
            entries[f"native {write_share(share)}"] = replace(step, plan=make_plan(Recipe(repair, repair))).entry()
        return entries

    def render(self, result: Record) -> str:
        contenders, headings = result["contenders"], PREFILL_HEADINGS | {OURS: "default preset"}
        best = min(contenders[name]["microseconds"] for name in (*BF16_PREFILL_PEERS, OURS) if name in contenders)
        columns = (
            Column(result["shape"], "name"),
            Column("us", "microseconds", "{:.1f}"),
            Column("TFLOPS", "teraflops", "{:.0f}"),
            Column("vs best 16-bit", lambda found: best / found["microseconds"], "{:.2f}x"),
            Column("error", "relative_error", "{:.3f}"),
        )
        return "\n" + table(columns, [found | {"name": headings.get(name, name)} for name, found in contenders.items()])

    def summarize(self, results: Sequence[Record]) -> list[str]:
        return []
