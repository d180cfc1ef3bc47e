import math

import pytest
import torch
import transformers

from tests.integrations.features import scenarios


@pytest.fixture
def agrees(record_property):
    """Asserts that the answers' log-probabilities are the expected ones, within a share of what the prompts decide."""

    def check(answers, expected):
        error, effect = (_mean_distance(answers, expected[name]) for name in ("logprobs", "with_other_prompts"))
        record_property("error", error)
        record_property("effect", effect)
        assert math.isfinite(error)
        assert error < 0.12 * effect

    return check


@pytest.fixture
def agrees_with_stock(engines, agrees):
    def check(report, model, engine=None, request=None):
        given = {"model": model, "engine": engine or {}, "request": request or {}, "answers": report["answers"]}
        agrees(report["answers"], engines.run(scenarios.score, **given))

    return check


@pytest.fixture
def agrees_with_transformers(agrees):
    @torch.no_grad()
    def check(report, model):
        exact = transformers.AutoModelForCausalLM.from_pretrained(
            model, dtype=torch.float32, attn_implementation="eager"
        )

        def score(text):
            steps = exact(torch.tensor([text])).logits[0, -scenarios.NEW_TOKENS - 1 : -1].log_softmax(-1)
            return [{str(token): logprob for token, logprob in enumerate(step)} for step in steps.tolist()]

        texts, changed = (list(map(score, each)) for each in scenarios.texts_to_score(report["answers"]))
        agrees(report["answers"], {"logprobs": texts, "with_other_prompts": changed})

    return check


@pytest.fixture
def beside_transformers(engines, agrees_with_transformers):
    """Runs our engine, checks it against Transformers, and returns its report."""

    def run(model, engine=None, scenario=scenarios.answer):
        report = engines.run(scenario, model=model, engine=engine or {}, request={})
        assert "cache format 1" in report["log"]
        agrees_with_transformers(report, model)
        return report

    return run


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
