"""One request's 1 to 2,048 new tokens behind a prefix, against FlashAttention in BF16. Both write their cache."""

import argparse
import json
from dataclasses import replace
from pathlib import Path

import torch
from matplotlib.figure import Figure

from fp4_backend.bench.attention import start_race
from fp4_backend.bench.harness.machine import describe_machine, require_gpu
from fp4_backend.bench.harness.timing import Method
from fp4_backend.bench.labels import BF16_WITH_WRITE, OURS
from fp4_backend.bench.ours import decode_step, prefill_step
from fp4_backend.bench.peers import flash_attention
from fp4_backend.bench.prefill import expected_microseconds
from fp4_backend.bench.workload import Attention, Heads, Workload
from fp4_backend.options import MAX_SHORT_QUERIES, Options

HEADS, PREFIXES, NEW_TOKENS = Heads(32, 8, 128), (4 << 10, 32 << 10, 128 << 10), [1 << power for power in range(12)]


def measure(cached: int, new: int) -> dict[str, float]:
    work = Workload.draw([cached + new], HEADS, Attention(), "cuda", [new])
    race = start_race(work, Method.for_calls_of(2 * expected_microseconds(work)))
    if new <= MAX_SHORT_QUERIES:
        step = decode_step(work)
    else:
        step = prefill_step(work)
        step = replace(step, plan=step.make_plan(bits=Options().prefill_bits))
    race.add(OURS, step.entry(append=True))
    race.add(BF16_WITH_WRITE, flash_attention.with_write(work, flash_attention.enter(work, torch.bfloat16)))
    times = {name: found["microseconds"] for name, found in race.run().items()}
    return {"cached": cached, "new": new, **times, "speed_up": times[BF16_WITH_WRITE] / times[OURS]}


def draw(points: list[dict[str, float]], device: str) -> Figure:
    figure = Figure(figsize=(6.4, 3.8), layout="constrained")
    axes = figure.subplots()
    for cached in PREFIXES:
        line = {point["new"]: point["speed_up"] for point in points if point["cached"] == cached}
        axes.plot(list(line), list(line.values()), marker="o", markersize=4, label=f"behind {cached >> 10}k")
    axes.axhline(1, color="black", linewidth=0.6)
    axes.set(title=device, xscale="log", xlabel="New tokens", ylabel="Speed-up over FlashAttention, BF16", ylim=0)
    axes.set_xticks(NEW_TOKENS, map(str, NEW_TOKENS))
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plot", type=Path, help="the picture to write; the figures are printed as JSON")
    plot = parser.parse_args().plot
    try:
        require_gpu()
    except ValueError as error:
        parser.error(str(error))
    machine, points = describe_machine(), [measure(cached, new) for cached in PREFIXES for new in NEW_TOKENS]
    print(json.dumps(machine | {"points": points}))
    draw(points, machine["device"]).savefig(plot, dpi=130)


if __name__ == "__main__":
    main()
