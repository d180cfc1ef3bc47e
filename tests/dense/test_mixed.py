"""One graph for any step of decodes and prompts."""

import pytest
import torch

import fp4_backend as fp4
from fp4_backend.common.tuning import tuning_table
from tests.mock_gpu import Arena, mock_gpu
from tests.steps import DEVICE, KERNELS, assert_rows_close

REQUESTS, TOKENS, PAGES = 5, 192, 24
# Each continues the requests of the one before: prompts alone, then mixed, decodes alone, and a late lone query.
STEPS = [[70, 2, 120], [1, 1, 190], [1, 1, 1, 9], [1, 1, 1, 1], [1, 30, 1, 5, 64], [9], [1, 1, 70]]


class Buffers:
    """An engine's tensors, which stay where they are."""

    def __init__(self, device=DEVICE, sizes=(64, 64)):
        self.table = torch.randperm(REQUESTS * PAGES).view(REQUESTS, PAGES).int().to(device)
        self.offsets, self.lens = self.table.new_zeros(REQUESTS + 1), self.table.new_zeros(REQUESTS)
        self.slots = torch.zeros(TOKENS, dtype=torch.int64, device=device)
        self.rows = torch.zeros(TOKENS, 8, sizes[0], device=device).bfloat16()
        query, key, value = self.rows.split([4, 2, 2], 1)
        self.given, self.out = (query, key, value[..., : sizes[1]]), self.rows.new_zeros(TOKENS, 4, sizes[1])
        self.cached = [0] * REQUESTS

    def advance(self, query_lens):
        """The step as it is, and padded."""
        for request, count in enumerate(query_lens):
            self.cached[request] += count
        count, padding = len(query_lens), [0] * (REQUESTS - len(query_lens))
        plain = fp4.PagedBatch.from_lengths(query_lens, self.cached[:count], self.table[:count])
        offsets, lens = torch.tensor([0, *query_lens, *padding]).cumsum(0), torch.tensor(self.cached[:count] + padding)
        self.offsets.copy_(offsets)
        self.lens.copy_(lens)
        self.slots.fill_(-1)[: plain.num_tokens] = plain.slots
        self.rows.normal_()[plain.num_tokens :] = torch.nan
        tensors = self.offsets, self.lens, self.table, self.slots
        return plain, fp4.PagedBatch.from_offsets(offsets, *tensors, max(self.cached), host_kv_lens=lens)


def make_layer(device=DEVICE, window=None, sizes=(64, 64), **options):
    settings = {"value_size": sizes[1], "window": window, "options": options}
    layer = fp4.AttentionLayer(4, 2, sizes[0], max_requests=REQUESTS, device=device, **settings)
    planner = fp4.StepPlanner([layer])
    return layer, planner, layer.allocate_cache(REQUESTS * PAGES, planner.ring)


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(
    ("preset", "window", "sizes"),
    [
        ("default", None, (192, 128)),
        ("accurate", 100, (64, 64)),
        pytest.param("default", None, (64, 64), marks=pytest.mark.gpu),
    ],
)
def test_a_graphs_step_equals_an_ordinary_one(kernels, preset, window, sizes):
    buffers, graph = Buffers(sizes=sizes), None
    layer, planner, cache = make_layer(window=window, sizes=sizes, preset=preset, kernels=kernels)
    reference, reference_planner, reference_cache = make_layer("cpu", window, sizes, preset=preset)
    for query_lens in STEPS + [[1, 1, 190]] * 5 * (DEVICE == "cuda"):  # whose prefix grows until its tasks are cut
        plain, padded = buffers.advance(query_lens)
        given = [rows[: plain.num_tokens].cpu().clone() for rows in buffers.given]
        plain = fp4.PagedBatch.from_lengths(query_lens, plain.kv_lens.tolist(), plain.page_table.cpu())
        expected = reference(*given, reference_cache, reference_planner.plan(plain))

        assert planner.fits_graph(query_lens, plain.kv_lens.tolist())
        step = planner.plan_for_graph(padded, TOKENS)
        if graph is None:
            layer(*buffers.given, cache, step, out=buffers.out)
        if graph is None and DEVICE == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                layer(*buffers.given, cache, step, out=buffers.out)
        if graph is not None:
            buffers.out.fill_(torch.nan)
            graph.replay()
        assert_rows_close(buffers.out[: plain.num_tokens], expected, 2e-2)
    assert torch.equal(cache.pages.cpu(), reference_cache.pages)


