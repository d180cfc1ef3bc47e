"""The error of `fp4_attention` on the queries, keys and values of a real model."""

import argparse
import random
import sys
from statistics import mean

import torch
from tabulate import tabulate
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModel, AutoTokenizer

from fp4_backend import fp4_attention
from fp4_backend.cli.arguments import parsed_by, positive
from fp4_backend.common.scoring import NO_WINDOW, Scoring
from fp4_backend.evals.haystack import MIN_LENGTH, make_haystack
from fp4_backend.evals.inputs import read_text
from fp4_backend.native import reference
from fp4_backend.native.plan import Recipe, Repair

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
Layer = tuple[torch.Tensor, torch.Tensor, torch.Tensor]  # [batch, token, head, dim]


def exact(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    rows = (tensor.float().transpose(1, 2) for tensor in (q, k, v))
    return scaled_dot_product_attention(*rows, is_causal=True, enable_gqa=True).transpose(1, 2)


@torch.no_grad()
def capture(model: str, tokens: list[int]) -> list[Layer]:
    layers = []

    def record(module: torch.nn.Module, *tensors: torch.Tensor, **_: object) -> tuple[torch.Tensor, None]:
        q, k, v = (tensor.transpose(1, 2) for tensor in tensors[:3])
        layers.append((q.bfloat16(), k.bfloat16(), v.bfloat16()))
        return exact(q, k, v), None

    AttentionInterface.register("record", record)
    network = AutoModel.from_pretrained(model, dtype=torch.float32, attn_implementation="record").to(DEVICE)
    network(torch.tensor([tokens], device=DEVICE))
    return layers


def error(out: torch.Tensor, layer: Layer) -> float:
    expected = exact(*layer)
    return ((out - expected).norm() / expected.norm()).item()


def selected_error(layer: Layer, repair: float, terms: int = 4) -> float:
    return error(fp4_attention(*layer, causal=True, repair=repair, terms=terms), layer)


def random_error(layer: Layer, repair: float) -> float:
    """By the reference, with as many tiles drawn at random."""
    recipe = Recipe(Repair((repair,), 4), Repair((repair,), 4))
    scoring = Scoring(layer[0].shape[3] ** -0.5, NO_WINDOW, None, None)
    return error(reference.attend(*(rows[0] for rows in layer), scoring, True, recipe, torch.rand_like)[0][None], layer)


def main(model: str, text: str, length: int) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model)
    prose = tokenizer(text[: 20 * length]).input_ids[:length]
    if len(prose) < MIN_LENGTH:
        sys.exit(f"a look-up needs {MIN_LENGTH} tokens, and there are {len(prose)}; give a longer text or more tokens")
    documents = {"prose": prose, "look-up": make_haystack(tokenizer, [], prose, len(prose), random.Random(0)).tokens}
    settings = [(0, 4), (0.125, 4), (0.25, 2), (0.25, 3), (0.25, 4), (0.5, 4), (1, 2), (1, 3), (1, 4)]
    rows = []
    for name, tokens in documents.items():
        layers = capture(model, tokens)[1::4]
        errors = {setting: [selected_error(layer, *setting) for layer in layers] for setting in settings}
        errors["0.25 at random", 4] = [random_error(layer, 0.25) for layer in layers]
        rows += [[name, *setting, f"{mean(found):.2%}", f"{max(found):.2%}"] for setting, found in errors.items()]
    print(tabulate(rows, ["text", "repair", "terms", "mean of every fourth layer", "worst"]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=parsed_by(read_text), help="a text file, such as WikiText-2's validation split")
    parser.add_argument(
        "tokens", type=positive, nargs="?", default=4096, help="of each document (default: %(default)s)"
    )
    arguments = parser.parse_args()
    main(arguments.model, arguments.text, arguments.tokens)
