import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_backend.evals import stats
from fp4_backend.evals.figures import kl_divergence
from tests.evals.predictions import predict


def test_a_mean_has_students_interval_over_samples():
    estimate = stats.mean([np.full(100, value) for value in (1.0, 2, 3)])
    assert vars(estimate) == pytest.approx({"value": 2, "low": 2 - 2.4841, "high": 2 + 2.4841}, abs=1e-4)


def test_intervals_cover_the_truth_although_a_samples_values_are_alike():
    rng = np.random.default_rng(0)
    estimates = [stats.mean(rng.normal(size=(8, 1)) + 0.1 * rng.normal(size=(8, 50))) for _ in range(1000)]
    assert 0.93 < np.mean([estimate.low < 0 < estimate.high for estimate in estimates]) < 0.97


def test_one_sample_has_no_interval_and_nothing_is_divided_by_zero():
    assert stats.ratio([3], [2]).value == 1.5
    assert math.isnan(stats.ratio([3], [2]).clip(0).low)
    assert math.isnan(stats.ratio([1, 1], [0, 0]).value)


def test_shares_keep_an_interval_at_the_extremes():
    assert stats.share(np.ones(10, bool)).low == pytest.approx(0.7225, abs=1e-4)
    assert stats.rate(np.zeros((100, 1))).high == pytest.approx(0.0295, abs=1e-4)
    assert stats.rate(np.ones((2, 50), bool)).low == pytest.approx(0.9705, abs=1e-4)


@pytest.mark.parametrize(("documents", "unevenness"), [(2, 0), (4, 0.05), (16, 0.1)])
def test_a_paired_interval_covers_the_truth_with_few_documents_or_uneven_ones(documents, unevenness):
    rng, covered = np.random.default_rng(0), []
    for _ in range(500):
        theirs = rng.random((documents, 16)) < 0.9
        ours = rng.random((documents, 16)) < 0.8 + unevenness * rng.choice([-1, 1], (documents, 1))
        covered.append((found := stats.paired(ours, theirs)).low < -0.1 < found.high)
    assert 0.93 < np.mean(covered) < 0.99


def test_a_paired_interval_never_closes_and_shows_a_collapse_in_one_document():
    right = np.ones((1, 98), bool)
    assert vars(stats.paired(right, right)) == pytest.approx({"value": 0, "low": -0.0196, "high": 0.0196}, abs=1e-4)
    assert stats.paired(~right[:, :16], right[:, :16]).high < -0.5


@given(seed=st.integers(0, 99), noise=st.sampled_from([0.01, 0.3, 5]))
def test_kl_is_exact_on_whole_lists_and_a_lower_bound_on_cut_ones(seed, noise):
    torch.manual_seed(seed)
    exact = 3 * torch.randn(20, 500)
    moved = exact + noise * torch.randn(20, 500)
    expected = (exact.softmax(-1) * (exact.log_softmax(-1) - moved.log_softmax(-1))).sum(-1).numpy()
    whole, cut = (kl_divergence(*(predict(x, [0] * 20, top) for x in (exact, moved))) for top in (500, 100))
    np.testing.assert_allclose(whole, expected, rtol=1e-3, atol=2e-6)
    assert (cut <= expected * 1.001 + 2e-6).all()
    assert cut.sum() > (0.7 if noise < 1 else 0.3) * expected.sum()
