"""Perplexity, KL and top-token agreement on prose."""

from collections.abc import Mapping
from itertools import pairwise

import numpy as np

from fp4_backend.evals import stats
from fp4_backend.evals.figures import Figures, TaskResult, drift_figures, joined, measure_drift
from fp4_backend.integrations.vllm.tools.replay import Predictions, Replay

_POSITION_BINS = 8


class Perplexity:
    def __init__(self, samples: list[list[int]]) -> None:
        self.requests = [Replay(tokens, prefilled=1, scored=range(1, len(tokens))) for tokens in samples]
        count, length = len(samples), len(samples[0])
        self.size = {"samples": count, "length": length, "scored_tokens": count * (length - 1)}

    def summarize(self, answers: Mapping[str, list[Predictions]]) -> TaskResult:
        losses = {label: [-text.logprobs[:, 0] for text in texts] for label, texts in answers.items()}
        figures: Figures = {label: {"perplexity": stats.mean(texts).map(np.exp)} for label, texts in losses.items()}
        reference, *others = losses
        for label in others:
            changes = [ours - theirs for ours, theirs in zip(losses[label], losses[reference], strict=True)]
            figures[label]["perplexity_change"] = stats.mean(changes).map(np.expm1)

        drifts = measure_drift(answers)
        samples, length = self.size["samples"], self.size["length"]
        by_position = {
            str(stop): drift_figures({label: [text[start:stop] for text in texts] for label, texts in drifts.items()})
            for start, stop in pairwise(length * part // _POSITION_BINS for part in range(_POSITION_BINS + 1))
        }
        return TaskResult(
            f"Perplexity: {samples} x {length} tokens",
            self.size,
            joined(figures, drift_figures(drifts)),
            {"position": by_position},
        )
