"""Reading back the JSON report of one of our commands."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from fp4_backend.options import check_file

REPORT_VERSION = 1
_MAX_BYTES = 64 << 20

Content = TypeVar("Content")


class UnusableError(Exception):
    """Says what is wrong with a report that could be read."""


def read_report(path: Path, kind: str, extract: Callable[[Any], Content], *, name: str, command: str) -> Content:
    """What `extract` takes from it. Any fault becomes one line, with the file's `name` and the `command` to run."""
    try:
        report = _read_json(path)
        if not isinstance(report, dict) or report.get("report") != kind:
            raise UnusableError(f"it is no report of {kind}")
        if report["version"] != REPORT_VERSION:
            raise UnusableError(f"its format is not version {REPORT_VERSION}")
        return extract(report)
    except UnusableError as error:
        cause = str(error)
    except OSError as error:
        cause = error.strerror or "it cannot be read"
    except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
        cause = "the report is damaged"
    raise ValueError(f"cannot use {name} {str(path)!r}: {cause}; write one with `fp4-backend {command} --json FILE`")


def _read_json(path: Path) -> Any:
    try:
        check_file(path, _MAX_BYTES)
    except ValueError as error:
        raise UnusableError(error) from None
    if not (content := path.read_bytes()):
        raise UnusableError("it is empty")
    try:
        return json.loads(content)  # from bytes, it tells the encoding and drops a BOM
    except (ValueError, RecursionError):
        raise UnusableError("it is not JSON") from None
