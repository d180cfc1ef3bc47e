"""What the reports on one layer share."""

from collections.abc import Iterable, Mapping, Sequence

from tabulate import tabulate

from fp4_backend.bench.workload import Attention, Heads


def describe_layer(heads: Heads, attention: Attention) -> str:
    parts = [
        f"{heads.query} query and {heads.kv} KV heads of size {heads.size}",
        attention.queries > 1 and f"{attention.queries} queries a request",
        attention.window and f"window {attention.window}",
        attention.sinks and "sinks",
        attention.soft_cap and f"soft cap {attention.soft_cap:g}",
    ]
    return ", ".join(str(part) for part in parts if part)


def line(cells: Iterable[str], widths: Mapping[str, int]) -> str:
    """Rows are printed as they are measured, so the widths are fixed."""
    return " ".join(cell.rjust(width) for cell, width in zip(cells, widths.values(), strict=True))


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return tabulate(rows, headings, "plain", disable_numparse=True, stralign="right")


def optional(number: float | None, form: str, unit: str = "") -> str:
    return "-" if number is None else f"{number:{form}}{unit}"
