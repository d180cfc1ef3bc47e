"""Perplexity, KL and top-token agreement on given text: prose, or the replies of a chat log."""

from collections.abc import Mapping, Sequence
from itertools import compress, pairwise
from typing import Any

import numpy as np

from fp4_backend.evals import stats
from fp4_backend.evals.chat import Exchange
from fp4_backend.evals.figures import Drift, Figures, TaskResult, drift_figures, joined, measure_drift
from fp4_backend.integrations.vllm.tools.requests import Predictions, Replay

_POSITION_BINS = 8


class Perplexity:
    """Each sample's last `length` tokens are decoded, and any before them are prefilled."""

    def __init__(self, samples: list[list[int]], length: int) -> None:
        length = min(length, *map(len, samples))
        self._contexts = [len(tokens) - length for tokens in samples]
        self.requests = [
            Replay(tokens, prefilled=max(context, 1), scored=range(context + 1, len(tokens)))
            for tokens, context in zip(samples, self._contexts, strict=True)
        ]
        self.size: dict[str, Any] = {"samples": len(samples), "length": length}
        self.size |= {"scored_tokens": len(samples) * (length - 1), "contexts": sorted(set(self._contexts))}
        self.size["prefill"] = any(self._contexts)

    def summarize(self, answers: Mapping[str, list[Predictions]]) -> TaskResult:
        drifts, length = measure_drift(answers), self.size["length"]
        bins, by_position = 1 if self.size["prefill"] else _POSITION_BINS, {}
        for context in self.size["contexts"]:
            chosen = [own == context for own in self._contexts]
            for start, stop in pairwise(length * part // bins for part in range(bins + 1)):
                parts = {label: [text[start:stop] for text in compress(own, chosen)] for label, own in drifts.items()}
                by_position[str(context + stop)] = drift_figures(parts)
        behind = f", behind {', '.join(map(str, self.size['contexts']))} prefilled ones" if self.size["prefill"] else ""
        title = f"Prose: {self.size['samples']} x {length} tokens{behind}"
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
