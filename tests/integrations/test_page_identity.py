"""Which connectors are let in, and the name under which they file our pages."""

from types import SimpleNamespace

import pytest

from fp4_backend.cache import formats
from fp4_backend.integrations.vllm import connectors, names, plugin
from fp4_backend.options import Options


def engine(connector="OffloadingConnector", settings=None, backend="FP4_STREAM", **options):
    """Unsmoothed: test_launch.py has the identities that depend on weights."""
    return SimpleNamespace(
        kv_transfer_config=SimpleNamespace(kv_connector=connector, kv_connector_extra_config=settings or {}),
        model_config=SimpleNamespace(model="org/model", use_mla=False, hf_text_config=None, get_head_size=lambda: 64),
        cache_config=SimpleNamespace(kv_cache_dtype_skip_layers=[], kv_cache_layout="LBHNC", cache_dtype="auto"),
        attention_config=SimpleNamespace(backend=SimpleNamespace(name=backend), backend_per_kind={}),
        scheduler_config=SimpleNamespace(disable_hybrid_kv_cache_manager=True),
        speculative_config=None,
        num_speculative_tokens=0,
        num_hash_lookahead_tokens=0,
        additional_config={"fp4_backend": {"smoothing": "off"} | options},
    )


def test_every_way_of_writing_pages_has_its_own_name(monkeypatch):
    configs = [engine(preset=preset) for preset in ("default", "accurate", "sparse", "native")]
    configs += [engine(preset="accurate", residual_planes="both"), engine(refit_keys=False)]
    for sizes in {"head_dim": 192, "v_head_dim": 128}, {"swa_head_dim": 128, "swa_v_head_dim": 64}:
        configs.append(engine())
        configs[-1].model_config.hf_text_config = SimpleNamespace(**sizes)
    for chosen_tokens in None, 2048:
        configs.append(engine())
        vars(configs[-1].model_config).update(use_mla=True, hf_text_config=SimpleNamespace(index_topk=chosen_tokens))
    identities = [connectors.page_identity(config) for config in configs[:-2]]
    assert connectors.page_identity(configs[-2]) != connectors.page_identity(configs[-1])
    monkeypatch.setattr(formats, "SUMMARY_VERSION", 1)
    identities.append(connectors.page_identity(engine(preset="sparse")))
    monkeypatch.setattr(formats, "FORMAT_VERSION", 2)
    identities.append(connectors.page_identity(engine()))
    assert len(set(identities)) == len(identities)


def test_every_way_of_leaving_layers_to_a_stock_backend_has_its_own_name():
    wide = {"get_head_size": lambda: 1024}
    changes = [
        {},
        *({"cache_config": {"kv_cache_dtype_skip_layers": [layer]}} for layer in "01"),
        {"cache_config": {"sliding_window_cache_dtype": "fp8"}},
        {"cache_config": {"kv_cache_layout": "BLHNC"}},
        {"model_config": wide},
        {"model_config": wide, "cache_config": {"cache_dtype": "fp8"}},
        {"attention_config": {"backend_per_kind": {"sliding_window": SimpleNamespace(name="FLASH_ATTN")}}},
        {
            "attention_config": {
                "backend": None,
                "backend_per_kind": {"full_attention": SimpleNamespace(name="FP4_STREAM")},
            }
        },
    ]
    identities = set()
    for change in changes:
        config = engine()
        for part, settings in change.items():
            vars(getattr(config, part)).update(settings)
        identities.add(connectors.page_identity(config))
    assert len(identities) == len(changes)


def test_what_leaves_pages_alike_keeps_the_name_that_stored_pages_are_filed_under():
    alike = engine(), engine(ring_tokens=64), engine(kernels="triton")
    assert {connectors.page_identity(config) for config in alike} == {"5e5fbf8b2105e97e"}


@pytest.mark.parametrize("backend", ["FP4_STREAM", "FLASH_ATTN"])
def test_vllm_shows_the_name_to_our_engines_connectors_alone(monkeypatch, backend):
    class Connector:
        def __init__(self, config, role, kv_cache_config):
            self.name = config.model_config.model

    plugin.register_backend()
    monkeypatch.setattr(names.KVConnectorFactory, "get_connector_class", lambda transfer: Connector)
    config = engine(backend=backend)
    config.kv_transfer_config.engine_id = "engine"
    made = names.KVConnectorFactory.create_connector(config=config, role=None, kv_cache_config=None)
    assert made.name == (
        f"org/model@fp4-{connectors.page_identity(config)}" if backend == "FP4_STREAM" else "org/model"
    )
    assert config.model_config.model == "org/model"


def test_vllms_connectors_still_go_by_the_models_name():
    from inspect import getsource

    from vllm.distributed.kv_transfer.kv_connector.v1.nixl.metadata import compute_nixl_compatibility_hash
    from vllm.distributed.kv_transfer.kv_connector.v1.offloading.config import build_offloading_config
    from vllm.v1.kv_offload.file_mapper import FileMapper

    assert '"model": model_config.model' in getsource(compute_nixl_compatibility_hash)
    assert "name=vllm_config.model_config.model" in getsource(build_offloading_config)
    assert "model_name=config.model.name" in getsource(FileMapper.from_offloading_spec)


def several(*connector_names):
    return "MultiConnector", {"connectors": [{"kv_connector": name} for name in connector_names]}


@pytest.mark.parametrize(
    ("connector", "message"),
    [
        (("LMCacheConnectorV1",), "LMCacheConnectorV1, which moves single tokens and so would tear a page; use Offl"),
        (("LMCacheMPConnector",), "LMCacheMPConnector, which has never carried our pages"),
        (several("NixlConnector", "ExampleConnector"), "the KV connector ExampleConnector"),
        (
            ("MultiConnector", {"connectors": [{"kv_connector": "NixlConnector", "kv_connector_module_path": "own"}]}),
            "own.Nixl",
        ),
        (("OffloadingConnector", {"spec_name": "OwnSpec"}), "spec OwnSpec; use one of"),
        (("OffloadingConnector", {"secondary_tiers": [{"type": "kvcr"}]}), "tier kvcr; use one of fs"),
        (("OffloadingConnector", {"canonical_layout": True}), "canonical_layout; leave it out"),
        (("NixlConnector", {"enforce_handshake_compat": False}), "enforce_handshake_compat; leave it out"),
    ],
)
def test_connectors_that_could_tear_or_mix_pages_are_refused(connector, message):
    (reason,) = connectors.connector_refusals(engine(*connector), Options(smoothing="off"))
    assert message in reason


@pytest.mark.parametrize(
    ("connector", "leaves"),
    [
        (("OffloadingConnector",), False),
        (("SimpleCPUOffloadConnector",), False),
        (("OffloadingConnector", {"spec_name": "FSOffloadingSpec"}), True),
        (several("OffloadingConnector", "NixlConnector"), True),
    ],
)
def test_whole_page_connectors_are_allowed(connector, leaves):
    assert not connectors.connector_refusals(engine(*connector), Options(smoothing="off"))
    assert connectors.pages_leave_the_engine(engine(*connector)) == leaves
