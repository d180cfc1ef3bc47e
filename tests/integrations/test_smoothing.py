"""The scales that the real engine takes from weights and from files."""

import math
import shutil

import pytest
import torch

from fp4_backend.smoothing.calibration import Calibration, checkpoint_digest
from tests.integrations.smoothing_runs import read_smoothing
from tests.integrations.tiny_models import ARCHITECTURES, make_model, pack_to_4_bits, sampled_scales
from tests.models import HAS_GPU

pytestmark = pytest.mark.engine

READABLE = [kind for kind in ARCHITECTURES if kind != "gpt_neox"]
QK_NORMED = ("qwen3", "gemma3_text", "olmo2")
MEASURED = torch.linspace(0.5, 2, 128).view(2, 64)


@pytest.fixture(scope="module")
def loaded(engines, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    cases = {}
    for kind in ARCHITECTURES:
        make_model(kind).bfloat16().save_pretrained(folder / kind)
        cases[kind] = {"model": str(folder / kind)}
    make_model("llama", seed=1).bfloat16().save_pretrained(folder / "another")
    file = folder / "scales.safetensors"
    Calibration("first", checkpoint_digest(folder / "llama"), {"model.layers.0.self_attn.attn": MEASURED}).save(file)
    calibrated = {"additional_config": {"fp4_backend": {"smoothing": str(file)}}}
    cases["dummy"] = {**cases["llama"], "load_format": "dummy"}
    cases["calibrated"] = cases["llama"] | calibrated
    if HAS_GPU:
        pack_to_4_bits(shutil.copytree(folder / "llama", folder / "w4a16"))
        cases["fp8"] = {**cases["qwen2"], "quantization": "fp8"}
        cases["w4a16"] = {"model": str(folder / "w4a16")}
    else:
        cases["sharded"] = {**cases["olmo2"], "tensor_parallel_size": 2}
    cases["another"] = {"model": str(folder / "another"), **calibrated}

    return lambda case: engines.run(read_smoothing, **cases[case])


def assert_follows_the_activations(result, kind):
    assert math.isfinite(result["logprob"])
    assert {source for rank in result["ranks"] for source in rank["sources"]} == {"weights"}
    ours = torch.cat([torch.tensor(rank["scales"]) for rank in result["ranks"]]).log2()
    expected = sampled_scales(make_model(kind)).log2()
    errors = ours - expected
    errors -= errors.mean(1, keepdim=True)  # a factor common to a head changes nothing
    assert expected.std() > 0.5
    assert errors.std() < (0.15 if kind in QK_NORMED else 0.05)  # a norm's divisor is taken as constant
    assert errors.abs().max() < 0.4


@pytest.mark.parametrize("kind", READABLE)
def test_scales_from_weights_are_those_of_the_activations(loaded, kind):
    assert_follows_the_activations(loaded(kind), kind)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "kind"), [("fp8", "qwen2"), ("w4a16", "llama")])
def test_quantised_weights_are_read(loaded, case, kind):
    assert_follows_the_activations(loaded(case), kind)


@pytest.mark.skipif(HAS_GPU, reason="needs two workers, which the CPU mode has")
def test_each_rank_reads_its_own_heads(loaded):
    result = loaded("sharded")
    assert len(result["ranks"]) == 2
    assert_follows_the_activations(result, "olmo2")


def test_unreadable_weights_are_logged_once_with_the_remedy(loaded):
    result = loaded("gpt_neox")
    (rank,) = result["ranks"]
    assert rank == {"sources": ["unreadable"] * 2, "scales": [[1] * 64] * 4}
    (warning,) = [line for line in result["log"].splitlines() if "cannot read the Q and K weights" in line]
    assert "fp4-backend calibrate MODEL" in warning


def test_dummy_weights_do_not_set_the_scales(loaded):
    assert loaded("dummy")["ranks"] == [{"sources": ["pending"], "scales": [[1] * 64] * 2}]


def test_a_calibration_file_replaces_the_weights_scales(loaded):
    assert loaded("calibrated")["ranks"] == [{"sources": ["calibration"], "scales": MEASURED.tolist()}]


def test_a_file_for_other_weights_of_the_same_shape_is_refused(loaded):
    assert "is for 'first', whose weights differ from these; write one with" in loaded("another")["refusal"]
