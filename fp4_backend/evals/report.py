"""An evaluation as tables, and as data for a JSON report."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tabulate import tabulate

from fp4_backend.evals.evaluation import Evaluation
from fp4_backend.evals.figures import EVIDENCE_SCORE, TaskResult
from fp4_backend.evals.gates import GATES, Verdict
from fp4_backend.evals.stats import CONFIDENCE, Estimate
from fp4_backend.integrations.vllm.tools.messages import printable

_SHORT_SAMPLE = 512


@dataclass(frozen=True)
class Column:
    heading: str
    style: str
    unit: float = 1

    def show(self, estimate: Estimate | None) -> str:
        if estimate is None:
            return ""
        value, low, high = (format(number * self.unit, self.style) for number in vars(estimate).values())
        return value if math.isnan(estimate.low) else f"{value} [{low}, {high}]"


COLUMNS = {
    "perplexity": Column("perplexity", ".2f"),
    "perplexity_change": Column("change, %", "+.2f", 100),
    "score": Column("score, %", ".1f", 100),
    "score_change": Column("change, points", "+.1f", 100),
    "kl": Column("KL, nats", ".5f"),
    "kl_ratio": Column("KL / FP8's", ".2f"),
    "same_top_token": Column("same top token, %", ".1f", 100),
}


def render(evaluation: Evaluation, verdicts: Sequence[Verdict]) -> str:
    setup = evaluation.setup
    lines = [f"{printable(evaluation.model)} in {setup['dtype']} on {setup['device']}"]
    for label, cache in evaluation.caches.items():
        smoothing = f", smoothing: {' and '.join(cache['smoothing'])}" if cache["smoothing"] else ""
        shares = " and ".join(f"{share:.1%} in {phase}" for phase, share in cache["pages_read"].items())
        lines.append(f"  {label}: {cache['backend']}{smoothing}{shares and f', pages read: {shares}'}")
    compared = all(task.has_reference for task in evaluation.tasks.values())
    changes = f"Changes are from {next(iter(evaluation.caches))}. " if compared else ""
    lines.append(f"{changes}Brackets hold {CONFIDENCE:.0%} intervals.")
    parts = ["\n".join(lines), *map(_render_task, evaluation.tasks.values())]
    parts += ["\n".join(extra) for extra in (_notes(evaluation), [*map(_render_verdict, verdicts)]) if extra]
    return "\n\n".join(parts)


def as_data(evaluation: Evaluation, verdicts: Sequence[Verdict]) -> dict[str, Any]:
    data = asdict(evaluation)
    for name, task in evaluation.tasks.items():
        if task.score_is_evidence is not None:
            data["tasks"][name]["score_is_evidence"] = task.score_is_evidence
            within = {label: task.within_reference_interval(label) for label in task.figures}
            data["tasks"][name]["within_reference_interval"] = within
    passed = not evaluation.unfinished and all(verdict.passed for verdict in verdicts)
    data |= {"gates": [asdict(verdict) for verdict in verdicts], "passed": passed}
    return _without_nan(data)


def _render_task(task: TaskResult) -> str:
    metrics = [metric for metric in COLUMNS if any(metric in row for row in task.figures.values())]
    rows = [
        [label, *(COLUMNS[metric].show(row.get(metric)) for metric in metrics)] for label, row in task.figures.items()
    ]
    lines = [task.title, _table(["cache", *(COLUMNS[metric].heading for metric in metrics)], rows)]
    for axis in "length", "depth":
        if len(bins := task.breakdowns.get(axis, {})) > 1:
            rows = [
                [label, *(COLUMNS["score"].show(part[label]["score"]) for part in bins.values())]
                for label in task.figures
            ]
            lines += ["", _table([f"score by {axis}, %", *bins], rows)]
    reference, *others = task.figures
    if task.score_is_evidence:
        outside = [label for label in others if not task.within_reference_interval(label)]
        lines.append(f"Scores outside {reference}'s interval: {'; '.join(outside) or 'none'}.")
    elif task.score_is_evidence is not None:
        lines.append(f"These scores are no evidence: {reference} itself scores {EVIDENCE_SCORE:.0%} or less.")
    return "\n".join(lines)


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return tabulate(rows, headings, disable_numparse=True)


def _notes(evaluation: Evaluation) -> list[str]:
    notes = [f"Not run: {name}: {cause}." for name, cause in evaluation.skipped.items()]
    notes += [f"No row for {label}: {printable(cause).rstrip('.')}." for label, cause in evaluation.unfinished.items()]
    for label in evaluation.sparse:
        if min(evaluation.caches[label]["pages_read"].values(), default=1) == 1:
            notes.append(f"{label} skipped no page, so its figures say nothing of sparsity. Use longer contexts.")
    prefilled = [name for name, task in evaluation.tasks.items() if name == "gsm8k" or task.size.get("prefill")]
    for label, cache in evaluation.caches.items():
        if (cache["options"] or {}).get("native_prefill"):
            shown_by = f"only {' and '.join(prefilled)} can" if prefilled else "no task of this run can"
            notes.append(f"In {label}, {shown_by} show what the all-FP4 prefill loses.")
    if "perplexity" in evaluation.tasks and evaluation.tasks["perplexity"].size["length"] < _SHORT_SAMPLE:
        notes.append(f"Samples below {_SHORT_SAMPLE} tokens flatter FP4_STREAM, whose latest tokens are finer.")
    return notes


def _render_verdict(verdict: Verdict) -> str:
    style = ".2%" if GATES[verdict.gate].is_share else ".4g"
    found = "" if verdict.value is None else f"{verdict.value:{style}} on {verdict.task}"
    found = ", but ".join(filter(None, [found, verdict.cause])) or "no task gave evidence"
    outcome = "Passed" if verdict.passed else "FAILED"
    return f"{outcome} {verdict.gate} {verdict.limit:{style}}: {verdict.cache}: {found}"


def _without_nan(data: Any) -> Any:
    """JSON has no such numbers."""
    if isinstance(data, dict):
        return {name: _without_nan(value) for name, value in data.items()}
    if isinstance(data, list | tuple):
        return [_without_nan(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
