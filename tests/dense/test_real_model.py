"""A trained model on the format, one token a step, with and without outlier keys."""

import pytest
import torch
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

from fp4_backend import PagedBatch, PagedCache, RingIndex, paged_append, paged_attention, plan_ring
from tests.models import MODEL, buried_fact

PREFILL, SCORED = 130, 16


class Attention:
    """Stands in for the model's attention. Neither kind of outlier changes the exact model."""

    outliers = None

    def __call__(self, module, query, key, value, mask, scaling, **_):
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
        if self.outliers == "stretched":
            stretch = torch.ones(64).index_fill(0, torch.tensor([30, 62, 27, 59]), 8)
            query, key = query / stretch, key * stretch
        if self.outliers == "biased":
            key = key + torch.zeros(64).index_fill(0, torch.tensor([31, 29, 60]), 100)
        query, key, value = (x.half().contiguous() for x in (query, key, value))
        cache = PagedCache.allocate(3, 3, 64, RingIndex.allocate(1))
        table, outputs = torch.tensor([[2, 0, 1]]), []
        for stop in range(PREFILL, len(query) + 1):
            new = slice(stop - 1 if outputs else 0, stop)
            batch = PagedBatch.from_lengths([stop - new.start], [stop], table)
            plan_ring(cache.ring, batch)
            paged_append(key[new], value[new], cache, batch)
            outputs.append(paged_attention(query[new], cache, batch, key=key[new], value=value[new], scale=scaling))
        return torch.cat(outputs)[None].float(), None


@pytest.fixture(scope="module")
def divergence():
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokens = torch.tensor([AutoTokenizer.from_pretrained(MODEL)(buried_fact(48213, 20)).input_ids[: PREFILL + SCORED]])
    attention = Attention()
    AttentionInterface.register("fp4", attention)

    @torch.no_grad()
    def log_probs():
        return model(tokens).logits[0, PREFILL:].log_softmax(-1)

    exact = log_probs()
    model.set_attn_implementation("fp4")

    def measure(outliers):
        attention.outliers = outliers
        return (exact.exp() * (exact - log_probs())).sum(-1).mean().item()

    return measure


@pytest.mark.parametrize(("outliers", "most"), [(None, 0.01), ("biased", 0.015), ("stretched", 0.1)])
def test_kl_from_the_exact_model_is_small(divergence, outliers, most):
    assert 0 < divergence(outliers) < most
