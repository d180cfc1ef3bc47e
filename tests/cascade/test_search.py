"""Which groups the device finds, and when the host is told that they pay."""

from itertools import count

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import fp4_backend as fp4
from fp4_backend.common.cascade.groups import UNREAD, Costs, Groups
from fp4_backend.common.cascade.search import find_groups
from tests.steps import DEVICE

COSTS = Costs(token_rows=4, own_rows=8, own_time=1.0, group_rows=64, group_time=3.5)  # four requests pay


def search(tables, kv_lens=None, query_lens=None):
    """For each request, its leader and the pages that it shares, once the plan is known to cover every token."""
    requests, width = len(tables), max(map(len, tables)) + 1
    table = torch.tensor([[*pages, *[0] * (width - len(pages))] for pages in tables], device=DEVICE)
    kv_lens, query_lens = kv_lens or [64 * len(pages) for pages in tables], query_lens or [1] * requests
    batch = fp4.PagedBatch.from_lengths(query_lens, kv_lens, table)
    groups, suffixes = Groups.allocate(requests, table.device), torch.full_like(batch.page_table, -1)
    find_groups(groups, suffixes, batch, requests, 32, COSTS)

    found, starts, offsets = [], batch.query_offsets.tolist(), groups.query_offsets.tolist()
    for request, leader in enumerate(groups.leaders.tolist()):
        shared = 0 if leader < 0 else int(groups.prefix_lens[leader]) - UNREAD
        assert shared % 128 == 0
        assert groups.suffix_lens[request] == kv_lens[request] - shared
        assert not shared or kv_lens[request] - shared >= max(32, query_lens[request])
        pages = -(-kv_lens[request] // 64)
        read = tables[leader][: shared // 64] + suffixes[request, : pages - shared // 64].tolist()
        assert read == tables[request][:pages]
        found.append((leader, shared // 64))
    for leader in range(requests):
        members = [request for request in range(requests) if found[request][0] == leader]
        tokens = [token for member in members for token in range(starts[member], starts[member + 1])]
        assert groups.tokens[offsets[leader] : offsets[leader + 1]].tolist() == tokens
        assert groups.leads[leader] == bool(members)
        assert not members or COSTS.together(len(tokens)) < sum(COSTS.alone(query_lens[each]) for each in members)
    return found


def behind(prefix, requests, fresh=count(1000)):  # noqa: B008 - one count for all calls
    return [[*prefix, next(fresh)] for _ in range(requests)]


def test_each_group_is_found_wherever_its_requests_stand():
    first, second, few = behind(range(10, 14), 4), behind(range(20, 27), 5), behind(range(30, 38), 3)
    found = search([few[0], *first[:2], *second, *few[1:], *first[2:]])
    assert found == [(-1, 0), *[(1, 4)] * 2, *[(3, 6)] * 5, *[(-1, 0)] * 2, *[(1, 4)] * 2]


@pytest.mark.parametrize(("system", "document", "expected"), [(2, 10, 12), (10, 2, 10)])
def test_nested_prefixes_are_shared_where_that_saves_most(system, document, expected):
    documents = [[*range(system), *range(first, first + document)] for first in (100, 200, 300)]
    found = search([table for prefix in documents for table in behind(prefix, 5)])
    assert {pages for _, pages in found} == {expected}


def test_tables_that_part_and_meet_again_share_nothing():
    tables = behind(range(8), 6)
    tables[4][2] = 99  # which the bisection does not look at
    assert search(tables) == [(0, 8)] * 4 + [(-1, 0), (0, 8)]


def test_recent_tokens_queries_and_padding_stay_out():
    tables = behind(range(4), 6)
    assert search(tables, [288] * 4 + [287, 0], [1] * 5 + [0]) == [(0, 2)] * 5 + [(-1, 0)]
    assert search(tables, [288] * 6) == [(0, 4)] * 6


def test_a_prefix_longer_than_a_program_compares_at_once():
    tables = behind(range(2000, 3100), 5)
    tables[2][600] = 7
    assert search(tables) == [(0, 1100)] * 2 + [(-1, 0)] + [(0, 1100)] * 2


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 9), st.integers(0, 3), st.integers(1, 64)), min_size=1))
def test_any_tables_are_read_whole(requests):
    tables = [behind([*range(4), *range(100 * tree, 100 * tree + 5)][:pages], 1)[0] for tree, pages, _, _ in requests]
    kv_lens = [64 * pages + max(last, queries) for _, pages, queries, last in requests]
    assert len(search(tables, kv_lens, [queries for _, _, queries, _ in requests])) == len(requests)


def test_the_host_learns_within_two_looks_that_sharing_pays_and_that_it_has_ended():
    layer = fp4.AttentionLayer(32, 8, 128, max_requests=8, device=DEVICE, options={"kernels": "triton"})
    planner = fp4.StepPlanner([layer])

    def watch(prefix, tokens):
        own = torch.arange(8 * 512).view(8, 512) + 512
        table = torch.where(torch.arange(512) < prefix // 64, torch.arange(512), own)
        batch, seen = fp4.PagedBatch.from_lengths([1] * 8, [tokens] * 8, table.to(DEVICE)), []
        for _ in range(16):
            planner.watch_prefixes(batch)
            seen.append(planner.sharing_pays)
        return seen

    assert watch(16384, 17000) == [False] * 15 + [True]
    assert watch(256, 17000) == [True] * 15 + [False]
    assert not any(watch(512, 600) + watch(512, 600))
