"""A cascade gives what each request would get alone."""

import random

import pytest
import torch

import fp4_backend as fp4
from tests.cascade.traffic import Traffic, assert_results_close, shared_pages
from tests.mock_gpu import Arena, mock_gpu
from tests.steps import DEVICE, KERNELS, assert_rows_close

LAYERS = [pytest.param(False, id="dense"), pytest.param(True, id="latent")]


def traffic_for(kernels, latent, **settings):
    """Hopper's latent kernel gains from 16 heads, and the portable one from fewer."""
    return Traffic(kernels, latent, (16 if latent and kernels == "auto" else 4, 2, 64), **settings)


def two_groups_and_a_stranger(traffic, size=4):
    first, second = (traffic.group(size, traffic.prefill(64 * pages), pages) for pages in (2, 4))
    return [request for pair in zip(first, second, strict=True) for request in pair] + [traffic.prefill(200)]


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("latent", LAYERS)
@pytest.mark.parametrize("drafts", [[0] * 9, [1, 0, 0, 1, 0, 0, 0, 0, 1]], ids=["decodes", "drafts"])
def test_every_group_reads_its_prefix_together(kernels, latent, drafts):
    traffic = traffic_for(kernels, latent)
    assert traffic.check(two_groups_and_a_stranger(traffic), [1 + count for count in drafts]) == [2, 4] * 4 + [0]


@pytest.mark.parametrize("kernels", KERNELS)
def test_sinks_count_once_beside_a_soft_cap_and_a_prompt(kernels):
    traffic = traffic_for(kernels, False, sinks=torch.randn(4) + 5, soft_cap=2.0)
    group = traffic.group(5, traffic.prefill(128), 2)
    assert traffic.check(group, [1, 1, 1, 3, 40]) == [2] * 4


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("heads", [(14, 2, 64, 64), (4, 1, 128, 128), (4, 1, 256, 256), (4, 1, 192, 128)])
def test_a_group_of_more_rows_than_a_task_holds(kernels, heads):
    traffic = Traffic(kernels, heads=heads[:3], value_size=heads[3])
    assert traffic.check(traffic.group(20, traffic.prefill(128), 2), [1] * 20) == [2] * 20


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("latent", LAYERS)
def test_groups_that_join_leave_and_are_preempted(kernels, latent):
    traffic, draw = traffic_for(kernels, latent), random.Random(0)
    system = traffic.prefill(128)
    prompts, running, shared = [(system, 2), *((traffic.prefill(128, system, 2), 4) for _ in "ab")], [], set()
    for _ in range(4 if DEVICE == "cpu" else 25):
        draw.shuffle(running)
        if len(running) > 5:
            left, preempted = running.pop(), running.pop()
            traffic.free += left.pages[4:] + preempted.pages[4:]  # which the next requests take at once
            running.append(traffic.prefill(draw.randint(1, 60), preempted, 2))
        running += [traffic.prefill(draw.randint(1, 60), *draw.choice(prompts)) for _ in range(9 - len(running))]
        shared.update(traffic.check(running, [draw.choice([1, 1, 1, 2]) for _ in running]))
    assert shared >= {0, 2}


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("latent", LAYERS)
def test_a_request_does_not_depend_on_the_tokens_of_the_others(kernels, latent):
    traffic = traffic_for(kernels, latent)
    group = traffic.group(4, traffic.prefill(256), 4)
    batch, given, _ = traffic.step(group, [1] * 4)
    step = traffic.planner.plan_attention(batch, share_prefixes=True)
    assert shared_pages(step) == [4] * 4
    before = traffic.attend(given, step)[0][1]
    for other, factor in (0, torch.nan), (2, torch.inf), (3, 1000):
        given[0][other] *= factor
        traffic.cache.pages[group[other].pages[4:]] = 0xFF
    assert_rows_close(traffic.attend(given, step)[0][1], before, 8e-3)  # a neighbour can change only its rounding


@pytest.mark.parametrize("kernels", KERNELS)
def test_in_place_after_a_replan_and_in_a_graph_of_mixed_steps(kernels):
    traffic = traffic_for(kernels, False)
    requests = two_groups_and_a_stranger(traffic)
    batch, (query, *rows), expected = traffic.step(requests, [1] * 9)
    table = batch.page_table.clone()
    batch.page_table.copy_(table.roll(1, 0))
    step = traffic.planner.plan_attention(batch, share_prefixes=True)
    batch.page_table.copy_(table)
    traffic.planner.replan(step)
    assert shared_pages(step) == [2, 4] * 4 + [0]
    assert_rows_close(traffic.layer(query, *rows, traffic.cache, step, out=query, appended=True), expected[0], 2e-2)

    batch, given, expected = traffic.step(requests, [1] * 8 + [30])
    step = traffic.planner.plan_for_graph(batch, batch.num_tokens, share_prefixes=True)
    assert shared_pages(step)[:8] == [2, 4] * 4
    assert_results_close(traffic.attend(given, step), expected)


