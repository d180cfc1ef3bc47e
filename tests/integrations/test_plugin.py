"""The contract with vLLM: names, registration, and what is refused at start-up."""

import inspect
import pickle
import subprocess
import sys
from dataclasses import fields, make_dataclass
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch

from fp4_backend.integrations.vllm import impl, names, plugin, support
from fp4_backend.integrations.vllm.backend import Fp4StreamBackend
from fp4_backend.integrations.vllm.builder import step_batch
from fp4_backend.integrations.vllm.cpu import linear, sampling
from fp4_backend.integrations.vllm.impl import Fp4StreamImpl
from fp4_backend.options import Options
from tests.models import engine_environment


def resolve(path):
    module, name = path.rsplit(".", 1)
    return getattr(import_module(module), name)


@pytest.mark.parametrize("name", names.MODULES)
def test_every_borrowed_name_is_where_we_expect_it(name):
    assert getattr(names, name).__name__ == {"CacheDType": "Literal", "envs": "vllm.envs"}.get(name, name)


def test_everything_that_the_backend_overrides_still_exists():
    additions = {"options", "unit_head_size", "token_bytes"}
    ours = {name for name in vars(Fp4StreamBackend) if not name.startswith("_")} - additions
    assert ours <= set(dir(names.AttentionBackend))
    assert hasattr(names.AttentionMetadataBuilder, "_cudagraph_support")
    theirs = list(inspect.signature(names.AttentionImpl.__init__).parameters)
    assert list(inspect.signature(Fp4StreamImpl.__init__).parameters)[: len(theirs)] == theirs


def test_the_cpu_stand_ins_take_the_arguments_of_what_they_replace():
    ours, theirs = (
        list(inspect.signature(f).parameters)[:7] for f in (sampling.gumbel_sample, resolve(names.GUMBEL_SAMPLE))
    )
    assert ours == theirs
    assert len(inspect.signature(resolve(names.TOKEN_LOGPROBS)).parameters) == 2
    ranks = resolve(names.TOKEN_RANKS)
    assert len(inspect.signature(getattr(ranks, "fn", ranks)).parameters) == 6
    assert isinstance(resolve(names.TOP_K_TOP_P_SWITCH), bool)
    assert list(inspect.signature(linear.linear).parameters) == list(
        inspect.signature(resolve(names.CPU_LINEAR)).parameters
    )


@pytest.mark.parametrize("shape", [(1, 64), (40, 64), (3, 5, 64)])
@pytest.mark.parametrize(("has_bias", "is_packed"), [(False, False), (True, False), (True, True)])
def test_cpu_linear_layers_round_only_their_result(shape, has_bias, is_packed):
    x, weight, bias = torch.randn(shape).bfloat16(), torch.randn(24, 64).bfloat16(), torch.randn(24).bfloat16()
    layer = SimpleNamespace(cpu_linear=lambda rows, _, added: torch.nn.functional.linear(rows, weight, added))
    found = linear.linear(layer, x, weight[:0] if is_packed else weight, bias if has_bias else None)
    torch.testing.assert_close(found, (x.double() @ weight.double().T + has_bias * bias).bfloat16())


def test_cpu_sampling_follows_the_tempered_distribution():
    logits, draws = torch.tensor([0.0, 1, 2]), 3000
    request = torch.zeros(draws, dtype=torch.long)
    tokens = sampling.gumbel_sample(
        logits.expand(draws, -1), request, torch.tensor([2.0]), torch.tensor([7]), torch.arange(draws), True, False
    )
    torch.testing.assert_close(tokens.bincount() / draws, (logits / 2).softmax(0), atol=0.03, rtol=0)


def test_the_backend_unpickles_in_a_process_that_has_loaded_no_plugin():
    plugin.register_backend()
    plugin.register_backend()
    script = "import pickle, sys; assert pickle.load(sys.stdin.buffer).name == 'FP4_STREAM'"
    pickled = pickle.dumps(plugin.backend_member())
    subprocess.run([sys.executable, "-c", script], input=pickled, env=engine_environment(), check=True)


def test_the_cpu_platform_stays_out_of_the_way_unless_asked(monkeypatch):
    monkeypatch.delenv("FP4_BACKEND_CPU", raising=False)
    assert plugin.select_platform() is None


