"""Pages that leave the GPU, or the engine, through vLLM's own connectors."""

import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec

import pytest
import torch

from fp4_backend.bench.traffic.server import free_port
from tests.integrations.features import scenarios
from tests.integrations.features.checkpoints import save_mla_model, save_model
from tests.models import HAS_GPU

pytestmark = pytest.mark.engine

IN_MEMORY = {"cpu_bytes_to_use": 1 << 26}
UNSMOOTHED = {"additional_config": {"fp4_backend": {"smoothing": "off"}}}


def connector(name, **settings):
    return {"kv_transfer_config": {"kv_connector": name, "kv_role": "kv_both", "kv_connector_extra_config": settings}}


NIXL = connector("NixlConnector")
NIXL["kv_transfer_config"] |= {"kv_buffer_device": "cuda" if HAS_GPU else "cpu", "kv_load_failure_policy": "recompute"}
needs_nixl = pytest.mark.skipif(not find_spec("nixl"), reason="needs the nixl package")


def own_port():
    return {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}


def in_files(folder):
    tiers = [{"type": "fs", "root_dir": folder}]
    return connector("OffloadingConnector", **IN_MEMORY, spec_name="TieringOffloadingSpec", secondary_tiers=tiers)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "engine"),
    [
        pytest.param("llama", {"kv_offloading_size": 0.1}, id="kv-offloading-size"),
        pytest.param("llama", {"kv_offloading_size": 0.1, "block_size": 128}, id="large blocks"),
        pytest.param("gemma3_text", {"kv_offloading_size": 0.1}, id="mixed windows"),
        pytest.param(
            "gemma3_text", {"kv_offloading_size": 0.1, "kv_cache_dtype_skip_layers": ["0"]}, id="stock layers"
        ),
        pytest.param("llama", connector("SimpleCPUOffloadConnector", **IN_MEMORY), id="simple"),
        pytest.param(
            "llama",
            connector(
                "MultiConnector", connectors=[connector("OffloadingConnector", **IN_MEMORY)["kv_transfer_config"]]
            ),
            id="multi",
        ),
    ],
)
def test_pages_come_back_from_host_memory(beside_stock, tmp_path, kind, engine):
    assert beside_stock(save_model(tmp_path, kind), engine, scenario=scenarios.answer_from_offloaded_pages)[
        "cached"
    ] == [128]


@pytest.mark.gpu
def test_files_serve_a_later_engine_only_if_it_writes_pages_alike(engines, agrees_with_stock, tmp_path):
    model, files = save_model(tmp_path / "model"), in_files(tmp_path / "pages")
    for others, found in ({}, 0), (UNSMOOTHED, 0), ({}, 128):
        report = engines.run(scenarios.answer_from_offloaded_pages, model=model, engine=files | others, request={})
        assert report["found_at_first"] == found
    agrees_with_stock(report, model)


@needs_nixl
def test_nixl_hands_pages_only_to_an_engine_that_writes_them_alike(start_engines, engines, agrees_with_stock, tmp_path):
    model, handover = save_model(tmp_path / "model"), tmp_path / "handover"
    prefiller = start_engines()
    with ThreadPoolExecutor() as pool:
        holding = pool.submit(
            prefiller.run, scenarios.prefill_for_another, own_port(), model=model, engine=NIXL, handover=handover
        )
        try:
            while not handover.exists():
                assert not holding.done(), holding.result()
                time.sleep(0.1)
            other, alike = (
                engines.run(
                    scenarios.decode_for_another, own_port(), model=model, engine=NIXL | options, handover=handover
                )
                for options in (UNSMOOTHED, {})
            )
        finally:
            handover.unlink(missing_ok=True)
    assert "NIXL compatibility hash mismatch" in other["log"]
    assert "NIXL compatibility check passed" in alike["log"]
    assert alike["counters"]["external_prefix_cache_hits"] > 180
    assert "fail" not in alike["log"].partition("check passed")[2].lower()
    for report in other, alike:
        agrees_with_stock(report, model)


@pytest.mark.skipif(HAS_GPU, reason="needs two workers, which the CPU mode has")
def test_ranks_that_hold_one_latent_smooth_it_as_one_rank_does(engines, tmp_path):
    """Or one could not read the other's pages."""
    model = save_mla_model(tmp_path)
    alone, (first, second) = (
        engines.run(scenarios.start, model=model, engine={"tensor_parallel_size": ranks})["scales"] for ranks in (1, 2)
    )
    assert first == second
    assert torch.tensor(first).log().std() > 0.5
    torch.testing.assert_close(torch.tensor([first]), torch.tensor(alone), atol=0, rtol=2e-3)
