"""Small random models under our attention, and what eager attention says of them."""

import copy

import torch
from transformers import AutoModelForCausalLM

from fp4_backend.integrations.transformers import FP4Cache
from tests.integrations.features.checkpoints import VOCABULARY, _config, _randomized
from tests.models import HAS_GPU

DEVICE = "cuda" if HAS_GPU else "cpu"


def make(kind="llama", attention="fp4_stream", **settings):
    model = AutoModelForCausalLM.from_config(_config(kind, **settings), attn_implementation=attention)
    model.generation_config.eos_token_id = None
    return _randomized(model).eval().to(DEVICE)


def tokens(batch, length):
    return torch.randint(5, VOCABULARY, (batch, length)).to(DEVICE)


def with_attention(model, attention):
    twin = copy.deepcopy(model)
    twin.set_attn_implementation(attention)
    return twin


@torch.no_grad()
def feed(model, ids, chunks, cache=None, mask=None):
    """The logits of all of `ids`, which go in chunks of these lengths."""
    cache, logits, stop = FP4Cache(model) if cache is None else cache, [], 0
    for chunk in ids.split(chunks, 1):
        stop += chunk.shape[1]
        padding = {}
        if mask is not None:
            positions = (mask[:, :stop].cumsum(1) - 1).clamp_min(0)
            padding = {"attention_mask": mask[:, :stop], "position_ids": positions[:, -chunk.shape[1] :]}
        logits.append(model(chunk, cache=cache, **padding).logits.float())
    return torch.cat(logits, 1)


@torch.no_grad()
def error_share(model, ids, logits):
    """How far the `logits` of the last of `ids` are from exact ones, over how far other tokens before them lead."""
    exact, count = with_attention(model, "eager").float(), logits.shape[1]
    others = torch.cat([tokens(len(ids), ids.shape[1] - count), ids[:, -count:]], 1)
    expected, changed = (exact(text, use_cache=False).logits[:, -count:] for text in (ids, others))
    return float((logits - expected).abs().mean() / (changed - expected).abs().mean())


def generate(model, ids, cache=None, new=10, **settings):
    cache = FP4Cache(model) if cache is None else cache
    return model.generate(ids, cache=cache, max_new_tokens=new, return_dict_in_generate=True, **settings)
