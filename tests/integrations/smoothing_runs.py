"""Sessions in the real engine that report its smoothing to test_smoothing.py."""

import math
from pathlib import Path

import torch
from safetensors.torch import load_file
from vllm import SamplingParams

from fp4_backend.integrations.vllm.scales.probe import our_layers
from tests.integrations.features.scenarios import PROMPTS, generate, running


def read_smoothing(model, **settings):
    try:
        with running(model, enforce_eager=True, **settings) as llm:
            return _after_a_request(llm)
    except ValueError as refusal:
        return {"refusal": str(refusal)}


def follow_weights(first, second, **settings):
    """Each route in turn brings the weights that the engine does not have."""
    with running(first, load_format="dummy", **settings) as llm:
        model = llm.llm_engine.model_executor.driver_worker.get_model()
        found = {"dummy": _after_a_request(llm)}
        llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))
        _request(llm)  # so that no call of ours hints at the next change

        model.load_weights(_weights(first))
        found["load_weights"] = _after_a_request(llm)
        _reload(llm, second)
        found["path"] = _after_a_request(llm)
        kept = {name: weight.clone() for name, weight in model.named_parameters()}
        for attention in True, False:
            weights = [(name, weight) for name, weight in _weights(first) if ("self_attn" in name) == attention]
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": iter(weights)})
        found["iterator"] = _after_a_request(llm)
        _request(llm)
        for name, weight in model.named_parameters():
            weight.data.copy_(kept[name])
        llm.reset_prefix_cache()
        found["in place"] = _after_a_request(llm)
        _reload(llm, second)
        found["unchanged"] = _after_a_request(llm)

        found["under a request"] = _amid_a_request(llm, lambda: _reload(llm, first))
        found["after it"] = _after_a_request(llm)
        found["preempted"] = _amid_a_request(
            llm, lambda: (_reload(llm, second), llm.reset_prefix_cache(reset_running_requests=True))
        )
        return found


def replace_weights(first, second, **settings):
    with running(first, enforce_eager=True, **settings) as llm:
        before = _after_a_request(llm)
        if settings.get("enable_sleep_mode"):
            llm.sleep(level=2)
            llm.wake_up()
        _reload(llm, second)
        return {"before": before, "after": _after_a_request(llm)}


def _reload(llm, folder):
    llm.collective_rpc("reload_weights", kwargs={"weights_path": folder})


def _weights(folder):
    return list(load_file(Path(folder, "model.safetensors")).items())


def _request(llm):
    (output,) = generate(llm, [PROMPTS[0][:70]], max_tokens=2)
    assert math.isfinite(output.outputs[0].cumulative_logprob)
    return output.num_cached_tokens


def _after_a_request(llm):
    return {"cached": _request(llm), "ranks": llm.collective_rpc(_of_rank)}


def _amid_a_request(llm, act):
    engine = llm.llm_engine
    engine.add_request("request", {"prompt_token_ids": PROMPTS[1]}, SamplingParams(max_tokens=6, ignore_eos=True))
    for _ in range(2):
        engine.step()
    act()
    while engine.has_unfinished_requests():
        engine.step()
    return {"ranks": llm.collective_rpc(_of_rank)}


def _of_rank(worker):
    first = next(iter(our_layers(worker).values())).smoothing
    return {"source": first.source, "scales": torch.stack([first.key_scales, first.value_scales]).tolist()}
