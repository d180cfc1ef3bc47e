"""Long-range look-up: whether the model recalls codes from far back, by depth and length."""

import random
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from fp4_backend.evals.figures import Drift, Figures, TaskResult, drift_figures, joined, measure_drift, score_figures
from fp4_backend.evals.haystack import make_haystack
from fp4_backend.evals.settings import MAX_LOOKUP_KEYS
from fp4_backend.integrations.vllm.tools.local import ModelFacts
from fp4_backend.integrations.vllm.tools.replay import Predictions, Replay

_DEPTHS = ("0-25%", "25-50%", "50-75%", "75-100%")


class Lookup:
    """The questions and their right answers are decoded.

    An answer counts if each of its tokens was the likeliest, which is when greedy decoding gives it.
    """

    def __init__(
        self,
        model: ModelFacts,
        prose: list[int],
        lengths: Sequence[int],
        samples: int,
        seed: int,
        *,
        prefill: bool,
        most_keys: int = MAX_LOOKUP_KEYS,
        look_alikes: bool = True,
    ) -> None:
        self.lengths, self.look_alikes = sorted(set(lengths)), look_alikes
        make = partial(make_haystack, model.tokenizer, most_keys=most_keys, look_alikes=look_alikes)
        self.haystacks = [
            make(model.opening(), prose, length, random.Random(f"{seed} {length} {sample}"))
            for length in self.lengths
            for sample in range(samples)
        ]
        self.requests = [
            Replay(
                haystack.tokens,
                prefilled=haystack.context_length if prefill else 1,
                scored=[position for question in haystack.questions for position in question.positions],
            )
            for haystack in self.haystacks
        ]
        self.size = {
            "questions": sum(len(haystack.questions) for haystack in self.haystacks),
            "documents": len(self.haystacks),
            "lengths": self.lengths,
            "prefill": prefill,
            "look_alikes": look_alikes,
        }

    def summarize(self, answers: Mapping[str, list[Predictions]]) -> TaskResult:
        drifts = measure_drift(answers)

        def figures(length: int | None = None, depth: str | None = None) -> Figures:
            return _figures(answers, drifts, self._rows(length, depth))

        breakdowns = {
            "length": {str(length): figures(length=length) for length in self.lengths},
            "depth": {depth: figures(depth=depth) for depth in _DEPTHS},
            "length_and_depth": {
                f"{length} {depth}": figures(length, depth) for length in self.lengths for depth in _DEPTHS
            },
        }
        lengths = ", ".join(map(str, self.lengths))
        kind = "" if self.look_alikes else ", without look-alikes"
        return TaskResult(
            f"Look-up: {self.size['questions']} questions in {len(self.haystacks)} documents of {lengths} tokens{kind}",
            self.size,
            figures(),
            {axis: {name: part for name, part in bins.items() if part} for axis, bins in breakdowns.items()},
        )

    def _rows(self, length: int | None, depth: str | None) -> dict[int, list[np.ndarray]]:
        """For each document with such questions, the rows of their answers among its predictions."""
        selected: dict[int, list[np.ndarray]] = {}
        for index, haystack in enumerate(self.haystacks):
            if length not in (None, len(haystack.tokens)):
                continue
            for question in haystack.questions:
                its_depth = _DEPTHS[int(question.depth * len(_DEPTHS))]
                if depth in (None, its_depth):
                    rows = np.searchsorted(self.requests[index].scored, question.positions)
                    selected.setdefault(index, []).append(rows)
        return selected


def _figures(
    answers: Mapping[str, list[Predictions]], drifts: Mapping[str, list[Drift]], rows: dict[int, list[np.ndarray]]
) -> Figures:
    if not rows:
        return {}

    def found(text: Predictions, questions: list[np.ndarray]) -> np.ndarray:
        likeliest = (text.tokens[:, 0] == text.tokens[:, 1]) & np.isfinite(text.logprobs[:, 0])
        return np.array([likeliest[question].all() for question in questions])

    correct = {label: [found(texts[index], rows[index]) for index in rows] for label, texts in answers.items()}
    moved = {label: [texts[index][np.concatenate(rows[index])] for index in rows] for label, texts in drifts.items()}
    return joined(score_figures(correct), drift_figures(moved))
