"""Argument types and flags that several commands share, and the JSON report."""

import argparse
import json
import math
import os
import re
from collections.abc import Callable, Mapping
from io import BytesIO
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fp4_backend.bench.stored_report import REPORT_VERSION
from fp4_backend.options import is_stream, replace_file, user_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Parsed = TypeVar("Parsed")


def add_variant_flags(rows: Any) -> None:
    """Each use of either appends a set of options to `variants`."""
    variants: dict[str, Any] = {"action": "append", "dest": "variants", "default": []}
    rows.add_argument("--preset", type=lambda name: {"preset": name}, metavar="NAME", help="or a TOML file", **variants)
    rows.add_argument("--options", type=json_object, metavar="JSON", help="FP4_STREAM's options", **variants)


def add_report_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=output_path(), metavar="PATH", help="also write the report to this file")


def add_plot_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--plot", type=output_path(".png", ".svg", ".pdf"), metavar="PATH", help="also draw it")


def add_shapes_flag(
    parser: argparse.ArgumentParser, parse: Callable[[str], object], defaults: str, metavar: str, meaning: str
) -> None:
    parser.add_argument(
        "--shapes",
        type=parsed_by(parse),
        nargs="+",
        default=[parse(shape) for shape in defaults.split()],
        metavar=metavar,
        help=f"{meaning} (default: {defaults})",
    )


def add_model_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face model id or a folder")
    parser.add_argument(
        "--text",
        metavar="FILE",
        help="text or chat logs; a path or hf://datasets/OWNER/NAME/FILE (default: Python's reference)",
    )
    add_engine_flag(parser)


def add_engine_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--engine-args",
        type=json_object,
        default={},
        metavar="JSON",
        help="""arguments for vLLM's LLM(...), such as '{"tensor_parallel_size": 2}'""",
    )


def write_report(path: Path | None, kind: str, content: dict[str, object]) -> None:
    if path is not None:
        report = {"report": kind, "version": REPORT_VERSION, **content}
        replace_file(path, f"{json.dumps(report, indent=2)}\n".encode())


def write_plot(path: Path | None, draw: Callable[[], "Figure"], dpi: int = 110) -> None:
    if path is not None:
        import matplotlib
        from matplotlib.ticker import LogFormatter

        with matplotlib.rc_context({"text.parse_math": False, "text.usetex": False}):  # a label may hold dollar signs
            figure = draw()
            for axis in [axis for axes in figure.axes for axis in (axes.xaxis, axes.yaxis)]:
                if isinstance(axis.get_major_formatter(), LogFormatter):  # which writes its numbers as mathematics
                    axis.set(major_formatter="{x:g}", minor_formatter="")
            figure.savefig(picture := BytesIO(), format=path.suffix[1:].lower(), dpi=dpi)
        replace_file(path, picture.getvalue())


def output_path(*suffixes: str) -> Callable[[str], Path]:
    """Checked now, so that a long run does not end in a file that cannot be written."""

    def parse(text: str) -> Path:
        path = user_path(text)
        if path.is_dir() or not path.parent.is_dir():
            raise argparse.ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
        # A file is replaced through a draft beside it.
        has_room = is_stream(path) or os.access(os.path.dirname(os.path.realpath(path)), os.W_OK)
        if not has_room or (path.exists() and not os.access(path, os.W_OK)):
            raise argparse.ArgumentTypeError(f"{text!r} cannot be written; choose another place")
        if suffixes and path.suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text!r} must end in {' or '.join(suffixes)}")
        return path

    return parse


def check_distinct(files: Mapping[str, Path | None]) -> None:
    """By flag, in the order in which they are read or written."""
    given = [(flag, os.path.realpath(path)) for flag, path in files.items() if path]
    for (earlier, first), (later, second) in combinations(given, 2):
        if first == second:
            raise ValueError(f"{later} would overwrite {earlier}; give each its own file")


def parsed_by(parse: Callable[[str], Parsed]) -> Callable[[str], Parsed]:
    """Shows the parser's own message, which argparse would drop."""

    def argument(text: str) -> Parsed:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return argument


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def whole(text: str) -> int:
    if not text.strip().isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def token_count(text: str) -> int:
    if not (match := re.fullmatch(r"\s*([1-9]\d*)(k?)\s*", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a length; write it like 4096 or 4k")
    return int(match[1]) * (1024 if match[2] else 1)


def amount(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of at least 0")
    return number


def share(text: str) -> float:
    if text.strip().endswith("%"):
        return amount(text.strip()[:-1]) / 100
    if (number := amount(text)) >= 1:
        raise argparse.ArgumentTypeError(f"{text!r} is ambiguous; write a share like 2% or 0.02")
    return number


def json_object(text: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise argparse.ArgumentTypeError(f"""{text!r} is not a JSON object like '{{"name": "value"}}'""")
    return value
