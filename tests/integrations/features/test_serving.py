"""Ways of serving, each through the real engine beside a stock backend."""

import pytest

from tests.integrations.features import scenarios
from tests.integrations.features.checkpoints import save_model, save_with_adapter, save_with_eagle_head, with_nan
from tests.integrations.features.checks import acceptance, assert_fast_path
from tests.models import HAS_GPU

pytestmark = pytest.mark.engine

DRAFTS = 3
# vLLM's defaults: torch.compile, full graphs for decodes, and piecewise ones for the rest.
COMPILED = {"compilation_config": {}}


def test_ngram_drafts(beside_stock, tmp_path):
    drafting = {"method": "ngram", "num_speculative_tokens": DRAFTS, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    report = beside_stock(save_model(tmp_path), {"speculative_config": drafting, **COMPILED})
    assert acceptance(report) < 1
    assert_fast_path(report, width=DRAFTS + 1)


@pytest.mark.parametrize("method", ["draft_model", "eagle"])
def test_a_drafting_model(engines, beside_stock, tmp_path, record_property, method):
    """The drafter repeats the target, so its drafts are accepted only if its own cache is right."""
    model = save_with_eagle_head(tmp_path) if method == "eagle" else save_model(tmp_path)
    drafting = {"method": method, "model": model / "eagle" if method == "eagle" else model}
    report = beside_stock(model, {"speculative_config": drafting | {"num_speculative_tokens": DRAFTS}, **COMPILED})
    record_property("acceptance", acceptance(report))
    assert acceptance(report) > 0.6
    assert len(report["workers"][0]["ring_hits"]) == (2 if method == "eagle" else 4)
    assert "cannot update draft decode metadata" not in report["log"]
    assert_fast_path(report, width=DRAFTS + 1)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_preemption_with_either_scheduling(beside_stock, tmp_path, asynchronous):
    report = beside_stock(save_model(tmp_path), {"num_gpu_blocks_override": 5, "async_scheduling": asynchronous})
    assert report["asynchronous"] == asynchronous
    assert report["counters"]["num_preemptions"] > 0


def test_parallel_sampling_on_large_blocks(beside_stock, tmp_path):
    report = beside_stock(save_model(tmp_path), {"block_size": 128}, sampling={"n": 2, "temperature": 1, "seed": 0})
    assert len({tuple(answer["tokens"]) for answer in report["answers"]}) == 6
    assert report["counters"]["prefix_cache_hits"] >= 128
    assert_fast_path(report)


def test_lora(beside_stock, tmp_path):
    model = save_with_adapter(tmp_path)
    assert_fast_path(beside_stock(model, both={"enable_lora": True}, request={"adapter": model / "adapter"}))


@pytest.mark.gpu
def test_sleep_mode(beside_stock, tmp_path):
    report = beside_stock(save_model(tmp_path), scenario=scenarios.answer_after_sleep)
    assert report["log"].count("Sleep mode freed") == 2


@pytest.mark.skipif(HAS_GPU, reason="needs two workers, which the CPU mode has")
@pytest.mark.parametrize("kind", ["tensor", "pipeline"])
def test_two_workers(beside_stock, tmp_path, kind):
    report = beside_stock(save_model(tmp_path), {f"{kind}_parallel_size": 2})
    assert len(report["workers"]) == 2
    assert report["counters"]["fp4_bytes_per_token"] == {"tensor": 160, "pipeline": 320}[kind]
    assert_fast_path(report)


def test_a_nan_stays_in_its_request(beside_stock, tmp_path):
    report = beside_stock(with_nan(save_model(tmp_path)), scenario=scenarios.answer_beside_nan)
    assert report["cached"][0] == 64
    assert not any(report["broken_is_finite"])
    assert report["counters"]["fp4_non_finite_rows"] > 0
