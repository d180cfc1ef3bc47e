"""All-FP4 attention's recipe, and its plan: a prefill plan whose segments hold every key that a unit sees.

A segment starts with the page of the first key that is seen, and its tiles count from there.
"""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import torch

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.selection import SHARE_UNIT, fixed_share
from fp4_backend.common.tuning import tuning_table
from fp4_backend.dense.prefill.plan import PrefillPlan, PrefillSettings, PrefillShape, Table, prefill_settings_from
from fp4_backend.options import NATIVE_REPAIR, NATIVE_TERMS, Options

HEAD_SIZES = (64, 128)
TILE_ROWS = TILE_TOKENS = 128  # Blackwell's block-scaled MMA takes 128 rows
SUBTILE_TOKENS = 64  # the keys that are scored at once, and whose weights share a row factor; a whole tile would spill
TILE_PAGES = TILE_TOKENS // PAGE_TOKENS
SMOOTHING_SAMPLES = 64  # of a unit's keys, and of its query rows
SMOOTHING_DEPTH, MAX_SMOOTHING_LEVEL = 20, 8  # in doublings: of the powers that count, and of a scale
SAMPLED_ROWS, SAMPLED_KEYS = 16, 8  # of a tile
KEY_STEP = TILE_TOKENS // SAMPLED_KEYS  # samples lie mid-step, so an attention sink, which needs no repair, is none
ROW_STEP = 139  # between sampled rows, around the tile: a prime, so that they differ and meet every head of a group
TERMS = (2, 3, 4)
SELECTORS_PER_MULTIPROCESSOR = 4


class Repair(NamedTuple):
    """Of one product."""

    shares: tuple[float, ...]  # of the tiles: one for all KV heads, or one for each
    terms: int

    @property
    def terms_used(self) -> int:
        return self.terms if any(map(fixed_share, self.shares)) else 1

    def fixed_shares(self, kv_heads: int) -> list[int]:
        return list(map(fixed_share, self.shares)) * (kv_heads // len(self.shares))


@dataclass(frozen=True)
class Recipe:
    scores: Repair = Repair((NATIVE_REPAIR,), NATIVE_TERMS)  # noqa: RUF009 - a tuple
    values: Repair = Repair((NATIVE_REPAIR,), NATIVE_TERMS)  # noqa: RUF009
    smooth_keys: bool = True

    @classmethod
    def from_options(cls, options: Options) -> Self | None:
        repair = Repair((options.native_repair,), options.native_terms)
        return cls(repair, repair) if options.native_prefill else None

    def max_selected(self, tiles: int) -> int:
        return budget(tiles, fixed_share(max(self.scores.shares + self.values.shares)))


class Round(NamedTuple):
    """What a round's kernels read of the plan. It is on the device, so that no value makes them compile again."""

    first_unit: int
    units: int
    first_page: int
    tiles: int
    first_task: int
    tasks: int
    most_tiles: int  # of a segment
    slots: int  # the most tiles that a task selects for one product
    first_request: int
    requests: int
    window: int
    causal: int
    exact_chunks: int
    smooth_keys: int


@dataclass(frozen=True)
class NativePlan:
    shape: PrefillShape
    recipe: Recipe
    tasks: PrefillPlan | None = None  # None for the reference, like all below
    rounds: tuple[Round, ...] = ()
    table: torch.Tensor | None = None  # int32 [round, column]: a Round, then each KV head's two shares, and padding


def budget(tiles: int, fixed_shares: int) -> int:
    """Any share above 0 repairs a tile."""
    return -(-tiles * fixed_shares // SHARE_UNIT)


def list_rounds(plan: PrefillPlan, recipe: Recipe) -> tuple[Round, ...]:
    shape, layout, rows = plan.shape, plan.layout, Table(*range(len(Table._fields)))
    pages, tasks = (np.diff(layout.table[row]).repeat(shape.kv_heads) for row in (rows.pages_before, rows.tasks_before))
    pages_before, tasks_before = np.append(0, pages.cumsum()).tolist(), np.append(0, tasks.cumsum()).tolist()
    later = np.searchsorted(pages_before, np.arange(1, layout.rounds) * layout.round_pages, "right") - 1
    starts, requests = [0, *later.tolist(), len(pages)], shape.span.requests
    common = requests.start, len(requests), shape.window, shape.causal, shape.exact_chunks, recipe.smooth_keys

    def describe(first: int, stop: int) -> Round:
        most_tiles = int(pages[first:stop].max(initial=0)) // TILE_PAGES
        segments = pages_before[first], (pages_before[stop] - pages_before[first]) // TILE_PAGES
        work = tasks_before[first], tasks_before[stop] - tasks_before[first]
        return Round(first, stop - first, *segments, *work, most_tiles, recipe.max_selected(most_tiles), *common)

    return tuple(map(describe, starts, starts[1:]))


def round_table(rounds: tuple[Round, ...], recipe: Recipe, kv_heads: int) -> np.ndarray:
    """Rows are 16-byte aligned."""
    shares = (
        np.column_stack([recipe.scores.fixed_shares(kv_heads), recipe.values.fixed_shares(kv_heads)]).ravel().tolist()
    )
    padding = [0] * (-(len(Round._fields) + len(shares)) % 4)
    return np.array([[*this, *shares, *padding] for this in rounds], np.int32)


@cache
def native_settings(gpu: DeviceInfo) -> PrefillSettings:
    kernel = tuning_table()["prefill"]["native"]["blackwell" if gpu.multiplies_fp4 else "emulated"]
    return prefill_settings_from(gpu, {**kernel, "packed": True}, tuned=False)
