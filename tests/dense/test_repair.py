"""Attention on a cache whose pages keep residuals, against the reference and against exact attention."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fp4_backend import PagedBatch, PagedCache, RingIndex, TaskList, paged_attention, plan_decode
from fp4_backend.cache import formats
from fp4_backend.common.scoring import NO_WINDOW, Scoring
from fp4_backend.dense.decode.repair.plan import budget
from fp4_backend.dense.reference import attend
from fp4_backend.options import REPAIR_SHARE
from tests.steps import DEVICE, KERNELS, Sequences, assert_rows_close, moved

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
SCORING = Scoring(64**-0.5, NO_WINDOW, None, None)
each_kernel = pytest.mark.parametrize("kernels", KERNELS)


def heavy_step(query_lens, kv_lens, share=REPAIR_SHARE, window=None, residual_planes="keys", **shape):
    """A step in which as many tiles clearly outweigh the rest as the budget has, so that rounding selects no others."""
    sequences = Sequences(kv_lens, residual_planes=residual_planes, **shape)
    cache, heavy = sequences.cache, torch.zeros(sequences.keys.shape[:3], dtype=torch.bool)
    for request, (queries, length) in enumerate(zip(query_lens, kv_lens, strict=True)):
        first = max(length - queries - (window or NO_WINDOW) + 1, 0) // 32
        old = max(-(-(length - cache.ring.depth) // 32) - first, 0)
        for head in range(cache.kv_heads):
            whole = torch.arange(old)[bool(window) :]  # a window may leave little of its first tile
            for tile in first + whole[torch.randperm(len(whole))[: budget(old, share)]]:
                heavy[request, 32 * tile : 32 * tile + 32, head] = True
    size = (2.5 * cache.head_size**0.5) ** 0.5
    sequences.keys[..., 0] = size * heavy
    sequences.step([length - queries for length, queries in zip(kv_lens, query_lens, strict=True)])
    step = sequences.step(query_lens)
    step.query[..., 0] = size
    return step, sequences, heavy


@each_kernel
@pytest.mark.parametrize(("planes", "head_size"), [("keys", 64), ("keys", 128), ("both", 128), ("keys", 256)])
def test_decodes_drafts_and_a_prefill(kernels, planes, head_size):
    step, *_ = heavy_step([1, 3, 20], [330, 200, 150], residual_planes=planes, head_size=head_size, kv_heads=1)
    step.check(kernels)


@each_kernel
def test_windows_sinks_soft_caps_and_a_deep_ring(kernels):
    scoring = {"sinks": torch.tensor([4.0, -2, 1, -torch.inf]), "soft_cap": 8.0, "window": 270}
    heavy_step([1, 4], [500, 300], window=270, ring_tokens=64)[0].check(kernels, **scoring)


@each_kernel
def test_a_step_too_large_for_one_selection_is_served_in_slices(kernels, monkeypatch):
    monkeypatch.setattr("fp4_backend.dense.decode.repair.selection.repair_bytes", lambda: 2 * 10 * 30)
    heavy_step([1, 1, 1], [300, 20, 200], kv_heads=1)[0].check(kernels)


@each_kernel
@settings(max_examples=40 if DEVICE == "cuda" else 4)
@given(
    requests=st.lists(st.tuples(st.integers(0, 8), st.integers(0, 260)), max_size=2),
    window=st.none() | st.integers(1, 200),
    exact=st.booleans(),
)
def test_any_batch_with_every_tile_repaired(kernels, requests, window, exact):
    torch.manual_seed(0)
    query_lens, kv_lens = [1, *(queries for queries, _ in requests)], [97, *map(sum, requests)]
    heavy_step(query_lens, kv_lens, 0, kv_heads=1)[0].check(kernels, window=window, exact=exact, repair=1)


@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_only_the_heaviest_tiles_residuals_are_used(kernels):
    step, sequences, heavy = heavy_step([1], [600])
    expected = step.attend(kernels, DEVICE)[0]
    assert 0 < heavy.sum() <= heavy[:, :600].numel() / 4
    residuals = step.cache.pages[..., formats.PageFormat(64).page_bytes :].unflatten(
        2, (2, -1)
    )  # [page, head, tile, byte]

    def spoil(tiles):
        tile, head = tiles[0, ::32].nonzero().T
        residuals[sequences.table[0, tile // 2], head, tile % 2] = 0x55
        return step.attend(kernels, DEVICE)[0]

    assert torch.equal(spoil(~heavy), expected)
    assert (spoil(heavy) - expected).norm() > 0.05 * expected.norm()


def test_the_error_falls_with_the_share_and_the_planes():
    def errors(planes, share):
        torch.manual_seed(0)
        step, sequences, _ = heavy_step([1], [2100], residual_planes=planes, heads=16)
        keys, values = (rows[0, :2100].float() for rows in (sequences.keys, sequences.values))
        exact = attend(step.query.float(), keys, values, SCORING)[0]
        return ((step.attend(repair=share)[0] - exact).norm() / exact.norm()).item()

    plain, keys, all_keys, both = errors(None, None), errors("keys", None), errors("keys", 1), errors("both", 1)
    assert plain > keys > all_keys > 0.02 > both


def test_the_budget_is_the_share_and_never_more_than_a_quarter():
    assert [budget(tiles, 0.125) for tiles in (0, 3, 4, 31, 32, 64, 72, 511)] == [0, 0, 1, 7, 8, 8, 9, 63]
    assert all(budget(tiles, share) <= tiles / 4 for tiles in range(300) for share in (0.01, 0.125, 0.25))


@each_kernel
@pytest.mark.parametrize("size", [1e2, 1e5])
def test_huge_scores_give_some_of_the_values(kernels, size):
    """A repair can then take nearly all of the weight from a token that had it."""
    sequences = Sequences([300], heads=16, residual_planes="keys")
    sequences.keys *= size
    sequences.step([299])
    step = sequences.step([1])
    step.query *= size
    out, lse = step.attend(kernels, DEVICE)
    assert lse.isfinite().all()
    assert out.abs().max() <= 1.2 * sequences.values.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize(("group", "head_size"), [(1, 128), (3, 64), (4, 128), (16, 128), (5, 256)])
@pytest.mark.parametrize("planes", ["keys", "both"])
def test_any_group_in_long_and_short_requests(group, head_size, planes):
    for query_lens in [1, 1, 1], [8, 3, 1]:
        shape = {"heads": group, "kv_heads": 1, "head_size": head_size, "residual_planes": planes}
        heavy_step(query_lens, [2300, 166, 5], **shape)[0].check("auto")


@pytest.mark.gpu
@pytest.mark.parametrize("requests", [1, 40, 3000])
@pytest.mark.parametrize("length", [3000, 70000])
def test_a_captured_step_with_many_splits_or_many_selected_tiles_in_a_split(requests, length):
    step, sequences, _ = heavy_step([1], [length], heads=2, kv_heads=1)
    cache, table = moved(step.cache, "cuda"), sequences.table.expand(requests, -1).cuda()
    batch, query = (
        PagedBatch.from_lengths([1] * requests, [1] * requests, table),
        step.query.repeat(requests, 1, 1).cuda(),
    )
    tasks = TaskList.allocate(requests, device="cuda")
    plan = plan_decode(batch, 2, 1, 64, tasks=tasks)
    paged_attention(query, cache, batch, plan=plan)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = paged_attention(query, cache, batch, plan=plan)
    batch.kv_lens.fill_(length)
    plan_decode(batch, 2, 1, 64, tasks=tasks)
    for _ in range(3):
        out.fill_(torch.nan)
        graph.replay()
        assert_rows_close(out, step.attend()[0].expand_as(out), 2e-2)


@pytest.mark.parametrize("repair", [0, 1.5, True, "1/8", float("nan")])
def test_a_bad_share_is_refused(repair):
    with pytest.raises(ValueError, match="repair must be a number above 0 and up to 1"):
        heavy_step([1], [40])[0].attend(repair=repair)


def test_a_cache_that_cannot_repair_is_refused():
    step = heavy_step([1], [40], residual_planes=None)[0]
    with pytest.raises(ValueError, match="nothing to repair from; allocate it with residual_planes"):
        step.attend(repair=0.25)
    with pytest.raises(ValueError, match=r"pages must be uint8 \[pages, KV heads, 7424\]"):
        replace(step.cache, residual_planes="keys")
    with pytest.raises(ValueError, match="valid values: 'keys', 'both'"):
        PagedCache.allocate(1, 1, 64, RingIndex.allocate(1), residual_planes="values")
    with pytest.raises(ValueError, match="summaries or residual_planes, not both"):
        Sequences([1], sparse=True, residual_planes="keys")
