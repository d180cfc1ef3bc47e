"""`LLM(...)` with FP4_STREAM: on the GPU where there is one, else in the CPU mode."""

import pytest
import torch
from transformers import Gemma2Config, Gemma2ForCausalLM, LlamaConfig, LlamaForCausalLM

from fp4_backend.common.device import KernelChoice, choose_kernels, describe
from tests.integrations import engine_runs
from tests.integrations.engine_runs import CODES, LONG_TINY_PROMPTS, TINY_PROMPTS
from tests.models import HAS_GPU

pytestmark = pytest.mark.engine


OWN_CORE = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"}  # as users run it


# vLLM always spawns on the CPU.
@pytest.fixture(scope="module", params=["spawn", pytest.param("fork", marks=pytest.mark.gpu)])
def real_model(request, engines):
    return engines.run(engine_runs.real_model, OWN_CORE | {"VLLM_WORKER_MULTIPROC_METHOD": request.param})


def test_answers_depend_on_facts_in_chunked_prompts(real_model):
    assert real_model["fresh"] == [f" {code}" for code in CODES]


def test_a_prefix_hit_gives_the_same_answers(real_model):
    assert min(real_model["cached"]) >= 64
    assert real_model["again"] == real_model["fresh"]


def test_vllm_allocates_fp4_pages(real_model):
    assert real_model["cache"] == ["torch.uint8", 3, 64, 80]
    assert real_model["ring_entries"] == [32] * 30


@pytest.mark.skipif(HAS_GPU, reason="it counts the reference's reads")
def test_the_ring_hits_on_every_recent_token(real_model):
    assert len(real_model["ring_hits"]) > 1000
    assert all(real_model["ring_hits"])


def test_seeded_sampling_repeats(real_model):
    first, second = real_model["sampled"]
    assert first == second != ""


@pytest.mark.gpu
@pytest.mark.parametrize("preset", ["default", "accurate"])
def test_short_prompts_run_in_graphs_beside_decodes(engines, preset):
    report = engines.run(engine_runs.staggered_requests, preset=preset)
    assert report["answers"] == report["expected"]
    assert report["smoothed"] == ["weights"]
    padding = [graph - tokens for tokens, graph in report["steps"] if tokens <= 512]
    assert len(padding) > 12
    assert 0 <= min(padding) <= max(padding) < 32
    assert {graph for tokens, graph in report["steps"] if tokens > 512} == {None}


def test_the_sparse_preset_finds_a_fact_in_an_old_page_also_after_a_prefix_hit(engines):
    report = engines.run(engine_runs.sparse_model)
    assert report["answers"] == [f" {CODES[0]}"] * 2
    assert report["cached"] > 1000
    assert report["pages_read"]["decode"] == pytest.approx(8 / 17)  # the floor of 512 tokens
    assert report["pages_read"]["prefill"] < 0.9  # one chunk skips pages: the others are early or short
    assert report["cache"] == ["torch.uint8", 3, 64, 92]
    assert "reads 35% of a request's pages, and at least 512 tokens" in report["log"]


@pytest.mark.parametrize("every_page", [False, True])
def test_kernels_match_transformers_with_windows_soft_caps_and_large_blocks(engines, tmp_path, every_page):
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 512}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64, "query_pre_attn_scalar": 64}
    features = {"sliding_window": 40, "attn_logit_softcapping": 2.0, "initializer_range": 0.1}
    config = Gemma2Config(num_hidden_layers=2, attn_implementation="eager", **sizes, **heads, **features)
    model = Gemma2ForCausalLM(config).eval()
    model.save_pretrained(tmp_path / "model")

    report = engines.run(engine_runs.tiny_model, folder=tmp_path / "model", every_page=every_page)
    choice = choose_kernels(describe(torch.device("cuda"))) if HAS_GPU else KernelChoice("triton", "triton")
    assert f"{choice.decode} decode, {choice.prefill} prefill" in report["log"]
    assert (report["rings"], report["ring_entries"]) == (2, [32, 32])
    assert report["planned"] > report["unpacked"] > report["unplanned"] == 0
    assert report["profiled_bytes"] >= report["workspace_bytes"] > 128 << 20

    @torch.no_grad()
    def mean_error():
        errors, prompts = [], LONG_TINY_PROMPTS if every_page else TINY_PROMPTS
        for prompt, tokens, steps in zip(prompts, report["tokens"], report["logprobs"], strict=True):
            expected = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            for step, row in zip(steps, expected, strict=True):
                errors += [abs(logprob - row[int(token)].item()) for token, logprob in step.items()]
        return sum(errors) / len(errors)

    error = mean_error()
    assert error < 0.05
    for layer in model.model.layers:
        layer.self_attn.attn_logit_softcapping = None
    assert mean_error() > 3 * error


def test_the_accurate_preset_finds_a_fact_also_after_a_prefix_hit(engines):
    report = engines.run(engine_runs.accurate_model)
    assert report["answers"] == [f" {CODES[0]}"] * 2
    assert report["cached"] > 300
    assert report["cache"] == ["torch.uint8", 3, 64, 116]
    assert "(2.21x BF16's tokens)" in report["log"]
    assert "repairs the keys of 6.25% of a decode's tiles" in report["log"]


def test_the_native_preset_runs_the_builders_plan_and_packs_only_the_residuals_in_the_csr(engines, tmp_path):
    sizes = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 512}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, initializer_range=0.1, **sizes, **heads)).eval()
    model.save_pretrained(tmp_path / "model")

    report = engines.run(engine_runs.native_model, folder=tmp_path / "model")
    assert "all-FP4 prefill" in report["log"]
    assert report["profiled_bytes"] >= report["workspace_bytes"] > 128 << 20
    assert [launch["cached"] for launch in report["launches"]] == [0, 384]
    for launch in report["launches"]:
        assert launch["builders_offsets"]
        assert launch["builders_tasks"]
        assert launch["packed"] == launch["rows_in_use"]
    assert [sum(side) for side in report["launches"][1]["packed"]] == [1, 1]  # of four tiles

    expected = model(torch.tensor(LONG_TINY_PROMPTS)).logits[0, -1].log_softmax(-1).tolist()
    assert max(abs(logprob - expected[int(token)]) for token, logprob in report["logprobs"].items()) < 0.5


@pytest.mark.gpu
def test_the_longest_prompt_and_the_fullest_batch_fit_the_default_memory(engines):
    lengths = engines.run(engine_runs.full_memory, OWN_CORE)["lengths"]
    assert len(lengths) > 256
    assert set(lengths) == {4}
