"""The look-up's scores by share, read from a report of `fp4-backend eval`."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fp4_backend.integrations.vllm.messages import printable

_VERSION = 1
_MAX_BYTES = 64 << 20
_REMEDY = "write one with `fp4-backend eval MODEL --tasks lookup --preset sparse --json FILE`"


class Score(NamedTuple):
    label: str
    share: float  # 1 for a dense cache
    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Accuracy:
    model: str
    reference: Score  # of the 16-bit cache
    ours: list[Score]  # by rising share


class _UnusableError(Exception):
    """Says what is wrong with a file that could be read."""


def read_accuracy(path: Path) -> Accuracy:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise _UnusableError(f"it is larger than {_MAX_BYTES >> 20} MiB")
        return _accuracy(json.loads(content))  # from bytes, it tells the encoding and drops a BOM
    except _UnusableError as error:
        cause = str(error)
    except OSError as error:
        cause = error.strerror or "it cannot be read"
    except (ValueError, RecursionError):
        cause = "it is not JSON"
    except (LookupError, TypeError, AttributeError):
        cause = "the report is damaged"
    raise ValueError(f"cannot use --accuracy {str(path)!r}: {cause}; {_REMEDY}")


def _accuracy(report: Any) -> Accuracy:
    if not isinstance(report, dict) or report.get("report") != "eval":
        raise _UnusableError("it is no report of eval")
    if report["version"] != _VERSION:
        raise _UnusableError(f"its format is not version {_VERSION}")
    if "lookup" not in report["tasks"]:
        raise _UnusableError("it has no look-up")
    figures, caches = report["tasks"]["lookup"]["figures"], report["caches"]
    shares = {label: cache["options"].get("sparse_share", "off") for label, cache in caches.items() if cache["options"]}
    if all(share == "off" for share in shares.values()):
        raise _UnusableError("it has no row with a sparse_share")
    references = [label for label in ("bf16", "fp16") if label in caches]
    if not references:
        raise _UnusableError("it has no row for a 16-bit cache")
    ours = [_score(label, 1 if share == "off" else share, figures) for label, share in shares.items()]
    ours.sort(key=lambda score: score.share)
    return Accuracy(printable(str(report["model"])), _score(references[0], 1, figures), ours)


def _score(label: str, share: Any, figures: Any) -> Score:
    estimate = figures[label]["score"]
    value = estimate["value"]
    low, high = (value if estimate[bound] is None else estimate[bound] for bound in ("low", "high"))
    if not share or not all(type(number) in (int, float) and 0 <= number <= 1 for number in (share, value, low, high)):
        raise _UnusableError(f"the share or the score of {label!r} is damaged")
    return Score(printable(label), share, value, min(low, value), max(high, value))
