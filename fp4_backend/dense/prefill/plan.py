"""A step's prefills as task lists, and the host's share of making them: arithmetic on whole arrays.

A unit is one KV head of one request. A task is a tile of a unit's query rows, which run over tokens
and, within a token, over the heads of the group. A unit's cached keys and values are unpacked into
its segment of the workspace, and a round is as many units as the workspace holds.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from fp4_backend.cache.formats import padded_size
from fp4_backend.common.batch import PAGE_TOKENS, HostLengths, Span
from fp4_backend.common.device import HOPPER, DeviceInfo, KernelChoice, choose_kernels
from fp4_backend.common.scoring import NO_WINDOW
from fp4_backend.common.tuning import tuning_table
from fp4_backend.dense.prefill.distant import formats as distant
from fp4_backend.options import Kernels, PrefillBits

TILE_COST, TASK_COST = 4, 3  # of a tile of keys; of loading a task's queries and storing its output
MIN_SPLIT_TILES = 4  # a shorter split would not pay for its partial result


@dataclass(frozen=True)
class PrefillSettings:
    tuned: bool  # for the Hopper kernel, or else the portable one
    rows: int  # of a task
    tile_tokens: int
    stages: int
    warps: int  # that share a task's rows
    workers: int  # programs on the whole GPU
    round_bytes: int
    head_group_bytes: int
    query_stages: int = 1
    packed: bool = False  # for the all-FP4 kernel, whose segments hold the chunk's keys too, in whole tiles
    eight_bit_keys: int | None = None  # from which a request takes 8 bits; None for the kernel that has only 16

    @property
    def bits(self) -> PrefillBits:
        return 16 if self.eight_bit_keys is None else 8


@cache
def prefill_settings(gpu: DeviceInfo, head_size: int, tuned: bool, window: int = NO_WINDOW) -> PrefillSettings:
    table, width = tuning_table()["prefill"], str(padded_size(head_size))
    entry = table["hopper" if tuned else "portable"][width]
    if tuned and window <= table["short_window"]:
        entry = entry | table["hopper_short_window"].get(width, {})
    return prefill_settings_from(gpu, entry, tuned)


def kernels_for_heads(gpu: DeviceInfo, head_size: int, kernels: Kernels = "auto") -> KernelChoice:
    """To report. The largest heads take the portable prefill on Hopper too."""
    choice = choose_kernels(gpu, kernels)
    return replace(choice, tuned_prefill=prefill_settings(gpu, head_size, choice.tuned_prefill).tuned)


def prefill_settings_from(gpu: DeviceInfo, entry: dict[str, Any], tuned: bool) -> PrefillSettings:
    table, kernel = tuning_table()["prefill"], dict(entry)
    workers = kernel.pop("programs") * gpu.multiprocessors
    sizes = {"round_bytes": table["round_mib"] << 20, "head_group_bytes": table["head_group_mib"] << 20}
    return PrefillSettings(kernel.pop("tuned", tuned), workers=workers, **kernel, **sizes)


class Table(NamedTuple):
    """The rows of a plan's table, which has a column a request. The sums are of one KV head, and start with 0."""

    query_lens: int
    kv_lens: int
    tasks_before: int
    pages_before: int  # of segments, through all rounds
    keys_before: int


class Split(NamedTuple):
    """The columns of a task list. A split is a whole task, or a range of its key tiles."""

    request: int
    kv_head: int
    first_row: int
    segment: int  # its first page in the workspace
    segment_pages: int
    first_tile: int  # counted back from the diagonal
    stop_tile: int
    partial: int  # where its result goes; negative for a whole task, which stores the output itself
    cost: int


class CutTask(NamedTuple):
    """The columns of the list that the combine works through. An unused row has no splits."""

    request: int
    kv_head: int
    first_row: int
    first_partial: int
    num_splits: int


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
    causal: bool = True  # only all-FP4 attention can be otherwise


class Layout(NamedTuple):
    table: np.ndarray  # int64 [Table, request + 1]
    tasks: int
    rounds: int
    round_pages: int  # a unit joins the round in which its segment ends, which may add a segment to that
    workspace_pages: int
    may_cut: bool


