"""What holds in every integration, against eager attention in FP32.

The model has a sliding layer, a full one, a soft cap and outlier channels that only smoothing tames.
"""

import pytest
import torch
from transformers import AutoModelForCausalLM

from tests.integrations.conformance.session import ADAPTERS, NEW_TOKENS, PROMPTS, run_session
from tests.integrations.features.checkpoints import _config, _randomized

CLOSE = 0.08  # the mean error of a log-probability, which is about 0.03, and 0.2 without smoothing


@torch.no_grad()
def with_outliers(channels, seed):
    """Powers of two, which the query and the output projection undo."""
    config = _config("gemma2", hidden_act="gelu_pytorch_tanh")  # published checkpoints have it, and SGLang reads it
    model = _randomized(AutoModelForCausalLM.from_config(config, attn_implementation="eager")).eval()
    factors = torch.ones(32).index_fill(0, torch.tensor(channels), 32).repeat(8)  # RoPE pairs are 32 apart
    for attention in (layer.self_attn for layer in model.model.layers):
        attention.o_proj.weight.copy_(attention.o_proj.weight.roll(seed, 0) / factors)
        attention.q_proj.weight /= factors[:, None]
        attention.k_proj.weight *= factors[:128, None]
        attention.v_proj.weight *= factors[:128, None]
    return model


@pytest.fixture(scope="module")
def models():
    return {"first": with_outliers([3, 20], seed=0), "second": with_outliers([9, 28], seed=1)}


@pytest.fixture(scope="module")
def folders(models, tmp_path_factory):
    folders = {name: tmp_path_factory.mktemp(name) for name in models}
    for name, model in models.items():
        model.save_pretrained(folders[name])
    return folders


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=[pytest.mark.engine] * bool(apart)) for name, apart in ADAPTERS.items()],
)
def report(request, folders):
    if apart := ADAPTERS[request.param]:
        return request.getfixturevalue(apart).run(run_session, adapter=request.param, **folders)
    torch.manual_seed(0)
    return run_session(request.param, **folders)


@torch.no_grad()
def error(model, answer):
    logits = model.float()(torch.tensor([answer["prompt"] + answer["tokens"][:-1]])).logits[0, -NEW_TOKENS:]
    return float((logits.log_softmax(-1) - torch.tensor(answer["logprobs"])).abs().mean())


@pytest.mark.parametrize(
    ("scenario", "count", "weights"),
    [
        ("alone", 1, "first"),
        ("batch", 4, "first"),
        ("samples", 3, "first"),
        ("second turn", 1, "first"),
        ("new weights", 2, "second"),
    ],
)
def test_answers_follow_exact_attention(report, models, scenario, count, weights):
    errors = [error(models[weights], answer) for answer in report[scenario]]
    assert len(errors) == count
    assert max(errors) < CLOSE


def test_samples_part_ways(report):
    assert len({tuple(answer["tokens"]) for answer in report["samples"]}) > 1


def test_a_second_turn_reuses_the_first_prompts_full_page(report):
    assert report["reused"] >= 64


def test_earlier_requests_leave_no_trace(report):
    assert report["again"] == report["alone"]


def test_a_token_takes_the_bytes_of_the_format(report):
    assert report["bytes"] == pytest.approx(80, abs=0.1)


def test_the_bound_tells_a_cache_without_smoothing(models, folders):
    from tests.integrations.conformance import transformers_adapter  # SGLang pins a Transformers that it cannot use

    with transformers_adapter.start(folders["first"], {"smoothing": "off"}) as engine:
        assert min(error(models["first"], answer) for answer in engine.generate(PROMPTS[:2])) > CLOSE
