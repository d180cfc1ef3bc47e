"""Models whose layers are shared between FP4_STREAM and a stock backend."""

import pytest
import torch

from tests.integrations.features import scenarios
from tests.integrations.features.checkpoints import (
    GEMMA_4,
    save_config,
    save_model,
    save_with_gemma4_assistant,
)
from tests.integrations.features.checks import assert_fast_path, needs_0_36
from tests.integrations.features.test_serving import COMPILED

pytestmark = pytest.mark.engine

WINDOWS = {"num_hidden_layers": 6, "layer_types": ["sliding_attention", "full_attention"] * 3}


def start_up_line(report):
    return next(line for line in report["log"].splitlines() if "FP4_STREAM: preset" in line)


def test_gemma_4s_wide_heads_stay_stock_with_another_preset(beside_transformers, tmp_path):
    engine = {"kv_cache_dtype": "fp8", "additional_config": {"fp4_backend": {"preset": "accurate"}}}
    report = beside_transformers(save_model(tmp_path, "gemma4_text", **GEMMA_4), engine)
    assert "3 of 5 attention layers" in start_up_line(report)
    assert "keeps model.layers.{2,4}.self_attn.attn in fp8: head size 512 with this preset." in start_up_line(report)
    assert "loses capacity" not in report["log"]
    assert_fast_path(report)


@needs_0_36
def test_gemma_4s_drafter_reads_heads_of_256_and_512(engines, agrees_with_transformers, tmp_path):
    model = save_with_gemma4_assistant(tmp_path)
    engine = {"speculative_config": {"model": model / "assistant", "num_speculative_tokens": 2}}
    ours, stock = (
        engines.run(scenarios.answer_watching_drafts, model=model, engine=engine | backend)
        for backend in ({}, {"attention_backend": scenarios.STOCK})
    )
    assert "keeps" not in start_up_line(ours)
    assert "loses capacity" not in ours["log"]
    agrees_with_transformers(ours, model)
    assert_fast_path(ours, width=3)
    found, expected = (torch.tensor(report["drafted"]) for report in (ours, stock))
    assert (found - expected).norm() < 0.2 * (expected - expected.mean(0)).norm()


def test_skipped_layers_take_only_their_own_memory(beside_transformers, tmp_path):
    """One window and one full layer, so that each kind has pages of two sizes."""
    engine = {"kv_cache_dtype_skip_layers": ["0", "3"], "block_size": 128, **COMPILED}
    report = beside_transformers(save_model(tmp_path, "gemma3_text", **WINDOWS), engine, scenarios.answer_again)
    assert "layers.{0,3}.self_attn.attn in 16 bits: layers that --kv-cache-dtype-skip-layers" in start_up_line(report)
    assert "lowers --block-size from 128 to 64" in report["log"]
    assert report["blocks"] == scenarios.CACHE_BYTES // (64 * 2 * (256 + 80 + 80))
    assert report["cached"] == [128, 0, 64]
    assert len(report["workers"][0]["ring_hits"]) == 4
    assert_fast_path(report)


def test_padding_that_cannot_be_avoided_is_announced(engines, tmp_path):
    engine = {"kv_cache_dtype_skip_layers": ["sliding_window"], "max_model_len": 512}
    model = save_model(tmp_path, "gemma3_text")
    report = engines.run(scenarios.start, {"VLLM_KV_CACHE_LAYOUT": "LBHNC"}, model=model, engine=engine)
    assert "loses capacity beside stock layers" in report["log"]


@needs_0_36
def test_a_recipe_keeps_its_type_for_windows(beside_transformers, tmp_path):
    report = beside_transformers(save_model(tmp_path, "gemma3_text", **WINDOWS), {"kv_cache_dtype": "nvfp4_swa_fp8"})
    assert "layers.{0,2,4}.self_attn.attn in fp8: windows for which" in start_up_line(report)
    assert_fast_path(report)


@pytest.mark.parametrize(
    ("kind", "skipped", "message"),
    [
        ("mistral", "sliding_window", "skip-layers names, and no other layer is left for it; leave that flag out"),
        ("lfm2", "1", "stock layers in a hybrid, since vLLM would pad every page to their size"),
    ],
)
def test_stock_layers_that_would_leave_no_gain_are_refused(engines, tmp_path, kind, skipped, message):
    layers = {"num_hidden_layers": 3, "layer_types": ["conv", *["full_attention"] * 2]} if kind == "lfm2" else {}
    model, engine = save_config(tmp_path, kind, **layers), {"kv_cache_dtype_skip_layers": [skipped]}
    assert message in engines.run(scenarios.start, model=model, engine=engine)["refusal"]
