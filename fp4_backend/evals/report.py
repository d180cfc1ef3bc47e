"""An evaluation as tables, and as data for a JSON report."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tabulate import tabulate

from fp4_backend.evals.advice import Advice
from fp4_backend.evals.evaluation import Evaluation
from fp4_backend.evals.figures import TaskResult
from fp4_backend.evals.gates import GATES, Verdict
from fp4_backend.evals.settings import TEXTS
from fp4_backend.evals.stats import CONFIDENCE, Estimate
from fp4_backend.integrations.vllm.tools.messages import printable

_SHORT_SAMPLE = 512
_MOST_HITS = 0.5  # pages that are not full are never hit
_MOST_CUT_OFF = 0.2
_OUTCOMES = {"holds": "Holds", "unproven": "Unproven", "loses": "LOSES"}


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
    "score_change_from_fp4": Column("from 1st FP4 row", "+.1f", 100),
    "answer_tokens": Column("tokens an answer", ".0f"),
    "cut_off": Column("cut off, %", ".1f", 100),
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
    parts = [_render_advice(evaluation.verdict)] if evaluation.verdict else []
    parts += [_render_overview(evaluation), "\n".join(lines), *map(_render_task, evaluation.tasks.values())]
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


def _render_advice(advice: Advice) -> str:
    lines = [f"Verdict: {advice.summary}", *([f"    {advice.command}"] if advice.command else [])]
    lines += [f"  {_OUTCOMES[each.outcome]}: {labels}: {each.reason}." for each, labels in _grouped(advice.caches)]
    lines += [f"  Not judged: {tasks}: {cause}." for cause, tasks in _grouped(advice.not_judged)]
    return "\n".join(map(printable, lines))


def _grouped(named: Mapping[str, Any]) -> list[tuple[Any, str]]:
    """Each value once, with its names."""
    return [
        (value, ", ".join(name for name in named if named[name] == value)) for value in dict.fromkeys(named.values())
    ]


def _render_overview(evaluation: Evaluation) -> str:
    """The chief figure of each task."""
    weak = evaluation.verdict.not_judged if evaluation.verdict else {}
    units = {name: "KL x 1000" if name in TEXTS else "score, %" for name in evaluation.tasks}
    headings = [f"{name}{'*' * (name in weak)}\n{unit}" for name, unit in units.items()]
    rows = []
    for label, cache in evaluation.caches.items():
        rows.append([label, f"{cache['token_bytes']:,.0f}" if cache["token_bytes"] else ""])
        for name, task in evaluation.tasks.items():
            metric, unit = ("kl", 1000) if name in TEXTS else ("score", 100)
            found = task.figures[label].get(metric)
            rows[-1].append(f"{unit * found.value:.1f}" if found else "")
    return _table(["\ncache", "bytes\na token", *headings], rows) + "\n* Not judged." * bool(weak)


def _render_task(task: TaskResult) -> str:
    metrics = [metric for metric in COLUMNS if any(metric in row for row in task.figures.values())]
    rows = [
        [label, *(COLUMNS[metric].show(row.get(metric)) for metric in metrics)] for label, row in task.figures.items()
    ]
    lines = [task.title, _table(["cache", *(COLUMNS[metric].heading for metric in metrics)], rows)]
    if len(bins := task.breakdowns.get("length", {})) > 1:
        reference, *others = task.figures
        shown = [(f"{reference}: score, %", reference, "score")]
        shown += [(f"{label}: change", label, "score_change") for label in others]
        rows = [
            [heading, *(COLUMNS[metric].show(part[label][metric]) for part in bins.values())]
            for heading, label, metric in shown
        ]
        lines += ["", _table(["by length", *bins], rows)]
    if len(task.size.get("contexts", ())) > 1 and (bins := task.breakdowns.get("position", {})):
        for metric in "kl", "kl_ratio":
            cells = {label: [part.get(label, {}).get(metric) for part in bins.values()] for label in task.figures}
            rows = [[label, *map(COLUMNS[metric].show, own)] for label, own in cells.items() if any(own)]
            lines += ["", _table([f"{COLUMNS[metric].heading}, at", *bins], rows)]
    return "\n".join(lines)


def _table(headings: list[str], rows: list[list[str]]) -> str:
    return tabulate(rows, headings, disable_numparse=True)


def _notes(evaluation: Evaluation) -> list[str]:
    notes = [f"Not run: {name}: {cause}." for name, cause in evaluation.skipped.items()]
    missing = evaluation.unfinished | evaluation.left_out
    notes += [f"No row for {labels}: {printable(cause).rstrip('.')}." for cause, labels in _grouped(missing)]
    if "gsm8k" in evaluation.tasks and (share := evaluation.tasks["gsm8k"].reference["cut_off"].value) > _MOST_CUT_OFF:
        notes.append(
            f"{share:.0%} of {next(iter(evaluation.caches))}'s GSM8K answers were cut off. Raise --max-tokens."
        )
    for label in evaluation.sparse:
        if min(evaluation.caches[label]["pages_read"].values(), default=1) == 1:
            notes.append(f"{label} skipped no page, so its figures say nothing of sparsity. Use longer contexts.")
    for label, cache in evaluation.caches.items():
        if (hits := cache["prefix_hits"]) is not None and hits < _MOST_HITS:
            notes.append(f"{label} found only {hits:.0%} of the documents in its prefix cache, and prefilled the rest.")
    prefilled = [name for name, task in evaluation.tasks.items() if task.size.get("prefill", True)]
    for label, cache in evaluation.caches.items():
        if (cache["options"] or {}).get("native_prefill"):
            shown_by = f"only {', '.join(prefilled)} can" if prefilled else "no task of this run can"
            notes.append(f"In {label}, {shown_by} show what the all-FP4 prefill loses.")
    prose = evaluation.tasks.get("perplexity")
    if prose and not prose.size["prefill"] and prose.size["length"] < _SHORT_SAMPLE:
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
