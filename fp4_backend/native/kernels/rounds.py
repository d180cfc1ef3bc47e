"""Running an all-FP4 plan. In each round: pack, select, pack the residuals that were selected, attend, and merge."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.csr.kernels import block_csr
from fp4_backend.common.csr.table import Selections
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.combine import Results
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.common.scoring import Scoring
from fp4_backend.dense.prefill.results import merge_cut_tasks
from fp4_backend.dense.prefill.rounds import partials_for
from fp4_backend.dense.prefill.workspace import allocate_workspace, unpack_prefixes
from fp4_backend.native.kernels import packing
from fp4_backend.native.kernels.attention import native_attention_kernel
from fp4_backend.native.kernels.nvfp4 import allocate_planes
from fp4_backend.native.kernels.packing import SLICES, PackedQueries, PackedTiles, Smoothing
from fp4_backend.native.kernels.segments import Source, Step
from fp4_backend.native.kernels.selection import Scratch, Selection, select_tiles_kernel
from fp4_backend.native.plan import (
    SAMPLED_ROWS,
    SELECTORS_PER_MULTIPROCESSOR,
    TILE_ROWS,
    TILE_TOKENS,
    NativePlan,
    Round,
)

_PACKING = {"num_warps": 8, "enable_fp_fusion": False}
_attend, _select_tiles = Relauncher(native_attention_kernel), Relauncher(select_tiles_kernel)
_smooth, _pack_queries = Relauncher(packing.native_smoothing_kernel), Relauncher(packing.pack_queries_kernel)
_pack_tiles = Relauncher(packing.pack_tiles_kernel)


class Offsets(NamedTuple):
    """int32, by sequence."""

    of_queries: torch.Tensor
    of_keys: torch.Tensor  # into the keys and values that are given
    kv_lens: torch.Tensor


def native_attention(
    query: torch.Tensor,
    given: tuple[torch.Tensor, torch.Tensor] | None,
    cached: tuple[PagedCache, PagedBatch] | None,
    offsets: Offsets,
    plan: NativePlan,
    scoring: Scoring,
    out: torch.Tensor,
    lse: torch.Tensor | None,
    gpu: DeviceInfo,
) -> None:
    """Keys and values are `given`, or `cached`, or a cached prefix and a given chunk."""
    tasks, table = plan.tasks, plan.table
    assert tasks is not None and table is not None  # noqa: PT018 - only the reference's plans lack them
    workspace = allocate_workspace(tasks.layout.workspace_pages, query) if cached else None
    key, value = (
        Source(as_rows(given[side]) if given else None, None if workspace is None else as_rows(workspace[:, side:]))
        for side in range(2)
    )
    results = Results(as_rows(out), lse, partials_for(tasks, query))
    aligned = [lengths.clone() if lengths.data_ptr() % 16 else lengths for lengths in offsets]
    for number, this in enumerate(plan.rounds):
        if not this.tasks:
            continue
        if cached and workspace is not None:
            unpack_prefixes(workspace, *cached, tasks, number, gpu)
        work = _Round(Step(table[number], tasks.table, *aligned), this, plan, query, key, value, scoring, gpu)
        work.attend(tasks.splits, tasks.offsets[number], results)
        if tasks.cut_tasks is not None:
            cut_tasks = tasks.cut_tasks[number, : tasks.layout.tasks]
            merge_cut_tasks(results, scoring.sinks, cut_tasks, aligned[0], plan.shape, gpu)


@dataclass(frozen=True)
class _Round:
    step: Step
    sizes: Round
    plan: NativePlan
    query: torch.Tensor
    key: Source
    value: Source
    scoring: Scoring
    gpu: DeviceInfo

    def attend(self, splits: torch.Tensor, offsets: torch.Tensor, results: Results) -> None:
        recipe, settings = self.plan.recipe, self.plan.shape.settings
        terms = recipe.scores.terms_used, recipe.values.terms_used
        smoothing = self._smooth()
        queries, marks = self._pack_queries(smoothing, terms[0] > 1), None
        keys, values = (allocate_planes(self.sizes.tiles, self.query, count > 2) for count in terms)
        by_token = (self._floats(self.sizes.tiles, width) for width in (TILE_TOKENS, TILE_TOKENS, SLICES.value))
        tiles = PackedTiles(keys, values, *by_token)
        for of_values in False, True:
            self._pack_tiles(smoothing, tiles, of_values, None)
        if max(terms) > 1:
            marks, listed = self._select(tiles.energies)
            csr_offsets = _invert(listed, self.sizes.tiles) if max(terms) > 2 else None
            for of_values in False, True:
                if terms[of_values] > 2:
                    self._pack_tiles(smoothing, tiles, of_values, csr_offsets)
        _attend(
            (len(offsets) - 1,),
            self.query.device,
            self.step,
            queries,
            tiles,
            marks,
            splits,
            offsets,
            self.scoring.args.soft_cap,
            self.scoring.sinks,
            *results,
            **self._heads,
            SCORE_TERMS=terms[0],
            VALUE_TERMS=terms[1],
            FP4_HARDWARE=self.gpu.multiplies_fp4,
            num_warps=settings.warps,
            num_stages=settings.stages,
        )

    @property
    def _heads(self) -> dict[str, int]:
        shape = self.plan.shape
        return {"KV_HEADS": shape.kv_heads, "GROUP": shape.group, "HEAD_SIZE": shape.head_size}

    @property
    def _query_rows(self) -> Rows:
        return as_rows(self.query)

    def _floats(self, *shape: int) -> torch.Tensor:
        return self.query.new_empty(shape, dtype=torch.float32)

    def _smooth(self) -> Smoothing:
        smoothing = Smoothing(*self._floats(len(Smoothing._fields), self.sizes.units, self.query.shape[2]))
        arguments = self.step, self._query_rows, self.key, smoothing
        _smooth((self.sizes.units,), self.query.device, *arguments, **self._heads, **_PACKING)
        return smoothing

    def _pack_queries(self, smoothing: Smoothing, with_residual: bool) -> PackedQueries:
        tasks, scale = self.sizes.tasks, self.scoring.args.scale
        packed = PackedQueries(allocate_planes(tasks, self.query, with_residual), *self._floats(3, tasks, TILE_ROWS))
        grid, arguments = (tasks * SLICES.value,), (self.step, self._query_rows, smoothing, packed, scale)
        _pack_queries(grid, self.query.device, *arguments, **self._heads, RESIDUAL=with_residual, **_PACKING)
        return packed

    def _pack_tiles(
        self, smoothing: Smoothing, tiles: PackedTiles, of_values: bool, csr_offsets: torch.Tensor | None
    ) -> None:
        _pack_tiles(
            (self.sizes.tiles * SLICES.value,),
            self.query.device,
            self.step,
            self.value if of_values else self.key,
            smoothing,
            tiles,
            csr_offsets,
            KV_HEADS=self.plan.shape.kv_heads,
            HEAD_SIZE=self.plan.shape.head_size,
            VALUES=of_values,
            **_PACKING | ({"num_warps": self.plan.shape.head_size // 32} if of_values else {}),
        )

    def _select(self, energies: torch.Tensor) -> Selection:
        tasks, most_tiles = self.sizes.tasks, self.sizes.most_tiles
        programs = min(tasks, self.gpu.multiprocessors * SELECTORS_PER_MULTIPROCESSOR)
        selection = Selection(
            self.query.new_empty(tasks, 2, most_tiles, dtype=torch.uint8),
            self.query.new_empty(tasks, 2, self.sizes.slots, dtype=torch.int32),
        )
        _select_tiles(
            (programs,),
            self.query.device,
            self.step,
            self._query_rows,
            self.key,
            energies,
            Scratch(self._floats(programs, most_tiles, SAMPLED_ROWS), self._floats(programs, most_tiles)),
            selection,
            self.scoring.args.scale,
            self.scoring.args.soft_cap,
            **self._heads,
        )
        return selection


def _invert(listed: torch.Tensor, tiles: int) -> torch.Tensor:
    """The offsets of a block CSR whose heads are the two products. As one sequence, every task follows every tile."""
    tasks, _, slots = listed.shape
    kv_lens = listed.new_full((1,), tiles + tasks)
    return block_csr(Selections(listed[None], None, slots, None, kv_lens, 1, 1, tiles)).offsets
