"""What our kernels do not compute is exact, or refused with its cause."""

import pytest
import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoModelForSeq2SeqLM

from fp4_backend.integrations.transformers import FP4Cache
from tests.integrations.features.checkpoints import _config
from tests.integrations.transformers.tiny import DEVICE, feed, make, tokens, with_attention


@pytest.fixture(scope="module")
def model():
    return make()


@pytest.mark.parametrize(("kind", "stock"), [("llama", "sdpa"), ("gemma2", "eager"), ("gpt_oss", "eager")])
@pytest.mark.parametrize("case", ["plain", "padded", "packed", "custom mask"])
def test_without_our_cache_outputs_and_gradients_are_exact(kind, stock, case):
    ids, ours = tokens(2, 50), make(kind).float()
    inputs = {
        "plain": {},
        "padded": {"attention_mask": (ids > 30).long()},
        "packed": {"position_ids": torch.arange(50, device=DEVICE)[None] % 20, "use_cache": False},
        "custom mask": {"attention_mask": torch.randn(2, 1, 50, 50, device=DEVICE)},
    }[case]
    found = []
    for model in ours, with_attention(ours, stock):
        output = model(ids, labels=ids, **inputs)
        found.append((output.logits, *torch.autograd.grad(output.loss, model.get_input_embeddings().weight)))
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("kept", [1, 3])
def test_layers_that_get_only_the_last_queries_are_exact(kept):
    ids, ours = tokens(2, 30), make("gemma4_text").float()
    expected = with_attention(ours, "eager")(ids).logits[:, -kept:]
    torch.testing.assert_close(ours(ids, logits_to_keep=kept).logits, expected, atol=1e-3, rtol=0)


def test_an_encoder_is_exact():
    ours, ids = AutoModel.from_config(_config("bert"), attn_implementation="fp4_stream").eval(), tokens(2, 20).cpu()
    found = [model(ids, attention_mask=ids > 30).last_hidden_state for model in (ours, with_attention(ours, "sdpa"))]
    torch.testing.assert_close(*found)
    with pytest.raises(ValueError, match="encoders or other attention that is not causal"):
        FP4Cache(ours.bfloat16())


@pytest.mark.parametrize("kind", [None, "static"])
def test_a_cache_of_another_kind_is_exact_and_warned_of(model, kind):
    ids = tokens(2, 20)
    settings = {"max_new_tokens": 4, "cache_implementation": kind, "disable_compile": True}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    with pytest.warns(UserWarning, match=r"a cache that is not 4-bit; pass FP4Cache\(model\)"):
        ours = model.generate(ids, **settings)
    torch.testing.assert_close(ours.logits, with_attention(model, "sdpa").generate(ids, **settings).logits)


def mla():
    sizes = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    config = AutoConfig.for_model("deepseek_v3", **sizes, num_attention_heads=2, num_key_value_heads=2)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="fp4_stream")


def seq2seq():
    sizes = {"vocab_size": 64, "d_model": 64, "encoder_layers": 1, "decoder_layers": 1}
    return AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("bart", **sizes), attn_implementation="fp4_stream")


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make(attention="sdpa"), 'load the model with attn_implementation="fp4_stream"'),
        (lambda: make().float(), "torch.float32 with FP4Cache; load the model with dtype=torch.bfloat16"),
        (lambda: make(head_dim=640), "head size 640 is not supported"),
        (lambda: make(is_causal=False), "not causal"),
        (lambda: make(attention_chunk_size=32), "chunked local attention"),
        (lambda: make("bloom"), "computes with its"),
        (lambda: make("mimo_v2_flash", v_head_dim=256), "values that are larger than their keys"),
        (mla, "computes with its cached keys itself"),
        (seq2seq, "encoder-decoder models"),
    ],
    ids=["sdpa", "FP32", "wide", "bidirectional", "chunked", "own attention", "wide values", "MLA", "cross"],
)
def test_a_model_is_refused_as_its_cache_is_made(build, message):
    model = build()
    with pytest.raises(ValueError, match=message):
        FP4Cache(model)


def test_a_model_with_attention_of_its_own_is_refused_without_a_cache_too():
    with pytest.raises(ValueError, match="computes with its attention mask itself; use another attn_implementation"):
        make("bloom")(tokens(1, 5))


def test_wrong_arguments_are_named(model):
    with pytest.raises(TypeError, match="the model itself, not a LlamaConfig"):
        FP4Cache(model.config)
    with pytest.raises(ValueError, match="must be a mapping of options, not 'accurate'"):
        FP4Cache(model, "accurate")
    with pytest.raises(ValueError, match="minus the number of tokens to remove, not 5"):
        FP4Cache(model).crop(5)


def ones(*shape):
    return torch.ones(shape, dtype=torch.long, device=DEVICE)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": ones(2, 1, 1, 11).bool()}, "4D attention mask with FP4Cache; pass a 2D mask"),
        ({"attention_mask": ones(2, 1)}, r"attention_mask must be \[2, 11\]"),
        ({"attention_mask": ones(2, 11).triu()}, "changing the mask of cached tokens"),
        ({"input_ids": ones(3, 1)}, "holds 2 sequences, and the step has 3"),
        ({"output_attentions": True}, "output_attentions"),
        ({"is_causal": False}, "not causal"),
        ({"position_bias": ones(1)}, "the attention argument position_bias"),
        ({}, r"gradients through FP4Cache; call the model under torch.no_grad\(\)"),
    ],
)
def test_a_refused_step_leaves_the_cache_as_it_was(model, inputs, message):
    ids, cache = tokens(2, 11), FP4Cache(model)
    feed(model, ids[:, :10], 10, cache)
    with torch.set_grad_enabled(not inputs), pytest.raises(ValueError, match=message):
        model(**{"input_ids": ids[:, 10:]} | inputs, cache=cache)
    assert torch.equal(feed(model, ids[:, 10:], 1, cache), feed(model, ids, [10, 1])[:, 10:])


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("cached", [0, 5])
def test_other_attention_cannot_read_our_cache(attention, cached):
    model = make()
    cache = FP4Cache(model)
    if cached:
        feed(model, tokens(1, cached), cached, cache)
    model.set_attn_implementation(attention)
    with pytest.raises(ValueError, match="FP4Cache needs our attention"):
        feed(model, tokens(1, 1), 1, cache)


def test_dropout_is_refused_but_does_not_reach_the_probe():
    model = make(attention_dropout=0.5).train()
    cache = FP4Cache(model)
    with pytest.raises(ValueError, match=r"attention dropout with FP4Cache; call model.eval\(\)"):
        feed(model, tokens(1, 5), 5, cache)


def test_another_models_cache_is_refused(model):
    with pytest.raises(ValueError, match="this FP4Cache is another model's"):
        feed(make(), tokens(1, 5), 5, FP4Cache(model))


def test_an_interrupted_pass_is_not_built_on(model):
    def interrupt(*_):
        raise KeyboardInterrupt

    ids, cache = tokens(1, 6), FP4Cache(model)
    with model.model.layers[1].register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
        feed(model, ids, 6, cache)
    with pytest.raises(ValueError, match="ended early"):
        feed(model, ids, 6, cache)
    cache.reset()
    assert torch.equal(feed(model, ids, [5, 1], cache), feed(model, ids, [5, 1]))