@dataclass(frozen=True)
class PrefillPlan:
    """Nothing writes to a plan, so any number of layers, steps and graphs may share one."""

    shape: PrefillShape
    layout: Layout
    table: torch.Tensor
    splits: torch.Tensor  # int32 [split, Split], a worker's side by side
    offsets: torch.Tensor  # int32 [round, worker + 1], into `splits`
    cut_tasks: torch.Tensor | None  # int32 [round, worker, CutTask]; None where no task is ever cut

    @property
    def workers(self) -> int:
        return self.offsets.shape[1] - 1

    def covers(self, lengths: HostLengths | None) -> bool:
        """As far as the host can tell."""
        if lengths is None:
            return True
        requests, planned = self.shape.span.requests, self.layout.table[:, :-1]
        query_lens, kv_lens = (lens[requests.start : requests.stop] for lens in lengths)
        if query_lens.tobytes() != planned[0].tobytes():
            return False
        return kv_lens.tobytes() == planned[1].tobytes() or bool((kv_lens <= planned[1]).all())

    def imbalance(self) -> float:
        """The heaviest worker's cost over a bound that no schedule beats, summed over rounds. Waits for the GPU."""
        column = dict(zip(Split._fields, self.splits.cpu().long().numpy().T, strict=True))
        heaviest, bound = 0, 0.0
        for offsets in self.offsets.cpu().numpy():
            this = slice(offsets[0], offsets[-1])
            costs = column["cost"][this]
            heaviest += np.diff(np.append(0, costs.cumsum())[offsets - offsets[0]]).max()
            uncut_total = costs.sum() - TASK_COST * np.count_nonzero(column["first_tile"][this])
            bound += max(uncut_total / self.workers, costs.max(initial=0) if self.cut_tasks is None else 0)
        return float(heaviest / bound)


def with_bits(shape: PrefillShape, gpu: DeviceInfo, bits: PrefillBits) -> PrefillShape:
    """The same shape, unless 8 bits are wanted and can serve it."""
    is_served = shape.head_size == distant.HEAD_SIZE and shape.window == NO_WINDOW and shape.exact_chunks
    if bits == 16 or not is_served or gpu.capability not in (HOPPER, None):
        return shape
    least_keys = tuning_table()["prefill"]["eight_bit_keys"]
    return replace(shape, settings=replace(shape.settings, eight_bit_keys=least_keys, tile_tokens=distant.TILE_TOKENS))


def workspace_bound(settings: PrefillSettings, head_size: int, most_cached: int) -> int:
    """In bytes: a round and one more segment, and the FP32 partial results of as many cuts as there are workers."""
    pages = pages_in(settings.round_bytes, head_size) + most_cached // PAGE_TOKENS + 2
    width = padded_size(head_size)
    return 4 * (pages * PAGE_TOKENS * width + 2 * settings.workers * settings.rows * (width + 1))


def lay_out(shape: PrefillShape, lengths: HostLengths) -> Layout:
    """Few NumPy calls, since each takes microseconds whatever its size; `max` takes more than `argmax`."""
    settings, (query_lens, kv_lens) = shape.settings, lengths
    cached = kv_lens - query_lens * (query_lens > 1) if shape.exact_chunks and not settings.packed else kv_lens
    visible, longest = kv_lens, int(kv_lens[kv_lens.argmax()])
    if longest > shape.window:
        hidden = np.maximum(kv_lens - query_lens - (shape.window - 1), 0)
        # What a window leaves may start anywhere in a page, depending on the true length.
        visible, cached = kv_lens - hidden, np.minimum(cached, cached - hidden + (PAGE_TOKENS - 1))
    tasks = (query_lens * shape.group + (settings.rows - 1)) // settings.rows
    segments = (cached + (PAGE_TOKENS - 1)) // PAGE_TOKENS
    if settings.packed:
        segments += -segments % (settings.tile_tokens // PAGE_TOKENS)
    most_cached = largest_segment = int(segments[segments.argmax()])
    if settings.eight_bit_keys is not None:
        segments = distant.segment_pages(segments, kv_lens, settings.eight_bit_keys)
        largest_segment = int(segments[segments.argmax()])

    table = np.zeros((len(Table._fields), len(kv_lens) + 1), np.int64)
    table[0, :-1], table[1, :-1] = lengths
    for row, counts in enumerate((tasks, segments, visible), Table._fields.index("tasks_before")):
        np.add.accumulate(counts, out=table[row, 1:])
    totals = Table(*table[:, -1].tolist())
    pages = totals.pages_before * shape.kv_heads
    rounds = max(-(-pages // pages_in(settings.round_bytes, shape.head_size)), 1)
    round_pages = -(-pages // rounds)

    # A fresh prompt has tasks of every length, which balance uncut unless there are too few.
    share = int(tasks.dot(visible)) * shape.kv_heads // (2 * settings.workers)
    indivisible = min(max(most_cached * PAGE_TOKENS, longest - share), shape.window)
    may_cut = indivisible >= 2 * MIN_SPLIT_TILES * settings.tile_tokens
    workspace_pages = min(round_pages + largest_segment, pages)
    return Layout(table, totals.tasks_before * shape.kv_heads, rounds, round_pages, workspace_pages, may_cut)


def pages_in(num_bytes: int, head_size: int) -> int:
    """Of 16-bit keys and values."""
    return max(num_bytes // (PAGE_TOKENS * padded_size(head_size) * 4), 1)
