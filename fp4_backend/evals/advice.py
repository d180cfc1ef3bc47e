"""What an evaluation means for a rollout: whether each cache keeps the model's answers, and which to serve."""

import json
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from fp4_backend.evals.figures import EVIDENCE_SCORE, TaskResult
from fp4_backend.evals.gates import SIZE_FLAGS, shortfall
from fp4_backend.evals.settings import LOOKUPS
from fp4_backend.evals.stats import Estimate
from fp4_backend.options import BACKEND_NAME, OPTIONS_KEY

# Of a score, or as a rise in perplexity. Demanding more than 0 keeps chance from condemning a cache on one of many
# figures, and a length must lose more still, since there are more of those.
SMALL_LOSS, LARGE_LOSS = 0.01, 0.1

Row = Mapping[str, Any]  # a cache as the report describes it


@dataclass(frozen=True)
class Finding:
    outcome: Literal["holds", "unproven", "loses"]
    reason: str


@dataclass(frozen=True)
class Advice:
    summary: str
    use: str | None = None  # the label of one of our rows
    command: str | None = None
    caches: dict[str, Finding] = field(default_factory=dict)
    not_judged: dict[str, str] = field(default_factory=dict)  # why, by task


@dataclass(frozen=True)
class _Change:
    task: str
    estimate: Estimate
    is_score: bool
    length: str | None = None

    @property
    def loss(self) -> Estimate:
        value, low, high = vars(self.estimate).values()
        return Estimate(-value, -high, -low) if self.is_score else self.estimate

    @property
    def is_clear_loss(self) -> bool:
        return not math.isfinite(self.loss.value) or self.loss.low > (LARGE_LOSS if self.length else SMALL_LOSS)

    def __str__(self) -> str:
        value, low, high = (f"{100 * number:+.1f}" for number in vars(self.estimate).values())
        if not self.is_score:
            return f"perplexity {value}% [{low}, {high}]{'' if self.task == 'perplexity' else f' on {self.task}'}"
        return f"{self.task} {value} points [{low}, {high}]{f' at {self.length} tokens' if self.length else ''}"


def advise(model: str, caches: Mapping[str, Row], tasks: Mapping[str, TaskResult]) -> Advice:
    """`caches` has the reference first, if it finished."""
    ours = [label for label, row in caches.items() if row["options"]]
    if not ours or not all(task.has_reference for task in tasks.values()):
        return Advice(f"There is none, since the {'16-bit' if ours else BACKEND_NAME} engine did not finish.")
    reference = next(iter(caches))
    not_judged = {name: cause for name, task in tasks.items() if (cause := _why_not_judged(name, task, reference))}
    judged = [name for name in tasks if name not in not_judged]
    order = [*ours, *(label for label in caches if label not in (reference, *ours))]
    findings = {label: _assess(label, caches[label], tasks, judged) for label in order}
    holding, losing = ([row for row in ours if findings[row].outcome == outcome] for outcome in ("holds", "loses"))
    # A sparse row can at best equal its dense one, so it is an option for speed and never the first choice.
    use = min(holding, key=lambda label: (is_sparse(caches[label]), caches[label]["token_bytes"] or 0), default=None)
    if use:
        longest = max(max(tasks[name].size["lengths"]) for name in judged if name in LOOKUPS)
        summary = f"Use {BACKEND_NAME} with {_name(caches[use])}. No loss shows, at up to {longest:,} tokens."
    elif losing == ours:
        summary = f"Do not switch: {BACKEND_NAME} loses accuracy on this model, in every form that was measured."
    else:
        summary = "This run has too little data to choose a preset."
    if losing and losing != ours:
        summary += f" Do not use {' or '.join(_name(caches[label]) for label in losing)}."
    return Advice(summary, use, _command(model, caches[use]) if use else None, findings, not_judged)


def is_sparse(row: Row) -> bool:
    return (row["options"] or {}).get("sparse_share", "off") != "off"


def _why_not_judged(name: str, task: TaskResult, reference: str) -> str | None:
    if cause := shortfall(name, task.size):
        return cause
    return f"{reference} itself scores {EVIDENCE_SCORE:.0%} or less" if task.score_is_evidence is False else None


def _assess(label: str, row: Row, tasks: Mapping[str, TaskResult], judged: list[str]) -> Finding:
    """Any task can show a loss, but only the `judged` can show that there is none."""
    changes = sorted(_changes(label, tasks), key=lambda change: (bool(change.length), -change.loss.value))
    lost: dict[str, _Change] = {}
    for change in changes:
        if change.is_clear_loss:
            lost.setdefault(change.task, change)
    if lost:
        return Finding("loses", "; ".join(map(str, lost.values())))
    whole = [change for change in changes if change.task in judged and not change.length]
    doubts = [
        change
        for change in whole
        if not change.loss.high <= LARGE_LOSS or (change.loss.low > 0 and change.loss.value > SMALL_LOSS)
    ]
    if doubts:
        flags = " and ".join(dict.fromkeys(SIZE_FLAGS[change.task] for change in doubts))
        return Finding("unproven", f"a loss is not ruled out: {'; '.join(map(str, doubts))}. Raise {flags}")
    if not set(judged) & set(LOOKUPS):
        return Finding("unproven", "only a look-up shows what a cache forgets, and none could be judged")
    if is_sparse(row) and min(row["pages_read"].values(), default=1) == 1:
        return Finding("unproven", "it skipped no page. Use longer contexts")
    return Finding("holds", f"no clear loss; its weakest figure is {max(whole, key=lambda change: change.loss.high)}")


def _changes(label: str, tasks: Mapping[str, TaskResult]) -> Iterator[_Change]:
    for name, task in tasks.items():
        is_score = "score" in task.reference
        yield _Change(name, task.figures[label]["score_change" if is_score else "perplexity_change"], is_score)
        for length, figures in task.breakdowns.get("length", {}).items():
            yield _Change(name, figures[label]["score_change"], is_score, length)


def _name(row: Row) -> str:
    given = row["given_options"]
    if given.keys() <= {"preset"}:
        return f"the preset {given.get('preset', 'default')!r}"
    return f"the options {json.dumps(given)}"


def _command(model: str, row: Row) -> str:
    is_default = row["given_options"] in ({}, {"preset": "default"})
    extra = [] if is_default else ["--additional-config", json.dumps({OPTIONS_KEY: row["given_options"]})]
    return shlex.join(["vllm", "serve", model, "--attention-backend", BACKEND_NAME, *extra])
