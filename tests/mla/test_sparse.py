"""Attention to lists of tokens: the reference against plain attention, and the kernel against the reference."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend import PagedBatch, sparse_latent_attention
from fp4_backend.mla.plan import latent_settings
from fp4_backend.mla.reference import attend as attend_exactly
from fp4_backend.mla.reference import read
from tests.mla import steps
from tests.mla.steps import SCALE, halves
from tests.steps import DEVICE, assert_rows_close, moved

ON_GPU = DEVICE == "cuda"
KERNELS = ["triton", "auto"] if ON_GPU else ["triton"]
LatentSequences, latent_step = (partial(make, token_major=True) for make in (steps.LatentSequences, steps.latent_step))


@pytest.fixture(autouse=True, scope="module")
def several_splits():
    with pytest.MonkeyPatch.context() as patch:
        if not ON_GPU:
            name = "fp4_backend.mla.sparse.latent_settings"
            patch.setattr(name, lambda *of: replace(latent_settings(*of), programs=6))
        yield


def attend(step, positions, kernels="auto", device="cpu", own=False):
    query, positions, cache, batch, rows = (
        moved(value, device) for value in (step.query, positions, step.cache, step.batch, step.rows)
    )
    given = {"latent": halves(rows)[0] if own else None, "out": torch.full_like(halves(query)[0], torch.nan)}
    return sparse_latent_attention(*halves(query), positions, cache, batch, scale=SCALE, kernels=kernels, **given).cpu()


def check(step, positions, own=False):
    expected = attend(step, positions, own=own)
    for kernels in KERNELS:
        assert_rows_close(attend(step, positions, kernels, DEVICE, own), expected, 1.2e-2)


def any_positions(step, choices):
    """Some are negative, some lie past the query or the request, and some repeat."""
    return torch.randint(-9, int(step.batch.kv_lens.max()) + 9, (len(step.query), choices), dtype=torch.int32)


def test_a_list_of_every_token_gives_dense_attention():
    step, position = latent_step([4], [150]), torch.arange(150)
    rows = read(step.cache, step.batch.page_table[0, position // 64] * 64 + position % 64, position >= 150 - 32)
    expected = attend_exactly(step.query.float(), rows, SCALE)
    assert_rows_close(attend(step, torch.randperm(160).int().expand(4, -1) - 5), expected, 4e-3)


def test_the_steps_own_rows_are_nearly_exact():
    step = latent_step([50], [50])
    positions = torch.stack([torch.randperm(50)[:20] for _ in range(50)]).int()
    positions[:, 0] = torch.arange(50).masked_fill((positions[:, 1:] == torch.arange(50)[:, None]).any(1), -1)
    visible = (positions[..., None] == torch.arange(50)).any(1).tril()
    query, rows = step.query.float().transpose(0, 1), step.rows.float()
    expected = torch.nn.functional.scaled_dot_product_attention(query, rows, rows[:, :512], visible, scale=SCALE)
    assert_rows_close(attend(step, positions, own=True), expected.transpose(0, 1), 2.5e-2)


@settings(max_examples=30 if ON_GPU else 5)
@given(
    requests=st.lists(st.tuples(st.integers(0, 2), st.integers(0, 900 if ON_GPU else 150)), min_size=1, max_size=3),
    choices=st.integers(1, 600 if ON_GPU else 100),
    size=st.sampled_from([256, 512]),
    own=st.booleans(),
)
def test_any_lists(requests, choices, size, own):
    torch.manual_seed(0)
    requests = [*requests, (1, 70)]
    step = latent_step([queries for queries, _ in requests], [sum(request) for request in requests], size=size)
    check(step, any_positions(step, choices), own)


@pytest.mark.parametrize("heads", [1, 16, 20, 64, 128] if ON_GPU else [20])
@pytest.mark.parametrize("own", [False, True])
def test_splits_of_which_some_or_all_are_empty(heads, own):
    step = latent_step([2], [3000 if ON_GPU else 140], heads=heads, dtype=torch.float16, plain=own)
    positions = any_positions(step, 2048 if ON_GPU else 130)
    positions[0], positions[1, :64], positions[1, -1] = -1, -1, step.batch.kv_lens[0] - 1
    single = replace(step, query=step.query[:, :4])  # it has more splits
    for each in step, single:
        check(each, positions, own)
    assert not any(attend(single, positions, kernels, DEVICE, own)[0].any() for kernels in KERNELS)


def test_a_chunk_of_several_rounds():
    step = LatentSequences([900 if ON_GPU else 60], heads=128 if ON_GPU else 32)
    step = step.step_after_prefix([600 if ON_GPU else 14], [step.rows.shape[1] - 4])
    step.query = torch.randn(len(step.rows), 128 if ON_GPU else 32, 576).bfloat16()
    check(step, any_positions(step, 300 if ON_GPU else 20), own=True)


def test_a_list_longer_than_a_scan():
    step = latent_step([1], [100])
    positions = torch.full((1, 2100), -1, dtype=torch.int32)
    positions[0, 2000:] = torch.randperm(100)
    check(step, positions)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_shows_only_where_it_is_chosen():
    sequences = LatentSequences([100, 100])
    sequences.table.copy_(torch.arange(4).view(2, 2))
    sequences.rows[0, 0, 3] = sequences.rows[1, 10, 3] = torch.nan
    step = sequences.step_after_prefix([1, 2], [100, 100])
    positions = torch.tensor([[5, 70, -1], [10, 70, -1], [11, 70, -1]], dtype=torch.int32)
    for kernels, device in ("auto", "cpu"), *((kernels, DEVICE) for kernels in KERNELS):
        assert attend(step, positions, kernels, device).isfinite().all(2).all(1).tolist() == [True, False, True]


def test_a_captured_launch_serves_a_batch_with_padding():
    step = LatentSequences([90, 90]).step_after_prefix([2, 0], [90, 0])
    positions, query = any_positions(step, 40).repeat(2, 1).to(DEVICE), step.query.repeat(2, 1, 1).to(DEVICE)
    cache, batch = moved(step.cache, DEVICE), PagedBatch.from_lengths([2, 2], [2, 2], step.batch.page_table.to(DEVICE))

    def run():
        return sparse_latent_attention(*halves(query), positions, cache, batch, scale=SCALE, kernels=KERNELS[-1])

    if ON_GPU:
        graph, out = torch.cuda.CUDAGraph(), run()
        with torch.cuda.graph(graph):
            out = run()
    batch.query_offsets.copy_(step.batch.query_offsets)
    batch.kv_lens.copy_(step.batch.kv_lens)
    if ON_GPU:
        graph.replay()
    else:
        out = run()
    assert_rows_close(out[:2], attend(step, positions[:2].cpu()), 1.2e-2)
    assert not out[2:].any()


@pytest.mark.parametrize(
    ("positions", "message"),
    [
        (torch.zeros(2, 4, dtype=torch.int64), "positions must be int32 [2, choices]"),
        (torch.zeros(1, 4, dtype=torch.int32), "not torch.int32 [1, 4]"),
        (torch.zeros(2, 0, dtype=torch.int32), "not torch.int32 [2, 0]"),
        (torch.zeros(4, 2, dtype=torch.int32).T, "rows of positions must be contiguous"),
    ],
)
def test_bad_lists_are_named(positions, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        attend(latent_step([1, 1], [5, 9]), positions)


def test_each_kind_of_attention_names_the_cache_that_it_needs():
    with pytest.raises(ValueError, match="token_major=True"):
        attend(steps.latent_step([1], [5]), torch.zeros(1, 1, dtype=torch.int32))
    with pytest.raises(ValueError, match="without token_major"):
        latent_step([1], [5]).decode()
