import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_backend.cache import formats
from fp4_backend.integrations.vllm.tools.calibrate import merge_ranks
from fp4_backend.smoothing.meter import Meter, pool_ranks
from fp4_backend.smoothing.probe import probe_sequences
from fp4_backend.smoothing.scales import Rope, balance, first_local_head, level


@pytest.mark.parametrize(
    ("interleaved", "partners"),
    [(False, [2, 3, 0, 1, 4, 5]), (True, [1, 0, 3, 2, 4, 5])],
)
def test_rope_pairs(interleaved, partners):
    rope = Rope.describe(6, 4, interleaved=interleaved)
    assert rope.partners.tolist() == partners


@given(seed=st.integers(0, 99))
def test_balanced_scales_minimise_the_noise_in_scores(seed):
    torch.manual_seed(seed)
    query_power, key_power = 4 ** torch.randn(2, 1, 64)

    def noise(scales):
        return (query_power * scales**2).sum() * (key_power / scales**2).sum()

    best = balance(query_power, key_power)
    assert all(noise(best) < noise(best * 1.2 ** torch.randn(64)) for _ in range(20))


@given(seed=st.integers(0, 99))
def test_levelled_values_lie_within_a_factor_of_two_and_keep_their_order(seed):
    torch.manual_seed(seed)
    sizes = 32 ** (2 * torch.rand(2, 64) - 1)
    left = (sizes / level(sizes**2)).take_along_dim(sizes.argsort(), 1)
    assert (left[:, -1] <= 2.001 * left[:, 0]).all()
    assert (left.diff() > -1e-4).all()


def test_dead_channels_give_usable_scales():
    powers = torch.tensor([[[0.0, 1, 0, 1, 1]], [[1.0, 0, 0, 1, 1]], [[0.0] * 5]])
    for scales in balance(*powers[:2]), balance(*powers[1:]), level(powers[0]), level(powers[2]):
        formats.check_smoothing(scales)


def test_measured_powers_leave_out_the_first_token_and_what_a_pages_keys_share():
    queries, keys = torch.randn(1300, 4, 8) * torch.tensor([1, 1, 3, 3])[:, None], 2 * torch.randn(1300, 2, 8) + 50
    queries[0] = keys[0] = 1e4
    meter = Meter(kv_heads=2)
    for side, rows in ("queries", queries), ("keys", keys), ("values", keys):
        meter.add(side, rows)
    expected = torch.tensor([[1.0, 9], [4, 4], [2504, 2504]])[..., None].expand(-1, -1, 8)
    torch.testing.assert_close(torch.stack(list(meter.powers().values())), expected, atol=0, rtol=0.15)


def test_ranks_pool_their_queries_only_where_they_hold_the_same_keys():
    keys, queries = torch.rand(2, 1, 64), torch.rand(4, 1, 64)
    ranks = [{"keys": keys[rank // 2] * (1 + rank * 1e-4), "queries": queries[rank]} for rank in range(4)]
    for rank, own in enumerate(ranks):
        torch.testing.assert_close(pool_ranks(own, ranks)["queries"], queries.split(2)[rank // 2].mean(0))


@pytest.mark.parametrize(
    ("encode", "is_text"),
    [
        (lambda text: [ord(letter) % 128 for letter in text], True),
        (None, False),
        (lambda text: [], False),
        (lambda text: [0] * 500, False),
        (lambda text: list(range(500)), False),
    ],
    ids=["a tokenizer", "none", "an empty one", "unknown words alone", "another model's"],
)
def test_the_probe_is_fixed_and_fits_the_model(encode, is_text):
    sequences = probe_sequences(encode, 128, 7, 100)
    assert sequences == probe_sequences(encode, 128, 7, 100)
    assert [(len(tokens), tokens[0]) for tokens in sequences] == [(100, 7)] * 4
    assert all(max(tokens) < 128 and len(set(tokens)) > 16 for tokens in sequences)
    assert bytes(sequences[0][1:]).startswith(b"The harbour") == is_text


@pytest.mark.parametrize(
    ("total", "local", "firsts"), [(8, 2, [0, 2, 4, 6]), (2, 1, [0, 0, 1, 1]), (1, 1, [0] * 4), (3, 3, [0] * 4)]
)
def test_the_heads_of_each_rank(total, local, firsts):
    assert [first_local_head(total, local, rank, 4) for rank in range(4)] == firsts


def test_ranks_merge_into_the_scales_of_the_whole_model():
    scales = torch.rand(2, 1, 64)
    ranks = [{f"layer {rank // 4}": (rank // 2 % 2, scales[rank // 2 % 2].tolist())} for rank in (3, 0, 2, 1, 7, 4)]
    torch.testing.assert_close(merge_ranks(ranks), {"layer 0": scales[:, 0], "layer 1": scales[:, 0]})
