import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_backend import formats
from fp4_backend.integrations.vllm.calibrate import merge_ranks
from fp4_backend.smoothing.scales import (
    Channels,
    Rope,
    balance,
    channel_powers,
    first_local_head,
    scales_from_channels,
)


@pytest.mark.parametrize(
    ("interleaved", "partners", "speeds"),
    [(False, [2, 3, 0, 1, 4, 5], [1, 0.1, 1, 0.1, 0, 0]), (True, [1, 0, 3, 2, 4, 5], [1, 1, 0.1, 0.1, 0, 0])],
)
def test_rope_pairs_and_speeds(interleaved, partners, speeds):
    rope = Rope.describe(6, 4, 100, interleaved=interleaved)
    assert rope.partners.tolist() == partners
    assert rope.speeds.tolist() == pytest.approx(speeds)


@given(seed=st.integers(0, 99))
def test_balanced_scales_minimise_the_noise_in_scores(seed):
    torch.manual_seed(seed)
    query_power, key_power = 4 ** torch.randn(2, 1, 64)

    def noise(scales):
        return (query_power * scales**2).sum() * (key_power / scales**2).sum()

    best = balance(query_power, key_power)
    assert all(noise(best) < noise(best * 1.2 ** torch.randn(64)) for _ in range(20))


def test_a_key_bias_counts_only_where_rope_turns_it():
    ones = torch.ones(1, 64)
    biased = Channels(torch.zeros(1, 64).index_fill(1, torch.tensor([0, 40]), 100), ones)
    scales = scales_from_channels(Channels(0 * ones, ones), biased, Rope.describe(64, 32))[0]
    assert scales[0] == scales[16] > 8
    assert scales[40] == 1


def test_dead_channels_give_usable_scales_and_nan_is_refused():
    powers = torch.tensor([[[0.0, 1, 0, 1, 1]], [[1.0, 0, 0, 1, 1]]])
    formats.check_smoothing(balance(*powers))
    with pytest.raises(ValueError, match="not finite"):
        balance(powers[0], powers[1] * torch.nan)


def test_measured_powers_leave_out_the_first_token_and_what_a_page_shares():
    queries, keys = torch.randn(1281, 4, 8) * torch.tensor([1, 1, 3, 3])[:, None], 2 * torch.randn(1281, 2, 8) + 50
    queries[0] = keys[0] = 1e4
    expected = torch.tensor([[1.0, 9], [4, 4]])[..., None].expand(-1, -1, 8)
    torch.testing.assert_close(channel_powers(queries, keys), expected, atol=0, rtol=0.15)


@pytest.mark.parametrize(
    ("total", "local", "firsts"), [(8, 2, [0, 2, 4, 6]), (2, 1, [0, 0, 1, 1]), (1, 1, [0] * 4), (3, 3, [0] * 4)]
)
def test_the_heads_of_each_rank(total, local, firsts):
    assert [first_local_head(total, local, rank, 4) for rank in range(4)] == firsts


def test_ranks_merge_into_the_scales_of_the_whole_model():
    powers = torch.rand(4, 2, 1, 64)
    ranks = [{"layer": (rank // 2, powers[rank].tolist())} for rank in (3, 0, 2, 1)]
    expected = balance(*torch.cat([powers[:2].mean(0), powers[2:].mean(0)], 1))
    torch.testing.assert_close(merge_ranks(ranks)["layer"], expected)
