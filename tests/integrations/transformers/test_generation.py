"""Models and ways to generate, against eager attention."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from fp4_backend.integrations.transformers import FP4Cache
from tests.integrations.features.checkpoints import IMAGE_TOKEN, save_vision_model
from tests.integrations.transformers.tiny import DEVICE, error_share, feed, generate, make, tokens, with_attention
from tests.models import MODEL, buried_fact

CLOSE = 0.12


@pytest.fixture(scope="module")
def model():
    return make("gemma2")


def followed(model, result):
    """Of a generation with `output_logits`."""
    return error_share(model, result.sequences[:, :-1], torch.stack(result.logits, 1))


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"head_dim": 80}),
        ("mistral", {}),
        ("gemma2", {}),
        ("gemma4_text", {}),
        ("gpt_oss", {}),
        ("qwen3", {}),
        ("lfm2", {}),
        ("qwen3_next", {}),
        ("mimo_v2_flash", {}),
    ],
    ids=[
        "padded heads",
        "window",
        "soft cap",
        "shared cache",
        "sinks",
        "QK-norm",
        "convolutions",
        "linear attention",
        "smaller values",
    ],
)
def test_a_model_generates_as_with_eager_attention(kind, settings):
    model = make(kind, **settings)
    assert followed(model, generate(model, tokens(2, 124), output_logits=True)) < CLOSE


@pytest.mark.parametrize(("preset", "most"), [("accurate", CLOSE), ("sparse", 0.5), ("native", 2 * CLOSE)])
def test_a_preset(model, preset, most):
    ids, options = tokens(1, 400), {"dense_below": 0}
    caches = (FP4Cache(model, options | {"preset": name}) for name in ("default", preset))
    default, chosen = (feed(model, ids, [396, 1, 1, 1, 1], cache) for cache in caches)
    assert error_share(model, ids, chosen[:, -4:]) < most
    assert not torch.equal(default, chosen)


def test_fp16_and_autocast(model):
    half, ids = with_attention(model, "fp4_stream").half(), tokens(1, 70)
    plain = feed(half, ids, [68, 1, 1])
    assert error_share(model, ids, plain[:, -2:]) < CLOSE
    with torch.autocast(DEVICE, torch.float16):
        torch.testing.assert_close(feed(half, ids, [68, 1, 1]), plain, atol=0.03, rtol=0)


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_changes_no_real_token(model, side):
    ids = tokens(2, 104)
    mask = torch.ones_like(ids)
    mask[0, slice(70) if side == "left" else slice(30, 100)] = 0
    logits = feed(model, ids, [50, 50, 1, 1, 1, 1], mask=mask)
    for row, real in enumerate(mask.bool()):
        assert error_share(model, ids[[row]][:, real], logits[[row]][:, real][:, -8:]) < CLOSE


def test_left_padded_generation_in_chunks_and_by_the_older_keyword(model):
    ids = tokens(2, 100)
    mask = torch.ones_like(ids)
    mask[0, :70] = 0
    settings = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True, "prefill_chunk_size": 48}
    result = model.generate(ids, attention_mask=mask, past_key_values=FP4Cache(model), **settings)
    assert error_share(model, result.sequences[:1, 70:-1], torch.stack(result.logits, 1)[:1]) < CLOSE


def test_a_second_turn_goes_on_from_the_first(model):
    cache = FP4Cache(model)
    conversation = torch.cat([generate(model, tokens(2, 60), cache).sequences, tokens(2, 30)], 1)
    assert followed(model, generate(model, conversation, cache, output_logits=True)) < CLOSE
    assert cache.get_seq_length() == 109


def test_each_beam_has_the_scores_of_its_own_tokens(model):
    result = generate(model, tokens(2, 60), num_beams=3, num_return_sequences=3, output_logits=True, output_scores=True)
    logits = torch.stack([step[beams] for step, beams in zip(result.logits, result.beam_indices.T, strict=True)], 1)
    assert (result.beam_indices.diff() != 0).any()
    assert error_share(model, result.sequences[:, :-1], logits) < CLOSE


@pytest.mark.parametrize("drafts", ["assistant", "prompt lookup"])
def test_rejected_drafts_leave_nothing_behind(model, drafts, monkeypatch):
    removed, crop = [], FP4Cache.crop
    monkeypatch.setattr(FP4Cache, "crop", lambda cache, count: (removed.append(count), crop(cache, count)))
    settings = {"prompt_lookup_num_tokens": 5}
    if drafts == "assistant":
        settings = {"assistant_model": make("llama", "sdpa")}
    ids = torch.randperm(124, device=DEVICE)[None] + 4
    assert followed(model, generate(model, ids, output_logits=True, **settings)) < CLOSE
    assert min(removed) < 0


@pytest.mark.parametrize("kind", ["llava", "gemma3"])
def test_images_work_unless_they_need_a_mask_of_their_own(kind, tmp_path):
    folder, ids = save_vision_model(tmp_path, kind), tokens(1, 70)
    model = AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="fp4_stream").to(DEVICE)
    inputs = {"token_type_ids": torch.zeros_like(ids)} if kind == "gemma3" else {}
    assert followed(model, generate(model, ids, output_logits=True, min_new_tokens=10, **inputs)) < CLOSE
    ids[:, 10:14] = IMAGE_TOKEN
    inputs["pixel_values"] = torch.randn(1, 3, 32, 32).bfloat16().to(DEVICE)
    if kind == "gemma3":
        with pytest.raises(ValueError, match="masks other than causal and sliding ones"):
            generate(model, ids, **inputs | {"token_type_ids": (ids == IMAGE_TOKEN).long()})
    else:
        (ours,) = generate(model, ids, new=1, output_logits=True, **inputs).logits
        exact = with_attention(model, "eager")(ids, **inputs).logits[:, -1]
        torch.testing.assert_close(ours, exact.float(), atol=0.1, rtol=0)


@pytest.mark.engine
def test_a_trained_model_reads_back_the_start_of_its_prompt(monkeypatch):
    # Many CPUs multiply 16-bit matrices slowly.
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda layer, x: (x.float() @ layer.weight.float().T).to(x.dtype))
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, attn_implementation="fp4_stream").to(DEVICE)
    ids = tokenizer(buried_fact("7391", 10), return_tensors="pt").input_ids.to(DEVICE)
    cache = FP4Cache(model)
    assert tokenizer.decode(cache._survey.sequences[0][1:]).startswith("The harbour")
    assert "7391" in tokenizer.decode(generate(model, ids, cache, new=5).sequences[0, -5:])
