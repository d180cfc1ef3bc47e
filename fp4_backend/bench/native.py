"""All-FP4 prefill at several shares of repair, beside the default prefill and its peers."""

from collections.abc import Sequence
from functools import partial

import torch

from fp4_backend.bench.contender import Entry
from fp4_backend.bench.labels import BF16_PREFILL_PEERS, OURS, PREFILL_HEADINGS
from fp4_backend.bench.layer_report import optional, table
from fp4_backend.bench.our_prefill import OurPrefill
from fp4_backend.bench.prefill_report import PrefillResult
from fp4_backend.bench.shares import write_share
from fp4_backend.bench.workload import Heads
from fp4_backend.common.device import DeviceInfo, describe
from fp4_backend.native.ops import check_support, plan_native
from fp4_backend.native.plan import Recipe, Repair
from fp4_backend.options import Options

LEGEND = "Unpacking a prefix, packing and selecting are counted. Errors are relative, from FA BF16's output."


def preset() -> Options:
    return Options.parse({"preset": "native"})


def checked_device(heads: Heads) -> DeviceInfo:
    device = describe(torch.device("cuda"))
    check_support(heads.size, device, "`fp4-backend bench prefill` times the default")
    return device


def entries(shares: Sequence[float], terms: int, ours: OurPrefill) -> dict[str, Entry]:
    work, found = ours.work, {OURS: ours.entry_for(ours.plan)}
    make_plan = partial(plan_native, work.batch, work.heads.query, work.heads.kv, work.heads.size)
    for share in shares:
        recipe = Recipe(Repair((share,), terms), Repair((share,), terms))
        found[f"native {write_share(share)}"] = ours.entry_for(make_plan(recipe, window=work.attention.window))
    return found


def render(result: PrefillResult) -> str:
    times = {name: found.microseconds for name, found in result.contenders.items()}
    best = min(times[name] for name in (*BF16_PREFILL_PEERS, OURS) if name in times)
    headings = PREFILL_HEADINGS | {OURS: "default preset"}
    rows = [
        [
            headings.get(name, name),
            f"{found.microseconds:.1f}",
            f"{found.teraflops:.0f}",
            f"{best / found.microseconds:.2f}x",
            optional(found.relative_error, ".3f"),
        ]
        for name, found in result.contenders.items()
    ]
    return "\n" + table([result.shape, "us", "TFLOPS", "vs best 16-bit", "error"], rows)
