"""What each part of the latent format buys, on a trained model whose K and V projections are factorised.

The model is GPT-2, or a Llama with heads of 64 like SmolLM2. The SVD of a layer's K and V weights gives a latent of up
to 512 dims. A Llama's 32 fastest RoPE pairs stay outside it, as the RoPE key; its other pairs are turned after the
up-projection. Every query reads the cache. The figures are KL divergences from the factorised model, times 1000.
"""

import argparse
import random
import sys
from dataclasses import dataclass, replace
from functools import partial

import torch
from tabulate import tabulate
from torch.nn.functional import pad
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from fp4_backend.cache.reference.quantize import quantize_rows
from fp4_backend.cli.arguments import parsed_by, positive
from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.evals.inputs import read_text
from fp4_backend.mla import reference
from fp4_backend.mla.formats import LATENT_SIZE, ROPE_SIZE
from fp4_backend.smoothing.probe import SEQUENCES, probe_sequences
from fp4_backend.smoothing.scales import balance

TOKENS, HEAD_SIZE, STRETCH = 1024, 64, 8
FACTS, QUESTIONS = 45, 25


@dataclass(frozen=True)
class Recipe:
    fp8: bool = False
    centre: bool = True
    smooth: bool = True
    rotate: bool = True
    anchor: bool = True
    first_residual: bool = False  # a token-major page has one for its first token
    recent: int = 32
    fp4_rope: bool = False
    stretched: bool = False  # one latent channel in 64 is made larger, which leaves the exact model as it is
    mixed: bool = False  # so does a random basis, in which channels are not sorted by size


RECIPES = {
    "FP8": Recipe(fp8=True),
    "NVFP4 alone": Recipe(centre=False, smooth=False, rotate=False, anchor=False, recent=0, fp4_rope=True),
    "This format": Recipe(),
    "... without the mean": Recipe(centre=False),
    "... without the anchor": Recipe(anchor=False),
    "... without rotation": Recipe(rotate=False),
    "... without the ring": Recipe(recent=0),
    "... with the RoPE key in NVFP4": Recipe(fp4_rope=True),
    "Stretched channels, FP8": Recipe(fp8=True, stretched=True),
    "Stretched channels, this format": Recipe(stretched=True),
    "... without smoothing": Recipe(stretched=True, smooth=False),
    "Mixed channels, FP8": Recipe(fp8=True, mixed=True),
    "Mixed channels, this format": Recipe(mixed=True),
    "Mixed channels, without the mean": Recipe(mixed=True, centre=False),
    "Token-major": Recipe(anchor=False, first_residual=True),
    "Mixed channels, token-major": Recipe(mixed=True, anchor=False, first_residual=True),
}


@dataclass(frozen=True)
class Factors:
    """Keys and values are `latent @ up + bias`, for `latent = (keys and values - bias) @ down`."""

    down: torch.Tensor
    up: torch.Tensor
    bias: torch.Tensor
    power: torch.Tensor  # of each latent channel, by the weights
    mean: torch.Tensor  # of the keys and values less the bias, on the probe

    @classmethod
    def fit(cls, weight: torch.Tensor, bias: torch.Tensor, example: torch.Tensor) -> "Factors":
        """Latents come out about as large as after a norm, which suits FP8."""
        bases, sizes, _ = (part.to(weight.device) for part in torch.linalg.svd(weight.cpu(), full_matrices=False))
        bases, sizes = bases[:, :LATENT_SIZE], sizes[:LATENT_SIZE]
        roots = sizes.sqrt() * ((example - bias) @ (bases / sizes.sqrt())).square().mean().sqrt()
        return cls(bases / roots, (bases * roots).T, bias, (sizes / roots).square(), torch.zeros(len(weight)))

    def stretched(self) -> "Factors":
        stretch = torch.where(torch.arange(len(self.up)) % 64 == 5, STRETCH, 1)
        return replace(self, down=self.down * stretch, up=self.up / stretch[:, None], power=self.power * stretch**2)

    def mixed(self) -> "Factors":
        draws = torch.randn(2 * [len(self.up)], generator=torch.Generator().manual_seed(0), device="cpu")
        basis = torch.linalg.qr(draws).Q.to(self.up.device)
        return replace(self, down=self.down @ basis, up=basis.T @ self.up, power=self.power @ basis.square())


