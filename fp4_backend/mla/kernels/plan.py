"""Cutting a step's latent decodes into shares, on the device, and walking through a share."""

from typing import NamedTuple

import triton
import triton.language as tl

from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.mla import plan as mla_plan
from fp4_backend.mla.plan import LatentPlan, LatentShares

SHARE_FIELDS, TOKEN_FIELDS = tl.constexpr(mla_plan.SHARE_FIELDS), tl.constexpr(mla_plan.TOKEN_FIELDS)
_OVERHEAD = tl.constexpr(2)
_MIN_SHARE = tl.constexpr(2)  # below this, a partial result costs more than the steps that it saves
_REQUESTS, _WORKERS = tl.constexpr(64), tl.constexpr(64)  # at once


class Work(NamedTuple):
    query_offsets: tl.tensor
    kv_lens: tl.tensor
    pass_queries: tl.tensor
    step_tokens: tl.tensor
    unread: tl.tensor


class Request(NamedTuple):
    first_token: tl.tensor
    queries: tl.tensor
    kv_len: tl.tensor
    steps: tl.tensor  # of each pass
    cost: tl.tensor


class Cursor(NamedTuple):
    """Where a worker is in its share."""

    request: tl.tensor
    done: tl.tensor  # of the request's cost
    left: tl.tensor  # of the share


class Task(NamedTuple):
    """Steps of one pass. There may be none."""

    request: tl.tensor
    first_token: tl.tensor
    queries: tl.tensor
    kv_len: tl.tensor
    first_position: tl.tensor  # of the first query
    start: tl.tensor
    stop: tl.tensor


def plan_decode(plan: LatentPlan, batch: PagedBatch) -> None:
    shape = plan.shape
    _launch(
        (-(-shape.workers // _WORKERS.value),),
        batch.kv_lens.device,
        plan.shares,
        batch.query_offsets,
        batch.kv_lens,
        batch.num_requests,
        shape.workers,
        shape.pass_queries,
        shape.settings.step_tokens,
        plan.unread,
    )


@triton.jit(
    do_not_specialize=["num_requests", "num_workers", "pass_queries", "step_tokens", "unread"],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens"],
)
def latent_plan_kernel(
    shares: LatentShares,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    num_requests: tl.tensor,
    num_workers: tl.tensor,
    pass_queries: tl.tensor,
    step_tokens: tl.tensor,
    unread: tl.tensor,
) -> None:
    """Each program assigns some workers, and the first also the tokens."""
    work = Work(query_offsets, kv_lens, pass_queries, step_tokens, unread)
    total = tl.zeros((), tl.int64)
    for first in range(0, num_requests, _REQUESTS):
        total += tl.sum(_read_block(work, first, num_requests).cost.to(tl.int64))
    share = tl.maximum(tl.cdiv(total, num_workers), _MIN_SHARE)

    worker = tl.program_id(0) * _WORKERS + tl.arange(0, _WORKERS)
    begin = worker * share
    passed, passed_cost, before = tl.zeros_like(worker), tl.zeros_like(begin), tl.zeros((), tl.int64)
    for first in range(0, num_requests, _REQUESTS):
        block = _read_block(work, first, num_requests)
        costs = block.cost.to(tl.int64)
        ends = before + tl.cumsum(costs, 0)
        behind = ends[None, :] <= begin[:, None]
        passed += tl.sum(behind.to(tl.int32), 1)
        passed_cost = tl.maximum(passed_cost, tl.max(tl.where(behind, ends[None, :], 0), 1))
        if tl.program_id(0) == 0:
            _assign_tokens(shares, block, first + tl.arange(0, _REQUESTS), ends - costs, share, pass_queries)
        before += tl.sum(costs)
    fields = passed, begin - passed_cost, tl.maximum(tl.minimum(share, total - begin), 0)
    for field in tl.static_range(SHARE_FIELDS):
        tl.store(shares.workers + worker * SHARE_FIELDS + field, fields[field].to(tl.int32), worker < num_workers)
    tl.store(shares.num_tokens, tl.load(query_offsets + num_requests))


@triton.jit
def open_share(shares: LatentShares, worker: tl.tensor) -> Cursor:
    fields = shares.workers + worker * SHARE_FIELDS
    return Cursor(tl.load(fields), tl.load(fields + 1), tl.load(fields + 2))


@triton.jit
def next_task(work: Work, cursor: Cursor) -> tuple[Task, Cursor]:
    offsets = work.query_offsets + cursor.request
    request = _describe(work, tl.load(offsets), tl.load(offsets + 1), tl.load(work.kv_lens + cursor.request))
    pass_cost = request.steps + _OVERHEAD
    first_query, start = cursor.done // pass_cost * work.pass_queries, cursor.done % pass_cost
    taken = tl.minimum(cursor.left, pass_cost - start)
    queries = tl.minimum(request.queries - first_query, work.pass_queries)
    stop = tl.minimum(start + taken, request.steps)
    position = request.kv_len - request.queries + first_query
    task = Task(cursor.request, request.first_token + first_query, queries, request.kv_len, position, start, stop)
    finished = cursor.done + taken >= request.cost
    return task, Cursor(cursor.request + finished, tl.where(finished, 0, cursor.done + taken), cursor.left - taken)


@triton.jit
def _describe(work: Work, first_token: tl.tensor, stop_token: tl.tensor, kv_len: tl.tensor) -> Request:
    """Even padding has a cost, or one worker would have to walk through all of it."""
    queries = stop_token - first_token
    steps = tl.where(queries > 0, (kv_len - work.unread + work.step_tokens - 1) // work.step_tokens, 0)
    passes = tl.maximum((queries + work.pass_queries - 1) // work.pass_queries, 1)
    return Request(first_token, queries, kv_len, steps, passes * (steps + _OVERHEAD))


@triton.jit
def _read_block(work: Work, first: tl.tensor, num_requests: tl.tensor) -> Request:
    number = first + tl.arange(0, _REQUESTS)
    real, offsets = number < num_requests, work.query_offsets + number
    block = _describe(
        work, tl.load(offsets, real, 0), tl.load(offsets + 1, real, 0), tl.load(work.kv_lens + number, real, 0)
    )
    return Request(block.first_token, block.queries, block.kv_len, block.steps, tl.where(real, block.cost, 0))


@triton.jit
def _assign_tokens(
    shares: LatentShares,
    block: Request,
    number: tl.tensor,
    begins: tl.tensor,
    share: tl.tensor,
    pass_queries: tl.tensor,
) -> None:
    for query in range(tl.max(block.queries)):
        begin = begins + query // pass_queries * (block.steps + _OVERHEAD)
        workers = tl.where(block.steps > 0, (begin + block.steps - 1) // share - begin // share + 1, 0)
        fields, targets = (number, begin // share, workers), shares.tokens + (block.first_token + query) * TOKEN_FIELDS
        for field in tl.static_range(TOKEN_FIELDS):
            tl.store(targets + field, fields[field].to(tl.int32), query < block.queries)


_launch = Relauncher(latent_plan_kernel)
