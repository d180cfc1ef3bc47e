"""The other presets, with the features that meet their larger pages and their own plans."""

import pytest

from tests.integrations.features import scenarios
from tests.integrations.features.checkpoints import save_model
from tests.integrations.features.checks import acceptance, assert_fast_path

pytestmark = [pytest.mark.engine, pytest.mark.gpu, pytest.mark.parametrize("preset", ["sparse", "accurate", "native"])]


def choosing(preset):
    return {"additional_config": {"fp4_backend": {"preset": preset, "dense_below": 0}}}


def test_a_preset_with_a_draft_model_and_padded_heads(beside_stock, tmp_path, preset):
    model = save_model(tmp_path, head_dim=48)
    drafting = {"speculative_config": {"method": "draft_model", "model": model, "num_speculative_tokens": 3}}
    report = beside_stock(model, choosing(preset) | drafting)
    assert acceptance(report) > 0.6
    assert_fast_path(report, width=4)


def test_a_preset_with_offloading_and_mixed_windows(beside_stock, tmp_path, preset):
    model, engine = save_model(tmp_path, "gemma3_text"), choosing(preset) | {"kv_offloading_size": 0.1}
    assert beside_stock(model, engine, scenario=scenarios.answer_from_offloaded_pages)["cached"] == [128]


def test_a_preset_with_a_hybrid(beside_stock, tmp_path, preset):
    assert_fast_path(beside_stock(save_model(tmp_path, "lfm2"), choosing(preset)))
