"""Turning each query's chosen positions into a list of slots, which a decode then reads as it reads a request.

A list has the tokens that have a residual last, as a request has. Every list is given the steps of a full one, and
these are laid end to end and cut into one equal share for each worker.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.mla.kernels import layout
from fp4_backend.mla.kernels.gather import find_request
from fp4_backend.mla.kernels.layout import LatentArgs, latent_args
from fp4_backend.mla.kernels.plan import TOKEN_FIELDS, Task
from fp4_backend.mla.kernels.residuals import ROWS_ALONE
from fp4_backend.mla.kernels.workspace import LatentStep
from fp4_backend.mla.plan import LatentShares

_CHOICES_AT_ONCE = tl.constexpr(2048)


class Lists(NamedTuple):
    """As [query, choice] or [query], in int32 but for the addresses."""

    slots: torch.Tensor  # those without a residual from the front, and the others from the back
    residuals: torch.Tensor  # the addresses of the others' rows, from the front
    plain: torch.Tensor  # how many have no residual
    lengths: torch.Tensor
    addressed: torch.Tensor  # scratch memory that the addresses point into, which a replay would otherwise free


class Division(NamedTuple):
    queries: int
    choices: int
    list_steps: int
    share: int  # of steps


class Choices(NamedTuple):
    """A run of the step's queries, with the positions that each chose."""

    positions: torch.Tensor
    stride: int
    first_token: int
    num_requests: int
    query_offsets: torch.Tensor
    kv_lens: torch.Tensor
    page_table: torch.Tensor
    table_stride: int

    @classmethod
    def of(cls, positions: torch.Tensor, first_token: int, batch: PagedBatch) -> "Choices":
        requests = batch.num_requests, batch.query_offsets, batch.kv_lens, batch.page_table, batch.page_table.stride(0)
        return cls(positions, positions.stride(0), first_token, *requests)


