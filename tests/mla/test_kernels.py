"""The latent cache's kernels against the reference."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend import (
    LatentCache,
    LatentShares,
    PagedBatch,
    RingIndex,
    gather_latents,
    latent_append,
    latent_decode,
    plan_latent_decode,
    plan_ring,
)
from fp4_backend.mla.kernels.workspace import Workspace
from fp4_backend.mla.plan import latent_settings
from tests.mla.steps import SCALE, LatentSequences, halves, latent_step
from tests.steps import DEVICE, KERNELS, assert_rows_close, moved

ON_GPU = DEVICE == "cuda"
PAGE_BYTES = 64 * 372


@pytest.fixture(autouse=True, scope="module")
def several_workers_on_poisoned_workspaces():
    allocate = Workspace.allocate
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Workspace, "allocate", lambda *shape: Workspace(*(x.fill_(torch.nan) for x in allocate(*shape))))
        if not ON_GPU:
            patch.setattr("fp4_backend.mla.ops.latent_settings", lambda *of: replace(latent_settings(*of), programs=6))
        yield


@pytest.mark.parametrize(
    "shape",
    [{}, {"dtype": torch.float16, "ring_tokens": 64, "plain": True}, {"size": 256}, {"token_major": True}],
    ids=["bf16", "plain fp16", "256 dims", "token-major"],
)
def test_the_append_writes_the_bytes_of_the_reference(shape):
    sequences = LatentSequences([140, 70, 5], **shape)
    sequences.rows[0, 3], sequences.rows[1, 0], sequences.rows[1, 9, -64:] = 0, 0, 0
    sequences.rows[0, 5, :-64] *= 1e-4
    sequences.rows[0, 6, -64:] *= 1e-4
    sequences.rows[0, 64:70] *= torch.logspace(-6, 4, 6)[:, None]
    for query_lens in [63, 66, 0], [1, 1, 1], [70, 2, 3]:
        step = sequences.prepare(query_lens)
        written, sequences.cache = step.append("triton", DEVICE), step.append()
        assert torch.equal(written.pages, sequences.cache.pages)
        assert torch.equal(written.residuals, sequences.cache.residuals)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("heads", [1, 8, 16, 20, 32, 64, 128] if ON_GPU else [20])
def test_any_heads_with_drafts(kernels, heads):
    for query_lens in [1, 1, 1, 1], [2, 1, 0, 2], [8, 3, 1, 5]:
        latent_step(query_lens, [1300 if ON_GPU else 170, 66, 130, 5], heads=heads).check(kernels)


@pytest.mark.parametrize("kernels", KERNELS)
def test_lengths_around_the_edges_of_ring_and_pages(kernels):
    kv_lens = [1, 32, 33, 63, 64, 65, 96, 97, 160, 161]
    for heads in [16, 64] if ON_GPU else [2]:
        latent_step([1] * len(kv_lens), kv_lens, heads=heads, dtype=torch.float16, plain=True).check(kernels)


@pytest.mark.parametrize("kernels", KERNELS)
@settings(max_examples=30 if ON_GPU else 4)
@given(
    requests=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 900 if ON_GPU else 150)), min_size=1, max_size=4),
    ring_tokens=st.sampled_from([32, 64]),
    size=st.sampled_from([256, 512]),
)
def test_any_batch(kernels, requests, ring_tokens, size):
    torch.manual_seed(0)
    requests = [*requests, (1, 5)]
    query_lens, kv_lens = [queries for queries, _ in requests], [sum(request) for request in requests]
    latent_step(query_lens, kv_lens, heads=8, ring_tokens=ring_tokens, size=size).check(kernels)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("size", "plain"), [(256, False), (512, True)])
def test_the_log_sum_exp(kernels, size, plain):
    step = latent_step([1, 3], [2000 if ON_GPU else 200, 9], heads=5, size=size, plain=plain)
    ours, expected = torch.full((4, 5), torch.nan, device=DEVICE), torch.empty(4, 5)
    assert_rows_close(step.decode(kernels, DEVICE, lse=ours), step.decode(lse=expected), 1.2e-2)
    torch.testing.assert_close(ours.cpu(), expected, atol=0.01, rtol=0)


@pytest.mark.parametrize("kernels", KERNELS)
def test_as_many_queries_as_the_ring_holds_among_many_decodes(kernels):
    decodes = 150 if ON_GPU else 3
    latent_step([1] * decodes + [32], [40] * decodes + [100], heads=8).check(kernels)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("size", [1e-6, 1e5])
def test_any_size_of_latents_and_queries(kernels, size):
    sequences = LatentSequences([130], heads=8)
    sequences.rows *= size
    sequences.cache.mean.mul_(size)
    sequences.rows[0, 7] = 0
    step = sequences.step_after_prefix([1], [130])
    step.query /= size
    step.query[0, 1] = 0
    step.check(kernels)


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [16, 32, 64])
@pytest.mark.parametrize("growth", [-1, 0.05, 1])
def test_scores_that_keep_rising_or_falling(heads, growth):
    """The softmax rescales only when it must. Requests that share their pages make tasks long."""
    sequences = LatentSequences([2048], heads=heads)
    sequences.rows[0, :, 512] = torch.linspace(-10, 10, 2048) * growth
    step = sequences.step_after_prefix([1], [2048])
    step.query[..., 512] = 8
    query, cache = step.query.cuda().expand(200, -1, -1), moved(step.cache, "cuda")
    batch = PagedBatch.from_lengths([1] * 200, [2048] * 200, sequences.table.cuda().expand(200, -1))
    out = latent_decode(*halves(query), cache, batch, scale=0.2)
    assert_rows_close(out, step.decode(scale=0.2).expand(200, -1, -1), 1.5e-2)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("position", "dim"), [(0, 3), (10, 3), (10, 520), (99, 3)])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_nan_shows_in_its_own_request_alone(kernels, position, dim):
    sequences = LatentSequences([100, 100], heads=8)
    sequences.rows[0, position, dim] = torch.nan
    sequences.cache = sequences.prepare([99, 99]).append(kernels, DEVICE)
    step = sequences.prepare([1, 1])
    step.cache = step.append(kernels, DEVICE)
    out = step.decode(kernels, DEVICE)
    assert not out[0].isfinite().all()
    assert_rows_close(out[1], step.decode()[1], 1.2e-2)


@pytest.mark.parametrize("kernels", KERNELS)
def test_pages_that_were_replaced_do_not_use_the_ring(kernels):
    step, other = (latent_step([1], [50], heads=8, plain=True) for _ in range(2))
    step.cache.pages.copy_(other.cache.pages)
    without_ring = replace(step, cache=replace(step.cache, ring=RingIndex.allocate(1)))
    assert_rows_close(step.decode(kernels, DEVICE), without_ring.decode(), 1.2e-2)
    assert torch.equal(step.decode(), without_ring.decode())


@pytest.mark.parametrize("size", [256, 512])
def test_the_gather_takes_any_runs_of_tokens(size):
    sequences = LatentSequences([200, 3, 70, 9, 64], size=size)
    sequences.step([200, 3, 70, 9, 64])
    starts, offsets = torch.tensor([[64, 0, 5, 0, 0, 0], [0, 136, 139, 200, 200, 264]], dtype=torch.int32)
    found = []
    for kernels, device in ("auto", "cpu"), ("triton", DEVICE):
        given = (moved(value, device) for value in (sequences.cache, sequences.table, starts[:5], offsets))
        found.append(
            gather_latents(*given, torch.full((270, size + 64), 7.0, device=device).bfloat16(), kernels=kernels)
        )
    for expected, actual in zip(*map(halves, found), strict=True):
        assert_rows_close(actual, expected, 6e-3)
    assert (found[1][264:] == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_a_graph_replays_with_other_lengths_and_padding(kernels):
    sequences = LatentSequences([900] * 4, heads=16)
    steps = [sequences.step_after_prefix([2] * 4, [5, 300, 70, 2])]
    sequences.step([800, 0, 500, 0])
    steps.append(sequences.step([2, 2, 2, 0]))
    cache, batch, query = (moved(value, "cuda") for value in (steps[0].cache, steps[0].batch, steps[0].query))
    shares = LatentShares.allocate(4, device="cuda")
    plan = plan_latent_decode(batch, 16, cache.ring, shares=shares, kernels=kernels)
    graph, out = torch.cuda.CUDAGraph(), latent_decode(*halves(query), cache, batch, scale=SCALE, kernels=kernels)
    with torch.cuda.graph(graph):
        latent_decode(*halves(query), cache, batch, scale=SCALE, out=out, plan=plan, kernels=kernels)
    for step in steps:
        for ours, theirs in (cache, step.cache), (cache.ring, step.cache.ring), (batch, step.batch):
            for name, tensor in vars(theirs).items():
                if isinstance(tensor, torch.Tensor) and tensor.dim():
                    getattr(ours, name)[: len(tensor)] = tensor
        query[: len(step.query)] = step.query
        plan_latent_decode(moved(step.batch, "cuda"), 16, cache.ring, shares=shares, kernels=kernels)
        graph.replay()
        assert_rows_close(out[: len(step.query)], step.decode(), 1.2e-2)
        assert not out[len(step.query) :].any()


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_padded_pages_beyond_4_gib(kernels):
    step = LatentSequences([200], heads=16, plain=True).prepare([200])
    step.cache, stride = step.append(), PAGE_BYTES + 48
    storage = torch.empty((5 << 30) // stride, stride, dtype=torch.uint8, device="cuda")
    cache = replace(LatentCache.allocate(1, RingIndex.allocate(1, device="cuda")), pages=storage[:, :PAGE_BYTES])
    table, query = step.batch.page_table, torch.randn(1, 16, 576).bfloat16()
    far = table.cuda() + len(storage) - 4
    batch = PagedBatch.from_lengths([200], [200], far)
    plan_ring(cache.ring, batch)
    latent_append(*halves(step.rows.cuda()), cache, batch)
    batch = PagedBatch.from_lengths([1], [200], far)
    out = latent_decode(*halves(query.cuda()), cache, batch, scale=SCALE, kernels=kernels)
    expected = replace(step, query=query, batch=PagedBatch.from_lengths([1], [200], table)).decode()
    assert_rows_close(out, expected, 1.2e-2)
