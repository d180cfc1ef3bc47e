"""Tokens that attend both ways, against attention under the whole mask."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fp4_backend as fp4
from fp4_backend.dense.lookahead.ops import plan_lookahead
from tests.steps import DEVICE, assert_rows_close

TABLE = torch.arange(12, device=DEVICE).view(3, 4)


def exactly(query, key, value, ranges, window=None, soft_cap=None, sinks=None):
    position = torch.arange(len(query), device=DEVICE)
    age = position[:, None] - position
    visible = (age >= 0) & (age < (window or len(query)))
    for first, last in ranges:
        visible[first : last + 1, first : last + 1] |= age[first : last + 1, first : last + 1] < 0
    key, value = (rows.float().repeat_interleave(query.shape[1] // key.shape[1], 1) for rows in (key, value))
    scores = torch.einsum("qhd,khd->qhk", query.float(), key) * query.shape[2] ** -0.5
    scores = (soft_cap * (scores / soft_cap).tanh() if soft_cap else scores).masked_fill(~visible[:, None], -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[None, :, None].expand(len(query), -1, 1)], 2)
    return torch.einsum("qhk,khd->qhd", scores.softmax(2)[..., : len(key)], value), scores.logsumexp(2)


def check(lens, ranges, heads=4, head_size=64, options=None, value_size=None, **scoring):
    given = {"max_requests": 3, "device": DEVICE, "options": options, "both_ways": True, "value_size": value_size}
    layer = fp4.AttentionLayer(heads, 2, head_size, **given, **scoring)
    planner = fp4.StepPlanner([layer])
    step = planner.plan(fp4.PagedBatch.from_lengths(lens, lens, TABLE[: len(lens)]), ranges)
    rows = torch.randn(sum(lens), heads + 4, head_size, device=DEVICE).bfloat16().split([heads, 2, 2], 1)
    rows, query, lse = (
        (*rows[:2], rows[2][..., :value_size]),
        rows[0].clone(),
        torch.empty(sum(lens), heads, device=DEVICE),
    )
    result = layer(query, *rows[1:], layer.allocate_cache(12, planner.ring), step, out=query[..., :value_size], lse=lse)
    for request, (out, log_sums, *own) in enumerate(
        zip(*(each.split(lens) for each in (result, lse, *rows)), strict=True)
    ):
        expected = exactly(*own, ranges.get(request, ()), **scoring)
        assert_rows_close(out, expected[0].cpu(), 2e-2)
        torch.testing.assert_close(log_sums, expected[1], atol=0.02, rtol=0)


@pytest.mark.parametrize("kernels", ["auto", "triton"])
@pytest.mark.parametrize(("heads", "sizes"), [(4, [64]), (6, [80]), (2, [256]), (4, [512]), (2, [192, 128])])
def test_a_range_sees_itself_and_no_other(kernels, heads, sizes):
    check([75, 30], {0: [(3, 70), (71, 74)], 1: [(0, 9)]}, heads, sizes[0], {"kernels": kernels}, sizes[-1])


@pytest.mark.parametrize("kernels", ["auto", "triton"])
def test_a_window_bounds_only_the_past(kernels):
    sinks = torch.tensor([3.0, -1, 0, -torch.inf], device=DEVICE)
    check([90], {0: [(10, 80)]}, options={"kernels": kernels}, window=20, soft_cap=2.0, sinks=sinks)


@pytest.mark.parametrize("preset", ["accurate", "sparse"])
def test_with_a_preset(preset):
    check([100], {0: [(20, 60)]}, options={"preset": preset})


@settings(max_examples=100)
@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9), st.sets(st.integers(0, 20))), min_size=1, max_size=3))
def test_spans_hold_the_parts_of_ranges_that_lie_in_the_step(requests):
    ranges, pairs, first_token = {}, set(), 0
    for request, (cached, new, edges) in enumerate(requests):
        ranges[request] = list(zip(sorted(edges)[::2], sorted(edges)[1::2], strict=False))
        for first, last in ranges[request]:
            inside = [first_token + token for token in range(new) if first <= cached + token <= last]
            pairs |= {(one, other) for one in inside for other in inside if one < other}
        first_token += new
    lens = [new for _, new, _ in requests], [cached + new for cached, new, _ in requests]
    plan = plan_lookahead(fp4.PagedBatch.from_lengths(*lens, TABLE[: len(requests)]), ranges)
    assert {
        (one, other) for span in (plan.spans if plan else ()) for one in span for other in span if one < other
    } == pairs


def test_only_layers_that_ask_look_ahead_and_a_reader_takes_the_owners_keys():
    owner = fp4.AttentionLayer(4, 2, 64, max_requests=3, device=DEVICE)
    reader = fp4.AttentionLayer(4, 2, 64, max_requests=3, device=DEVICE, shares_with=owner, both_ways=True)
    planner = fp4.StepPlanner([owner, reader])
    cache = owner.allocate_cache(12, planner.ring)
    step = planner.plan(fp4.PagedBatch.from_lengths([30], [30], TABLE[:1]), {0: [(0, 25)]})
    query, key, value = torch.randn(30, 8, 64, device=DEVICE).bfloat16().split([4, 2, 2], 1)
    with pytest.raises(ValueError, match="needs this step's keys and values"):
        reader(query, None, None, cache, step)
    causal, both_ways = (exactly(query, key, value, ranges)[0].cpu() for ranges in ([], [(0, 25)]))
    assert_rows_close(owner(query, key, value, cache, step), causal, 2e-2)
    value.zero_()
    assert_rows_close(reader(query, None, None, cache, step), both_ways, 5e-2)
