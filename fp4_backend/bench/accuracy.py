"""The look-up's scores by share, read from a report of `fp4-backend eval`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from fp4_backend.bench.stored_report import UnusableError, read_report
from fp4_backend.integrations.vllm.tools.messages import printable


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


def read_accuracy(path: Path) -> Accuracy:
    return read_report(path, "eval", _accuracy, name="--accuracy", command="eval MODEL --tasks lookup --preset sparse")


def _accuracy(report: Any) -> Accuracy:
    if "lookup" not in report["tasks"]:
        raise UnusableError("it has no look-up")
    figures, caches = report["tasks"]["lookup"]["figures"], report["caches"]
    shares = {label: cache["options"].get("sparse_share", "off") for label, cache in caches.items() if cache["options"]}
    if all(share == "off" for share in shares.values()):
        raise UnusableError("it has no row with a sparse_share")
    references = [label for label in ("bf16", "fp16") if label in caches]
    if not references:
        raise UnusableError("it has no row for a 16-bit cache")
    ours = [_score(label, 1 if share == "off" else share, figures) for label, share in shares.items()]
    ours.sort(key=lambda score: score.share)
    return Accuracy(printable(str(report["model"])), _score(references[0], 1, figures), ours)


def _score(label: str, share: Any, figures: Any) -> Score:
    estimate = figures[label]["score"]
    value = estimate["value"]
    low, high = (value if estimate[bound] is None else estimate[bound] for bound in ("low", "high"))
    if not share or not all(type(number) in (int, float) and 0 <= number <= 1 for number in (share, value, low, high)):
        raise UnusableError(f"the share or the score of {label!r} is damaged")
    return Score(printable(label), share, value, min(low, value), max(high, value))
