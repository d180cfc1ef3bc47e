"""Models and features through SGLang's own engine, against eager attention in FP32."""

import shutil
from functools import partial
from statistics import mean

import pytest
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.integrations.conformance.test_conformance import CLOSE, error
from tests.integrations.features import checkpoints
from tests.integrations.sglang import runs
from tests.integrations.tiny_mla import EXPERTS
from tests.models import HAS_GPU

pytestmark = pytest.mark.engine

CLOSE_FOR_MLA = 0.12  # the error of that model is 0.1 in vLLM too
CHAIN = {"speculative_num_steps": 3, "speculative_eagle_topk": 1, "speculative_num_draft_tokens": 4}


def serve(engines, folder, variables=None, bound=CLOSE, **arguments):
    report = engines.run(runs.serve, variables, folder=folder, **arguments)
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    report["errors"] = [error(model, answer) for answer in report["answers"]]
    print("errors:", report["errors"])
    assert max(report["errors"]) < bound
    assert report["answers"][-1]["cached"] >= 128
    assert min(report["ring_hits"]) == 32
    assert report["graphs"] == [1, 2, 8]
    assert HAS_GPU or report["replayed"]
    assert HAS_GPU or report["cache_bytes"] == pytest.approx(runs.FREE_BYTES, rel=0.02)
    return report


def assert_drafted(report):
    """A draft model never sees a prompt's first token, which decides much in the short prompts."""
    assert mean(answer["accepted"] for answer in report["answers"] if len(answer["prompt"]) > 100) > 0.5
    assert "unsmoothed" not in report["log"]


def test_the_accurate_preset_under_the_overlap_scheduler(sglang_engines, tmp_path):
    report = serve(sglang_engines, checkpoints.save_model(tmp_path), {"FP4_BACKEND_OPTIONS": "accurate"})
    assert report["overlap"]
    assert HAS_GPU or 8 in report["replayed"]  # with padding, as there are four requests
    assert report["token_bytes"] > 100
    assert "repairs the keys" in report["log"]


def test_the_sparse_preset_with_mixed_steps(sglang_engines, tmp_path):
    options = {"FP4_BACKEND_OPTIONS": '{"preset": "sparse", "smoothing": "off"}'}
    report = serve(sglang_engines, checkpoints.save_model(tmp_path, "qwen3"), options, enable_mixed_chunk=True)
    assert "of a request's pages" in report["log"]


def test_the_native_preset(sglang_engines, tmp_path):
    options = {"FP4_BACKEND_OPTIONS": "native"}
    assert "all-FP4 prefill" in serve(sglang_engines, checkpoints.save_model(tmp_path), options, 2 * CLOSE)["log"]


def test_windows_with_sinks_in_a_pool_of_their_own(sglang_engines, tmp_path):
    report = serve(sglang_engines, checkpoints.save_model(tmp_path, "gpt_oss"), moe_runner_backend="triton")
    assert len(report["ring_hits"]) == 2


def test_mla_reads_a_prefix_in_chunks(sglang_engines, tmp_path):
    folder = checkpoints.save_mla_model(tmp_path, moe_layer_freq=1)
    report = serve(sglang_engines, folder, {"SGLANG_MAX_KV_CHUNK_CAPACITY": "100"}, CLOSE_FOR_MLA)
    assert "latent cache format" in report["log"]


def test_eagle_drafts_are_accepted(sglang_engines, tmp_path):
    folder = checkpoints.save_with_eagle_head(tmp_path)
    checkpoints.save_config(folder / "eagle", num_hidden_layers=1, architectures=["LlamaForCausalLMEagle"])
    drafts = {"speculative_algorithm": "EAGLE", "speculative_draft_model_path": folder / "eagle", **CHAIN}
    assert_drafted(serve(sglang_engines, folder, **drafts))


def test_a_model_drafts_for_itself(sglang_engines, tmp_path):
    folder = checkpoints.save_model(tmp_path)
    drafts = {"speculative_algorithm": "STANDALONE", "speculative_draft_model_path": folder, **CHAIN}
    assert_drafted(serve(sglang_engines, folder, **drafts))


def test_mla_drafts_with_its_mtp_layer(sglang_engines, tmp_path, monkeypatch):
    experts = EXPERTS | {"first_k_dense_replace": 0, "moe_layer_freq": 1}  # SGLang's MTP layer always has them
    experts["hidden_size"] = 512  # the least that its fused norm takes
    monkeypatch.setattr(checkpoints, "save_mla_model", partial(checkpoints.save_mla_model, **experts))
    folder = checkpoints.save_with_mtp_layer(tmp_path / "target")
    # Behind a single layer, SGLang looks for it as layer 0.
    draft = shutil.copytree(folder, tmp_path / "draft")
    tensors = load_file(folder / "model.safetensors").items()
    moved = {name.replace("layers.1.", "layers.0."): weight for name, weight in tensors if "layers.1." in name}
    save_file(moved, draft / "model.safetensors")
    drafts = {"speculative_algorithm": "NEXTN", "speculative_draft_model_path": draft, **CHAIN}
    assert_drafted(serve(sglang_engines, folder, **drafts))


@pytest.mark.skipif(HAS_GPU, reason="the ranks are processes on the CPU")
def test_tensor_parallelism(sglang_engines, tmp_path):
    folder = checkpoints.save_model(tmp_path)
    report = serve(sglang_engines, folder, {"SGLANG_CPU_OMP_THREADS_BIND": "0|0"}, tp_size=2)
    assert report["log"].count("has measured its scales") == 2
