"""A step's prefills as task lists, and the host's share of making them: arithmetic on whole arrays.

A unit is one KV head of one request. A task is a tile of a unit's query rows, which run over tokens
and, within a token, over the heads of the group. A unit's cached keys and values are unpacked into
its room in the workspace, and a round is as many units as the workspace holds.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from fp4_backend.formats import PAGE_TOKENS
from fp4_backend.metadata.varlen import HostLengths, Span
from fp4_backend.tuning import PrefillSettings

TILE_COST, TASK_COST = 4, 3  # of a tile of keys; of loading a task's queries and storing its output
MIN_PART_TILES = 4  # a shorter part would not pay for its partial result


class Unit(NamedTuple):
    """The columns of a plan's table of units. A last row closes the running sums."""

    request: int
    kv_head: int
    query_len: int
    kv_len: int
    first_task: int
    first_page: int  # of its room, counted through all rounds
    head_group: int


class Part(NamedTuple):
    """The columns of a task list. A part is a whole task, or a range of its key tiles."""

    request: int
    kv_head: int
    first_row: int
    room: int  # its first page in the workspace
    room_pages: int
    first_tile: int  # counted back from the diagonal
    stop_tile: int
    partial: int  # where its result goes; negative for a whole task, which stores the output itself


class CutTask(NamedTuple):
    """The columns of the list that the combine works through. An unused row has no parts."""

    request: int
    kv_head: int
    first_row: int
    first_partial: int
    parts: int


@dataclass(frozen=True)
class PrefillShape:
    """All that a plan depends on beside the lengths."""

    span: Span
    kv_heads: int
    group: int
    head_size: int
    window: int
    exact_chunks: bool
    settings: PrefillSettings


class Layout(NamedTuple):
    units: np.ndarray  # int64 [unit + 1, Unit]
    round_starts: np.ndarray  # [round + 1], in units
    lengths: HostLengths
    may_cut: bool


class Round(NamedTuple):
    units: range
    tasks: int
    pages: int


@dataclass(frozen=True)
class PrefillPlan:
    """Nothing writes to a plan, so any number of layers, steps and graphs may share one."""

    shape: PrefillShape
    rounds: tuple[Round, ...]
    lengths: torch.Tensor  # int64 [request, (query_len, kv_len)], as planned
    units: torch.Tensor  # int64 [unit + 1, Unit], then the unit that starts each round
    parts: torch.Tensor  # int32 [part, Part]
    offsets: torch.Tensor  # int32 [round, worker + 1], into `parts`
    cut_tasks: torch.Tensor | None  # int32 [round, worker, CutTask]; None where no task is ever cut
    task_costs: torch.Tensor  # int32, by task
    part_costs: torch.Tensor  # int32, beside `parts`

    @property
    def workers(self) -> int:
        return self.offsets.shape[1] - 1

    def imbalance(self) -> float:
        """The heaviest worker's cost over a bound that no schedule beats, summed over rounds. Waits for the GPU."""
        ends = torch.nn.functional.pad(self.part_costs.cpu().cumsum(0), (1, 0))[self.offsets.cpu().long()]
        bound = 0.0
        for costs in self.task_costs.cpu().split([this.tasks for this in self.rounds]):
            indivisible = costs.max().item() if self.cut_tasks is None else 0
            bound += max(costs.sum().item() / self.workers, indivisible)
        return ends.diff().amax(1).sum().item() / bound


def workspace_pages(settings: PrefillSettings, head_size: int, longest: int) -> int:
    """The most that a round takes, where a request sees at most `longest` cached tokens."""
    return _pages_in(settings.round_bytes, head_size) + longest // PAGE_TOKENS + 2


def lay_out(shape: PrefillShape, lengths: HostLengths) -> Layout:
    """Orders the units longest first, and shares them among rounds and head groups."""
    settings, kv_heads = shape.settings, shape.kv_heads
    query_lens, kv_lens = lengths
    order = np.argsort(-kv_lens, kind="stable")
    order = order[query_lens[order] > 0]
    query_lens, kv_lens = query_lens[order], kv_lens[order]
    prefix_lens = kv_lens - query_lens
    first_keys = np.maximum(prefix_lens - shape.window + 1, 0)
    cached_stops = np.where(query_lens > 1, prefix_lens, kv_lens) if shape.exact_chunks else kv_lens
    # A window takes a page more when it does not start with one, which depends on the true length.
    rooms = -(-np.minimum(cached_stops, cached_stops - first_keys + PAGE_TOKENS - 1) // PAGE_TOKENS)
    tasks = -(-query_lens * shape.group // settings.rows)

    units = np.zeros((len(order) * kv_heads + 1, len(Unit._fields)), np.int64)
    column = Unit(*units.T)
    for name, by_request in ("request", order + shape.span.requests.start), ("query_len", query_lens), ("kv_len", kv_lens):
        getattr(column, name)[:-1] = by_request.repeat(kv_heads)
    column.kv_head[:-1].reshape(-1, kv_heads)[:] = np.arange(kv_heads)
    tasks.repeat(kv_heads).cumsum(out=column.first_task[1:])
    rooms.repeat(kv_heads).cumsum(out=column.first_page[1:])
    round_starts = _round_starts(column.first_page, _pages_in(settings.round_bytes, shape.head_size))

    # Counted from the end, so that the last group is a full one, with short tasks enough to level the workers.
    keys_so_far = (kv_lens - first_keys).repeat(kv_heads).cumsum()
    group_tokens = _pages_in(settings.head_group_bytes, shape.head_size) * PAGE_TOKENS
    column.head_group[:-1] = keys_so_far[-1] // group_tokens - (keys_so_far[-1] - keys_so_far) // group_tokens
    if len(round_starts) > 2:
        column.head_group[:-1] += np.arange(len(round_starts) - 1).repeat(np.diff(round_starts))

    # A fresh prompt has tasks of every length, which balance uncut unless there are too few.
    share = tasks @ np.minimum(prefix_lens + query_lens // 2, shape.window) * kv_heads / settings.workers
    indivisible = max(min(prefix_lens.max(), shape.window), min(kv_lens[0], shape.window) - share)
    return Layout(units, round_starts, lengths, bool(indivisible >= 2 * MIN_PART_TILES * settings.tile_tokens))


def _round_starts(first_pages: np.ndarray, budget: int) -> np.ndarray:
    """Rounds of even size. A unit joins the round in which its room ends, so a round is at most one room over."""
    total, units = int(first_pages[-1]), len(first_pages) - 1
    if total <= budget:
        return np.array([0, units])
    size = -(-total // -(-total // budget))
    later = first_pages[1:].searchsorted(np.arange(size, total, size), side="right")
    return np.unique(np.concatenate([[0], later, [units]]))


def _pages_in(num_bytes: int, head_size: int) -> int:
    """Of 16-bit keys and values."""
    return max(num_bytes // (PAGE_TOKENS * head_size * 4), 1)
