"""`StepPlanner` and the layers give what the separate operations give, in one call."""

from functools import partial

import pytest
import torch

import fp4_backend as fp4
from fp4_backend.native.ops import plan_native
from fp4_backend.native.plan import Recipe
from fp4_backend.options import Options
from tests.mock_gpu import mock_gpu
from tests.steps import DEVICE, assert_rows_close

HEADS = 4, 2, 64
STEPS = ([300, 20], [300, 20]), ([1, 3], [301, 23]), ([1, 40], [302, 63])
PRESETS = {
    "default": {},
    "accurate": {"preset": "accurate"},
    "native": {"preset": "native"},
    "sparse": {"sparse_share": 0.5, "dense_below": 0},
}


def batches(steps=STEPS):
    table = torch.tensor([[5, 1, 2, 3, 4, 7], [0, 6, 6, 6, 6, 6]], device=DEVICE)
    return [fp4.PagedBatch.from_lengths(*lengths, table) for lengths in steps]


def rows(batch, *heads, size=64):
    return torch.randn(batch.num_tokens, sum(heads), size, device=DEVICE).bfloat16().split(heads, 1)


def make_layer(**settings):
    return fp4.AttentionLayer(*HEADS, **{"max_requests": 2, "device": DEVICE} | settings)


def by_operations(query, key, value, cache, batch, options, scoring):
    given, kernels = {"key": key, "value": value, **scoring}, options.kernels
    fp4.plan_ring(cache.ring, batch, kernels=kernels)
    fp4.paged_append(key, value, cache, batch, kernels=kernels)
    if sparsity := fp4.Sparsity.from_options(options):
        return fp4.sparse_attention(query, cache, fp4.plan_sparse(batch, *HEADS, sparsity, kernels=kernels), **given)
    if recipe := Recipe.from_options(options):
        given["prefill_plan"] = plan_native(batch, *HEADS, recipe, kernels=kernels)
    return fp4.paged_attention(query, cache, batch, **given, kernels=kernels)


@pytest.mark.parametrize(("preset", "kernels"), [*((preset, "auto") for preset in PRESETS), ("default", "triton")])
def test_a_layer_equals_the_separate_operations(preset, kernels):
    options = Options.parse(PRESETS[preset] | {"kernels": kernels})
    pages = {"residual_planes": options.stored_planes}
    pages |= {"summaries": True} if preset == "sparse" else {}
    scales = [{name: torch.rand(2, 64, device=DEVICE) + 0.5 for name in ("smoothing", "value_smoothing")} for _ in "ab"]
    scorings = [{"scale": 0.2, "soft_cap": 8.0, "sinks": torch.randn(4, device=DEVICE)} for _ in "ab"]
    layers = [make_layer(options=options, **own, **scoring) for own, scoring in zip(scales, scorings, strict=True)]
    planner = fp4.StepPlanner(layers)
    caches = [layer.allocate_cache(8, planner.ring) for layer in layers]
    others = [
        fp4.PagedCache.allocate(8, 2, 64, fp4.RingIndex.allocate(2, device=DEVICE), **own, **pages) for own in scales
    ]
    for batch in batches():
        step = planner.plan(batch)
        for layer, cache, other, scoring in zip(layers, caches, others, scorings, strict=True):  # the second replays
            query, key, value = rows(batch, 4, 2, 2)
            expected = by_operations(query, key, value, other, batch, options, scoring)
            torch.testing.assert_close(layer(query, key, value, cache, step), expected, atol=0.01, rtol=0)
            assert torch.equal(cache.pages, other.pages)


def test_one_plan_serves_windows_and_a_layer_that_shares_a_cache():
    windowed, full = make_layer(window=50), make_layer()
    reader = make_layer(shares_with=full)
    planner = fp4.StepPlanner([windowed, full, reader])
    short, long = (layer.allocate_cache(8, planner.ring) for layer in (windowed, full))
    for batch in batches():
        step, (query, key, value) = planner.plan(batch), rows(batch, 4, 2, 2)
        out = windowed(query, key, value, short, step)
        expected = fp4.paged_attention(query, short, batch, key=key, value=value, window=50)
        torch.testing.assert_close(out, expected, atol=0.01, rtol=0)
        full(query, key, value, long, step)
        written = long.pages.clone()
        out = reader(query, value, key, long, step)
        torch.testing.assert_close(out, fp4.paged_attention(query, long, batch), atol=0.01, rtol=0)
        assert torch.equal(long.pages, written)


