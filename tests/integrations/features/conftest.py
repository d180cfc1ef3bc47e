import math

import pytest

from tests.integrations.features import scenarios


@pytest.fixture
def agrees_with_stock(engines, record_property):
    """Asserts that a report's log-probabilities are a stock backend's, within a share of what the prompts decide."""

    def check(report, model, engine=None, request=None):
        answers = report["answers"]
        stock = engines.run(scenarios.score, model=model, engine=engine or {}, request=request or {}, answers=answers)
        error, effect = (_mean_distance(answers, stock[name]) for name in ("logprobs", "with_other_prompts"))
        record_property("error", error)
        record_property("effect", effect)
        assert math.isfinite(error)
        assert error < 0.12 * effect

    return check


@pytest.fixture
def beside_stock(engines, agrees_with_stock):
    """Runs our engine, checks it against a stock one, and returns its report. `both` and `request` go to each."""

    def run(model, ours=None, both=None, stock=None, request=None, sampling=None, scenario=scenarios.answer):
        engine, request = (both or {}) | (ours or {}), request or {}
        report = engines.run(scenario, model=model, engine=engine, request=request | (sampling or {}))
        assert "cache format 1" in report["log"]
        agrees_with_stock(report, model, (both or {}) | (stock or {}), request)
        return report

    return run


def _mean_distance(answers, expected):
    distances = [
        abs(logprob - theirs.get(token, min(theirs.values())))
        for answer, steps in zip(answers, expected, strict=True)
        for ours, theirs in zip(answer["logprobs"], steps, strict=True)
        for token, logprob in ours.items()
    ]
    return sum(distances) / len(distances)
