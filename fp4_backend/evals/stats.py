"""Figures with 95% confidence intervals."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A bound is NaN where one sample gives no interval."""

    value: float
    low: float
    high: float

    def map(self, rising: Callable[[np.ndarray], np.ndarray]) -> "Estimate":
        with np.errstate(over="ignore"):
            return Estimate(*rising(np.array([self.value, self.low, self.high])).tolist())

    def clip(self, least: float, most: float = math.inf) -> "Estimate":
        return self.map(lambda numbers: numbers.clip(least, most))


def ratio(numerators: Sequence[float], denominators: Sequence[float]) -> Estimate:
    """The ratio of two sums over independent samples, with Student's interval for its linearisation."""
    above, below = np.asarray(numerators, float), np.asarray(denominators, float)
    if not (below.sum() > 0 and np.isfinite(above).all() and np.isfinite(below).all()):
        return Estimate(math.nan, math.nan, math.nan)
    value = float(above.sum() / below.sum())
    if len(above) < 2:
        return Estimate(value, math.nan, math.nan)
    error = (above - value * below).std(ddof=1) / math.sqrt(len(above)) / below.mean()
    margin = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(above) - 1) * error)
    return Estimate(value, value - margin, value + margin)


def mean(samples: Sequence[np.ndarray]) -> Estimate:
    """Of all values. Those of one sample are alike, so the interval counts samples, not values."""
    return ratio([sample.sum(dtype=float) for sample in samples], [len(sample) for sample in samples])


def rate(events: Sequence[np.ndarray]) -> Estimate:
    """The mean of 0 and 1. Samples that agree show no spread, yet a rare event may have been missed."""
    found, unseen = mean(events), 1 - (1 - CONFIDENCE) ** (1 / sum(map(len, events)))
    if found.low == found.high:
        found = Estimate(found.value, found.value - unseen, found.value + unseen)
    return found.clip(0, 1)


def paired(ours: Sequence[np.ndarray], theirs: Sequence[np.ndarray]) -> Estimate:
    """The difference of two shares of the same questions, which come in groups.

    Agresti and Min's interval holds for few questions and rare differences. It is widened where the groups differ
    more than independent questions would; two or three groups alone would give no useful interval.
    """
    groups = [own.astype(int) - other for own, other in zip(ours, theirs, strict=True)]
    changes = np.concatenate(groups)
    value, count = float(changes.mean()), len(changes) + 2
    centre = changes.sum() / count
    error = math.sqrt(((np.abs(changes).sum() + 1) / count - centre**2) / count)
    if len(groups) > 1:
        spread = np.std([group.sum() - value * len(group) for group in groups], ddof=1)
        error = max(error, spread * math.sqrt(len(groups)) / len(changes))
    margin = stats.norm.ppf((1 + CONFIDENCE) / 2) * error
    return Estimate(value, min(value, centre - margin), max(value, centre + margin)).clip(-1, 1)


def share(successes: np.ndarray) -> Estimate:
    """With Wilson's interval, which holds near 0 and 1 too."""
    interval = stats.binomtest(int(successes.sum()), len(successes)).proportion_ci(CONFIDENCE, "wilson")
    return Estimate(float(successes.mean()), float(interval.low), float(interval.high))
