"""An MLA model through the real engine: against Transformers, and on a GPU against vLLM's own backend too."""

import inspect
import re

import pytest
import torch

from fp4_backend.integrations.vllm import latent_support, names, plugin
from tests.integrations import mla_runs, tiny_mla
from tests.integrations.mla_runs import PROMPTS
from tests.models import HAS_GPU

HEADS = 16 if HAS_GPU else 4
SETTINGS = {} if HAS_GPU else tiny_mla.EXPERTS  # the CPU mode runs them with code of ours


def serve(engines, folder, model, in_fp8=False, **arguments):
    model.save_pretrained(folder)
    if in_fp8:
        tiny_mla.store_down_projections_in_fp8(folder)
    return engines.run(mla_runs.serve, folder=folder, **arguments)


def predictions(answer):
    return torch.tensor([[step[str(token)] for token in range(256)] for step in answer["logprobs"]])


@torch.no_grad()
def distances(model, answers, prompts=PROMPTS):
    """For each prompt, the RMS difference from Transformers' log-probabilities along the engine's own tokens."""
    found = []
    for prompt, answer in zip(prompts, answers, strict=True):
        logits = model.float()(torch.tensor([prompt + answer["tokens"][:-1]])).logits[0, len(prompt) - 1 :]
        found.append((predictions(answer) - logits.log_softmax(-1)).square().mean().sqrt().item())
    return found


@pytest.fixture(scope="module")
def ours(engines, tmp_path_factory):
    return serve(engines, tmp_path_factory.mktemp("mla"), tiny_mla.make_model(HEADS, **SETTINGS))


@pytest.mark.engine
@pytest.mark.parametrize("run", ["fresh", "again"])
def test_chunked_prompts_and_prefix_hits_agree_with_transformers(ours, run):
    model = tiny_mla.make_model(HEADS, **SETTINGS)
    found = distances(model, ours[run])
    assert max(found) < 0.15
    assert found[2] < 0.04  # all of it is in the ring
    assert ours["cached"] == [320, 128, 0, 64]
    other_start = [PROMPTS[0][64:128] + PROMPTS[0][64:]]
    assert distances(model, ours[run][:1], other_start)[0] > 2 * found[0]


@pytest.mark.engine
def test_the_cache_is_packed_smoothed_and_has_its_ring(ours):
    assert ours["cache"] == ["torch.uint8", 64, 372]
    assert ours["blocks"] * 64 * tiny_mla.LAYERS * 1152 > 3 * (1 << 30)
    assert ours["ring_entries"] == 32
    scales = torch.tensor(ours["scales"])
    torch.testing.assert_close(scales, torch.where(torch.arange(512) % 16 == 3, 16.0, 1.0), atol=0, rtol=0.15)
    assert "latent cache format 1, 372 bytes a token (3.10x" in ours["log"]


@pytest.mark.engine
def test_the_down_projection_runs_through_our_gemm(ours):
    assert ours["projection"] == "FusedAMethod"
    if not HAS_GPU:
        assert "to torch's matmul: the kernel needs a GPU" in ours["log"]
        return
    for kernel in "fused_a_kernel", "latent_append_kernel", "latent_decode_kernel":
        assert any(kernel in name for name in ours["captured"])
    assert "down-projection (704 x 256) on its own kernel" in ours["log"]


@pytest.mark.engine
@pytest.mark.gpu
def test_none_of_our_kernels_compiles_while_serving(ours):
    late = re.findall(r"JIT compilation during inference: (\S+)", ours["log"])
    assert late  # vLLM's own kernel for this many log-probabilities, which shows that it is watching
    assert not [name for name in late if re.search("latent|ring|fused_?a", name, re.IGNORECASE)]


