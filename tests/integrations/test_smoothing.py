"""The scales that the real engine measures on its probe, or takes from a file."""

import shutil

import pytest
import torch

from fp4_backend.smoothing.calibration import Calibration, checkpoint_digest
from tests.integrations.features.test_connectors import in_files
from tests.integrations.smoothing_runs import follow_weights, read_smoothing, replace_weights
from tests.integrations.tiny_models import ARCHITECTURES, make_model, pack_to_4_bits, probed_scales
from tests.models import HAS_GPU

pytestmark = pytest.mark.engine

MEASURED = torch.linspace(0.5, 2, 128).view(2, 64)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in ARCHITECTURES:
        make_model(kind).bfloat16().save_pretrained(folder / kind)
    make_model("llama", seed=1).bfloat16().save_pretrained(folder / "another")
    scales = {"model.layers.0.self_attn.attn": MEASURED}
    Calibration("first", checkpoint_digest(folder / "llama"), scales).save(folder / "scales.safetensors")
    return folder


def calibrated(folder):
    return {"additional_config": {"fp4_backend": {"smoothing": str(folder / "scales.safetensors")}}}


def assert_measured_on(result, kind="llama", seed=0, tolerance=0.1):
    assert {rank["source"] for rank in result["ranks"]} == {"weights"}
    ours = torch.cat([torch.tensor(rank["scales"]) for rank in result["ranks"]], 1).log2()
    expected = probed_scales(make_model(kind, seed)).log2()
    assert expected.std((1, 2)).min() > 0.5
    torch.testing.assert_close(ours, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("kind", ["glm4", "helium", "gpt2", "gpt_neox"])
def test_scales_are_those_of_the_activations(engines, folder, kind):
    assert_measured_on(engines.run(read_smoothing, model=folder / kind), kind)


@pytest.mark.gpu
@pytest.mark.parametrize("weights", ["w4a16", "fp8", "offloaded"])
def test_quantised_and_offloaded_weights_are_measured(engines, folder, tmp_path, weights):
    model = shutil.copytree(folder / "qwen2", tmp_path / "model")
    if weights == "w4a16":
        pack_to_4_bits(model)
    engine = {"w4a16": {}, "fp8": {"quantization": "fp8"}, "offloaded": {"offload_group_size": 1}}[weights]
    assert_measured_on(engines.run(read_smoothing, model=model, **engine), "qwen2", tolerance=0.7)


@pytest.mark.skipif(HAS_GPU, reason="needs two workers, which the CPU mode has")
def test_each_rank_measures_its_own_heads(engines, folder):
    result = engines.run(read_smoothing, model=folder / "olmo2", tensor_parallel_size=2)
    assert len(result["ranks"]) == 2
    assert_measured_on(result, "olmo2")


@pytest.fixture(scope="module")
def followed(engines, folder):
    # With one row in the worker, the probe needs that of the preempted request.
    in_parts = {"VLLM_RELOAD_MODE": "layerwise"}
    return engines.run(follow_weights, in_parts, first=folder / "llama", second=folder / "another", max_num_seqs=1)


def test_dummy_weights_do_not_set_the_scales(followed):
    assert followed["dummy"]["ranks"] == [{"source": "pending", "scales": torch.ones(2, 2, 64).tolist()}]


@pytest.mark.parametrize(("route", "seed"), [("load_weights", 0), ("path", 1), ("iterator", 0), ("in place", 1)])
def test_scales_follow_the_weights_and_older_pages_are_dropped(followed, route, seed):
    assert_measured_on(followed[route], seed=seed)
    assert followed[route]["cached"] == 0


def test_the_same_weights_keep_their_scales_and_pages(followed):
    assert followed["unchanged"] == followed["in place"] | {"cached": 64}


def test_scales_wait_until_no_request_has_pages(followed):
    assert followed["under a request"]["ranks"] == followed["unchanged"]["ranks"]
    assert_measured_on(followed["after it"], seed=0)
    assert_measured_on(followed["preempted"], seed=1)


@pytest.mark.gpu
@pytest.mark.parametrize("engine", [{"enable_sleep_mode": True}, {"kv_offloading_size": 0.1}], ids=["sleep", "offload"])
def test_scales_follow_the_weights_through_a_deep_sleep_and_with_pages_in_host_memory(engines, folder, engine):
    result = engines.run(replace_weights, first=folder / "llama", second=folder / "another", **engine)
    assert_measured_on(result["after"], seed=1)
    assert result["after"]["cached"] == 0


@pytest.mark.gpu
def test_scales_stay_while_pages_outside_the_engine_depend_on_them(engines, folder, tmp_path):
    result = engines.run(replace_weights, first=folder / "llama", second=folder / "another", **in_files(tmp_path))
    assert_measured_on(result["after"], seed=0)
    assert "keeps the scales of its first weights" in result["log"]


def test_a_calibration_file_gives_the_key_scales_of_its_own_weights_alone(engines, folder):
    result = engines.run(replace_weights, first=folder / "llama", second=folder / "another", **calibrated(folder))
    (rank,), value_scales = result["before"]["ranks"], probed_scales(make_model("llama"))[1]
    assert (rank["source"], rank["scales"][0]) == ("calibration", MEASURED.tolist())
    torch.testing.assert_close(torch.tensor(rank["scales"][1]), value_scales, atol=0, rtol=0.05)
    assert_measured_on(result["after"], seed=1)


def test_a_file_for_other_weights_of_the_same_shape_is_refused(engines, folder):
    refusal = engines.run(read_smoothing, model=folder / "another", **calibrated(folder))["refusal"]
    assert "is for 'first', whose weights differ from these; write one with" in refusal
