import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_backend.cache.reference.quantize import (
    make_anchor,
    quantize_keys,
    quantize_plane,
    quantize_rows,
    rotate,
    split_off_anchor,
)


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


@pytest.mark.parametrize("size", [64, 128, 256])
def test_rotation_is_the_orthonormal_sylvester_matrix(size):
    signs = torch.tensor([[(-1) ** (row & column).bit_count() for column in range(size)] for row in range(size)])
    torch.testing.assert_close(rotate(torch.eye(size)), signs / size**0.5)


def test_values_round_to_the_nearest_code_with_ties_to_even():
    row = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.26, -0.2, -1.3, -2.6, -5.1, 0, 1, 4.9])
    plane = quantize_plane(row, range(1))
    assert plane.scales.tolist() == [0x38]
    assert plane.values().tolist() == [6, 0, 1, 1, 2, 2, 4, 4, -0.5, 0, -1.5, -3, -6, 0, 1, 4]


def test_the_search_never_loses_to_the_plain_scale():
    rows = torch.randn(500, 16) * 100
    plain, searched = ((quantize_plane(rows, s).values() - rows).square().sum(-1) for s in (range(1), range(-2, 7)))
    assert (searched <= plain * 1.0001).all()
    assert searched.sum() < 0.8 * plain.sum()


@given(exponent=st.integers(-12, 30), seed=st.integers(0, 99))
def test_error_does_not_depend_on_magnitude(exponent, seed):
    rows = torch.randn(32, 128, generator=torch.Generator().manual_seed(seed)).double() * 10.0**exponent
    factors, base, residual = quantize_rows(rows.float())
    assert relative_error(base.values().double() * factors.double(), rows) < 0.09
    assert relative_error((base.values() + residual.values()).double() * factors.double(), rows) < 0.01
    assert all(plane.scales.min() >= 8 and plane.scales.max() <= 119 for plane in (base, residual))


@pytest.mark.parametrize("size", [1e-6, 1, 1e5])
def test_the_anchor_takes_its_own_key_and_what_others_share(size):
    keys = (torch.randn(64, 128) + 30 * torch.randn(128)) * size
    _, rest = split_off_anchor(keys, make_anchor(keys[:1]))
    assert rest[0].norm() < 1e-3 * keys[0].norm()
    assert rest.norm() < 0.06 * keys.norm()


def test_a_zero_anchor_leaves_keys_whole():
    keys = torch.randn(4, 64)
    weights, rest = split_off_anchor(keys, make_anchor(torch.zeros(1, 64)))
    assert not weights.any()
    assert torch.equal(rest, keys)


@given(exponent=st.integers(-6, 5), seed=st.integers(0, 99))
def test_a_refit_removes_the_error_along_the_key_and_the_anchor(exponent, seed):
    torch.manual_seed(seed)
    keys = (torch.randn(256, 64) + torch.randn(64)) * 10.0**exponent
    anchor = make_anchor(keys[:1])

    def errors(refit):
        terms, base, residual = quantize_keys(keys, anchor, refit)
        weights, factors = terms.float().split(1, -1)
        error = weights * anchor + factors * base.values() - keys
        assert relative_error(keys + error + factors * residual.values(), keys) < 0.01
        return torch.stack([(error * keys).sum(1).norm(), (error * anchor).sum(1).norm(), error.norm()])

    along_key, along_anchor, whole = errors(refit=True) / errors(refit=False)
    assert along_key < 0.35
    assert along_anchor < 0.35
    assert whole < 1.01
