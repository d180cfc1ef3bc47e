"""Finding, on the device, the requests whose page tables begin alike.

A request joins one group at most: of those that nest, such as a system prompt's and a document's, where it saves most.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch
from fp4_backend.common.cascade import groups as cascade_groups
from fp4_backend.common.cascade.groups import Costs, Groups
from fp4_backend.common.kernels.launch import Relauncher

_MAX_REQUESTS, _UNREAD = tl.constexpr(cascade_groups.MAX_REQUESTS), tl.constexpr(cascade_groups.UNREAD)
_PAGE, _RUN_PAGES = tl.constexpr(PAGE_TOKENS), tl.constexpr(cascade_groups.RUN_PAGES)
_PAGES_AT_ONCE = tl.constexpr(512)


class Requests(NamedTuple):
    query_offsets: torch.Tensor
    kv_lens: torch.Tensor
    page_table: torch.Tensor
    table_stride: int
    number: int
    ring_depth: int


def find_groups(
    groups: Groups, suffix_table: torch.Tensor, batch: PagedBatch, count: int, ring_depth: int, costs: Costs
) -> None:
    """Among the first `count` requests."""
    table, device = batch.page_table, batch.kv_lens.device
    requests = Requests(batch.query_offsets, batch.kv_lens, table, table.stride(0), count, ring_depth)
    _launch_choose((count,), device, groups, requests, costs)
    _launch_join((count,), device, groups, requests, costs, suffix_table, suffix_table.stride(0))
    _launch_list((1,), device, groups, requests)


@triton.jit(do_not_specialize=["requests", "costs"])
def choose_prefix_kernel(groups: Groups, requests: Requests, costs: Costs) -> None:
    """A program a request. It tries each depth to which some other request has its pages."""
    request, other = tl.program_id(0), tl.arange(0, _MAX_REQUESTS)
    queries, common = _count_queries(requests, other), _common_pages(requests, request, other)
    depth, chosen, best = tl.max(common), 0, 0.0
    while depth > 0:
        members = common >= depth
        gain = _saving(costs, tl.where(members, queries, 0)) * depth / tl.sum(members.to(tl.int32))
        chosen, best = tl.where(gain > best, depth, chosen), tl.maximum(gain, best)
        depth = tl.max(tl.where(members, 0, common))
    first = tl.min(tl.where(common >= chosen, other, _MAX_REQUESTS))

    differences = 0
    for start in range(0, chosen, _PAGES_AT_ONCE):
        index = start + tl.arange(0, _PAGES_AT_ONCE)
        differences += tl.sum(_differ(requests, request, first, index, index < chosen).to(tl.int32))
    tl.store(groups.depths + request, tl.where(differences == 0, chosen, 0))
    tl.store(groups.firsts + request, first)


@triton.jit(do_not_specialize=["requests", "costs", "suffix_stride"])
def join_group_kernel(
    groups: Groups, requests: Requests, costs: Costs, suffix_table: tl.tensor, suffix_stride: tl.tensor
) -> None:
    """A program a request. Others may have chosen another depth, so each group is weighed again."""
    request, other = tl.program_id(0), tl.arange(0, _MAX_REQUESTS)
    depth, first, real = tl.load(groups.depths + request), tl.load(groups.firsts + request), other < requests.number
    members = (tl.load(groups.depths + other, real, -1) == depth) & (tl.load(groups.firsts + other, real, -1) == first)
    queries = tl.where(members, _count_queries(requests, other), 0)
    saving = _saving(costs, queries) * depth
    leader = tl.where(saving > 0, tl.min(tl.where(members, other, _MAX_REQUESTS)), -1)
    depth, leads = tl.where(saving > 0, depth, 0), leader == request
    tl.store(groups.leaders + request, leader)
    tl.store(groups.places + request, tl.sum(tl.where(other < request, queries, 0)))
    tl.store(groups.sizes + request, tl.where(leads, tl.sum(queries), 0))
    tl.store(groups.savings + request, tl.where(leads, saving, 0.0))
    tl.store(groups.leads + request, leads)
    tl.store(groups.prefix_lens + request, tl.where(leads, depth * _PAGE + _UNREAD, 0))

    suffix_len = tl.load(requests.kv_lens + request) - depth * _PAGE
    tl.store(groups.suffix_lens + request, suffix_len)
    pages = tl.minimum(tl.cdiv(suffix_len, _PAGE), suffix_stride)
    for start in range(0, pages, _PAGES_AT_ONCE):
        index = start + tl.arange(0, _PAGES_AT_ONCE)
        page = _page_at(requests, request, depth + index, index < pages)
        tl.store(suffix_table + request.to(tl.int64) * suffix_stride + index, page, index < pages)


@triton.jit(do_not_specialize=["requests"])
def list_groups_kernel(groups: Groups, requests: Requests) -> None:
    request = tl.arange(0, _MAX_REQUESTS)
    real = request < requests.number
    sizes, leader = tl.load(groups.sizes + request, real, 0), tl.load(groups.leaders + request, real, -1)
    ends = tl.cumsum(sizes, 0)
    tl.store(groups.query_offsets, 0)
    tl.store(groups.query_offsets + request + 1, ends, real)
    tl.store(groups.saved, tl.sum(tl.load(groups.savings + request, real, 0.0)))

    place = tl.gather(ends - sizes, tl.maximum(leader, 0), 0) + tl.load(groups.places + request, real, 0)
    first_token = tl.load(requests.query_offsets + request, real, 0)
    queries = tl.where(leader >= 0, _count_queries(requests, request), 0)
    for query in range(tl.max(queries)):
        tl.store(groups.tokens + place + query, first_token + query, query < queries)


@triton.jit
def _common_pages(requests: Requests, request: tl.tensor, other: tl.tensor) -> tl.tensor:
    """By bisection. Tables that have parted seldom meet again, and the caller checks the pages that it takes."""
    most = tl.minimum(_old_runs(requests, request), _old_runs(requests, other))
    least = tl.zeros_like(other)
    most = tl.where(_differ(requests, request, other, least, most > 0), 0, most)
    while tl.max(most - least) > 0:
        middle = (least + most + 1) // 2
        parted = _differ(requests, request, other, middle * _RUN_PAGES - 1, least < most)
        least, most = tl.where(parted, least, middle), tl.where(parted, middle - 1, most)
    return least * _RUN_PAGES


@triton.jit
def _old_runs(requests: Requests, request: tl.tensor) -> tl.tensor:
    """Those that lie before the request's queries and its recent residuals."""
    queries = _count_queries(requests, request)
    kv_len = tl.load(requests.kv_lens + request, queries > 0, 0)
    return tl.maximum(kv_len - tl.maximum(queries, requests.ring_depth), 0) // (_RUN_PAGES * _PAGE)


@triton.jit
def _saving(costs: Costs, queries: tl.tensor) -> tl.tensor:
    """On one page, if requests with these queries read it together."""
    alone = tl.sum(tl.cdiv(queries * costs.token_rows, costs.own_rows)) * costs.own_time
    return alone - tl.cdiv(tl.sum(queries) * costs.token_rows, costs.group_rows) * costs.group_time


@triton.jit
def _count_queries(requests: Requests, request: tl.tensor) -> tl.tensor:
    real, offsets = request < requests.number, requests.query_offsets + request
    return tl.load(offsets + 1, real, 0) - tl.load(offsets, real, 0)


@triton.jit
def _differ(requests: Requests, one: tl.tensor, other: tl.tensor, index: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return _page_at(requests, one, index, wanted) != _page_at(requests, other, index, wanted)


@triton.jit
def _page_at(requests: Requests, request: tl.tensor, index: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(requests.page_table + request.to(tl.int64) * requests.table_stride + index, wanted, 0)


_launch_choose, _launch_join = Relauncher(choose_prefix_kernel), Relauncher(join_group_kernel)
_launch_list = Relauncher(list_groups_kernel)