def padded(batch, buffers):
    """The step in an engine's tensors, which stay where they are."""
    offsets, lens, table, slots = buffers
    count = batch.num_requests
    offsets.fill_(batch.num_tokens)[: count + 1] = batch.query_offsets
    lens.zero_()[:count], table[:count, : batch.page_table.shape[1]] = batch.kv_lens, batch.page_table
    slots.fill_(-1)[: batch.num_tokens] = batch.slots
    return fp4.PagedBatch.from_offsets(offsets.cpu().clone(), *buffers, 64 * table.shape[1])


def engine_buffers(requests, queries, device):
    sizes = [requests + 1], [requests], [requests, 24], [requests * queries]
    *others, slots = (torch.zeros(size, dtype=torch.int32, device=device) for size in sizes)
    return *others, slots.long()


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize("latent", LAYERS)
def test_the_launches_of_a_full_step_serve_later_plans(kernels, latent):
    """As a graph does, which on a GPU it is. The first step shares nothing."""
    traffic, buffers = traffic_for(kernels, latent), engine_buffers(9, 1, DEVICE)
    requests = two_groups_and_a_stranger(traffic)
    batch, given, _ = traffic.step([traffic.prefill(9) for _ in requests], [1] * 9)
    captured = traffic.planner.plan_attention(padded(batch, buffers), share_prefixes=True)
    assert shared_pages(captured) == [0] * 9
    if DEVICE == "cuda":
        traffic.attend(given, captured)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = traffic.attend(given, captured)
    for running in requests, requests[1::2]:
        batch, new, expected = traffic.step(running, [1] * len(running))
        step = traffic.planner.plan_attention(padded(batch, buffers), share_prefixes=True)
        assert 4 in shared_pages(step)
        given[0][: len(running)] = new[0]
        if DEVICE == "cuda":
            graph.replay()
        else:  # where a layer would read the tensors back, and find other spans
            object.__setattr__(captured, "page_use", batch.page_use)
            found = traffic.attend(given, captured)
        assert_results_close([each[: len(running)] for each in found], expected)


def test_a_padded_step_has_the_plans_of_the_step_that_was_captured():
    arena, found = Arena(), []
    with mock_gpu() as launches:
        layer = fp4.AttentionLayer(32, 8, 128, max_requests=16)
        planner, buffers = fp4.StepPlanner([layer]), engine_buffers(16, 2, "cpu")
        cache, rows = layer.allocate_cache(64, planner.ring), torch.zeros(32, 48, 128).bfloat16().split([32, 8, 8], 1)
        for count in 16, 1:
            batch = fp4.PagedBatch.from_lengths([2] * count, [2] * count, torch.arange(count)[:, None])
            launches.clear()
            step = planner.plan(padded(batch, buffers), share_prefixes=True)
            found.append(list(launches))
            if count == 16:
                launches.clear()
                with arena.afresh():
                    layer(*rows, cache, step)
                names = [name.removesuffix("_kernel") for name, *_ in launches]
    assert found[0] == found[1]
    over_prefixes = ["gather_queries", "wide_queries", "wide", "wide_merge"]
    assert names == ["append", *over_prefixes, "decode", "decode_combine", "merge_prefixes"]


@pytest.mark.parametrize(
    "settings",
    [
        {"window": 4096},
        {"alibi_slopes": torch.ones(32)},
        *({"options": {"preset": preset}} for preset in ("accurate", "sparse")),
        {"options": {"share_prefixes": False}},
        {"max_requests": 3},
    ],
)
def test_layers_that_never_share(settings):
    with mock_gpu():
        for given, expected in (settings, False), ({}, True):
            layer = fp4.AttentionLayer(32, 8, 128, **{"max_requests": 64} | given)
            assert fp4.StepPlanner([layer]).can_share(layer.max_requests, 1) == expected


def test_steps_whose_rows_already_fill_a_task_do_not_share():
    with mock_gpu():
        dense = fp4.StepPlanner([fp4.AttentionLayer(64, 4, 128, max_requests=2048)])
        latent = [fp4.LatentAttentionLayer(heads, scale=1, max_requests=64) for heads in (16, 32, 128)]
        assert [dense.can_share(*shape) for shape in ((64, 1), (64, 4), (1025, 1))] == [True, False, False]
        assert [fp4.StepPlanner([layer]).can_share(64, 1) for layer in latent] == [True, True, False]
