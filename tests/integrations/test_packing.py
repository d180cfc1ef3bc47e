"""vLLM's own planning of the cache, for published models' shapes with stock layers beside ours."""

from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, SlidingWindowManager

from fp4_backend.integrations.vllm import hybrids, names, packing
from fp4_backend.integrations.vllm.backend import Fp4StreamBackend


def layer(kv_heads, head_size, *, ours, window=None, block=64):
    spec = names.AttentionSpec(block_size=block, num_kv_heads=kv_heads, head_size=head_size, dtype=torch.bfloat16)
    spec = Fp4StreamBackend.customize_spec(spec) if ours else spec
    return (
        SlidingWindowManager.layer_config(spec, sliding_window=window)
        if window
        else FullAttentionManager.layer_config(spec)
    )


def plan(layers, supported=("LBHNC", "BLHNC")):
    config = SimpleNamespace(
        cache_config=SimpleNamespace(kv_cache_layout=None),
        scheduler_config=SimpleNamespace(disable_hybrid_kv_cache_manager=False),
    )
    packing.choose_layout(config, [supported], layers)
    return packing.packed_groups(config, {f"layers.{number}": each for number, each in enumerate(layers)})


def gemma_4(repeats, windows, kv_heads, full_kv_heads, block=64):
    window = layer(kv_heads, 256, ours=True, window=1024, block=block)
    return ([window] * windows + [layer(full_kv_heads, 512, ours=False, block=block)]) * repeats


GPT_OSS = [layer(8, 64, ours=False, window=128), layer(8, 64, ours=True)] * 18
MODELS = {
    "Gemma 4 31B": gemma_4(10, 5, 16, 4),
    "Gemma 4 26B": gemma_4(5, 5, 8, 2),
    "Gemma 4 E2B": gemma_4(3, 4, 1, 1),
    "gpt-oss without its windows": GPT_OSS,
    "gpt-oss without one layer": [GPT_OSS[0], GPT_OSS[1], *[layer(8, 64, ours=True, window=128), GPT_OSS[1]] * 17],
}


@pytest.mark.parametrize("model", MODELS)
def test_little_of_a_block_is_padding(model):
    sizes = [group.page_size_bytes for group in plan(MODELS[model])]
    assert sum(sizes) > 0.88 * len(sizes) * max(sizes)
    assert len(sizes) <= 8


@given(st.lists(st.tuples(st.sampled_from([1, 8]), st.booleans(), st.sampled_from([None, 128, 512])), max_size=40))
def test_every_layer_is_in_one_group_of_its_kind(shapes):
    layers = GPT_OSS[:2] + [layer(heads, 128, ours=ours, window=window) for heads, ours, window in shapes]
    grouped = {name: group for group in plan(layers) for name in group.layer_names}
    assert sum(len(group.layer_names) for group in plan(layers)) == len(grouped) == len(layers)
    assert all(grouped[f"layers.{n}"].manager_config == each.manager_config for n, each in enumerate(layers))


def test_the_layout_stays_where_vllm_pads_nothing_or_cannot_pack():
    assert plan([layer(8, 128, ours=False), layer(8, 128, ours=True)]) is None  # one page table
    assert plan([layer(8, 64, ours=True, window=128), layer(4, 64, ours=True)]) is None
    assert plan(gemma_4(2, 5, 16, 4, block=128)) is None
    assert plan(GPT_OSS, supported=("LBHNC",)) is None


@pytest.mark.parametrize(
    ("block", "window", "unit"),
    [(3584, None, 896), (2816, None, 704), (128, None, 64), (64, None, None), (3584, 512, None)],
)
def test_a_hybrids_match_unit_is_whole_pages_and_no_longer_than_a_16_bit_block(block, window, unit):
    state = SimpleNamespace(manager_cls=names.MambaManager, spec=SimpleNamespace(block_size=block))
    assert hybrids.match_unit([state, layer(2, 256, ours=True, window=window, block=block)]) == unit
