"""Chunked local attention, narrow V heads and hybrids with drafts, each through the real engine beside Transformers."""

import pytest

from tests.integrations.features import scenarios
from tests.integrations.features.checkpoints import save_model, save_with_eagle3_head, save_with_qwen_mtp_layer
from tests.integrations.features.checks import acceptance, assert_fast_path
from tests.integrations.features.test_launch import options
from tests.integrations.features.test_serving import COMPILED
from tests.models import HAS_GPU

pytestmark = pytest.mark.engine

# FlashInfer's kernel for it takes minutes to compile.
DELTA_NET = {"gdn_prefill_backend": "triton"} if HAS_GPU else {}


@pytest.mark.parametrize(
    "preset", ["default", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("accurate", "sparse", "native"))]
)
def test_chunked_local_attention(beside_transformers, tmp_path, preset):
    """Chunks of 64 tokens, whose edges both prompts and answers cross."""
    report = beside_transformers(save_model(tmp_path, "llama4_text"), options(preset=preset, dense_below=0) | COMPILED)
    assert "2 of 2 attention layers" in report["log"]
    assert_fast_path(report)


def test_a_skipped_layer_keeps_its_chunks(beside_transformers, tmp_path):
    model = save_model(tmp_path, "llama4_text", no_rope_layers=[1, 1])
    assert "1 of 2 attention layers" in beside_transformers(model, {"kv_cache_dtype_skip_layers": ["0"]})["log"]


def test_drafts_across_the_edge_of_a_chunk(beside_transformers, tmp_path):
    """With one request, its two chunks are more than a decode is planned for."""
    model = save_model(tmp_path, "llama4_text")
    drafting = {"method": "draft_model", "model": model, "num_speculative_tokens": 3}
    report = beside_transformers(model, {"speculative_config": drafting, "max_num_seqs": 1})
    assert acceptance(report) > 0.6
    assert set(report["workers"][0]["ring_hits"].values()) == {1}


def test_v_heads_smaller_than_k_heads(beside_transformers, tmp_path):
    report = beside_transformers(save_model(tmp_path, "mimo_v2_flash"))
    assert "2 of 2 attention layers; cache format 1, 192 bytes a token" in report["log"]
    assert_fast_path(report)


def test_a_delta_net_hybrid_with_mtp(beside_transformers, tmp_path):
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 2}}
    report = beside_transformers(save_with_qwen_mtp_layer(tmp_path), drafting | DELTA_NET)
    assert "2 of 2 attention layers" in report["log"]
    assert 0.5 < acceptance(report) < 1
    assert_fast_path(report, width=3)


def test_eagle_3(beside_transformers, tmp_path):
    model = save_with_eagle3_head(tmp_path)
    drafting = {"method": "eagle3", "model": model / "eagle", "num_speculative_tokens": 3}
    report = beside_transformers(model, {"speculative_config": drafting})
    assert acceptance(report) > 0.6
    assert_fast_path(report, width=4)


def test_a_hybrids_prefix_hits_are_as_fine_as_with_16_bits(beside_transformers, tmp_path):
    """Its block is 256 tokens, and 128 with 16 bits. Each prompt is sent twice."""
    model = save_model(tmp_path, "qwen3_5_text")
    report = beside_transformers(model, DELTA_NET, scenario=scenarios.answer_again)
    assert "Setting attention block size to 256 tokens" in report["log"]
    assert "sets --prefix-match-unit 64" in report["log"]
    assert report["cached"] == [128, 0, 64]
