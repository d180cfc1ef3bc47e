"""`fp4_attention` on the queries, keys and values of a trained model. On a GPU, by its kernels."""

from statistics import mean

import pytest
from transformers import AutoTokenizer

from benchmarks.native_accuracy import capture, random_error, selected_error
from tests.models import MODEL, buried_fact


@pytest.fixture(scope="module")
def layers():
    """One KV head of three layers."""
    tokens = AutoTokenizer.from_pretrained(MODEL)(buried_fact(48213, 170)).input_ids[:1280]
    return [(q[:, :, :3], k[:, :, :1], v[:, :, :1]) for q, k, v in capture(MODEL, tokens)[5::10]]


def test_the_error_falls_as_the_share_and_the_terms_rise(layers):
    for layer in layers:
        for settings in [(0, 4), (0.25, 4), (0.5, 4), (1, 4)], [(0, 4), (1, 2), (1, 3), (1, 4)]:
            errors = [selected_error(layer, *setting) for setting in settings]
            assert errors == sorted(errors, reverse=True)
            assert errors[-1] < 0.02


@pytest.mark.parametrize("length", [384, 1280])
def test_a_quarter_beats_as_many_tiles_at_random_and_halves_the_error(layers, length):
    layers = [[rows[:, :length] for rows in layer] for layer in layers]
    selected = mean(selected_error(layer, 0.25) for layer in layers)
    assert selected < 0.8 * mean(random_error(layer, 0.25) for layer in layers)
    assert selected < 0.5 * mean(selected_error(layer, 0) for layer in layers)