@pytest.mark.engine
@pytest.mark.gpu
def test_vllms_own_backend_predicts_the_same_and_keeps_its_projection(ours, engines, tmp_path):
    theirs = serve(engines, tmp_path, tiny_mla.make_model(HEADS, **SETTINGS), attention_backend=None)
    assert theirs["projection"] == "UnquantizedLinearMethod"
    our_kernel = re.compile(r"fused_a_kernel|latent_\w+_kernel").search
    assert any(map(our_kernel, ours["ran"]))
    assert not list(filter(our_kernel, theirs["ran"]))
    assert ours["blocks"] * ours["cache"][1] >= 3 * theirs["blocks"] * theirs["cache"][1]
    for our_answer, their_answer in zip(ours["fresh"], theirs["fresh"], strict=True):
        steps = 1 + (torch.tensor(our_answer["tokens"]) == torch.tensor(their_answer["tokens"])).cumprod(0).sum()
        assert (predictions(our_answer) - predictions(their_answer))[:steps].square().mean().sqrt() < 0.15


@pytest.mark.engine
@pytest.mark.gpu
@pytest.mark.parametrize("dequantize", [False, True])
def test_a_projection_in_fp8_keeps_vllms_path_unless_it_is_dequantised(engines, tmp_path, dequantize):
    model, options = tiny_mla.make_model(HEADS, **SETTINGS), {"fp4_backend": {"dequantize_fused_a": dequantize}}
    run = serve(engines, tmp_path, model, in_fp8=True, additional_config=options)
    assert max(distances(model, run["fresh"])) < 0.25
    assert any("fused_a_kernel" in name for name in run["captured"]) == dequantize
    assert ("dequantises the fused" if dequantize else "leaves the quantised Q/KV") in run["log"]


@pytest.mark.engine
@pytest.mark.gpu
def test_drafts_in_large_blocks_with_full_rank_queries(engines, tmp_path):
    model, drafts = tiny_mla.make_model(HEADS, q_lora_rank=None), {"method": "ngram", "num_speculative_tokens": 3}
    run = serve(
        engines,
        tmp_path,
        model,
        speculative_config=drafts | {"prompt_lookup_min": 1, "prompt_lookup_max": 2},
        block_size=128,
    )
    assert max(distances(model, run["fresh"]) + distances(model, run["again"])) < 0.15
    assert any("latent_decode_kernel" in name for name in run["ran"])


def validate(**change):
    plugin.register_backend()
    layer = dict.fromkeys(["use_sparse", "use_mm_prefix", "use_per_head_quant_scales", "has_sink"], False)
    layer |= {"use_mla": True, "head_size": 576, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 64}
    layer |= {"has_sliding_window": False, "device_capability": None, "attn_type": "decoder"}
    backend = plugin.backend_member().get_class()
    return backend.validate_configuration(**layer | change), backend.full_cls_name()[1]


def test_one_name_serves_both_kinds_of_layer():
    for _ in range(2):
        assert validate() == ([], "Fp4LatentBackend")
        assert validate(use_mla=False, head_size=128) == ([], "Fp4StreamBackend")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_sparse": True}, "sparse MLA"),
        ({"head_size": 320}, "320 dims a token, only 512 + 64"),
        ({"has_sliding_window": True}, "sliding windows or sinks"),
        ({"has_sink": True}, "sliding windows or sinks"),
        ({"use_dcp": True}, "DCP"),
        ({"use_pcp": True}, "PCP"),
        ({"use_non_causal": True}, "causal"),
    ],
)
def test_unsupported_mla_is_refused_by_name(change, message):
    (reason,), _ = validate(**change)
    assert message in reason


def test_unsupported_layers_are_refused():
    own = type("OwnAttention", (names.AttentionLayerBase,), {})
    own.__abstractmethods__ = frozenset()
    layer = {"kv_lora_rank": 448, "qk_rope_head_dim": 128, "kv_sharing_target_layer_name": "first"}
    reasons = latent_support.latent_layer_refusals(layer, own())
    for reason, message in zip(reasons, ("OwnAttention, whose own", "448 + 128 dims", "share a cache"), strict=True):
        assert message in reason


def test_what_the_backend_overrides_of_vllms_mla_still_exists():
    from vllm.config import PassConfig
    from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear

    assert f"if self.{names.FUSED_A_SWITCH}:" in inspect.getsource(DeepSeekV2FusedQkvAProjLinear.forward)
    assert "self._compute_prefill_context(" in inspect.getsource(names.MLACommonImpl.forward_mha)
    assert hasattr(names.MLACommonMetadataBuilder, "determine_prefill_query_data_type")
    assert hasattr(PassConfig, "fuse_rope_kvcache_cat_mla")
