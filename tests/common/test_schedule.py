import itertools

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fp4_backend import lpt_schedule


def lists_of(costs, workers, **options):
    tasks, offsets = lpt_schedule(costs, workers, **options)
    assert (tasks.dtype, offsets.dtype, len(offsets)) == (torch.int32, torch.int32, workers + 1)
    assert (offsets[0], offsets[-1]) == (0, len(costs))
    return [tasks[start:stop].tolist() for start, stop in itertools.pairwise(offsets.tolist())]


def heaviest(costs, workers):
    return max(sum(costs[task] for task in tasks) for tasks in lists_of(torch.tensor(costs), workers))


@settings(max_examples=100)
@given(costs=st.lists(st.integers(0, 9) | st.integers(0, 10**12), max_size=200), workers=st.integers(1, 140))
@example(costs=[], workers=3)
@example(costs=[7], workers=1)
@example(costs=[7], workers=132)
@example(costs=[5] * 133, workers=132)
@example(costs=[0] * 9, workers=4)
@example(costs=[10**12, *[1] * 99], workers=4)
def test_every_task_is_scheduled_once_and_no_worse_than_by_the_plain_rule(costs, workers):
    lists = lists_of(torch.tensor(costs, dtype=torch.int64), workers)
    assert sorted(itertools.chain(*lists)) == list(range(len(costs)))
    loads = [0] * workers
    for cost in sorted(costs, reverse=True):
        loads[loads.index(min(loads))] += cost
    assert heaviest(costs, workers) <= max(loads)


def test_a_swap_mends_the_classic_worst_case():
    assert heaviest([3, 3, 2, 2, 2], 2) == 6


def test_fractions_count():
    assert heaviest([0.75, 0.5, 0.25], 2) == 0.75


@given(tasks=st.lists(st.tuples(st.integers(1, 50), st.integers(-2, 3)), min_size=1), workers=st.integers(1, 5))
def test_every_worker_meets_the_groups_in_order(tasks, workers):
    costs, groups = torch.tensor(tasks).T
    lists = lists_of(costs, workers, groups=groups)
    assert sorted(itertools.chain(*lists)) == list(range(len(costs)))
    assert all(groups[mine].tolist() == sorted(groups[mine].tolist()) for mine in lists)


@pytest.mark.gpu
def test_the_lists_come_back_on_the_device_of_the_costs():
    costs = torch.randint(100, (50,))
    for found, expected in zip(lpt_schedule(costs.cuda(), 7), lpt_schedule(costs, 7), strict=True):
        assert torch.equal(found, expected.cuda())


@pytest.mark.parametrize(
    ("costs", "workers", "groups", "message"),
    [
        (torch.ones(2, 2), 2, None, "1-D tensor"),
        ([1, 2], 2, None, "1-D tensor"),
        (torch.tensor([1, -1]), 2, None, "not negative"),
        (torch.tensor([1, torch.nan]), 2, None, "finite"),
        (torch.tensor([torch.inf]), 2, None, "finite"),
        (torch.ones(2), 0, None, "from 1 to"),
        (torch.ones(2), 1 << 40, None, "from 1 to"),
        (torch.ones(2), 2.0, None, "whole number"),
        (torch.ones(2), 2, torch.ones(3, dtype=torch.int32), "groups must be"),
        (torch.ones(2), 2, torch.ones(2), "groups must be"),
    ],
)
def test_bad_input_is_named(costs, workers, groups, message):
    with pytest.raises(ValueError, match=message):
        lpt_schedule(costs, workers, groups=groups)
