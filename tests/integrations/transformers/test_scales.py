"""The scales that FP4Cache measures on its probe, or takes from a file."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM

from fp4_backend.integrations.transformers import FP4Cache
from fp4_backend.smoothing.calibration import Calibration, checkpoint_digest
from tests.integrations.tiny_models import ARCHITECTURES, make_model, probed_scales
from tests.integrations.transformers.tiny import DEVICE, feed, tokens

MEASURED = torch.linspace(0.5, 2, 128).view(2, 64)


def ours(model):
    model.config.max_position_embeddings = 100  # the length of `probed_scales`' sequences
    model.set_attn_implementation("fp4_stream")
    return model.bfloat16().to(DEVICE)


def scales_of(cache):
    return torch.stack([cache._scales[0].key_scales, cache._scales[0].value_scales]).cpu()


def assert_measured_on(cache, kind="llama", seed=0):
    torch.testing.assert_close(scales_of(cache).log2(), probed_scales(make_model(kind, seed)).log2(), atol=0.1, rtol=0)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_scales_are_those_of_the_activations(kind):
    assert_measured_on(FP4Cache(ours(make_model(kind))), kind)


def test_scales_follow_the_weights_whenever_a_cache_is_empty():
    model, passes = ours(make_model("llama")), []
    empty, filled = FP4Cache(model), FP4Cache(model)
    feed(model, tokens(1, 5), 5, filled)
    for weight, new in zip(model.parameters(), make_model("llama", 1).parameters(), strict=True):
        weight.data.copy_(new)
    model.register_forward_hook(lambda *_: passes.append(1))

    feed(model, tokens(1, 1), 1, filled)
    assert_measured_on(filled, seed=0)
    feed(model, tokens(1, 5), 5, empty)
    filled.reset()
    feed(model, tokens(1, 5), 5, filled)
    for cache in empty, filled, FP4Cache(model):
        assert_measured_on(cache, seed=1)
    assert len(passes) == 3 + 1  # one probe serves them all


def test_a_probe_within_a_pass_leaves_its_outputs_alone():
    model, ids = ours(make_model("llama")), tokens(1, 5)
    cache = FP4Cache(model)
    model.load_state_dict(make_model("llama", 1).state_dict())
    with torch.no_grad():
        first, second = (model(ids, cache=own or FP4Cache(model), output_hidden_states=True) for own in (cache, None))
    torch.testing.assert_close(first.hidden_states, second.hidden_states, atol=0, rtol=0)


def test_a_layer_whose_probe_overflows_is_left_unsmoothed():
    model = ours(make_model("llama"))
    model.model.layers[0].self_attn.k_proj.weight.data[0] = torch.inf
    with pytest.warns(UserWarning, match="leaves layer 0 unsmoothed"):
        assert (scales_of(FP4Cache(model)) == 1).all()


def test_a_checkpoint_without_a_tokenizer_is_warned_of_and_takes_one(tmp_path):
    make_model("llama").save_pretrained(tmp_path)
    model = ours(AutoModelForCausalLM.from_pretrained(tmp_path))
    with pytest.warns(UserWarning, match="no tokenizer, so its probe is of random tokens; pass tokenizer="):
        on_random_tokens = scales_of(FP4Cache(model))
    tokenizer = SimpleNamespace(encode=lambda text, **_: [ord(letter) % 128 for letter in text])
    on_text = scales_of(FP4Cache(model, tokenizer=tokenizer))
    assert not torch.equal(on_text, on_random_tokens)
    assert torch.equal(on_text, scales_of(FP4Cache(model)))


@pytest.fixture
def saved(tmp_path):
    def load(seed, scales):
        for each in 0, 1:
            make_model("llama", each).bfloat16().save_pretrained(tmp_path / str(each))
        Calibration("first", checkpoint_digest(tmp_path / "0"), scales).save(file := tmp_path / "scales.safetensors")
        return ours(AutoModelForCausalLM.from_pretrained(tmp_path / str(seed))), {"smoothing": file}

    return load


def test_a_calibration_file_gives_the_key_scales_of_its_own_weights_alone(saved):
    model, options = saved(0, {"model.layers.0.self_attn.attn": MEASURED})
    expected = torch.stack([MEASURED, scales_of(FP4Cache(model))[1]])
    assert torch.equal(scales_of(FP4Cache(model, options)), expected)
    model.load_state_dict(make_model("llama", 1).state_dict())
    with pytest.warns(UserWarning, match="since the model's weights have changed"):
        assert_measured_on(FP4Cache(model, options), seed=1)


@pytest.mark.parametrize(
    ("seed", "scales", "message"),
    [
        (1, {"model.layers.0.self_attn.attn": MEASURED}, "is for 'first', whose weights differ from these"),
        (0, {"model.layers.1.self_attn.attn": MEASURED}, "no scales that fit layer 0"),
        (0, {"model.layers.0.self_attn.attn": MEASURED[:1]}, "no scales that fit layer 0"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(saved, seed, scales, message):
    with pytest.raises(ValueError, match=message):
        FP4Cache(*saved(seed, scales))


def test_a_file_needs_a_checkpoint_to_be_checked_against(saved):
    _, options = saved(0, {"model.layers.0.self_attn.attn": MEASURED})
    with pytest.raises(ValueError, match="load the model from a folder"):
        FP4Cache(ours(make_model("llama")), options)
