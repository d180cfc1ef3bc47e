from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend import PagedBatch, TaskList, paged_append, paged_attention, plan_decode, plan_ring
from fp4_backend.cache.formats import PageFormat
from fp4_backend.common.device import CPU
from tests.poison import poisoned_partials, poisoned_scratch
from tests.steps import DEVICE, KERNELS, Sequences, assert_rows_close, moved, step_after_prefix

pytestmark = [pytest.mark.parametrize("kernels", KERNELS), pytest.mark.filterwarnings("ignore::RuntimeWarning")]


@pytest.fixture
def split_on_the_cpu(monkeypatch):
    """Lets the interpreter split the keys as a large GPU would, over workspaces that hold NaN."""
    if DEVICE == "cpu":
        monkeypatch.setattr("fp4_backend.common.device.describe", lambda _: replace(CPU, multiprocessors=132))
    for launcher in "prefill.rounds", "decode.kernel":
        monkeypatch.setattr(f"fp4_backend.dense.{launcher}.allocate_partials", poisoned_partials)
    monkeypatch.setattr("fp4_backend.dense.wide.ops.allocate_scratch", poisoned_scratch)


@pytest.mark.parametrize("head_size", [64, 128, 256, (192, 128)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_batch(kernels, head_size, dtype):
    step_after_prefix([1, 1, 5, 1, 70], [200, 1, 135, 66, 170], head_size=head_size, dtype=dtype).check(kernels)


def test_a_cache_without_smoothing(kernels):
    step_after_prefix([1, 5], [200, 135], plain=True).check(kernels)


@pytest.mark.parametrize("ring_tokens", [32, 64])
def test_decode_at_the_edges_of_tiles_and_pages(kernels, ring_tokens):
    lens = [1, 2, 31, 32, 33, 63, 64, 65, 96, 97, 128, 129]
    step_after_prefix([1] * len(lens), lens, heads=2, kv_heads=1, ring_tokens=ring_tokens).check(kernels)


@pytest.mark.parametrize("group", [1, 3, 7, 16])
def test_any_group(kernels, group):
    step_after_prefix([1, 20, 3], [100, 90, 3], heads=2 * group).check(kernels)


def test_long_chunks_with_and_without_a_prefix(kernels):
    step_after_prefix([300, 0, 260], [300, 0, 450], heads=2, kv_heads=1).check(kernels)


def test_chunk_read_from_the_cache(kernels):
    step_after_prefix([1, 4, 150], [70, 66, 280], heads=2, kv_heads=1).check(kernels, exact=False)


@pytest.mark.parametrize("window", [1, 17, 64, 130, 270])
def test_sliding_window_never_reads_the_pages_behind_it(kernels, window):
    step = step_after_prefix([1, 1, 3, 350], [400, 40, 333, 500], heads=2, kv_heads=1)
    step.cache.pages[step.batch.page_table[0, : (400 - window) // 64].long()] = 0xFF
    step.check(kernels, window=window)


@pytest.mark.parametrize("head_size", [64, 128])
def test_sinks_soft_cap_and_scale(kernels, head_size):
    step = step_after_prefix([1, 1, 40], [150, 2, 120], head_size=head_size)
    step.check(kernels, sinks=torch.tensor([4.0, -2, 1, -torch.inf]), soft_cap=3.0, scale=0.3)


@pytest.mark.usefixtures("split_on_the_cpu")
@pytest.mark.parametrize(
    ("head_size", "scoring"),
    [
        (64, {}),
        (128, {"soft_cap": 3.0, "window": 200, "sinks": torch.tensor([1.0, 0, -1, 2])}),
        pytest.param(256, {"exact": False}, marks=pytest.mark.gpu),
    ],
)
def test_alibi(kernels, head_size, scoring):
    step = step_after_prefix([1, 1, 5, 150], [700, 1, 135, 420], head_size=head_size)
    slopes = torch.tensor([0.7, 0.1, 0.004, 0])
    step.check(kernels, alibi_slopes=slopes, **scoring)
    replace(step, batch=replace(step.batch, host_lengths=None)).check(kernels, alibi_slopes=slopes, **scoring)


@pytest.mark.usefixtures("split_on_the_cpu")
@pytest.mark.parametrize(("query_lens", "kv_lens"), [([1, 1], [2500, 3]), ([1, 3, 20], [600, 700, 20])])
def test_split_keys_are_combined(kernels, query_lens, kv_lens):
    step = step_after_prefix(query_lens, kv_lens, heads=2, kv_heads=1)
    step.check(kernels, sinks=torch.tensor([5.0, 0]))
    replace(step, batch=replace(step.batch, host_lengths=None)).check(kernels, sinks=torch.tensor([5.0, 0]))


@pytest.mark.parametrize(
    ("query_size", "key_size", "value_size"), [(1e5, 1e-5, 1e5), (1e-5, 1e5, 1e-6), (1e-6, 1e-6, 1), (0, 0, 0)]
)
def test_extreme_magnitudes(kernels, query_size, key_size, value_size):
    sequences = Sequences([150, 150])
    sequences.keys *= key_size
    sequences.values *= value_size
    sequences.values[:, 10] = sequences.keys[:, 64] = 0
    sequences.step([149, 140])
    step = sequences.step([1, 10])
    step.query *= query_size
    step.check(kernels)


def test_huge_scores_stay_finite(kernels):
    sequences = Sequences([150, 150])
    sequences.keys *= 1e5
    sequences.step([149, 100])
    step = sequences.step([1, 50])
    step.query *= 1e5
    out, _ = step.attend(kernels, DEVICE)
    assert 0 < out.abs().max() <= 1.1 * sequences.values.abs().max()


def test_a_tiny_value_survives_beside_huge_ones(kernels):
    sequences = Sequences([150], heads=2)
    sequences.values *= 1e5
    sequences.values[0, 20] *= 1e-11
    sequences.keys[0, 20] *= -4
    sequences.step([149])
    step = sequences.step([1])
    step.query[0] = sequences.keys[0, 20]
    assert step.attend()[0].abs().max() < 1e-4
    step.check(kernels)


def test_pages_copied_elsewhere_read_the_same_and_ignore_the_ring_they_land_on(kernels):
    sequences = Sequences([100, 100])
    sequences.step([99, 99])
    step = sequences.step([1, 1])
    source, target = sequences.table.long()
    without_ring = moved(step.cache, "cpu")
    without_ring.ring.entry_slots.fill_(-1)
    expected, _ = replace(step, cache=without_ring).attend()

    step.cache.pages[target] = step.cache.pages[source]
    step.cache.pages[source] = 0
    step.query[1] = step.query[0]
    assert_rows_close(step.attend(kernels, DEVICE)[0][1], expected[0], 2e-2)
    assert_rows_close(step.attend()[0][1], expected[0], 1e-6)


def test_padded_pages_and_sliced_inputs_are_read_and_left_unchanged(kernels):
    step = step_after_prefix([1, 30], [100, 100])
    cache = moved(step.cache, DEVICE)
    padded = torch.full((len(cache.pages), 3, PageFormat(64).page_bytes + 48), 0xFF, dtype=torch.uint8, device=DEVICE)
    pages = padded[:, 1:, 16:-32].copy_(cache.pages)
    fused = torch.cat([step.query, step.key, step.value], 1).to(DEVICE)
    before, out = fused.clone(), torch.zeros_like(fused)
    query, key, value = fused.split([4, 2, 2], 1)
    batch = moved(step.batch, DEVICE)
    paged_attention(query, replace(cache, pages=pages), batch, key=key, value=value, out=out[:, 2:6], kernels=kernels)
    assert_rows_close(out[:, 2:6], step.attend()[0], 2e-2)
    assert torch.equal(fused, before)
    assert not out[:, [0, 1, 6, 7]].any()


def test_pages_beyond_4_gib(kernels):
    sequences = Sequences([100, 100])
    spacing = 3 << 29  # the CPU maps only the memory that is touched
    storage = torch.empty(len(sequences.cache.pages), spacing, dtype=torch.uint8, device=DEVICE)
    near = moved(sequences.cache, DEVICE)
    pages = storage[:, : near.pages[0].numel()].view(near.pages.shape).copy_(near.pages)
    cache = replace(near, pages=pages)
    for query_lens in [99, 95], [1, 5]:
        step = sequences.step(query_lens)
        batch = moved(step.batch, DEVICE)
        plan_ring(cache.ring, batch, kernels=kernels)
        paged_append(step.key.to(DEVICE), step.value.to(DEVICE), cache, batch, kernels=kernels)
    out = paged_attention(step.query.to(DEVICE), cache, batch, kernels=kernels)
    assert torch.equal(pages.cpu(), sequences.cache.pages)
    assert_rows_close(out, step.attend(exact=False)[0], 2e-2)


@settings(max_examples=8)
@given(
    requests=st.lists(st.tuples(st.sampled_from([0, 1, 1, 2, 9, 70]), st.integers(0, 200)), min_size=1, max_size=3),
    window=st.none() | st.integers(1, 150),
    exact=st.booleans(),
)
def test_any_ragged_batch(kernels, requests, window, exact):
    torch.manual_seed(0)
    requests = [*requests, (1, 5)]
    query_lens, kv_lens = [queries for queries, _ in requests], [sum(request) for request in requests]
    step_after_prefix(query_lens, kv_lens, heads=2, kv_heads=1).check(kernels, window=window, exact=exact)


@pytest.mark.gpu
@pytest.mark.parametrize("head_size", [64, 128, 256, (192, 128)])
@pytest.mark.parametrize("requests", [1, 300])
def test_long_decode_in_many_splits_and_in_one(kernels, head_size, requests):
    sequences = Sequences([5000], heads=32, kv_heads=8, head_size=head_size)
    sequences.step([5000])
    lens = [5000 - 16 * request for request in range(requests)]
    batch = PagedBatch.from_lengths([1] * requests, lens, sequences.table.expand(requests, -1))
    query = torch.randn(requests, 32, sequences.cache.head_size).bfloat16()
    out = paged_attention(query.cuda(), moved(sequences.cache, "cuda"), moved(batch, "cuda"), kernels=kernels)
    sampled = PagedBatch.from_lengths([1] * len(lens[::37]), lens[::37], batch.page_table[::37])
    assert_rows_close(out[::37], paged_attention(query[::37], sequences.cache, sampled), 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("queries", [1, 4, 12])
@pytest.mark.parametrize("planned", ["in the graph", "before each replay", "once"])
def test_a_captured_step_replays_with_other_lengths_tables_and_padding(kernels, queries, planned):
    sequences = Sequences([900] * 3, head_size=128)
    first = sequences.prepare([queries] * 3)
    cache, batch = moved(sequences.cache, "cuda"), replace(moved(first.batch, "cuda"), max_kv_len=900)
    query, key, value = first.query.cuda(), first.key.cuda(), first.value.cuda()
    tasks = TaskList.allocate(3, device="cuda")
    plan = None if planned == "in the graph" else plan_decode(batch, 4, 2, 128, tasks=tasks, kernels=kernels)

    def run():
        plan_ring(cache.ring, batch, kernels=kernels)
        paged_append(key, value, cache, batch, kernels=kernels)
        return paged_attention(query, cache, batch, key=key, value=value, plan=plan, kernels=kernels)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()

    sequences.lens, sequences.table = [0] * 3, sequences.table.flip(0)
    sequences.step([830, 61, 0])
    cache.pages.copy_(sequences.cache.pages)
    cache.residuals.copy_(sequences.cache.residuals)
    for name, state in vars(sequences.cache.ring).items():
        getattr(cache.ring, name).copy_(state)
    for _ in range(5):
        step = sequences.step([queries, queries, 0])
        batch.slots.fill_(-1)
        for name in "query_offsets", "kv_lens", "page_table", "slots":
            getattr(batch, name)[: len(getattr(step.batch, name))] = getattr(step.batch, name)
        for static, rows in (query, step.query), (key, step.key), (value, step.value):
            static[: len(rows)] = rows
        if planned == "before each replay":
            plan_decode(moved(step.batch, "cuda"), 4, 2, 128, tasks=tasks, kernels=kernels)
        out.fill_(torch.nan)
        graph.replay()
        assert not out[2 * queries :].any()
        assert_rows_close(out[: 2 * queries], step.attend()[0], 2e-2)
