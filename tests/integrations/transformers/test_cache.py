"""FP4Cache's operations, against one plain paged cache for each sequence."""

import copy
import gc
import random
import weakref
from unittest import mock

import pytest
import torch
from transformers import DynamicCache

from fp4_backend import AttentionLayer, PagedBatch, StepPlanner
from fp4_backend.integrations.transformers import FP4Cache
from tests.integrations.transformers.tiny import DEVICE, feed, make, tokens
from tests.mock_gpu import mock_gpu
from tests.models import HAS_GPU


@pytest.fixture(scope="module")
def model():
    return make("gemma2")  # a sliding layer and a full one


class Alone:
    """One sequence in one layer, with pages to spare that never move."""

    def __init__(self, cache, turn):
        spec, scales = cache._survey.specs[turn], cache._scales[turn]
        settings = {"max_requests": 1, "device": DEVICE, "options": cache.options, "window": spec.window}
        settings |= {"smoothing": scales.key_scales, "value_smoothing": scales.value_scales}
        self.layer = AttentionLayer(4, 2, 64, scale=spec.scoring[0], soft_cap=spec.scoring[1], **settings)
        self.planner = StepPlanner([self.layer])
        self.cache = self.layer.allocate_cache(32, self.planner.ring)

    def attend(self, query, key, value, length):
        batch = PagedBatch.from_lengths([len(query)], [length], torch.arange(32, device=DEVICE)[None])
        return self.layer(query, key, value, self.cache, self.planner.plan(batch))


@torch.no_grad()
def step_and_compare(model, cache, rows, mask, count):
    calls, attend = [], FP4Cache._attend

    def record(cache, call):
        calls.append((call, attend(cache, call)))
        return calls[-1][1]

    with mock.patch.object(FP4Cache, "_attend", record):
        model(tokens(len(rows), count), attention_mask=mask.to(DEVICE), cache=cache)
    for layers, real, number in zip(rows, mask, range(len(rows)), strict=True):
        new = real[-count:].to(DEVICE)
        for alone, (call, out) in zip(layers, calls, strict=True):
            assert not out[number, ~new].any()
            if new.any():
                parts = (
                    part[number].transpose(0, 1)[new] for part in (call.query, call.states.keys, call.states.values)
                )
                expected = alone.attend(*parts, int(real.sum()))
                torch.testing.assert_close(out[number, new], expected, rtol=0, atol=0.03 if HAS_GPU else 0)


@pytest.mark.parametrize(
    ("seed", "options"),
    [
        (0, {}),
        (2, {"ring_tokens": 64}),
        (3, {"preset": "accurate"}),
        (4, {"preset": "sparse", "dense_below": 0}),
    ],
)
def test_any_history_gives_each_sequence_what_it_gets_alone(model, seed, options):
    """Bit for bit on the CPU, so a lost anchor or recent residual shows."""
    rng, cache = random.Random(seed), FP4Cache(model, options)
    rows, mask = [[Alone(cache, 0), Alone(cache, 1)] for _ in range(3)], torch.ones(3, 0, dtype=torch.bool)
    for _ in range(16):
        count = rng.choice([1, 1, 1, 3, 20, 64, 90])
        new = torch.ones(len(rows), count, dtype=torch.bool)
        for row in new if rng.random() < 0.4 else ():
            row[rng.choice([slice(rng.randint(0, count)), slice(rng.randint(0, count), None)])] = False
        mask = torch.cat([mask, new], 1)
        step_and_compare(model, cache, rows, mask, count)

        action, sources = rng.choice(["crop", "crop", "reorder", "select", "repeat", "copy"]), range(len(rows))
        if action == "crop":
            removed = rng.randint(0, min(count, 20))
            cache.crop(-removed)
            mask = mask[:, : mask.shape[1] - removed]
        elif action == "reorder":
            cache.reorder_cache(torch.tensor(sources := rng.choices(sources, k=len(rows)), device=DEVICE))
        elif action == "select":
            cache.batch_select_indices(torch.tensor(sources := rng.sample(sources, min(2, len(rows)))))
        elif action == "repeat" and len(rows) <= 2:
            cache.batch_repeat_interleave(2)
            sources = sorted([*sources] * 2)
        elif action == "copy":
            cache, original = copy.deepcopy(cache), cache
            original.crop(-1)
            original.reset()
        rows, mask = [copy.deepcopy(rows[source]) for source in sources], mask[list(sources)]
        assert cache.get_seq_length() == mask.shape[1]


def test_a_deep_copy_and_its_original_go_their_own_ways(model):
    prompt, first, second = tokens(1, 70), tokens(1, 4), tokens(1, 4)
    with torch.inference_mode():
        feed(model, prompt, 70, cache := FP4Cache(model))
        twin = copy.deepcopy(cache)
    found = [
        feed(model, text[:, [step]], 1, own) for step in range(4) for text, own in ((first, cache), (second, twin))
    ]
    for text, logits in (first, found[0::2]), (second, found[1::2]):
        assert torch.equal(torch.cat(logits, 1), feed(model, torch.cat([prompt, text], 1), [70, 1, 1, 1, 1])[:, 70:])


