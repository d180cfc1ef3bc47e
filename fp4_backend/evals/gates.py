"""Limits on FP4_STREAM's figures, which turn an evaluation into a check with an exit status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fp4_backend.evals.settings import TASKS

if TYPE_CHECKING:
    from fp4_backend.evals.evaluation import Evaluation

PAGES_READ_GATE = "--max-pages-read"


@dataclass(frozen=True)
class Gate:
    metric: str
    tasks: tuple[str, ...]
    meaning: str
    is_share: bool = False
    is_floor: bool = False
    sign: int = 1


GATES = {
    "--max-kl": Gate("kl", ("perplexity",), "KL on prose, in nats"),
    "--max-lookup-kl": Gate("kl", ("lookup",), "KL on the answers of the look-up, in nats"),
    "--max-kl-ratio": Gate("kl_ratio", ("perplexity", "lookup"), "KL as a multiple of FP8's, on both"),
    "--max-perplexity-increase": Gate("perplexity_change", ("perplexity",), "rise in perplexity", is_share=True),
    "--min-top-token": Gate(
        "same_top_token", ("perplexity",), "top-token agreement on prose", is_share=True, is_floor=True
    ),
    "--max-score-drop": Gate("score_change", ("lookup", "gsm8k"), "fall in a task's score", is_share=True, sign=-1),
    PAGES_READ_GATE: Gate("pages_read", TASKS, "cached pages that a sparse row reads, in each phase", is_share=True),
}


@dataclass(frozen=True)
class Verdict:
    gate: str
    limit: float
    cache: str
    task: str | None  # or a phase. None: no task gave evidence, which fails
    value: float | None
    passed: bool


def check_applicable(limits: Mapping[str, float], tasks: Sequence[str]) -> None:
    for flag in limits:
        if not set(GATES[flag].tasks) & set(tasks):
            raise ValueError(f"{flag} has nothing to judge; add {' or '.join(GATES[flag].tasks)} to --tasks")


def judge(limits: Mapping[str, float], evaluation: "Evaluation") -> list[Verdict]:
    """Each limit against each FP4_STREAM row's measured value. A NaN fails."""
    verdicts = []
    for flag, limit in limits.items():
        if flag == PAGES_READ_GATE:
            verdicts += _judge_pages_read(limit, evaluation)
            continue
        gate = GATES[flag]
        tasks = {name: task for name, task in evaluation.tasks.items() if name in gate.tasks}
        if gate.metric == "score_change":
            tasks = {name: task for name, task in tasks.items() if task.score_is_evidence}
        for cache in evaluation.ours:
            if not tasks:
                verdicts.append(Verdict(flag, limit, cache, None, None, passed=False))
            for name, task in tasks.items():
                value = gate.sign * task.figures[cache][gate.metric].value + 0.0
                verdicts.append(
                    Verdict(flag, limit, cache, name, value, value >= limit if gate.is_floor else value <= limit)
                )
    return verdicts


def _judge_pages_read(limit: float, evaluation: "Evaluation") -> list[Verdict]:
    verdicts = []
    for cache in evaluation.sparse or evaluation.ours:
        shares = evaluation.caches[cache]["pages_read"]
        judged = [Verdict(PAGES_READ_GATE, limit, cache, phase, read, read <= limit) for phase, read in shares.items()]
        verdicts += judged or [Verdict(PAGES_READ_GATE, limit, cache, None, None, passed=False)]
    return verdicts
