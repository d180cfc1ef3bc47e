"""What SGLang's own resolution of its arguments makes of ours, before any weights load."""

import subprocess
import sys

import pytest

from fp4_backend.integrations.sglang import names
from tests.integrations.features import checkpoints
from tests.integrations.sglang import runs
from tests.models import engine_environment

pytestmark = pytest.mark.engine

EAGLE = {"speculative_algorithm": "EAGLE", "speculative_num_steps": 3, "speculative_num_draft_tokens": 4}
# The model, the arguments, the options, and a part of each line of the refusal.
REFUSED = [
    ("llama", {"enable_hierarchical_cache": True, "pp_size": 2}, "", ["moves single tokens", "pipeline parallelism"]),
    ("llama", {"decode_attention_backend": "triton"}, "", ["another attention backend"]),
    ("llama", {"attention_backend": "triton", "prefill_attention_backend": "fp4_stream"}, "", ["and no other"]),
    ("llama", {"disaggregation_mode": "decode"}, "", ["leave out --disaggregation-mode"]),
    ("llama", {"dtype": "float32"}, "", ["pass --dtype bfloat16"]),
    ("llama", {"cuda_graph_backend_prefill": "full"}, "", ["--cuda-graph-backend-prefill breakable"]),
    ("llama", {"speculative_algorithm": "NGRAM"}, "", ["NGRAM drafts"]),
    ("llama", EAGLE | {"speculative_eagle_topk": 4}, "", ["trees of drafts"]),
    ("llama", EAGLE | {"speculative_eagle_topk": 1, "speculative_num_steps": 8}, "sparse", ["pass at most 7"]),
    ("llama", {}, "fast", ["valid values: 'default', 'accurate'"]),
    ("llama", {}, '{"preset": accurate}', ["FP4_BACKEND_OPTIONS is not valid JSON"]),
    ("llama", {}, '{"smoothing": "scales.safetensors"}', ["calibration files in SGLang"]),
    ("qwen3_next", {}, "", ["hybrids with Mamba or linear attention"]),
    ("wide", {}, "", ["head size 1024"]),
    ("mla", {}, "accurate", ["repair or all-FP4 prefill for MLA"]),
]
ACCEPTED = {
    "alone": ("llama", {}),
    "changed": ("llama", {"page_size": 16, "kv_cache_dtype": "fp8_e4m3", "max_running_requests": 2000}),
    "stock": ("llama", {"attention_backend": "torch_native", "enable_hierarchical_cache": True}),
    "listed": ("gpt_oss", {}),
    "mla": ("mla", {}),
}


@pytest.fixture(scope="module")
def resolved(sglang_engines, tmp_path_factory):
    new = tmp_path_factory.mktemp
    models = {kind: checkpoints.save_config(new(kind), kind) for kind in ("llama", "gpt_oss", "qwen3_next")}
    models |= {
        "wide": checkpoints.save_config(new("wide"), head_dim=1024),
        "mla": checkpoints.save_mla_model(new("mla")),
    }
    cases = {name: (*case, "") for name, case in ACCEPTED.items()} | {str(case): case[:3] for case in REFUSED}
    cases = {
        name: ({"model_path": models[model], **arguments}, {"FP4_BACKEND_OPTIONS": options})
        for name, (model, arguments, options) in cases.items()
    }
    return sglang_engines.run(runs.resolve, cases=cases)


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: case[3][0])
def test_a_refusal_names_every_cause(resolved, case):
    lines = resolved[str(case)].splitlines()
    assert len(lines) == len(case[3])
    assert all(part in line for part, line in zip(case[3], lines, strict=True))


def test_the_flag_alone_sets_the_pages_and_bounds_the_requests(resolved):
    for name in "alone", "listed", "mla":
        found = resolved[name]
        assert (found["attention_backend"], found["page_size"], found["max_running_requests"]) == (
            "fp4_stream",
            64,
            1024,
        )
    assert resolved["mla"]["disable_prefill_cuda_graph"]


def test_what_is_changed_is_said(resolved):
    found = resolved["changed"]
    assert (found["page_size"], found["kv_cache_dtype"], found["max_running_requests"]) == (64, "auto", 2000)
    assert "changes --page-size from 16 to 64" in resolved["log"]
    assert "replaces --kv-cache-dtype fp8_e4m3" in resolved["log"]


def test_another_backend_is_left_alone(resolved):
    assert (resolved["stock"]["page_size"], resolved["stock"]["max_running_requests"]) == (1, None)


def test_sglang_has_every_name_that_is_taken_from_it(sglang_engines):
    assert sglang_engines.run(runs.find_names)["found"] == list(names.MODULES)


def test_every_kernel_compiles_beside_sglangs_changes_to_triton(sglang_engines):
    """The interpreter would call whatever function a kernel names, but the compiler refuses most."""
    command = [sys.executable, "-c", f"from {runs.__name__} import hash_kernels; hash_kernels()"]
    assert int(subprocess.check_output(command, env=engine_environment(FP4_BACKEND_CPU="0")).split()[-1]) > 300
