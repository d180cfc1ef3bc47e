"""Copies a model with outliers in its keys, in a way that leaves its exact outputs unchanged.

stretch (Llama-like models) multiplies the K rows of two RoPE pairs by 8 and divides their Q rows, as
a QK-norm weight might. bias (GPT-2) adds 100 to three channels of each head's K bias, as Qwen2 has.
"""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


@torch.no_grad()
def stretch(model: Any) -> None:
    for layer in model.model.layers:
        attention, size = layer.self_attn, layer.self_attn.head_dim
        channels = [size // 2 - 5, size // 2 - 2, size - 5, size - 2]
        for projection, factor in (attention.k_proj, 8), (attention.q_proj, 1 / 8):
            for parameter in projection.parameters():
                parameter.unflatten(0, (-1, size))[:, channels] *= factor


@torch.no_grad()
def bias(model: Any) -> None:
    for layer in model.transformer.h:
        size = layer.attn.head_dim
        layer.attn.c_attn.bias.view(3, -1, size)[1, :, [size // 2 - 3, size // 2 - 1, size - 4]] += 100


def main() -> None:
    changes = {"stretch": stretch, "bias": bias}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("change", choices=changes)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    arguments = parser.parse_args()
    if arguments.folder.exists():
        parser.error(f"{arguments.folder} exists; name a new folder")
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype="auto")
    changes[arguments.change](model)
    model.save_pretrained(arguments.folder)
    AutoTokenizer.from_pretrained(arguments.model).save_pretrained(arguments.folder)


if __name__ == "__main__":
    main()