@pytest.mark.parametrize("kernels", KERNELS)
def test_a_graph_gives_8_bits_to_the_requests_that_are_long_enough(kernels, monkeypatch):
    monkeypatch.setitem(tuning_table()["prefill"], "eight_bit_keys", 300)
    buffers, (layer, planner, cache) = Buffers(sizes=(128, 128)), make_layer(sizes=(128, 128), kernels=kernels)
    for query_lens in [190], [120], [150, 40]:
        plain, padded = buffers.advance(query_lens)
        found = layer(*buffers.given, cache, planner.plan_for_graph(padded, TOKENS))[: plain.num_tokens]
    query, key, value = (rows[:190] for rows in buffers.given)
    exact = fp4.paged_attention(query, cache, plain, key=key, value=value)
    assert_rows_close(found[150:], exact[150:], 1e-2)
    assert 1e-2 < (found - exact)[:150].float().norm() / exact[:150].float().norm() < 4e-2


def test_queries_alone_and_in_place():
    buffers, (layer, planner, cache) = Buffers(), make_layer(kernels="triton")
    for query_lens in STEPS[:2]:
        plain, padded = buffers.advance(query_lens)
        step, query = planner.plan_for_graph(padded, TOKENS), buffers.given[0].clone()
        expected = layer(*buffers.given, cache, step)
    assert_rows_close(layer(query, *buffers.given[1:], cache, step, out=query), expected, 1e-6)
    query = buffers.given[0]
    assert_rows_close(layer(query, None, None, cache, step), fp4.paged_attention(query, cache, plain), 2e-2)


@pytest.mark.parametrize("preset", ["default", "accurate"])
def test_every_step_makes_the_same_launches(preset):
    arena = Arena()
    with mock_gpu() as launches:
        buffers, (layer, planner, cache), found = Buffers("cpu"), make_layer("cpu", preset=preset), []
        for query_lens in STEPS:
            step = planner.plan_for_graph(buffers.advance(query_lens)[1], TOKENS)
            launches.clear()
            with arena.afresh():
                layer(*buffers.given, cache, step, out=buffers.out)
            found.append(list(launches))
    assert {"decode_kernel", "staged_wide_kernel", "unpack_kernel", "prefill_kernel"} <= {name for name, *_ in found[0]}
    assert all(each == found[0] for each in found)


def test_long_chunks_behind_long_prefixes_and_other_presets_stay_outside_graphs():
    _, planner, _ = make_layer(kernels="triton")
    assert planner.fits_graph([1, 600, 9], [1 << 20, 1 << 18, 1 << 20])
    assert not planner.fits_graph([1, 600], [9, 1 << 19])
    offsets, lens = torch.tensor([0, 600], dtype=torch.int32), torch.tensor([1 << 19], dtype=torch.int32)
    tensors = [each.to(DEVICE) for each in (offsets, lens, torch.zeros(1, 1 << 13).int(), torch.full((600,), -1))]
    with pytest.raises(ValueError, match="do not fit a graph"):
        planner.plan_for_graph(fp4.PagedBatch.from_offsets(offsets, *tensors, 1 << 19, host_kv_lens=lens), 600)
    with pytest.raises(ValueError, match="lengths on the host"):
        planner.plan_for_graph(fp4.PagedBatch.from_offsets(offsets, *tensors, 1 << 19), 600)
    for preset in "sparse", "native":
        _, planner, _ = make_layer(preset=preset, kernels="triton")
        assert not planner.fits_graph([9], [9])
        with pytest.raises(ValueError, match="only the default and accurate"):
            planner.plan_for_graph(Buffers().advance([9])[1], TOKENS)
