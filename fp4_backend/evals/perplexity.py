"""Perplexity, KL and top-token agreement on given text: prose, or the replies of a chat log."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from fp4_backend.evals import stats
from fp4_backend.evals.chat import Exchange
from fp4_backend.evals.figures import Drift, Figures, TaskResult, drift_figures, joined, measure_drift
from fp4_backend.integrations.vllm.tools.requests import Predictions, Replay

_POSITION_BINS = 8


class Perplexity:
    def __init__(self, samples: list[list[int]]) -> None:
        self.requests = [Replay(tokens, prefilled=1, scored=range(1, len(tokens))) for tokens in samples]
        count, length = len(samples), len(samples[0])
        self.size = {"samples": count, "length": length, "scored_tokens": count * (length - 1)}

    def summarize(self, answers: Mapping[str, list[Predictions]]) -> TaskResult:
        drifts = measure_drift(answers)
        samples, length = self.size["samples"], self.size["length"]
        by_position = {
            str(stop): drift_figures({label: [text[start:stop] for text in texts] for label, texts in drifts.items()})
            for start, stop in pairwise(length * part // _POSITION_BINS for part in range(_POSITION_BINS + 1))
        }
        title = f"Prose: {samples} x {length} tokens"
        return TaskResult(title, self.size, _text_figures(answers, drifts), {"position": by_position})


class Replies:
    """A prompt's last token is decoded, so that the reply's first is predicted from the cache too."""

    def __init__(self, exchanges: Sequence[Exchange]) -> None:
        self.requests = [
            Replay(prompt + reply, len(prompt) - 1, range(len(prompt), len(prompt) + len(reply)))
            for prompt, reply in exchanges
        ]
        self.size = {
            "replies": len(exchanges),
            "scored_tokens": sum(len(reply) for _, reply in exchanges),
            "longest_prompt": max(len(prompt) for prompt, _ in exchanges),
        }

    def summarize(self, answers: Mapping[str, list[Predictions]]) -> TaskResult:
        title = "Logged replies: {replies} with {scored_tokens} tokens, behind prompts of up to {longest_prompt}"
        return TaskResult(title.format(**self.size), self.size, _text_figures(answers, measure_drift(answers)))


def _text_figures(answers: Mapping[str, list[Predictions]], drifts: Mapping[str, list[Drift]]) -> Figures:
    losses = {label: [-text.logprobs[:, 0] for text in texts] for label, texts in answers.items()}
    figures: Figures = {label: {"perplexity": stats.mean(texts).map(np.exp)} for label, texts in losses.items()}
    reference, *others = losses
    for label in others:
        changes = [ours - theirs for ours, theirs in zip(losses[label], losses[reference], strict=True)]
        figures[label]["perplexity_change"] = stats.mean(changes).map(np.expm1)
    return joined(figures, drift_figures(drifts))
