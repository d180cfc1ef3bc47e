import pytest
import torch

from fp4_backend import AttentionLayer, paged_append, paged_attention, plan_ring
from tests.steps import DEVICE, Sequences, moved


@pytest.fixture(params=["short step", "long step"])
def both_tilings(request, monkeypatch):
    if request.param == "long step":
        monkeypatch.setattr("fp4_backend.cache.kernels.append.MANY_VALUES", 0)


def assert_same_bytes(sequences, steps):
    cache = moved(sequences.cache, DEVICE)
    for query_lens in steps:
        step = sequences.step(query_lens)
        key, value, batch = (moved(x, DEVICE) for x in (step.key, step.value, step.batch))
        plan_ring(cache.ring, batch, kernels="triton")
        paged_append(key, value, cache, batch, kernels="triton")
        assert torch.equal(cache.pages.cpu(), sequences.cache.pages)
        assert torch.equal(cache.residuals.cpu(), sequences.cache.residuals)
        assert torch.equal(key.cpu(), step.key)
        assert torch.equal(value.cpu(), step.value)


@pytest.mark.usefixtures("both_tilings")
@pytest.mark.parametrize(
    ("head_size", "dtype", "ring_tokens"),
    [
        (64, torch.bfloat16, 32),
        (128, torch.bfloat16, 32),
        (128, torch.float16, 64),
        (256, torch.float16, 32),
        (512, torch.bfloat16, 32),
        ((192, 128), torch.bfloat16, 32),
        ((128, 64), torch.float16, 64),
    ],
)
def test_writes_the_bytes_of_the_reference(head_size, dtype, ring_tokens):
    sequences = Sequences([200] * 3, head_size=head_size, dtype=dtype, ring_tokens=ring_tokens)
    assert_same_bytes(sequences, [[1, 63, 100], [1, 1, 1], [70, 1, 40]])


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 128, 256, 512, (192, 128)])
def test_a_long_chunk_writes_the_same_bytes(head_size):
    assert_same_bytes(Sequences([2200, 200], head_size=head_size), [[30, 1], [2100, 150]])


@pytest.mark.usefixtures("both_tilings")
@pytest.mark.parametrize(("planes", "head_size"), [("keys", 128), ("both", 64)])
def test_writes_the_same_residual_planes(planes, head_size):
    assert_same_bytes(Sequences([140], head_size=head_size, residual_planes=planes), [[100], [1], [39]])


@pytest.mark.usefixtures("both_tilings")
def test_writes_the_same_bytes_for_many_short_requests():
    assert_same_bytes(Sequences([70] * 12), [[1, 2, 3, 64, 63, 1, 1, 5, 62, 1, 64, 2], [1] * 12, [3] * 12])


def test_writes_the_same_bytes_without_smoothing_or_a_refit():
    assert_same_bytes(Sequences([100], plain=True), [[70], [1]])


@pytest.mark.usefixtures("both_tilings")
def test_writes_the_same_bytes_for_zeros_ties_and_extreme_sizes():
    sequences = Sequences([192])
    for rows in sequences.keys, sequences.values:
        rows *= 10 ** torch.empty(1, 192, 2, 1).uniform_(-6, 5)
        rows[:, 64] = rows[:, 70] = rows[:, 5, :, :16] = 0
        rows[:, 100:128] = torch.randint(-12, 13, (28, 2, 64)) / 4
    assert_same_bytes(sequences, [[66], [126]])


@pytest.mark.usefixtures("both_tilings")
def test_skips_padding_and_reads_sliced_rows():
    sequences = Sequences([40])
    cache = moved(sequences.cache, DEVICE)
    step = sequences.step([40])
    fused = torch.full((48, 5, 64), torch.nan, dtype=torch.bfloat16, device=DEVICE)
    fused[:40, 1:3], fused[:40, 3:5] = step.key, step.value
    slots = torch.cat([step.batch.slots, torch.full((5,), -1)]).to(DEVICE)
    layer = AttentionLayer(2, 2, 64, max_requests=1, device=DEVICE, options={"kernels": "triton"})
    layer.append(fused[:, 1:3], fused[:, 3:5], cache, slots)
    assert torch.equal(cache.pages.cpu(), sequences.cache.pages)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("poisoned", ["keys", "values"])
@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_a_nan_shows_in_its_own_request_and_in_no_other(poisoned, kernels):
    sequences = Sequences([80, 80])
    getattr(sequences, poisoned)[0, 3, :, 7] = torch.nan
    cache = moved(sequences.cache, DEVICE)
    for query_lens in [79, 79], [1, 1]:
        step = sequences.prepare(query_lens)
        batch = moved(step.batch, DEVICE)
        plan_ring(cache.ring, batch, kernels=kernels)
        paged_append(step.key.to(DEVICE), step.value.to(DEVICE), cache, batch, kernels=kernels)
    out = paged_attention(step.query.to(DEVICE), cache, batch, kernels=kernels)
    assert not out[0].isfinite().any()
    assert out[1].isfinite().all()
