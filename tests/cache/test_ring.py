import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fp4_backend import PagedBatch, RingIndex, plan_ring
from fp4_backend.cache.reference.ring import find_entries
from fp4_backend.cache.tensors import PAGE_ROW_CELLS
from tests.steps import DEVICE, moved


class Planner:
    """Plans each step with the kernel and with the reference, and requires the same index of both."""

    def __init__(self, rows, ring_tokens=32):
        self.ring = RingIndex.allocate(rows, ring_tokens=ring_tokens)
        self.on_device = moved(self.ring, DEVICE)

    def plan(self, *requests, padding=False):
        """A request is (pages, cached tokens, new tokens)."""
        table = torch.tensor([[*pages, *[0] * (16 - len(pages))] for pages, _, _ in requests])
        batch = PagedBatch.from_lengths([r[2] for r in requests], [r[1] + r[2] for r in requests], table)
        if padding:
            batch.slots.fill_(-1)
        plan_ring(self.ring, batch)
        plan_ring(self.on_device, moved(batch, DEVICE), kernels="triton")
        for name, expected in vars(self.ring).items():
            assert torch.equal(getattr(self.on_device, name).cpu(), expected), name

    def held(self, pages, length):
        """The positions that have an entry."""
        position = torch.arange(length)
        slots = torch.tensor(pages)[position // 64] * 64 + position % 64
        return position[find_entries(self.ring, slots)[0]].tolist()


@given(
    steps=st.lists(
        st.lists(st.tuples(st.integers(0, 4), st.sampled_from([1, 1, 5, 31, 64, 70]), st.integers(0, 4)), min_size=1),
        min_size=2,
        max_size=10,
    ),
    ring_tokens=st.sampled_from([32, 64]),
)
def test_the_latest_tokens_always_hit_whatever_the_order_pauses_and_rejected_drafts(steps, ring_tokens):
    planner, lens = Planner(5, ring_tokens), [0] * 5
    pages = [list(range(request, 80, 5)) for request in range(5)]
    for step in steps:
        scheduled = {request: (new, min(rejected, new - 1)) for request, new, rejected in step}
        planner.plan(*[(pages[request], lens[request], new) for request, (new, _) in scheduled.items()])
        for request, (new, rejected) in scheduled.items():
            lens[request] += new - rejected
        for request, length in enumerate(lens):
            assert set(planner.held(pages[request], length)) >= set(range(max(0, length - ring_tokens + 4), length))


@pytest.mark.parametrize("accepted", [62, 63, 64, 65])
def test_drafts_rejected_across_a_page_edge_keep_their_row(accepted):
    planner = Planner(2)
    planner.plan(([1, 2], 0, 67))
    planner.plan(([1, 2], accepted, 1))
    assert planner.held([1, 2], accepted + 1) == list(range(35, accepted + 1))


def test_a_new_request_takes_the_row_that_rested_longest():
    planner = Planner(3)
    planner.plan(([1], 0, 10), ([2], 0, 10), ([3], 0, 10))
    planner.plan(([3], 10, 1))
    planner.plan(([1], 10, 1))
    planner.plan(([4], 0, 5))
    assert [len(planner.held([page], 64)) for page in (1, 2, 3, 4)] == [11, 0, 11, 5]


@pytest.mark.parametrize("owner_length", [64, 70])
def test_a_prefix_hit_does_not_take_a_running_requests_row(owner_length):
    planner = Planner(2)
    planner.plan(([1, 2], 0, owner_length))
    planner.plan(([1, 2], owner_length, 1), ([1, 3], 64, 40))
    assert planner.held([1, 2], 128) == list(range(owner_length - 31, owner_length + 1))
    assert planner.held([1, 3], 104)[-32:] == list(range(72, 104))


def test_a_recycled_page_keeps_no_entry_of_its_last_owner():
    planner = Planner(3)
    planner.plan(([1], 0, 60))
    planner.plan(([1], 0, 3))
    assert planner.held([1], 64) == [0, 1, 2]


def test_pages_that_share_a_cell_can_miss_but_never_meet():
    planner, twin = Planner(2), 1 + PAGE_ROW_CELLS
    planner.plan(([1], 0, 10))
    planner.plan(([twin], 0, 4))
    assert (planner.held([1], 64), planner.held([twin], 64)) == ([], [0, 1, 2, 3])


def test_a_step_of_padding_changes_nothing():
    planner = Planner(1)
    planner.plan(([1], 0, 10))
    planner.plan(([0], 0, 4), padding=True)
    assert planner.held([1], 64) == list(range(10))


def test_a_full_batch_on_a_large_ring():
    planner = Planner(300)
    planner.plan(*[([page], 0, 3) for page in range(200)])
    planner.plan(*[([page], 3, 1) for page in range(100)], *[([page], 0, 4) for page in range(300, 500)])
    assert all(planner.held([page], 64) == [0, 1, 2, 3] for page in [*range(100), *range(300, 500)])
