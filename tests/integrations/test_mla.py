"""An MLA model through the real engine: against Transformers, and on a GPU against vLLM's own backend too."""

import inspect
import re

import pytest
import torch

from fp4_backend.integrations.vllm import connectors, names, plugin
from fp4_backend.integrations.vllm.mla.support import latent_layer_refusals
from fp4_backend.smoothing.probe import probe_sequences
from tests.integrations import mla_runs, tiny_mla
from tests.integrations.mla_runs import PROMPTS
from tests.integrations.test_page_identity import engine
from tests.models import HAS_GPU

HEADS = 16 if HAS_GPU else 4
SETTINGS = {} if HAS_GPU else tiny_mla.EXPERTS  # the CPU mode runs them with code of ours
DRAFTS = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1, "prompt_lookup_max": 2}


def serve(engines, folder, model, in_fp8=False, session=mla_runs.serve, **arguments):
    tiny_mla.save(model, folder)
    if in_fp8:
        tiny_mla.store_down_projections_in_fp8(folder)
    return engines.run(session, folder=folder, **arguments)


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
@torch.no_grad()
def test_the_probe_finds_the_mean_of_the_latents(ours):
    model = tiny_mla.make_model(HEADS, **SETTINGS).float().model
    first, tokens = model.layers[0], torch.tensor(probe_sequences(None, 256, model.config.bos_token_id, 100))
    latents = first.self_attn.kv_a_proj_with_mqa(first.input_layernorm(model.embed_tokens(tokens[:, 1:])))
    expected = first.self_attn.kv_a_layernorm(latents[..., :512]).mean((0, 1))
    assert (torch.tensor(ours["mean"]) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.engine
def test_latents_of_256_dims_take_no_padding(engines, tmp_path):
    model = tiny_mla.make_model(HEADS, kv_lora_rank=256)
    run = serve(engines, tmp_path, model)
    assert max(distances(model, run["fresh"]) + distances(model, run["again"])) < 0.15
    assert run["cache"] == ["torch.uint8", 64, 220]
    assert "220 bytes a token (2.91x" in run["log"]
    assert not HAS_GPU or any("portable_latent_kernel" in name for name in run["captured"])


@pytest.mark.engine
@pytest.mark.skipif(HAS_GPU and torch.cuda.device_count() < 2, reason="needs two workers, which the CPU mode has")
def test_two_workers_share_the_context_and_verify_drafts(engines, tmp_path):
    model, workers = tiny_mla.make_model(HEADS), {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
    run = serve(engines, tmp_path, model, speculative_config=DRAFTS, **workers)
    for found in distances(model, run["fresh"]), distances(model, run["again"]):
        assert max(found) < 0.15
        assert found[2] < 0.04  # all of it is in the rings
    assert run["cached"] == [256, 128, 0, 0]  # a page on each worker
    assert not HAS_GPU or any("latent_decode_kernel" in name for name in run["captured"])


@pytest.mark.engine
def test_kimi_linears_own_layer_writes_our_pages(engines, tmp_path):
    """Its delta attention runs only on a GPU."""
    model = tiny_mla.make_kimi_linear(HEADS, hybrid=HAS_GPU)
    run = serve(engines, tmp_path, model, session=mla_runs.serve_kimi_linear, max_model_len=512)
    found = distances(model, run["fresh"]) + distances(model, run["again"])
    assert max(found) < (0.25 if HAS_GPU else 0.15)  # the hybrid's other layers add to the error
    assert found[2] < 0.04  # all of it is in the ring
    assert run["cache"] == ["torch.uint8", 64, 372]
    assert run["ring_entries"] == 32
    assert max(run["scales"]) > 10
    assert not HAS_GPU or any("latent_decode_kernel" in name for name in run["captured"])


@pytest.mark.engine
@pytest.mark.parametrize("kind", ["glm_moe_dsa", pytest.param("deepseek_v32", marks=pytest.mark.gpu)])
def test_sparse_mla_attends_to_what_the_indexer_picks(engines, tmp_path, kind):
    model, dense = (tiny_mla.make_sparse_model(HEADS, kind, choices) for choices in (128, 512))
    run = serve(engines, tmp_path, model, session=mla_runs.serve_sparse_mla)
    for answers in run["fresh"], run["again"]:
        found, unselected = distances(model, answers), distances(dense, answers)
        assert found[0] < 0.4 * unselected[0]  # the indexer's FP8 alone changes a few choices, and costs 0.16
        assert found[3] < 0.15  # it is short enough for every token to be chosen
        assert found[2] < 0.04
    assert run["cached"] == [320, 128, 0, 64]
    gain = {"glm_moe_dsa": 2.85, "deepseek_v32": 2.60}[kind]  # with one index of 132 bytes a token, or two
    assert f"2 of 2 attention layers; token-major latent cache format 1, 361 bytes a token ({gain:.2f}x" in run["log"]
    assert not HAS_GPU or any("sparse_latent_kernel" in name for name in run["captured"])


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
    model = tiny_mla.make_model(HEADS, q_lora_rank=None)
    run = serve(engines, tmp_path, model, speculative_config=DRAFTS, block_size=128)
    assert max(distances(model, run["fresh"]) + distances(model, run["again"])) < 0.15
    assert any("latent_decode_kernel" in name for name in run["ran"])


def validate(**change):
    plugin.register_backend()
    layer = dict.fromkeys(["use_sparse", "use_mm_prefix", "use_per_head_quant_scales", "has_sink"], False)
    layer |= {"use_mla": True, "head_size": 576, "dtype": torch.bfloat16, "kv_cache_dtype": "auto", "block_size": 64}
    layer |= {"has_sliding_window": False, "device_capability": None, "attn_type": "decoder"}
    backend = plugin.backend_member().get_class()
    return backend.validate_configuration(**layer | change), backend.full_cls_name()[1]


def test_one_name_serves_every_kind_of_layer():
    for _ in range(2):
        assert validate() == ([], "Fp4LatentBackend")
        assert validate(use_sparse=True) == ([], "Fp4SparseLatentBackend")
        assert validate(use_mla=False, head_size=128) == ([], "Fp4StreamBackend")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_sparse": True, "use_dcp": True}, "sparse MLA with decode context"),
        ({"head_size": 288}, "288 dims a token, only 256 + 64 or 512 + 64"),
        ({"has_sliding_window": True}, "sliding windows or sinks"),
        ({"has_sink": True}, "sliding windows or sinks"),
        ({"use_dcp": True, "use_mla": False, "head_size": 128}, "(DCP) without MLA"),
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
    reasons = latent_layer_refusals(layer, own())
    for reason, message in zip(reasons, ("OwnAttention, whose own", "share a cache", "448 + 128 dims"), strict=True):
        assert message in reason


def test_stored_pages_without_the_mean_are_a_miss(monkeypatch):
    """They were filed as dense pages of version 1 still are. Unsmoothed ones have not changed."""
    monkeypatch.setattr(connectors, "_origin_of_scales", lambda config: "the same weights")
    for smoothing in "weights", "off":
        former, latent = engine(smoothing=smoothing), engine(smoothing=smoothing)
        latent.model_config.use_mla = True
        assert (connectors.page_identity(latent) == connectors.page_identity(former)) == (smoothing == "off")


def test_what_the_backend_overrides_of_vllms_mla_still_exists():
    from vllm.config import PassConfig
    from vllm.model_executor.models.deepseek_v2 import DeepSeekV2FusedQkvAProjLinear

    assert f"if self.{names.FUSED_A_SWITCH}:" in inspect.getsource(DeepSeekV2FusedQkvAProjLinear.forward)
    assert "self._compute_prefill_context(" in inspect.getsource(names.MLACommonImpl.forward_mha)
    assert "self._context_parallel_compute_prefill_context(" in inspect.getsource(names.MLACommonImpl.forward_mha)
    assert hasattr(names.MLACommonMetadataBuilder, "determine_prefill_query_data_type")
    assert hasattr(PassConfig, "fuse_rope_kvcache_cat_mla")
