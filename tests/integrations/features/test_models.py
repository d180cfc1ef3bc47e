"""Kinds of model, each through the real engine beside a stock backend."""

import re

import pytest
import torch

from tests.integrations.features import scenarios
from tests.integrations.features.checkpoints import (
    save_config,
    save_encoder,
    save_gemma4_vision_model,
    save_in_awq,
    save_in_fp8,
    save_looped_model,
    save_model,
    save_vision_model,
    with_large_values,
)
from tests.integrations.features.checks import assert_fast_path, needs_0_36
from tests.models import HAS_GPU

pytestmark = pytest.mark.engine

# FlashAttention-3 has no ALiBi.
TRITON_ATTN = {"attention_backend": "TRITON_ATTN"} if HAS_GPU else {}


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param("mistral", id="window"),
        pytest.param("gemma3_text", id="mixed windows"),
        pytest.param("gemma2", id="soft cap"),
        pytest.param("gpt_oss", id="sinks"),
        pytest.param("bloom", id="alibi"),
        pytest.param("qwen3", id="qk norm"),
        pytest.param("gemma4_text", id="shared cache"),
        pytest.param("lfm2", id="convolution hybrid"),
        pytest.param("granitemoehybrid", id="mamba hybrid", marks=pytest.mark.gpu),
        pytest.param("qwen3_next", id="delta net hybrid", marks=pytest.mark.gpu),
    ],
)
def test_layers(beside_stock, tmp_path, kind):
    # FlashInfer's kernels for these take minutes to compile.
    both = {"moe_backend": "triton", "gdn_prefill_backend": "triton"} if HAS_GPU else {}
    assert_fast_path(beside_stock(save_model(tmp_path, kind), both=both, stock=TRITON_ATTN if kind == "bloom" else {}))


@pytest.mark.parametrize(
    ("head_size", "preset", "gain"),
    [
        (80, "default", "2.08x"),
        (96, "sparse", "2.18x"),
        pytest.param(96, "default", "2.49x", marks=pytest.mark.gpu),
        pytest.param(256, "default", "3.39x", marks=pytest.mark.gpu),
    ],
)
def test_head_sizes(beside_stock, tmp_path, head_size, preset, gain):
    options = {"additional_config": {"fp4_backend": {"preset": preset}}}
    report = beside_stock(save_model(tmp_path, head_dim=head_size), options)
    assert f"({gain} BF16's tokens)" in report["log"]
    assert_fast_path(report)


def test_sparse_attention_serves_a_model_without_rope(beside_stock, tmp_path):
    options = {"additional_config": {"fp4_backend": {"preset": "sparse", "dense_below": 0}}}
    assert_fast_path(beside_stock(save_model(tmp_path, "gpt2"), options))


def test_large_value_channels(beside_stock, tmp_path):
    assert_fast_path(beside_stock(with_large_values(save_model(tmp_path))))


@pytest.mark.parametrize("preset", ["default", "sparse"])
def test_a_layer_that_is_called_with_queries_alone(beside_stock, tmp_path, preset):
    options = {"additional_config": {"fp4_backend": {"preset": preset}}}
    report = beside_stock(save_looped_model(tmp_path), options, stock=TRITON_ATTN)
    assert "4 of 4 attention layers" in report["log"]