@pytest.mark.parametrize("version", ["0.34.2", "0.37.0", "1.35.0"])
def test_another_vllm_is_refused_by_name_only_when_the_backend_is_used(monkeypatch, caplog, version):
    monkeypatch.setattr(names, "installed_version", lambda _: version)
    monkeypatch.delitem(vars(names), "AttentionBackend", raising=False)  # resolved names are kept
    plugin.register_backend()
    assert f"needs vLLM 0.35 or 0.36, but vLLM {version} is installed" in caplog.text
    with pytest.raises(RuntimeError, match=r"pip install 'vllm==0\.36\.\*'"):
        _ = names.AttentionBackend


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_size": 640}, "head size 640, only up to 512"),
        ({"dtype": torch.float32}, "--dtype bfloat16"),
        ({"use_rswa": True}, "R-SWA"),
        ({"use_batch_invariant": True}, "unset VLLM_BATCH_INVARIANT"),
        ({"attn_type": "encoder_decoder"}, "cross attention"),
        (
            {"use_mm_prefix": True, "use_mla": True, "head_size": 576, "has_sink": False, "has_sliding_window": False},
            "pass --language-model-only",
        ),
        ({"use_dcp": True}, "leave out --decode-context-parallel-size"),
        ({"use_pcp": True}, "leave out --prefill-context-parallel-size"),
        ({"use_non_causal": True}, "use a causal method"),
        ({"use_adaptive_verification": True}, "leave out enable_adaptive_verification"),
    ],
)
def test_unsupported_layers_are_refused_by_name(change, message):
    layer = dict.fromkeys(["use_mla", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"], False)
    layer |= {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 128}
    layer |= {"has_sink": True, "has_sliding_window": True, "device_capability": None, "attn_type": "decoder"}
    assert Fp4StreamBackend.validate_configuration(**layer) == []
    (reason,) = Fp4StreamBackend.validate_configuration(**layer | change)
    assert message in reason


@pytest.mark.parametrize(
    ("family", "window", "expected"), [("gemma4", None, False), ("gemma4", 1024, True), ("gemma3", None, True)]
)
def test_on_vllm_0_35_gemma_4s_images_attend_both_ways_only_in_windows(monkeypatch, family, window, expected):
    monkeypatch.setattr(names, "installed_version", lambda _: "0.35.0")
    model = SimpleNamespace(is_mm_prefix_lm=True, hf_config=SimpleNamespace(model_type=family))
    assert impl._attends_both_ways(SimpleNamespace(use_mm_prefix=True, sliding_window=window), model) == expected


def test_features_that_vllm_does_not_check_are_refused():
    with pytest.raises(ValueError, match="chunk_lookback"):
        Fp4StreamImpl(1, 64, 0.125, chunk_lookback=1)


@pytest.mark.parametrize("preset", ["accurate", "sparse", "native"])
def test_alibi_is_refused_with_presets_whose_kernels_lack_it(preset):
    (reason,) = support.head_refusals(Options.parse({"preset": preset}), group=4, has_alibi=True)
    assert "with ALiBi; use the default preset" in reason


def test_sparse_attention_refuses_larger_groups_than_its_kernels_take():
    (reason,) = support.head_refusals(Options.parse({"preset": "sparse"}), group=71, has_alibi=False)
    assert "more than 64 query heads on one KV head; use the default preset" in reason


def test_a_cache_type_that_the_checkpoint_chose_gives_way_to_fp4():
    spec = names.AttentionSpec(
        block_size=64, num_kv_heads=8, head_size=128, dtype=torch.uint8, kv_quant_mode=names.KVQuantMode.FP8_PER_TENSOR
    )
    assert Fp4StreamBackend.customize_spec(spec).page_size_bytes == 8 * 9856


@pytest.mark.parametrize(("drafts", "ring_tokens"), [(0, 32), (16, 32), (17, 64)])
def test_the_ring_deepens_for_many_drafts(drafts, ring_tokens):
    config = SimpleNamespace(additional_config={}, num_speculative_tokens=drafts)
    assert support.engine_options(config).ring_tokens == ring_tokens


def test_metadata_that_we_do_not_know_is_refused_while_it_is_set():
    later = make_dataclass("Later", [("new_mask", object, None)], bases=(names.CommonAttentionMetadata,))
    offsets, one = torch.tensor([0, 1]), torch.ones(1)
    step = later(offsets, offsets, one, 1, 1, 1, 1, one[None], one, positions=one, mm_req_doc_ranges={})
    assert step_batch(step).num_tokens == 1
    masks = {field.name for field in fields(later)} - set(names.KNOWN_METADATA)
    assert {"causal", "mm_req_doc_ranges", "rswa_prefix_lens", "new_mask"} <= masks
    for name in masks:
        for value in False, one, {0: [(0, 1)]}:
            with pytest.raises(ValueError, match=f"attention with {name} set"):
                step_batch(step.replace(**{name: value}))
