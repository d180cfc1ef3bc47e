"""The summaries, the selection and the sparse prefill, against the reference."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend import PagedBatch, SparseBuffers, Sparsity, paged_append, plan_ring, plan_sparse, sparse_attention
from fp4_backend.cache.params import AttentionParams
from fp4_backend.common.device import CPU, choose_kernels, describe
from fp4_backend.common.scoring import make_scoring
from fp4_backend.sparse import ops, reference
from fp4_backend.sparse.kernels import key_scores, prefill, query_pass, selection
from fp4_backend.sparse.plan import sparse_settings
from tests.poison import poisoned_partials, poisoned_workspace
from tests.sparse.steps import attend_sparsely, check_sparse
from tests.steps import DEVICE, KERNELS, Sequences, assert_rows_close, moved, step_after_prefix

pytestmark = [pytest.mark.parametrize("kernels", KERNELS), pytest.mark.filterwarnings("ignore::RuntimeWarning")]
for_any_chunk = partial(Sparsity, min_chunk=1)
ONE_HEAD = {"heads": 4, "kv_heads": 1, "sparse": True}


@pytest.fixture(autouse=True, scope="module")
def poisoned_workspaces():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(query_pass, "allocate_workspace", poisoned_workspace)
        patch.setattr(prefill, "allocate_partials", poisoned_partials)
        yield


def limit_memory(monkeypatch, **sizes):
    for module in ops, prefill, selection, query_pass, key_scores:
        monkeypatch.setattr(module, "sparse_settings", lambda: replace(sparse_settings(), **sizes))


@pytest.mark.parametrize(("head_size", "plain"), [(64, False), (128, True), (256, False)])
def test_the_append_summarizes_the_pages_that_it_fills(kernels, head_size, plain):
    sequences = Sequences([256, 64, 64], head_size=head_size, plain=plain, sparse=True)
    sequences.step([60, 63, 10])
    step = sequences.prepare([140, 1, 53])
    cache, batch, key, value = (moved(x, DEVICE) for x in (step.cache, step.batch, step.key, step.value))
    for arguments, choice in (
        ((key, value, cache, batch), kernels),
        ((step.key, step.value, step.cache, step.batch), "auto"),
    ):
        plan_ring(arguments[2].ring, arguments[3], kernels=choice)
        paged_append(*arguments, kernels=choice)

    written = (cache.summaries != 0xFF).any(-1).all(-1).nonzero().flatten().tolist()
    assert written == sorted([*sequences.table[0, :3].tolist(), int(sequences.table[1, 0])])
    ours, expected = (reference.read(each.summaries[written].cpu()) for each in (cache, step.cache))
    # Rounding may flip the sign of a value that lies at its page's mean.
    assert ((ours - expected).abs() > 0.1 * expected.std(-2, keepdim=True)).float().mean() < 0.005


@pytest.mark.parametrize(("head_size", "heads"), [(64, 6), (128, 8), (256, 2)])
def test_decodes_beside_dense_ones_and_padding(kernels, head_size, heads):
    step = step_after_prefix([1, 1, 1, 1, 0], [1100, 1, 449, 705, 0], heads=heads, head_size=head_size, sparse=True)
    sinks = torch.linspace(-2, 5, heads)
    assert check_sparse(step, Sparsity(0.4, 500), kernels, sinks=sinks, soft_cap=4.0) == 2


@pytest.mark.parametrize(("heads", "drafts", "exact"), [(4, 3, True), (4, 8, False), (20, 8, True)])
def test_drafts_select_together_and_may_cross_a_page(kernels, heads, drafts, exact):
    step = step_after_prefix([1, drafts, 2], [700, 770, 640], **ONE_HEAD | {"heads": heads})
    assert check_sparse(step, Sparsity(0.5, 0), kernels, exact=exact) == 3


@pytest.mark.parametrize(
    ("head_size", "dtype", "heads"), [(64, torch.bfloat16, 6), (128, torch.float16, 8), (256, torch.bfloat16, 4)]
)
def test_prefills_beside_a_decode_and_a_fresh_prompt(kernels, head_size, dtype, heads):
    shape = {"head_size": head_size, "dtype": dtype, "heads": heads, "sparse": True}
    step = step_after_prefix([1, 50, 20, 9], [600, 790, 20, 585], **shape)
    options = {"sinks": torch.linspace(-2, 5, heads), "soft_cap": 4.0, "scale": 0.2} if head_size == 128 else {}
    assert check_sparse(step, for_any_chunk(0.5, 512), kernels, **options) == 4


@pytest.mark.parametrize("exact", [True, False])
def test_selecting_every_page_equals_dense_attention(kernels, exact):
    step = step_after_prefix([1, 4, 40], [500, 390, 560], **ONE_HEAD)
    out, lse = attend_sparsely(step, for_any_chunk(1, 0), kernels, DEVICE, exact)
    expected, expected_lse = step.attend(exact=exact)
    assert_rows_close(out, expected, 2e-2)
    torch.testing.assert_close(lse, expected_lse, atol=1e-2, rtol=1e-3)


def test_several_slices_rounds_and_splits(kernels, monkeypatch):
    step = step_after_prefix([70, 10, 12], [1400, 10, 1300], **ONE_HEAD)
    limit_memory(monkeypatch, partial_bytes=64 * 4 * 4 * 65, round_bytes=16 * 64 * 256, score_bytes=1)
    if DEVICE == "cpu":
        monkeypatch.setattr("fp4_backend.common.device.describe", lambda _: replace(CPU, multiprocessors=4))
    splits, allocate = [], prefill.allocate_partials
    monkeypatch.setattr(prefill, "allocate_partials", lambda *given: splits.append(given[0][2]) or allocate(*given))
    assert check_sparse(step, for_any_chunk(0.6, 0), kernels) == 4
    assert splits == [1, 2]


def test_a_prefill_ranks_keys_that_share_far_more_than_tells_them_apart(kernels):
    sequences = Sequences([900], **ONE_HEAD, plain=True, dtype=torch.float16)
    sequences.keys.normal_().add_(10 * torch.randn(64))
    sequences.step([880])
    step = sequences.step([10])
    step.query[1:] = 0  # so that the weights are far from even
    assert check_sparse(step, for_any_chunk(0.5, 0), kernels) == 1


def test_a_short_chunk_between_long_ones_reads_every_page(kernels):
    step = step_after_prefix([33, 32, 40], [700, 700, 700], **ONE_HEAD)
    sparsity = Sparsity(0.5, 0, min_chunk=33)
    assert check_sparse(step, sparsity, kernels) == 4
    assert_rows_close(attend_sparsely(step, sparsity, kernels, DEVICE)[0][33:65], step.attend()[0][33:65], 2e-2)


def test_bounds_on_the_lengths_change_nothing(kernels):
    """The second request is below `dense_below`, though its bound is not."""
    step = step_after_prefix([20, 20, 20], [700, 400, 100], **ONE_HEAD)
    batch, bounds = step.batch, torch.tensor([900, 700, 700])
    tensors = batch.query_offsets, batch.kv_lens, batch.page_table, batch.slots
    step.batch = PagedBatch.from_offsets(batch.query_offsets, *tensors, 900, host_kv_lens=bounds)
    assert check_sparse(step, for_any_chunk(0.5, 512), kernels) == 1


def test_equal_ranks_go_to_the_latest_pages_of_a_long_request(kernels):
    """More pages than the picking kernel takes at once. They are all one page, but for a few that stand out."""
    sequences = Sequences([128], **ONE_HEAD)
    sequences.keys[0, 70] = 3
    sequences.step([128])
    pages, special = 2200, [5, 2047, 2048, 2049]
    table = sequences.table[:, :1].repeat(1, pages + 1)
    table[0, special] = sequences.table[0, 1]
    batch = moved(PagedBatch.from_lengths([1], [pages * 64 + 1], table), DEVICE)
    plan = plan_sparse(batch, 4, 1, 64, Sparsity(200 / pages - 1e-4), kernels=kernels)
    query, cache = torch.ones(1, 4, 64, dtype=torch.bfloat16, device=DEVICE), moved(sequences.cache, DEVICE)
    scoring, device = make_scoring(4, 64, query.device, None, None, None, None), describe(query.device)
    params = AttentionParams(query, None, cache, batch, scoring, query, None, device, choose_kernels(device, kernels))
    tables = selection.select_for_decodes(params, plan, plan.decodes)
    kept = [0, 5, *range(pages - 198, pages + 1)]
    assert plan.decodes.shortened.kv_lens.tolist() == [200 * 64 + 1]
    assert tables[0, 0, : len(kept)].tolist() == table[0, kept].tolist()


def test_a_nan_stays_in_its_request(kernels):
    sequences = Sequences([600] * 4, **ONE_HEAD)
    sequences.keys[0::2, 100::64] = torch.nan
    sequences.step([580] * 4)
    step = sequences.step([1, 1, 12, 12])
    out, _ = attend_sparsely(step, for_any_chunk(0.5, 0), kernels, DEVICE)
    assert out.isfinite().flatten(1).all(1).tolist() == [False, True] + [False] * 12 + [True] * 12


def test_the_output_may_overwrite_the_query(kernels):
    step, sparsity = step_after_prefix([2, 20], [500, 520], **ONE_HEAD), for_any_chunk(0.5, 0)
    query, key, value, cache, batch = (moved(x, DEVICE) for x in vars(step).values())
    plan = plan_sparse(batch, 4, 1, 64, sparsity, kernels=kernels)
    expected = sparse_attention(query, cache, plan, key=key, value=value)
    assert torch.equal(sparse_attention(query, cache, plan, key=key, value=value, out=query), expected)


@settings(max_examples=40 if DEVICE == "cuda" else 6)
@given(
    requests=st.lists(
        st.tuples(st.sampled_from([0, 1, 2, 8, 9, 32, 33]), st.sampled_from([0, 63, 255, 256, 320, 511, 512, 641])),
        min_size=1,
        max_size=3,
    ).filter(lambda requests: any(queries for queries, _ in requests)),
    sparsity=st.builds(
        Sparsity, st.sampled_from([0.01, 0.5, 1]), st.sampled_from([0, 512]), min_chunk=st.sampled_from([1, 32])
    ),
    exact=st.booleans(),
)
def test_any_batch(kernels, requests, sparsity, exact):
    torch.manual_seed(0)
    step = step_after_prefix([queries for queries, _ in requests], list(map(sum, requests)), **ONE_HEAD)
    check_sparse(step, sparsity, kernels, exact=exact)


@pytest.mark.gpu
def test_a_captured_decode_follows_new_lengths_across_the_threshold(kernels):
    sequences, sparsity = Sequences([2000] * 3, heads=8, head_size=128, sparse=True), Sparsity(0.25, 1024)
    sequences.step([10, 1020, 1500])
    step = sequences.step([1, 1, 1])
    query, _, _, cache, batch = (moved(x, DEVICE) for x in vars(step).values())
    buffers = SparseBuffers.allocate(3, device=DEVICE)

    def plan():
        return plan_sparse(batch, 8, 2, 128, sparsity, exact_chunks=False, buffers=buffers, kernels=kernels)

    first_plan, graph = plan(), torch.cuda.CUDAGraph()
    sparse_attention(query, cache, first_plan)
    with torch.cuda.graph(graph):
        out = sparse_attention(query, cache, first_plan)
    sequences.step([1400, 100, 300])
    step = sequences.step([1, 1, 1])
    for target, source in (cache, step.cache), (cache.ring, step.cache.ring), (batch, step.batch):
        for name, tensor in vars(target).items():
            if isinstance(tensor, torch.Tensor):
                tensor.copy_(getattr(source, name))
    query.copy_(step.query)
    plan()
    graph.replay()
    assert check_sparse(step, sparsity, kernels, exact=False) == 3
    assert_rows_close(out, attend_sparsely(step, sparsity, kernels, DEVICE, exact=False)[0], 1e-2)


@pytest.mark.gpu
def test_planning_and_attending_never_wait_for_the_gpu(kernels):
    step = step_after_prefix([1, 100], [900, 1000], sparse=True)
    query, key, value, cache, batch = (moved(x, DEVICE) for x in vars(step).values())

    def attend():
        plan = plan_sparse(batch, 4, 2, 64, for_any_chunk(0.5, 0), kernels=kernels)
        return sparse_attention(query, cache, plan, key=key, value=value)

    expected = attend()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = attend()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_rows_close(out, expected, 1e-2)