@pytest.mark.parametrize(("head_size", "preset"), [(64, "default"), (80, "default"), (80, "accurate")])
@pytest.mark.parametrize("appended", [False, True])
def test_smaller_v_heads_equal_padded_ones(head_size, preset, appended):
    settings = {"max_requests": 2, "device": DEVICE, "options": {"preset": preset}}
    layers = [fp4.AttentionLayer(4, 2, head_size, value_size=size, **settings) for size in (48, None)]
    planner = fp4.StepPlanner(layers)
    caches = [layer.allocate_cache(8, planner.ring) for layer in layers]
    for batch in batches(STEPS[:2]):
        step, (query, key, value) = planner.plan(batch), rows(batch, 4, 2, 2, size=head_size)
        value[..., 48:] = 0
        if appended:
            layers[0].append(key, value[..., :48], caches[0], step.slots)
        out = layers[0](query, key, value[..., :48], caches[0], step, appended=appended)
        assert_rows_close(out, layers[1](query, key, value, caches[1], step)[..., :48], 4e-3)


def test_a_short_window_warms_up_its_own_tiles():
    with mock_gpu():
        short, long, longer = (fp4.AttentionLayer(*HEADS, max_requests=2, window=size) for size in (128, 4096, 8192))
    assert short.variant != long.variant == longer.variant


def test_a_full_layer_warms_up_its_eight_bit_prefill_beside_a_long_window():
    with mock_gpu():
        layer = partial(fp4.AttentionLayer, 8, 2, 128, max_requests=2, options={"share_prefixes": False})
        assert layer(window=4096).variant != layer().variant


def test_a_latent_layer_equals_the_separate_operations():
    layers = [fp4.LatentAttentionLayer(4, scale=0.1, max_requests=2, device=DEVICE) for _ in "ab"]
    planner = fp4.StepPlanner(layers)
    caches = [(layer.allocate_cache(8, planner.ring), fp4.LatentCache.allocate(8, planner.ring)) for layer in layers]
    for batch in batches(STEPS[:2]):
        step = planner.plan(batch)
        for layer, (cache, other) in zip(layers, caches, strict=True):
            query, written = rows(batch, 4, 1, size=576)
            query, written = query.tensor_split([512], 2), written[:, 0].tensor_split([512], 1)
            fp4.latent_append(*written, other, batch)
            if batch.prefills.max_query_len > 32:
                layer.append(*written, cache, step.slots)
            else:
                expected = fp4.latent_decode(*query, other, batch, scale=0.1)
                assert torch.equal(layer(query, *written, cache, step), expected)
            assert torch.equal(cache.pages, other.pages)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"options": {"preset": "fast"}}, "preset"),
        ({"window": 0}, "window must be positive"),
        ({"value_size": 65}, "value_size must be between 1 and the head size"),
        ({"max_requests": 0}, "1 to 16384 requests"),
        ({"smoothing": torch.zeros(2, 64)}, "between 1/256 and 256"),
        ({"options": {"smoothing": "scales.safetensors"}}, "pass them as smoothing"),
        ({"alibi_slopes": torch.ones(4, device=DEVICE), "options": {"preset": "sparse"}}, "use the default preset"),
    ],
)
def test_bad_settings_are_refused_before_any_step(settings, message):
    with pytest.raises(ValueError, match=message):
        fp4.StepPlanner([make_layer(**settings)])


def test_a_call_refuses_another_layers_step_cache_or_heads():
    layer, batch = make_layer(), batches()[0]
    planner, (query, key, value) = fp4.StepPlanner([layer]), rows(batch, 4, 2, 2)
    cache, step = layer.allocate_cache(8, planner.ring), planner.plan(batch)
    windowed = make_layer(window=9)
    with pytest.raises(ValueError, match="planned for other layers"):
        windowed(query, key, value, windowed.allocate_cache(8, planner.ring), step)
    with pytest.raises(ValueError, match="another layer's"):
        make_layer()(query, key, value, cache, step)
    with pytest.raises(ValueError, match=r"must be \[tokens, 4, 64\]"):
        layer(query[:, :2], key, value, cache, step)
    assert not cache.pages.any()