def make_lists(
    step: LatentStep, choices: Choices, own_residuals: torch.Tensor | None, lists: Lists, division: Division
) -> None:
    """It also fills the step's batch and plan, for the combine."""
    cache, batch, plan, _, gpu = step
    _launch(
        (division.queries,),
        cache.device,
        choices,
        division,
        latent_args(cache),
        own_residuals,
        lists,
        plan.shares,
        batch.query_offsets,
        STEP_TOKENS=plan.shape.settings.step_tokens,
        RING_DEPTH=cache.ring.depth,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=16,
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit(do_not_specialize=["choices", "division"])
def latent_lists_kernel(
    choices: Choices,
    division: Division,
    cache: LatentArgs,
    own_residuals: tl.tensor | None,
    lists: Lists,
    shares: LatentShares,
    query_offsets: tl.tensor,
    STEP_TOKENS: tl.constexpr,
    RING_DEPTH: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program for each query. A graph's padding gets an empty list."""
    query = tl.program_id(0)
    token = choices.first_token + query
    request = find_request(choices.query_offsets, choices.num_requests, token)
    start, stop = tl.load(choices.query_offsets + request), tl.load(choices.query_offsets + request + 1)
    kv_len, pages = tl.load(choices.kv_lens + request), choices.page_table + request.to(tl.int64) * choices.table_stride
    own = tl.where(token < stop, kv_len - stop + token, -1)
    follow_previous_kernel(DEPENDENT_LAUNCH)

    positions, row = choices.positions + token.to(tl.int64) * choices.stride, query.to(tl.int64) * division.choices
    plain, others = 0, 0
    for first in range(0, division.choices, _CHOICES_AT_ONCE):
        choice = first + tl.arange(0, _CHOICES_AT_ONCE)
        position = tl.load(positions + choice, choice < division.choices, -1)
        wanted, offset = (position >= 0) & (position <= own), position & (PAGE - 1)
        page = tl.load(pages + position // PAGE, wanted, 0)
        residual, has_residual = _find_residuals(
            cache, page, offset, wanted & (position >= kv_len - RING_DEPTH), RING_DEPTH
        )
        if own_residuals is not None:
            step_row = position + (stop - kv_len)
            in_step = layout.section(cache, own_residuals, step_row, "codes", ROWS_ALONE)
            residual, has_residual = tl.where(step_row >= start, in_step, residual), has_residual | (step_row >= start)
        has_residual &= wanted
        counts = tl.where(has_residual, 1 << 16, wanted.to(tl.int32))  # two in a word, for one scan
        before, total = tl.cumsum(counts, 0) - counts, tl.sum(counts)
        among_others = others + (before >> 16)
        place = tl.where(has_residual, division.choices - 1 - among_others, plain + (before & 0xFFFF))
        tl.store(lists.slots + row + place, page * PAGE + offset, wanted)
        tl.store(lists.residuals + row + among_others, residual.to(tl.int64), has_residual)
        plain, others = plain + (total & 0xFFFF), others + (total >> 16)
    tl.store(lists.plain + query, plain)
    tl.store(lists.lengths + query, plain + others)

    begin, steps = query * division.list_steps, tl.cdiv(plain + others, STEP_TOKENS)
    first_worker = begin // division.share
    fields = query, first_worker, tl.where(steps > 0, (begin + steps - 1) // division.share - first_worker + 1, 0)
    for field in tl.static_range(TOKEN_FIELDS):
        tl.store(shares.tokens + query * TOKEN_FIELDS + field, fields[field])
    tl.store(shares.num_tokens, division.queries, query == 0)
    tl.store(query_offsets + query, query)


@triton.jit
def _find_residuals(
    cache: LatentArgs, page: tl.tensor, offset: tl.tensor, recent: tl.tensor, RING_DEPTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """In the ring, or in the page. The others look at page 0, which costs one fetch for all of them."""
    row, held = layout.find_residuals(cache, tl.where(recent, page, 0), offset, recent, RING_DEPTH)
    ring = layout.ring_block(cache, cache.residuals, row, RING_DEPTH)
    in_ring = layout.section(cache, ring, offset % RING_DEPTH, "codes", RING_DEPTH)
    return tl.where(offset == 0, layout.first_residual(cache, layout.page_block(cache, page)), in_ring), held | (
        offset == 0
    )


@triton.jit
def open_share(division: Division) -> tuple[tl.tensor, tl.tensor]:
    """On a grid of (row set, worker): its first step, and the one after its last."""
    first = tl.program_id(1) * division.share
    return first, tl.minimum(first + division.share, division.queries * division.list_steps)


@triton.jit
def next_task(
    lists: Lists, division: Division, cursor: tl.tensor, end: tl.tensor, STEP_TOKENS: tl.constexpr
) -> tuple[Task, tl.tensor]:
    query, start = cursor // division.list_steps, cursor % division.list_steps
    taken, length = tl.minimum(end - cursor, division.list_steps - start), tl.load(lists.lengths + query)
    stop = tl.minimum(start + taken, (length + STEP_TOKENS - 1) // STEP_TOKENS)
    return Task(query, query, 1, length, length - 1, start, stop), cursor + taken


class List(NamedTuple):
    slots: tl.tensor
    residuals: tl.tensor
    choices: tl.tensor
    plain: tl.tensor
    length: tl.tensor


@triton.jit
def list_of(lists: Lists, division: Division, task: Task) -> List:
    row, plain = task.request.to(tl.int64) * division.choices, tl.load(lists.plain + task.request)
    return List(lists.slots + row, lists.residuals + row, division.choices, plain, task.kv_len)


@triton.jit
def slots_at(tokens: List, index: tl.tensor) -> tl.tensor:
    """Past the end, the last stands in: any other token might not be finite."""
    index = tl.minimum(index, tokens.length - 1)
    return tl.load(tokens.slots + tl.where(index < tokens.plain, index, tokens.choices - 1 + tokens.plain - index))


@triton.jit
def residuals_at(tokens: List, index: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Where each one's row starts, and whether there is one."""
    held = (index >= tokens.plain) & (index < tokens.length)
    return tl.load(tokens.residuals + (index - tokens.plain), held, 0).to(tl.pointer_type(tl.uint8)), held


_launch = Relauncher(latent_lists_kernel)
