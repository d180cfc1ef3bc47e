"""Long-range look-up: whether the model recalls facts from far back, by depth and length."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from fp4_backend.evals.facts import KINDS, Kind
from fp4_backend.evals.figures import Drift, Figures, TaskResult, drift_figures, joined, measure_drift, score_figures
from fp4_backend.evals.haystack import Haystack, make_haystack
from fp4_backend.evals.settings import LOOKUP_KEYS
from fp4_backend.integrations.vllm.tools.local import ModelFacts
from fp4_backend.integrations.vllm.tools.requests import Predictions, Prefix, Replay

_DEPTHS = ("0-25%", "25-50%", "50-75%", "75-100%")


@dataclass(frozen=True)
class _Answer:
    length: int
    depth: str
    request: int
    rows: slice  # of that request's predictions


class Lookup:
    """The right answers are decoded. One counts if each of its tokens was the likeliest, as greedy decoding needs.

    With `prefill`, each question is a request that finds the document in the prefix cache. Without, one request
    decodes the document and all of its questions.
    """

    def __init__(
        self,
        model: ModelFacts,
        prose: list[int],
        documents: Mapping[int, int],  # how many, by length
        seed: int,
        kind: Kind = KINDS["lookup"],
        *,
        prefill: bool,
        most_keys: int = LOOKUP_KEYS,
        look_alikes: bool = True,
    ) -> None:
        make = partial(make_haystack, model.tokenizer, kind=kind, most_keys=most_keys, look_alikes=look_alikes)
        self.requests: list[Replay] = []
        self._answers = [
            self._ask(make(model.opening(), prose, length, random.Random(f"{seed} {length} {sample}")), length, prefill)
            for length, count in documents.items()
            for sample in range(count)
        ]
        self.size: dict[str, Any] = {
            "questions": (questions := sum(map(len, self._answers))),
            "documents": len(self._answers),
            "lengths": list(documents),
            "prefill": prefill,
            "look_alikes": look_alikes,
        }
        lengths, ease = ", ".join(map(str, documents)), "" if look_alikes else ", without look-alikes"
        self._title = f"{kind.title}: {questions} questions in {len(self._answers)} documents of {lengths} tokens{ease}"

    def _ask(self, haystack: Haystack, length: int, prefill: bool) -> list[_Answer]:
        """Adds its requests."""
        prefix, answers = Prefix(haystack.context), []
        start, scored = len(haystack.context), list[int]()
        for question in haystack.questions:
            depth, rows = _DEPTHS[int(question.depth * len(_DEPTHS))], len(question.answer)
            answers.append(_Answer(length, depth, len(self.requests), slice(len(scored), len(scored) + rows)))
            if prefill:
                self.requests.append(Replay(question.tokens, question.stem, question.answer, prefix))
            else:
                scored += [start + index for index in question.answer]
                start += len(question.tokens)
        if not prefill:
            self.requests.append(Replay(haystack.tokens, 1, scored))
        return answers

    def summarize(self, answers: Mapping[str, list[Predictions]]) -> TaskResult:
        drifts = measure_drift(answers)

        def figures(length: int | None = None, depth: str | None = None) -> Figures:
            chosen = (
                [answer for answer in own if length in (None, answer.length) and depth in (None, answer.depth)]
                for own in self._answers
            )
            return _figures(answers, drifts, [*filter(None, chosen)])

        breakdowns = {
            "length": {str(length): figures(length=length) for length in self.size["lengths"]},
            "depth": {depth: figures(depth=depth) for depth in _DEPTHS},
            "length_and_depth": {
                f"{length} {depth}": figures(length, depth) for length in self.size["lengths"] for depth in _DEPTHS
            },
        }
        filled = {axis: {name: part for name, part in bins.items() if part} for axis, bins in breakdowns.items()}
        return TaskResult(self._title, self.size, figures(), filled)


def _figures(
    predictions: Mapping[str, list[Predictions]], drifts: Mapping[str, list[Drift]], documents: list[list[_Answer]]
) -> Figures:
    if not documents:
        return {}

    def is_found(text: Predictions, rows: slice) -> bool:
        return bool(((text.tokens[rows, 0] == text.tokens[rows, 1]) & np.isfinite(text.logprobs[rows, 0])).all())

    correct = {
        label: [np.array([is_found(texts[each.request], each.rows) for each in own]) for own in documents]
        for label, texts in predictions.items()
    }
    moved = {
        label: [Drift.concatenate([texts[each.request][each.rows] for each in own]) for own in documents]
        for label, texts in drifts.items()
    }
    return joined(score_figures(correct), drift_figures(moved))
