"""Small checkpoints with random weights, whose predictions depend strongly on what attention reads."""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.integrations import tiny_mla

VOCABULARY, IMAGE_TOKEN, BROKEN_TOKEN = 128, 3, 4
HIDDEN = 256
_EMBEDDING_ALONE = torch.eye(HIDDEN, 2 * HIDDEN).bfloat16()  # of an embedding and a hidden state

_COMMON = {"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "num_hidden_layers": 2, "num_attention_heads": 4}
_COMMON |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "tie_word_embeddings": False}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 256, "max_position_embeddings": 512}
_MIXED = {**_GROUPED, "sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
_GEMMA = {**_MIXED, "query_pre_attn_scalar": 64, "tie_word_embeddings": True}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 64, "mamba_d_state": 32, "mamba_chunk_size": 64}
_DELTA_NET = {"linear_num_key_heads": 1, "linear_num_value_heads": 2, "num_experts": 2, "num_experts_per_tok": 2}
_DELTA_NET |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128}
_HALF_ROPE = {"rope_theta": 1e6, "partial_rotary_factor": 0.5}
_VISION = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_VISION |= {"image_size": 32, "patch_size": 16}
# Heads of 512 beside 256, with one cache of each size shared.
GEMMA_4 = {"head_dim": 256, "global_head_dim": 512, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA_4 |= {"num_hidden_layers": 5, "layer_types": ["sliding_attention", *_MIXED["layer_types"] * 2]}
SETTINGS = {
    "llama": _GROUPED,
    "mistral": {**_GROUPED, "sliding_window": 40},
    "gemma2": {**_GEMMA, "attn_logit_softcapping": 1.0},
    "gemma3_text": _GEMMA,
    "gemma4_text": _MIXED
    | {"num_hidden_layers": 4, "layer_types": _MIXED["layer_types"] * 2, "num_kv_shared_layers": 2}
    | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "tie_word_embeddings": True},
    "gpt_oss": {**_MIXED, "num_local_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
    "bloom": {"tie_word_embeddings": True},
    "gpt2": {"n_inner": 256, "max_position_embeddings": 512, "tie_word_embeddings": True},
    "qwen3": _GROUPED,
    "lfm2": {
        **_GROUPED,
        "layer_types": ["conv", "full_attention"],
        "conv_dim": HIDDEN,
        "block_dim": HIDDEN,
        "block_ff_dim": 256,
    },
    "granitemoehybrid": _GROUPED
    | _MAMBA
    | {"layer_types": ["mamba", "attention"], "num_local_experts": 0, "attention_multiplier": 0.125},
    "qwen3_next": {**_GROUPED, **_DELTA_NET, "layer_types": ["linear_attention", "full_attention"]},
    "hrm_text": {"head_dim": 64, "intermediate_size": 256, "H_cycles": 1, "L_cycles": 1},
    "mimo_v2_flash": _MIXED
    | {"head_dim": 192, "v_head_dim": 128, "mlp_layer_types": ["dense"] * 2, "num_key_value_heads": 1}
    | {"rope_parameters": {kind: {"rope_type": "default", **_HALF_ROPE} for kind in _MIXED["layer_types"]}}
    # The same again, as published checkpoints say it and vLLM reads it.
    | {"hybrid_layer_pattern": [1, 0], "moe_layer_freq": [0, 0], "layernorm_epsilon": 1e-5, "sliding_window_size": 40}
    | {"swa_num_attention_heads": 4, "swa_num_key_value_heads": 2, "swa_head_dim": 192, "swa_v_head_dim": 128}
    | {"add_swa_attention_sink_bias": True, **_HALF_ROPE},
    "qwen3_5_text": {**_GROUPED, "layer_types": ["linear_attention", "full_attention"]}
    | {"linear_num_key_heads": 1, "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64},
    "llama4_text": _GROUPED
    | {"attention_chunk_size": 64, "no_rope_layers": [1, 0], "moe_layers": [], "interleave_moe_layer_step": 0}
    | {"intermediate_size_mlp": 256, "attn_temperature_tuning": False},
    "bailing_hybrid": {"architectures": ["BailingMoeV2_5ForCausalLM"], "layer_group_size": 2, "head_dim": 64}
    | {"num_attention_heads": 16, "num_key_value_heads": 16, "intermediate_size": 256, "max_position_embeddings": 512}
    | {"num_nextn_predict_layers": 0, "use_bias": False, "use_qkv_bias": False},
    "bert": {"intermediate_size": 256, "hidden_size": 128},
}


def _config(kind, **settings):
    return transformers.AutoConfig.for_model(kind, **_COMMON | SETTINGS[kind] | settings)


@torch.no_grad()
def _randomized(model):
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if name.endswith("sinks"):
            weight.normal_(4)
        elif weight.dim() == 3 and weight.shape[1] == 1:  # a convolution over tokens
            weight.normal_(std=0.5)
        elif weight.dim() > 1:
            weight.normal_(std=HIDDEN**-0.5 * (0.3 if "mlp" in name else 1))
        elif name.endswith("q_norm.weight") and model.config.model_type.startswith("gemma4"):
            weight.fill_(len(weight) ** -0.5)  # its scores have no other scale
    return model.bfloat16()


def save_model(folder, kind="llama", **settings):
    family = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    _randomized(family.from_config(_config(kind, **settings))).save_pretrained(folder)
    return folder


def save_config(folder, kind="llama", **settings):
    """With no weights, for what is refused before they load."""
    config = _config(kind, dtype="bfloat16", **settings)
    config.architectures = config.architectures or [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[kind]]
    config.save_pretrained(folder)
    return folder


def save_looped_model(folder):
    """IQuest-LoopCoder: Llama's layers, whose second pass reads the first's cache with queries alone."""
    tensors = load_file(save_model(folder) / "model.safetensors")
    for layer in 0, 1:
        tensors[f"model.gate_projections.{layer}.weight"] = torch.zeros(4, 64).bfloat16()
        tensors[f"model.gate_projections.{layer}.bias"] = torch.ones(4).bfloat16()
    save_config(folder, architectures=["IQuestLoopCoderForCausalLM"], loop_num=2, loop_window_size=40)
    return _rewrite(folder, tensors)


def save_encoder(folder):
    _tokenizer().save_pretrained(folder)
    return save_model(folder, "bert")


def _tokenizer(**special):
    special |= {"boi_token": "w1", "eoi_token": "w2", "image_token": f"w{IMAGE_TOKEN}"}
    names = [*(f"w{token}" for token in range(VOCABULARY - 4)), *("\n" * count for count in range(1, 5))]
    words = Tokenizer(models.WordLevel({name: token for token, name in enumerate(names)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=special)


def save_vision_model(folder, kind="llava"):
    if kind == "llava":
        images = transformers.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
        patches = {"patch_size": 16, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
        processor = transformers.LlavaProcessor(images, _tokenizer(), **patches)
    else:
        images = transformers.Gemma3ImageProcessor(size={"height": 32, "width": 32})
        processor = transformers.Gemma3Processor(images, _tokenizer(), image_seq_length=4)
    processor.save_pretrained(folder)
    text, tower = ("llama", "clip_vision_model") if kind == "llava" else ("gemma3_text", "siglip_vision_model")
    parts = {"text_config": _config(text), "vision_config": transformers.AutoConfig.for_model(tower, **_VISION)}
    config = transformers.AutoConfig.for_model(kind, **parts, image_token_index=IMAGE_TOKEN, mm_tokens_per_image=4)
    _randomized(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")  # vLLM wants the names of published checkpoints
    return _rewrite(folder, {name.replace("tower.", "tower.vision_model."): rows for name, rows in tensors.items()})


def save_with_eagle_head(folder):
    """A model of one layer, and in `folder / "eagle"` a head that repeats it, so that most drafts are accepted."""
    tensors = _with_normal_embeddings(save_model(folder, num_hidden_layers=1))
    head = {name.removeprefix("model."): weight for name, weight in tensors.items() if ".layers." in name}
    del head["layers.0.input_layernorm.weight"]
    (folder / "eagle").mkdir()
    (folder / "eagle/config.json").write_text((folder / "config.json").read_text())
    _rewrite(folder / "eagle", head | {"fc.weight": _EMBEDDING_ALONE})
    return _rewrite(folder, tensors)


def save_with_eagle3_head(folder):
    """Likewise. The model's later layers add nothing, and are there since EAGLE-3 reads three."""
    tensors = _with_normal_embeddings(save_model(folder, num_hidden_layers=3))
    for name in [
        f"model.layers.{layer}.{part}_proj.weight" for layer in (1, 2) for part in ("self_attn.o", "mlp.down")
    ]:
        tensors[name].zero_()
    # Its residual stream starts from the last token's state, not this one's embedding, so attention must outweigh both.
    tensors["model.layers.0.self_attn.o_proj.weight"] *= 100
    head = {name.replace("model.layers.0", "midlayer"): rows for name, rows in tensors.items() if ".layers.0." in name}
    for side in "qkv":
        head[f"midlayer.self_attn.{side}_proj.weight"] = (
            head[f"midlayer.self_attn.{side}_proj.weight"] @ _EMBEDDING_ALONE
        )
    head |= {name: torch.ones(HIDDEN).bfloat16() for name in ("midlayer.hidden_norm.weight", "norm.weight")}
    head |= {"fc.weight": torch.zeros(HIDDEN, 3 * HIDDEN).bfloat16(), "lm_head.weight": tensors["lm_head.weight"]}
    layers = {
        "num_hidden_layers": 1,
        "norm_output": True,
        "eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 2]},
    }
    _rewrite(save_config(folder / "eagle", **layers), head)
    return _rewrite(folder, tensors)


def save_with_qwen_mtp_layer(folder):
    """Its MTP layer repeats the attention layer. The DeltaNet layer adds little, so most drafts are accepted."""
    tensors = _with_normal_embeddings(save_model(folder, "qwen3_5_text", mtp_num_hidden_layers=1))
    tensors["model.layers.0.linear_attn.out_proj.weight"] *= 0.1
    tensors["model.layers.1.self_attn.o_proj.weight"] *= 10  # or the larger embeddings would decide alone
    layer = {name.replace("model.layers.1", "mtp.layers.0"): rows for name, rows in tensors.items() if ".1." in name}
    layer |= {
        f"mtp.{norm}.weight": tensors["model.norm.weight"]
        for norm in ("norm", "pre_fc_norm_hidden", "pre_fc_norm_embedding")
    }
    return _rewrite(
        folder, tensors | {name: rows.clone() for name, rows in layer.items()} | {"mtp.fc.weight": _EMBEDDING_ALONE}
    )


def save_with_gemma4_assistant(folder):
    """Its MTP drafter, in `folder / "assistant"`, has no cache of its own."""
    text = GEMMA_4 | {"num_hidden_layers": 2, "layer_types": _MIXED["layer_types"], "vocab_size_per_layer_input": 0}
    config = transformers.Gemma4AssistantConfig(text_config=_config("gemma4_text", **text), backbone_hidden_size=HIDDEN)
    _randomized(transformers.Gemma4AssistantForCausalLM(config)).save_pretrained(folder / "assistant")
    return save_model(folder, "gemma4_text", **GEMMA_4)


def save_gemma4_vision_model(folder):
    """An image's tokens attend both ways in its windows. Its full layers have heads that we serve."""
    images = {"max_soft_tokens": 70, "pooling_kernel_size": 1, "patch_size": 16}
    tokenizer = _tokenizer(audio_token="w0", boa_token="w0", eoa_token="w0")
    tokenizer.pad_token = "w0"
    parts = transformers.Gemma4ImageProcessor(**images), tokenizer, transformers.Gemma4VideoProcessor(**images)
    transformers.Gemma4Processor(transformers.Gemma4AudioFeatureExtractor(), *parts).save_pretrained(folder)
    tower = _VISION | {"num_key_value_heads": 2, "position_embedding_size": 128, "pooling_kernel_size": 1}
    config = transformers.Gemma4Config(
        text_config=_config("gemma4_text", use_bidirectional_attention="vision"),
        vision_config=transformers.Gemma4VisionConfig(**tower, default_output_length=70),
        **{"image_token_id": IMAGE_TOKEN, "boi_token_id": 1, "eoi_token_id": 2, "video_token_id": BROKEN_TOKEN},
    )
    _randomized(transformers.AutoModelForImageTextToText.from_config(config)).save_pretrained(folder)
    return folder


def save_mla_model(folder, heads=16, **settings):
    tiny_mla.make_model(heads, vocab_size=VOCABULARY, **settings).save_pretrained(folder)
    return folder


def save_with_mtp_layer(folder):
    """An MLA model of one layer, which its MTP layer repeats."""
    tensors = _with_normal_embeddings(save_mla_model(folder, num_hidden_layers=1, num_nextn_predict_layers=1))
    layer = {name.removeprefix("model.layers.0."): weight for name, weight in tensors.items() if ".layers." in name}
    hidden = len(tensors["model.norm.weight"])
    layer |= {f"{norm}.weight": tensors["model.norm.weight"] for norm in ("enorm", "hnorm", "shared_head.norm")}
    layer |= {
        "embed_tokens.weight": tensors["model.embed_tokens.weight"],
        "eh_proj.weight": torch.eye(hidden, 2 * hidden).bfloat16(),
    }
    layer["shared_head.head.weight"] = tensors["lm_head.weight"]
    return _rewrite(folder, tensors | {f"model.layers.1.{name}": weight.clone() for name, weight in layer.items()})


def _with_normal_embeddings(folder):
    """A drafting layer has a norm more or fewer than the model's, which then changes nothing."""
    tensors, name = load_file(folder / "model.safetensors"), "model.embed_tokens.weight"
    return tensors | {name: torch.nn.functional.rms_norm(tensors[name], tensors[name].shape[1:])}


def save_with_adapter(folder):
    """With a LoRA adapter for K and V in `folder / "adapter"`."""
    save_model(folder)
    (folder / "adapter").mkdir()
    names = [f"base_model.model.model.layers.{layer}.self_attn.{side}_proj" for layer in (0, 1) for side in "kv"]
    tensors = {f"{name}.lora_A.weight": torch.randn(8, HIDDEN) * HIDDEN**-0.5 for name in names}
    tensors |= {f"{name}.lora_B.weight": torch.randn(128, 8) / 4 for name in names}
    save_file(tensors, folder / "adapter/adapter_model.safetensors")
    settings = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter/adapter_config.json").write_text(json.dumps(settings))
    return folder


def with_large_values(folder):
    """A few channels of V are 32 times the rest. In exact arithmetic the model is unchanged."""
    tensors = load_file(folder / "model.safetensors")
    sizes = torch.ones(64).index_fill(0, torch.tensor([1, 22, 39, 60]), 32).bfloat16()
    for layer in 0, 1:
        tensors[f"model.layers.{layer}.self_attn.v_proj.weight"] *= sizes.repeat(2)[:, None]
        tensors[f"model.layers.{layer}.self_attn.o_proj.weight"] /= sizes.repeat(4)
    return _rewrite(folder, tensors)


def with_nan(folder):
    """Also widens the vocabulary by unlikely tokens: from NaN logits, vLLM may sample any of the first 1,024."""
    tensors, config = load_file(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    tensors["model.embed_tokens.weight"][BROKEN_TOKEN] = torch.nan
    for name in "model.embed_tokens.weight", "lm_head.weight":
        tensors[name] = torch.nn.functional.pad(tensors[name], (0, 0, 0, 1024 - VOCABULARY))
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 1024}))
    return _rewrite(folder, tensors)


def save_in_fp8(folder):
    """In compressed-tensors' format, which also names an FP8 cache."""
    tensors = load_file(save_model(folder) / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scales = tensors[name].float().abs().amax(1, keepdim=True) / 448
        tensors[name], tensors[f"{name}_scale"] = (tensors[name] / scales).to(torch.float8_e4m3fn), scales
    tensors |= {f"model.layers.{layer}.self_attn.{side}_scale": torch.ones(1) for layer in (0, 1) for side in "kv"}
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "weights": fp8 | {"strategy": "channel"},
        "input_activations": fp8 | {"strategy": "token", "dynamic": True},
    }
    scheme = {
        "config_groups": {"group_0": {"targets": ["Linear"], **group}},
        "kv_cache_scheme": fp8 | {"strategy": "tensor"},
    }
    return _rewrite(
        folder, tensors, quant_method="compressed-tensors", format="float-quantized", ignore=["lm_head"], **scheme
    )


def save_in_awq(folder):
    """In AutoAWQ's format: groups of 128 inputs, and eight outputs interleaved in a word."""

    def packed(codes):
        shifts = 4 * torch.tensor([0, 4, 1, 5, 2, 6, 3, 7])
        return (codes.long().unflatten(1, (-1, 8)) << shifts).sum(2).int()

    tensors = load_file(save_model(folder) / "model.safetensors")
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        groups = tensors.pop(f"{name}.weight").float().T.unflatten(0, (-1, 128))
        scales = groups.abs().amax(1) / 7
        tensors[f"{name}.qweight"] = packed((groups / scales[:, None]).round().flatten(0, 1) + 8).contiguous()
        tensors[f"{name}.qzeros"], tensors[f"{name}.scales"] = (
            packed(torch.full(scales.shape, 8)),
            scales.half().contiguous(),
        )
    return _rewrite(folder, tensors, quant_method="awq", bits=4, group_size=128, zero_point=True, version="gemm")


def _rewrite(folder, tensors, **quantization):
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if quantization:
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config | {"quantization_config": quantization}))
    return folder
