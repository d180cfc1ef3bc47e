"""Tables as lists of columns, which read the same records that the JSON report stores."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from tabulate import tabulate

Record = dict[str, Any]
Value = Callable[[Record], Any]  # None where there is no figure


class Column(NamedTuple):
    heading: str
    value: str | Value  # a string names a field
    form: str = "{}"
    width: int = 0  # rows are printed as they are measured, so it cannot follow them

    def cell(self, row: Record) -> str:
        value = row[self.value] if isinstance(self.value, str) else self.value(row)
        return "-" if value is None else self.form.format(value)


def of(contender: str, field: str = "microseconds") -> Value:
    return lambda result: result["contenders"][contender][field] if contender in result["contenders"] else None


def peer_column(heading: str, peer: str, ours_us: Value, width: int, decimals: int = 1) -> Column:
    """Its time, and our speed-up."""

    def cell(result: Record) -> str | None:
        time = of(peer)(result)
        return None if time is None else f"{time:.{decimals}f} {time / ours_us(result):4.2f}x"

    return Column(heading, cell, width=width)


def ratio(above: float | None, below: float | None) -> float | None:
    return None if above is None or below is None else above / below


def that_ran(contenders: Iterable[str], results: Sequence[Record]) -> list[str]:
    """At any shape."""
    return [name for name in contenders if any(name in result["contenders"] for result in results)]


def header(columns: Sequence[Column]) -> str:
    return " ".join(column.heading.rjust(column.width) for column in columns)


def line(columns: Sequence[Column], row: Record) -> str:
    return " ".join(column.cell(row).rjust(max(column.width, len(column.heading))) for column in columns)


def table(columns: Sequence[Column], rows: Iterable[Record]) -> str:
    cells = [[column.cell(row) for column in columns] for row in rows]
    return tabulate(cells, [column.heading for column in columns], "plain", disable_numparse=True, stralign="right")
