"""A small random DeepSeek-V3 whose predictions depend strongly on what its attention reads.

python -m tests.integrations.tiny_mla FOLDER TOKENIZER writes a larger one, for `fp4-backend eval`.
"""

import json
import sys

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, DeepseekV3Config, DeepseekV3ForCausalLM

from fp4_backend.bench.fused_a import in_fp8_blocks

LAYERS = 2
# Every token takes every expert, so that a small error cannot change its route.
EXPERTS = {"first_k_dense_replace": 1, "n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64}
EXPERTS |= {"n_group": 1, "topk_group": 1, "topk_method": "noaux_tc", "scoring_func": "sigmoid"}


@torch.no_grad()
def make_model(heads=4, **settings):
    """One latent channel in 16 is stretched, and shrunk again by the next projection."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 256, "hidden_size": 256, "intermediate_size": 256, "q_lora_rank": 128}
    sizes |= {"num_hidden_layers": LAYERS, "first_k_dense_replace": LAYERS, "max_position_embeddings": 4096}
    config = DeepseekV3Config(num_attention_heads=heads, num_key_value_heads=heads, **sizes | settings)
    model = DeepseekV3ForCausalLM(config).eval()
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
    stretch = torch.where(torch.arange(512) % 16 == 3, 16.0, 1.0)
    for layer in model.model.layers:
        layer.self_attn.kv_a_layernorm.weight *= stretch
        layer.self_attn.kv_b_proj.weight /= stretch
    return model.bfloat16()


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