@pytest.mark.parametrize(("target", "draft"), [(128, 256), (256, 64)])
def test_a_hybrid_with_a_draft_model_of_another_head_size(engines, beside_stock, tmp_path, target, draft):
    heads = {"num_attention_heads": 256 // target, "num_key_value_heads": 1}
    model = save_model(tmp_path / "model", "lfm2", head_dim=target, **heads)
    drafting = {"method": "draft_model", "model": save_model(tmp_path / "draft", head_dim=draft, num_key_value_heads=1)}
    engine = {"speculative_config": drafting | {"num_speculative_tokens": 2}, "max_model_len": 512}
    # The CPU mode cannot verify drafts through a convolution.
    report = beside_stock(model, engine) if HAS_GPU else engines.run(scenarios.start, model=model, engine=engine)
    assert announced_gain(report) > 2


WIDE = dict.fromkeys(("hidden_size", "conv_dim", "block_dim"), 2048) | {"num_attention_heads": 32}
LARGE_STATES = WIDE | {"conv_L_cache": 7, "num_key_value_heads": 1}


@pytest.mark.parametrize(
    ("kind", "settings"), [("lfm2", LARGE_STATES), ("gemma3_text", {})], ids=["large states", "mixed windows"]
)
def test_the_announced_gain_is_the_engines(engines, tmp_path, kind, settings):
    model, engine = save_model(tmp_path, kind, max_position_embeddings=4096, **settings), {"max_model_len": 4096}
    ours = engines.run(scenarios.start, model=model, engine=engine)
    stock = engines.run(
        scenarios.start,
        model=model,
        engine=engine | {"attention_backend": scenarios.STOCK, "block_size": 16},
    )
    assert announced_gain(ours) == pytest.approx(ours["tokens"] / stock["tokens"], rel=0.01)


def announced_gain(report):
    return float(re.search(r"FP4_STREAM: preset default, .*\(([\d.]+)x BF16's tokens", report["log"])[1])


@pytest.mark.parametrize(
    ("kind", "preset", "message"),
    [
        ("hrm_text", "accurate", "PrefillPrefixLMAttention layers, which have a mask or a cache of their own"),
        ("mimo_v2_flash", "default", "whose own code gives 2 layers to the backend"),
    ],
)
def test_a_model_that_wraps_or_replaces_the_backend_is_refused_before_its_weights_load(
    engines, tmp_path, kind, preset, message
):
    engine = {"additional_config": {"fp4_backend": {"preset": preset}}}
    own_core = {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"} if kind == "hrm_text" else {}
    wide_values = {"v_head_dim": 256, "swa_v_head_dim": 256} if kind == "mimo_v2_flash" else {}
    model = save_config(tmp_path, kind, **wide_values)
    assert message in engines.run(scenarios.start, own_core, model=model, engine=engine)["refusal"]


@pytest.mark.gpu
def test_an_fp8_checkpoint_that_names_an_fp8_cache(beside_stock, tmp_path):
    report = beside_stock(save_in_fp8(tmp_path), stock={"kv_cache_dtype": "bfloat16"})
    assert "replaces the fp8 cache that the checkpoint names" in report["log"]
    assert "has measured its scales" in report["log"]
    assert_fast_path(report)


@pytest.mark.gpu
def test_an_awq_checkpoint(beside_stock, tmp_path):
    report = beside_stock(save_in_awq(tmp_path), both={"dtype": "float16"})
    assert "has measured its scales" in report["log"]
    assert_fast_path(report)


def test_a_vision_tower(beside_stock, tmp_path):
    both = {"skip_tokenizer_init": False, "limit_mm_per_prompt": {"image": 1}}
    assert_fast_path(beside_stock(save_vision_model(tmp_path), both=both, request={"image": True}))


@pytest.mark.parametrize("family", ["gemma3", pytest.param("gemma4", marks=needs_0_36)])
def test_image_tokens_attend_both_ways(beside_stock, tmp_path, family):
    """In Gemma 4, only in its windows."""
    model = save_vision_model(tmp_path, family) if family == "gemma3" else save_gemma4_vision_model(tmp_path)
    both = {"skip_tokenizer_init": False, "max_model_len": 320}
    both["limit_mm_per_prompt"] = {"image": 1, "video": 0, "audio": 0}
    stock = {"attention_backend": "TRITON_ATTN"} if HAS_GPU else {}
    report = beside_stock(model, both=both, stock=stock, request={"image": True})
    assert " keeps " not in report["log"].split("attention layers;")[1].splitlines()[0]
    assert_fast_path(report)


def test_an_encoder_is_left_to_a_stock_backend(engines, tmp_path):
    model = save_encoder(tmp_path)
    ours = engines.run(scenarios.embed, model=model, engine={})
    stock = engines.run(scenarios.embed, model=model, engine={"attention_backend": None if HAS_GPU else "CPU_ATTN"})
    assert "leaves encoder layers, which keep no cache, to" in ours["log"]
    torch.testing.assert_close(torch.tensor(ours["embeddings"]), torch.tensor(stock["embeddings"]), atol=2e-3, rtol=0)
    assert ours["embeddings"][0] != ours["embeddings"][2]
