"""What the tasks measure, and the comparisons with the 16-bit cache that they share."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
import torch

from fp4_backend.evals import stats
from fp4_backend.evals.settings import FP8, OURS
from fp4_backend.evals.stats import Estimate
from fp4_backend.integrations.vllm.tools.requests import Predictions, Request

EVIDENCE_SCORE = 0.2  # where the 16-bit cache scores less, a cache has too little to lose
_LEAST_MASS = 1e-6  # what FP32 log-probabilities can resolve of the remainder

Figures = dict[str, dict[str, Estimate]]  # by the cache's label, the reference first, then by metric


@dataclass(frozen=True)
class TaskResult:
    title: str
    size: dict[str, Any]
    figures: Figures
    breakdowns: dict[str, dict[str, Figures]] = field(default_factory=dict)  # by axis, then by bin
    has_reference: bool = True  # or its engine did not finish

    @property
    def reference(self) -> dict[str, Estimate]:
        return next(iter(self.figures.values()))

    @property
    def score_is_evidence(self) -> bool | None:
        if not self.has_reference or "score" not in self.reference:
            return None
        return self.reference["score"].value > EVIDENCE_SCORE

    def within_reference_interval(self, label: str) -> bool:
        return self.reference["score"].low <= self.figures[label]["score"].value <= self.reference["score"].high


class Task(Protocol):
    @property
    def requests(self) -> Sequence[Request]: ...

    @property
    def size(self) -> dict[str, Any]: ...

    def summarize(self, answers: Mapping[str, list[Any]]) -> TaskResult:
        """`answers` has one for each request, by the cache's label, the reference first."""


def summarize_apart(task: Task, answers: Mapping[str, list[Any]]) -> TaskResult:
    """The figures that need no reference."""
    results = {label: task.summarize({label: own}) for label, own in answers.items()}
    figures = {label: result.figures[label] for label, result in results.items()}
    return replace(next(iter(results.values())), figures=figures, breakdowns={}, has_reference=False)


@dataclass(frozen=True)
class Drift:
    """How far one text's predictions moved, token by token."""

    kl: np.ndarray
    same_top: np.ndarray

    def __getitem__(self, tokens: Any) -> "Drift":
        return Drift(self.kl[tokens], self.same_top[tokens])

    @staticmethod
    def concatenate(parts: Sequence["Drift"]) -> "Drift":
        return Drift(np.concatenate([part.kl for part in parts]), np.concatenate([part.same_top for part in parts]))


def measure_drift(answers: Mapping[str, list[Predictions]]) -> dict[str, list[Drift]]:
    reference, *others = answers
    return {
        label: [
            Drift(kl_divergence(exact, moved), exact.tokens[:, 1] == moved.tokens[:, 1])
            for exact, moved in zip(answers[reference], answers[label], strict=True)
        ]
        for label in others
    }


def kl_divergence(exact: Predictions, moved: Predictions) -> np.ndarray:
    """KL(exact || moved) in nats, over the tokens that both list, with all others as one outcome.

    Merging outcomes never raises a divergence, so this bounds the whole vocabulary's from below.
    """
    tokens, order = torch.from_numpy(moved.tokens[:, 1:]).sort()
    wanted = torch.from_numpy(exact.tokens[:, 1:]).contiguous()
    found = torch.searchsorted(tokens, wanted).clamp_max(tokens.shape[1] - 1)
    shared = tokens.gather(1, found) == wanted
    listed = exact.logprobs[:, 1:], moved.logprobs[:, 1:]
    exact_mass, moved_mass = (torch.from_numpy(logprobs).double().exp() for logprobs in listed)
    masses = [mass * shared for mass in (exact_mass, moved_mass.gather(1, order.gather(1, found)))]
    p, q = (torch.cat([mass, (1 - mass.sum(1, keepdim=True)).clamp_min(_LEAST_MASS)], 1) for mass in masses)
    return (torch.xlogy(p, p) - torch.xlogy(p, q) - p + q).sum(1).clamp_min(0).numpy()


def drift_figures(drifts: Mapping[str, list[Drift]]) -> Figures:
    figures: Figures = {}
    for label, texts in drifts.items():
        figures[label] = {
            "kl": stats.mean([text.kl for text in texts]).clip(0),
            "same_top_token": stats.rate([text.same_top for text in texts]),
        }
        if label != FP8 and FP8 in drifts:
            ours, theirs = ([text.kl.sum() for text in drifts[side]] for side in (label, FP8))
            figures[label]["kl_ratio"] = stats.ratio(ours, theirs).clip(0)
    return figures


def score_figures(correct: Mapping[str, list[np.ndarray]]) -> Figures:
    """From whether each question was answered right, in groups that share a context."""
    reference, *others = correct
    figures = {label: {"score": stats.share(np.concatenate(groups))} for label, groups in correct.items()}
    for label in others:
        figures[label]["score_change"] = stats.paired(correct[label], correct[reference])
    ours = [label for label in others if label.split()[0] == OURS]
    for label in ours[1:]:
        figures[label]["score_change_from_fp4"] = stats.paired(correct[label], correct[ours[0]])
    return figures


def joined(first: Figures, second: Figures) -> Figures:
    return {label: metrics | second.get(label, {}) for label, metrics in first.items()}
