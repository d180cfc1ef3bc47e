"""Small random models whose Q, K and V channels differ widely in size, and what Transformers says of them."""

import json

import torch
from safetensors.torch import load_file, save_file
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from fp4_backend.smoothing.probe import probe_sequences
from fp4_backend.smoothing.scales import balance, level

_SIZES = {"vocab_size": 128, "hidden_size": 256, "num_hidden_layers": 1, "num_attention_heads": 4}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 128}
ARCHITECTURES = {
    "llama": _GROUPED,
    "qwen2": _GROUPED,  # biases, which RoPE turns
    "olmo2": _GROUPED,  # one QK-norm across all heads
    "glm4": {**_GROUPED, "partial_rotary_factor": 0.5},  # RoPE on neighbouring channels, in vLLM's own code
    "helium": _GROUPED,  # the same in Transformers' code
    "gpt2": {},  # no RoPE, and a LayerNorm
    "gpt_neox": {"intermediate_size": 128},  # heads interleaved in its projection
}
_CHANNEL = torch.arange(64)
_PARTNERS = {
    "glm4": torch.where(_CHANNEL < 32, _CHANNEL ^ 1, _CHANNEL),
    "helium": _CHANNEL ^ 1,
    "gpt2": _CHANNEL,
    "gpt_neox": torch.where(_CHANNEL < 16, _CHANNEL ^ 8, _CHANNEL),
}


@torch.no_grad()
def make_model(kind, seed=0):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **_SIZES | _TOKENS | ARCHITECTURES[kind])
    ).eval()
    for name, parameter in model.named_parameters():
        spread = 2 ** (1.5 * torch.randn(parameter.shape[-1 if "c_attn" in name else 0]))
        if name.endswith("bias"):
            parameter.copy_(0.3 * torch.randn_like(parameter) * spread)
        elif "q_norm" in name or "k_norm" in name:
            parameter.copy_(spread)
        elif parameter.dim() == 1:
            parameter.copy_(spread if kind in ("llama", "gpt2") else spread**0.25)
        elif "attn" in name or "attention" in name:
            parameter *= spread if "c_attn" in name else spread[:, None]
    return model.bfloat16().float()


@torch.no_grad()
def probed_scales(model):
    """Those of keys and of values, from the first layer's inputs on the probe of a model with no tokenizer."""
    seen = []

    def record(module, query, key, value, *_, **__):
        seen.append([rows[:, :, 1:] for rows in (query, key, value)])
        return query.transpose(1, 2), None

    AttentionInterface.register("record", record)
    model.set_attn_implementation("record")
    model(torch.tensor(probe_sequences(None, 128, 1, 100)), use_cache=False)
    query, key, value = seen[0]
    key = torch.cat([page - page.mean(2, keepdim=True) for page in key.split(64, 2)], 2)
    query, key, value = (rows.square().mean((0, 2)) for rows in (query, key, value))
    query, partners = query.unflatten(0, (len(key), -1)).mean(1), _PARTNERS.get(model.config.model_type, _CHANNEL ^ 32)
    return torch.stack([balance(query + query[:, partners], key + key[:, partners]), level(value)])


def pack_to_4_bits(folder):
    """Rewrites a Llama checkpoint's Q, K and V projections as compressed-tensors W4A16."""
    from compressed_tensors.compressors import pack_to_int32

    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))]:
        groups = tensors.pop(name).float().unflatten(1, (-1, 128))
        scales = groups.abs().amax(-1) / 7
        codes = (groups / scales[..., None]).round().flatten(1).to(torch.int8)
        tensors[f"{name}_packed"], tensors[f"{name}_scale"] = pack_to_int32(codes, 4).contiguous(), scales.bfloat16()
        tensors[f"{name}_shape"] = torch.tensor(codes.shape)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 128}
    quantization = {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", "re:.*mlp.*", "re:.*o_proj"],
    }
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps({**config, "quantization_config": quantization}))