def through_cache(latents: torch.Tensor, rope: torch.Tensor, factors: Factors, recipe: Recipe) -> list[torch.Tensor]:
    """Latents from pages alone, latents with recent residuals, and RoPE keys."""
    if recipe.fp8:
        return [rows.clamp(-448, 448).to(torch.float8_e4m3fn).float() for rows in (latents, latents, rope)]
    rotate = reference.rotate_blocks if recipe.rotate else torch.clone
    scales = balance(factors.up.square().sum(1), factors.power) if recipe.smooth else 1
    mean = factors.mean @ factors.down * recipe.centre
    rows, rope = pad(rotate((latents - mean) / scales), (0, LATENT_SIZE - latents.shape[1])), rotate(rope)
    anchors = reference.make_latent_anchor(rows[torch.arange(len(rows)) // PAGE_TOKENS * PAGE_TOKENS]) * recipe.anchor
    kept = reference.quantize_latents(rows, rope, anchors)
    base, residual, first = kept.base.values(), kept.residual.values(), torch.arange(len(rows)) % PAGE_TOKENS == 0
    planes = base + residual * (first[:, None] & recipe.first_residual), base + residual
    restored = [reference.restore_latents(plane, kept.factors, anchors)[:, : latents.shape[1]] for plane in planes]
    if recipe.fp4_rope:
        rope_factors, plane, _ = quantize_rows(rope)
        rope = plane.values() * rope_factors.float()
    else:
        rope = kept.rope * kept.rope_steps.float() * kept.factors.float()
    return [*(rotate(rows) * scales + mean for rows in restored), rotate(rope)]


class FactorisedAttention:
    """Stands in for the model's attention. With no recipe, nothing is quantised."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.recipe: Recipe | None = None
        self.probing = False
        self.factors: dict[int, Factors] = {}
        self.rotary = getattr(model.base_model, "rotary_emb", None)

    def __call__(self, layer: torch.nn.Module, *tensors: torch.Tensor, scaling: float | None = None, **_: object):
        query, key, value = (rows[0].transpose(0, 1) for rows in tensors[:3])
        tokens, kv_heads, _ = key.shape
        pair = torch.arange(HEAD_SIZE) % (HEAD_SIZE // 2) * kv_heads + torch.arange(kv_heads)[:, None]
        in_rope = pair < (ROPE_SIZE // 2 if self.rotary else 0)
        joint = torch.cat([self.apply_rope(key, -1)[:, ~in_rope], value.flatten(1)], 1)
        if layer.layer_idx not in self.factors:
            self.factors[layer.layer_idx] = Factors.fit(*self.weights(layer, in_rope), joint)
        factors, recipe = self.factors[layer.layer_idx], self.recipe
        if self.probing:
            factors.mean.add_((joint - factors.bias)[1:].mean(0) / SEQUENCES)
        factors = factors.mixed() if recipe and recipe.mixed else factors
        factors = factors.stretched() if recipe and recipe.stretched else factors
        latents, rope = (joint - factors.bias) @ factors.down, pad(key[:, in_rope], (0, ROPE_SIZE - in_rope.sum()))
        *versions, rope = through_cache(latents, rope, factors, recipe) if recipe else (latents, latents, rope)

        scores, values, group = [], [], query.shape[1] // kv_heads
        for version in versions:
            keys, rest = (version @ factors.up + factors.bias).tensor_split([int((~in_rope).sum())], 1)
            keys = self.apply_rope(torch.zeros_like(key).masked_scatter(~in_rope, keys), 1)
            keys = keys.masked_scatter(in_rope, rope)
            scores.append(torch.einsum("qhd,khd->hqk", query, keys.repeat_interleave(group, 1)))
            values.append(rest.view_as(value).repeat_interleave(group, 1).transpose(0, 1))
        age = torch.arange(tokens)[:, None] - torch.arange(tokens)
        recent = age < (recipe.recent if recipe else 0)
        weights = (scores[1].where(recent, scores[0]) * (scaling or HEAD_SIZE**-0.5)).masked_fill(age < 0, -torch.inf)
        weights = weights.softmax(-1)
        return (weights @ values[0] + (weights * recent) @ (values[1] - values[0])).transpose(0, 1)[None], None

    def apply_rope(self, keys: torch.Tensor, direction: int) -> torch.Tensor:
        if self.rotary is None:
            return keys
        cos, sin = (part[0, :, None] for part in self.rotary(keys, torch.arange(len(keys))[None]))
        low, high = keys.chunk(2, -1)
        return keys * cos + direction * torch.cat([-high, low], -1) * sin

    def weights(self, layer: torch.nn.Module, in_rope: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.rotary is None:
            return layer.c_attn.weight.T[layer.embed_dim :], layer.c_attn.bias[layer.embed_dim :]
        return torch.cat([layer.k_proj.weight[~in_rope.flatten()], layer.v_proj.weight]), torch.zeros(())


def look_up(tokenizer: AutoTokenizer, words: list[str], seed: int) -> tuple[list[int], list[int]]:
    """Tokens, and the positions that predict the digits of an answer."""
    rng = random.Random(seed)
    facts = [f"The code of {word} is {rng.randrange(10**4, 10**5)}.\n" for word in rng.sample(words, FACTS)]
    given, asked = (tokenizer("".join(lines)).input_ids for lines in (facts, rng.sample(facts, QUESTIONS)))
    tokens = (given + asked)[:TOKENS]
    return tokens, [at - 1 for at in range(len(given), len(tokens)) if tokenizer.decode(tokens[at]).strip().isdigit()]


@torch.no_grad()
def main(name: str, text: str, samples: int, labels: list[str]) -> None:
    model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    attention = FactorisedAttention(model.to(torch.get_default_device()))
    AttentionInterface.register("factorised", attention)
    model.set_attn_implementation("factorised")
    text = text[: 8 * TOKENS * samples]
    prose, words = tokenizer(text).input_ids, sorted({word for word in text.split() if word.isalpha() and word[5:]})
    if len(prose) <= (samples - 1) * TOKENS or len(words) < FACTS:
        sys.exit(f"the text is too short for {samples} samples of {TOKENS} tokens; give a longer one, or fewer samples")
    tasks = [(prose[at * TOKENS :][:TOKENS], slice(None)) for at in range(samples)]
    tasks += [look_up(tokenizer, words, seed) for seed in range(samples)]

    model.base_model(torch.tensor([tasks[0][0]]), use_cache=False)  # it sets the latents' size
    attention.probing, encode = True, partial(tokenizer.encode, add_special_tokens=False)
    for tokens in probe_sequences(encode, len(tokenizer), model.config.bos_token_id, TOKENS):
        model.base_model(torch.tensor([tokens]), use_cache=False)
    attention.probing = False

    divergences = torch.zeros(len(labels), len(tasks))
    for column, (tokens, scored) in enumerate(tasks):
        predictions = []
        for attention.recipe in None, *map(RECIPES.get, labels):
            predictions.append(model(torch.tensor([tokens]), use_cache=False).logits[0, scored].log_softmax(-1))
        exact = predictions.pop(0)
        divergences[:, column] = torch.stack([(exact.exp() * (exact - found)).sum(-1).mean() for found in predictions])
    means = (1000 * divergences.unflatten(1, (2, -1)).mean(2)).tolist()
    rows = [[label, *pair] for label, pair in zip(labels, means, strict=True)]
    print(tabulate(rows, ["cache", "prose", "look-up"], floatfmt=".1f"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=parsed_by(read_text), help="a text file, such as WikiText-2's validation split")
    parser.add_argument("samples", type=positive, nargs="?", default=24, help="of each task (default: %(default)s)")
    parser.add_argument(
        "--caches", nargs="+", choices=RECIPES, default=list(RECIPES), metavar="ROW", help="default: all"
    )
    arguments = parser.parse_args()
    main(arguments.model, arguments.text, arguments.samples, arguments.caches)