@pytest.mark.parametrize("empty", [FP4Cache.reset, lambda cache: cache.crop(-1000)], ids=["reset", "crop"])
def test_an_emptied_cache_is_as_new(model, empty):
    cache, ids = FP4Cache(model), tokens(3, 20)
    feed(model, tokens(2, 201), [200, 1], cache)
    empty(cache)
    assert torch.equal(feed(model, ids, [18, 1, 1], cache), feed(model, ids, [18, 1, 1]))


def test_a_crop_behind_a_window_needs_the_past_recorded(model):
    ids, forgetful, recording = tokens(1, 203), FP4Cache(model), FP4Cache(model)
    recording.activate_past_recording()
    for cache in forgetful, recording:
        feed(model, ids, [64, 136, 1, 1, 1], cache)
    with pytest.raises(ValueError, match=r"a sliding window has dropped .* call activate_past_recording"):
        forgetful.crop(-139)
    assert forgetful.get_seq_length() == 203
    recording.crop(-139)
    again, expected = feed(model, ids[:, 64:], 139, recording), feed(model, ids, [64, 139])[:, 64:]
    assert (again - expected).abs().mean() < 0.02 * expected.std()  # the recent residuals are gone


def test_it_takes_under_a_third_of_a_dynamic_cache_as_it_grows():
    model = make(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1)
    cache, exact = FP4Cache(model), DynamicCache()
    fixed = cache.nbytes  # mostly the planner's buffers, which all layers share
    feed(model, tokens(1, 1), 1, exact)
    for count in 4096, 1, 128, 64:
        feed(model, tokens(1, count), 4096, cache)
        assert 0.31 < (cache.nbytes - fixed) / (cache.get_seq_length() * 2 * exact.layers[0].keys.nbytes) < 0.325
    assert fixed < 400_000


def test_a_window_keeps_only_its_own_pages():
    model = make("mistral", num_hidden_layers=1)
    sizes = []
    for length in 130, 700:
        feed(model, tokens(1, length + 1), [length, 1], cache := FP4Cache(model))
        sizes.append(cache.nbytes)
    assert sizes[1] <= sizes[0]


def test_neither_a_cache_nor_the_probe_keeps_the_model_alive():
    model = make()
    cache, reference = FP4Cache(model), weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None
    assert cache.get_seq_length() == 0


def test_the_portable_kernels_agree_with_the_reference_through_growth_and_reordering():
    model, ids, found = make("mistral", num_hidden_layers=1), tokens(2, 66), []
    mask = torch.ones_like(ids)
    mask[0, :50] = 0
    for kernels in "auto", "triton":
        feed(model, ids[:, :64], 64, cache := FP4Cache(model, {"kernels": kernels}), mask)
        cache.reorder_cache(torch.tensor([1, 0]))
        with torch.no_grad():
            steps = [model(ids[:, [at]], attention_mask=mask[[1, 0], : at + 1], cache=cache) for at in (64, 65)]
        found.append(torch.cat([step.logits for step in steps]))
    torch.testing.assert_close(*found, atol=0.06, rtol=0)


@pytest.mark.skipif(HAS_GPU, reason="stands in for a GPU")
def test_a_gpu_gets_one_plan_a_step_and_the_tuned_kernels():
    model = make(num_hidden_layers=3)
    FP4Cache(model)
    with mock_gpu() as launches:
        feed(model, tokens(2, 64), 64, cache := FP4Cache(model))
        launches.clear()
        feed(model, tokens(2, 1), 1, cache)
    names = [name for name, *_ in launches]
    assert len(names) == 2 + 3 * 3, names
    assert sum("plan" in name for name in names) == 2


@pytest.mark.gpu
def test_a_step_without_a_padding_mask_never_waits_for_the_gpu(model):
    ids, beams = tokens(2, 130), torch.tensor([1, 1])
    for checked in "default", "error":  # the first compiles
        feed(model, ids[:, :60], 60, cache := FP4Cache(model))
        torch.cuda.set_sync_debug_mode(checked)
        try:
            cache.reorder_cache(beams)
            feed(model, ids[:, 60:], [1, 67, 1, 1], cache)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert cache.get_seq_length() == 130


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_model_on_another_gpu_than_the_current_one(model):
    ids = tokens(2, 70)
    found = feed(copy.deepcopy(model).to("cuda:1"), ids.to("cuda:1"), [68, 1, 1])
    torch.testing.assert_close(found.to(DEVICE), feed(model, ids, [68, 1, 1]), atol=0.06, rtol=0)
