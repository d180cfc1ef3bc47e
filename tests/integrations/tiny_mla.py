"""A small random DeepSeek-V3, or another MLA model, whose predictions depend strongly on what its attention reads.

python -m tests.integrations.tiny_mla FOLDER TOKENIZER writes a larger one, for `fp4-backend eval`.
"""

import json
import sys

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fp4_backend.bench.fused_a import in_fp8_blocks

LAYERS = 2
# Every token takes every expert, so that a small error cannot change its route.
EXPERTS = {"first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
EXPERTS |= {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}


@torch.no_grad()
def make_model(heads=4, kind="deepseek_v3", **settings):
    """One latent channel in 16 is stretched, and shrunk again by the next projection."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 128}
    sizes |= {"num_hidden_layers": LAYERS, "first_k_dense_replace": LAYERS, "max_position_embeddings": 4096}
    config = AutoConfig.for_model(kind, num_attention_heads=heads, num_key_value_heads=heads, **sizes | settings)
    model = AutoModelForCausalLM.from_config(config).eval()
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    stretch = torch.where(torch.arange(config.kv_lora_rank) % 16 == 3, 16.0, 1.0)
    for attention in (layer.self_attn for layer in model.model.layers if hasattr(layer.self_attn, "kv_b_proj")):
        attention.kv_a_layernorm.weight *= stretch
        attention.kv_b_proj.weight /= stretch
    return model.bfloat16()


def make_kimi_linear(heads, hybrid):
    delta = {"num_heads": 2, "head_dim": 128, "short_conv_kernel_size": 4}
    delta |= {"full_attn_layers": [1] if hybrid else [1, 2], "kda_layers": [2] if hybrid else []}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return make_model(heads, "kimi_linear", q_lora_rank=None, mla_use_nope=True, linear_attn_config=delta, **tokens)


def make_sparse_model(heads, kind, choices):
    """GLM-5's second layer reads the first's choice."""
    glm = {"index_topk_pattern": "FS", "indexer_rope_interleave": True} if kind == "glm_moe_dsa" else {}
    return make_model(heads, kind, index_topk=choices, index_n_heads=32, **glm)


def save(model, folder):
    """Transformers would name Kimi Linear's dense MLPs as experts."""
    model.save_pretrained(folder)
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace("block_sparse_moe", "mlp"): weight for name, weight in tensors.items()}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})


def store_down_projections_in_fp8(folder):
    """Every other weight stays as it is."""
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("q_a_proj.weight", "kv_a_proj_with_mqa.weight"))]:
        tensors[name], tensors[f"{name}_scale_inv"] = in_fp8_blocks(tensors[name])
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    others = [name.removesuffix(".weight") for name in tensors if "proj" in name and "_a_proj" not in name]
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = quantization | {"ignored_layers": others}
    (folder / "config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[2])
    sizes = {"vocab_size": len(tokenizer), "hidden_size": 1024, "intermediate_size": 2048, "q_lora_rank": 512}
    for part in tokenizer, make_model(16, **sizes, num_hidden_layers=4, first_k_dense_replace=4):
        part.save_pretrained(sys.argv[1])
