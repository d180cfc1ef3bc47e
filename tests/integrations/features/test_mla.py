"""Ways of serving an MLA model. The CPU mode has no stock backend for one, but our unchunked prefill is exact."""

from functools import partial

import pytest

from tests.integrations import tiny_mla
from tests.integrations.features import scenarios
from tests.integrations.features.checkpoints import save_config, save_mla_model, save_with_mtp_layer, with_nan
from tests.integrations.features.checks import acceptance
from tests.integrations.features.test_connectors import in_files
from tests.models import HAS_GPU

pytestmark = pytest.mark.engine

STOCK = {"attention_backend": None if HAS_GPU else "FP4_STREAM", "enable_prefix_caching": False}


def test_a_nan_stays_in_its_request(beside_stock, tmp_path):
    report = beside_stock(with_nan(save_mla_model(tmp_path)), stock=STOCK, scenario=scenarios.answer_beside_nan)
    assert report["cached"][0] == 64
    assert not any(report["broken_is_finite"])


@pytest.mark.gpu
def test_a_hybrid(beside_stock, tmp_path):
    report = beside_stock(save_config(tmp_path, "bailing_hybrid"), both={"load_format": "seeded"}, stock=STOCK)
    assert "1 of 1 attention layers; latent cache format 1" in report["log"]


def test_mtp(beside_stock, tmp_path):
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    report = beside_stock(save_with_mtp_layer(tmp_path), drafting, stock=STOCK)
    assert acceptance(report) > 0.6


def test_mtp_in_sparse_mla(beside_stock, tmp_path, monkeypatch):
    sparse = {"kind": "deepseek_v32", "index_topk": 128, "index_n_heads": 32}
    monkeypatch.setattr(tiny_mla, "make_model", partial(tiny_mla.make_model, **sparse))
    drafting = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
    report = beside_stock(save_with_mtp_layer(tmp_path), drafting, stock=STOCK)
    assert "2 of 2 attention layers" in report["log"]
    assert acceptance(report) > 0.6


@pytest.mark.skipif(HAS_GPU, reason="needs two workers, which the CPU mode has")
def test_what_shards_and_sparse_mla_cannot_do_is_refused_before_the_engine_starts(engines, tmp_path):
    save_mla_model(tmp_path / "dense")
    save_mla_model(tmp_path / "other", index_topk=128)
    save_mla_model(tmp_path / "sparse", kind="deepseek_v32")
    shards = {"model": "dense", "tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    launches = {
        "a divisor or a multiple of 64": shards | {"cp_kv_cache_interleave_size": 48, "block_size": 192},
        "a connector whose pages leave the engine": shards | in_files("pages"),
        "sparse MLA with decode context parallelism": shards | {"model": "sparse"},
        "the sparse MLA of DeepseekV3ForCausalLM": {"model": "other"},
    }
    found = engines.run(scenarios.configure, folder=tmp_path, launches=launches)
    for message in launches:
        (reason,) = found[message]["refusals"]
        assert message in reason


@pytest.mark.gpu
def test_pages_come_back_from_host_memory(beside_stock, tmp_path):
    model, offloading = save_mla_model(tmp_path), {"kv_offloading_size": 0.1}
    assert beside_stock(model, offloading, stock=STOCK, scenario=scenarios.answer_from_offloaded_pages)["cached"] == [
        128
    ]
