"""A point's record as a table."""

from tabulate import tabulate

from fp4_backend.bench.harness.tables import Column, Record
from fp4_backend.bench.traffic.figures import COMPARED, LATENCIES, PERCENTILES, THROUGHPUT
from fp4_backend.integrations.vllm.tools.messages import printable

LEGEND = (
    "Times are in ms. Ratios are ours over the best peer's figure: higher is better for tokens/s, and lower for times."
)
_COLUMNS = (
    Column("output\ntokens/s", THROUGHPUT, "{:,.0f}"),
    *(Column(f"{kind.upper()}\n{rank}", f"{rank}_{kind}_ms", "{:,.2f}") for kind in LATENCIES for rank in PERCENTILES),
    Column("\nfailed", "failed"),
    Column("prompts\ncached", "cached_share", "{:.0%}"),
    Column("pre-\nempted", "preemptions"),
)
_ACCEPTANCE = Column("tokens\na draft", "acceptance_length", "{:.2f}")


def render(point: Record) -> str:
    servers = point["servers"]
    columns = [*_COLUMNS, *([_ACCEPTANCE] if any(found["acceptance_length"] for found in servers.values()) else [])]
    rows = [[label, *(column.cell(found) for column in columns)] for label, found in servers.items()]
    rows += [
        [f"{label} / best peer", *(f"{ratios[name]['ratio']:.2f}x" if name in ratios else "-" for name in COMPARED)]
        for label, ratios in point["against_best_peer"].items()
        if ratios
    ]
    lines = [f"{printable(point['point'])}: {point['requests']} requests"]
    if rows:
        headings = ["\nserver", *(column.heading for column in columns)]
        lines.append(tabulate(rows, headings, disable_numparse=True, colalign=["left"] + ["right"] * len(columns)))
    for label, found in servers.items():
        lines += [printable(f"{label}: {count} failed: {error}") for error, count in found["errors"].items()]
    lines += [printable(f"The {label} server {failure}") for label, failure in point["failures"].items()]
    return "\n".join(lines)
