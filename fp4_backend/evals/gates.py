"""Limits on FP4_STREAM's figures, which turn an evaluation into a check with an exit status."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fp4_backend.evals.settings import LOOKUPS, SCORED, TASKS, TEXTS
from fp4_backend.options import RING_DEPTHS

if TYPE_CHECKING:
    from fp4_backend.evals.evaluation import Evaluation

PAGES_READ_GATE = "--max-pages-read"
MIN_TOKENS, MIN_QUESTIONS = 1000, 30
# What makes each task larger.
SIZE_FLAGS = {"perplexity": "--samples", "replies": "--replies", "gsm8k": "--problems"}
SIZE_FLAGS |= dict.fromkeys(LOOKUPS, "--lookup-samples")


@dataclass(frozen=True)
class Gate:
    metric: str
    tasks: tuple[str, ...]
    meaning: str
    is_share: bool = False
    is_floor: bool = False
    sign: int = 1


GATES = {
    "--max-kl": Gate("kl", TEXTS, "KL on prose and on replies, in nats"),
    "--max-lookup-kl": Gate("kl", ("lookup",), "KL on the answers of the lookup task, in nats"),
    "--max-kl-ratio": Gate(
        "kl_ratio", (*TEXTS, "lookup"), "KL as a multiple of FP8's, on prose, replies and the lookup task"
    ),
    "--max-perplexity-increase": Gate("perplexity_change", TEXTS, "rise in perplexity", is_share=True),
    "--min-top-token": Gate("same_top_token", TEXTS, "top-token agreement", is_share=True, is_floor=True),
    "--max-score-drop": Gate("score_change", SCORED, "fall in a task's score", is_share=True, sign=-1),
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
    cause: str | None = None  # why it fails whatever its value


def check_applicable(limits: Mapping[str, float], tasks: Sequence[str]) -> None:
    for flag in limits:
        if not set(GATES[flag].tasks) & set(tasks):
            raise ValueError(f"{flag} has nothing to judge; add {' or '.join(GATES[flag].tasks)} to --tasks")


def shortfall(task: str, size: Mapping[str, Any]) -> str | None:
    """Why a task of this size is too small for a gate to pass on it, with the remedy."""
    if task == "perplexity" and size.get("prefill"):
        found, least, unit, remedy = size["scored_tokens"], MIN_TOKENS, "tokens", "--samples, --length or --text"
    elif task == "perplexity":
        ring = RING_DEPTHS[-1]  # a sample's first tokens read a finer cache
        found, least = size["samples"] * (size["length"] - ring), MIN_TOKENS
        unit, remedy = f"tokens beyond each sample's first {ring}", "--samples, --length or --text"
    elif task == "replies":
        found, least, unit, remedy = size["scored_tokens"], MIN_TOKENS, "tokens of replies", "--replies or --text"
    else:
        unit, remedy = "problems" if task == "gsm8k" else "questions", SIZE_FLAGS[task]
        found, least = size[unit], MIN_QUESTIONS
    return f"{found} {unit} are too few to judge; give {least} or more with {remedy}" if found < least else None


def shortfalls(limits: Mapping[str, float], sizes: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """By task, of those that the limits would judge."""
    judged = {task for flag in limits if flag != PAGES_READ_GATE for task in GATES[flag].tasks}
    return {task: cause for task, size in sizes.items() if task in judged and (cause := shortfall(task, size))}


def judge(limits: Mapping[str, float], evaluation: "Evaluation") -> list[Verdict]:
    """Each limit against each FP4_STREAM row's measured value. A NaN fails, and so does too small a task."""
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
                if (found := task.figures[cache].get(gate.metric)) is None:
                    verdicts.append(
                        Verdict(flag, limit, cache, name, None, False, "a cache to compare with is missing")
                    )
                    continue
                value, cause = gate.sign * found.value + 0.0, shortfall(name, task.size)
                is_within = value >= limit if gate.is_floor else value <= limit
                verdicts.append(Verdict(flag, limit, cache, name, value, is_within and not cause, cause))
    return verdicts


def _judge_pages_read(limit: float, evaluation: "Evaluation") -> list[Verdict]:
    verdicts = []
    for cache in evaluation.sparse or evaluation.ours:
        shares = evaluation.caches[cache]["pages_read"]
        judged = [Verdict(PAGES_READ_GATE, limit, cache, phase, read, read <= limit) for phase, read in shares.items()]
        verdicts += judged or [Verdict(PAGES_READ_GATE, limit, cache, None, None, passed=False)]
    return verdicts
