"""The memory of the layers that share a page table: it grows, drops what a window has passed, and moves with beams."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from fp4_backend.cache.reference.ring import find_entries
from fp4_backend.cache.tensors import PagedCache, RingIndex
from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch, PlannedBatch
from fp4_backend.common.device import upload
from fp4_backend.integrations.transformers.probe import LayerSpec
from fp4_backend.layer import AttentionLayer
from fp4_backend.options import Options
from fp4_backend.planner import StepPlanner
from fp4_backend.smoothing.layer import LayerScales

_SPARE_ONE_IN = 64  # pages taken ahead. Much more would cost the gain of 3 times over 16 bits
_SHRINK_ONE_IN = 4


class Layout(NamedTuple):
    """Each of `rows` sequences has a circle of `width` pages. No page is shared, so each keeps its own anchor."""

    rows: int
    width: int

    def page(self, row: np.ndarray, number: np.ndarray) -> np.ndarray:
        return number % self.width * self.rows + row

    def slot(self, row: np.ndarray, position: np.ndarray) -> np.ndarray:
        return self.page(row, position // PAGE_TOKENS) * PAGE_TOKENS + position % PAGE_TOKENS


class PageGroup:
    """The layers that have one window and one device. Lengths count a sequence's tokens without its padding."""

    def __init__(self, specs: dict[int, LayerSpec], scales: dict[int, LayerScales], options: Options) -> None:
        """`specs` are by their turn in a forward pass, and `scales` by layer index."""
        first = next(iter(specs.values()))
        self.specs, self.scales, self.options = specs, scales, replace(options, share_prefixes=False)
        self.window, self.device = first.window, first.device
        self.layout, self.first_pages = Layout(1, 1), np.zeros(1, np.int64)  # each sequence's oldest that is kept
        self.layers = self._make_layers(1)
        ring = self._empty_ring(self.layout)
        self.planner = StepPlanner(list(self.layers.values()), [ring])
        self._memory: dict[int, torch.Tensor] = {}
        self.caches: dict[int, PagedCache] = {}  # by layer index
        for index, layer in self._writers(self.layers).items():
            size = 1, layer.kind.kv_heads, layer.format.page_bytes + layer.format.summary_bytes
            self._memory[index] = torch.zeros(size, dtype=torch.uint8, device=self.device)
            self.caches[index] = layer.view_cache(self._memory[index], ring)

    def plan(self, cached: np.ndarray, new: np.ndarray, rows: np.ndarray) -> PlannedBatch:
        """Makes room for each sequence's `new` tokens. The step has the sequences `rows`, in that order."""
        lengths = cached + new
        pages = -(-lengths // PAGE_TOKENS)
        needed = int((pages - self.first_pages).max())
        if not needed <= self.layout.width <= needed + needed // _SHRINK_ONE_IN + 2:
            self.rearrange(np.arange(len(cached)), cached, needed + needed // _SPARE_ONE_IN)
        table = torch.from_numpy(self.layout.page(rows[:, None], np.arange(pages.max())))
        batch = PagedBatch.from_lengths(new[rows].tolist(), lengths[rows].tolist(), table)
        # Made on the host and sent without waiting.
        names = "query_offsets", "kv_lens", "page_table", "slots"
        sent = {name: upload(getattr(batch, name).numpy(), self.device) for name in names}
        return self.planner.plan(replace(batch, **sent))  # type: ignore[arg-type]

    def release(self, lengths: np.ndarray) -> None:
        """Gives up the pages that no token after `lengths` will see."""
        self.first_pages = self._first_seen(lengths)

    def can_resume(self, lengths: np.ndarray) -> bool:
        return bool((self._first_seen(lengths) >= self.first_pages).all())

    def rearrange(self, sources: np.ndarray, lengths: np.ndarray, width: int | None = None) -> None:
        """Sequence `r` becomes a copy of `sources[r]`, which has `lengths[r]` tokens. Layers move one at a time."""
        old, new = self.layout, Layout(len(sources), width or self.layout.width)
        first_pages = self.first_pages[sources]
        numbers, origins = first_pages + np.arange(new.width)[:, None], np.empty(new.rows * new.width, np.int64)
        origins[new.page(np.arange(new.rows), numbers)] = old.page(sources, numbers)
        pages = upload(origins, self.device)
        ring, ring_rows = self._moved_ring(new, sources, lengths)
        layers = self.layers if new.rows == old.rows else self._make_layers(new.rows)
        for index, layer in self._writers(layers).items():
            layer.residuals.copy_(self.caches[index].residuals[ring_rows])
            self._memory[index] = self._memory[index][pages]
            self.caches[index] = layer.view_cache(self._memory[index], ring)
        self.layout, self.first_pages, self.layers = new, first_pages, layers
        self.planner = StepPlanner(list(layers.values()), [ring])

    def _first_seen(self, lengths: np.ndarray) -> np.ndarray:
        if self.window is None:
            return np.zeros_like(lengths)
        return np.maximum(lengths - self.window + 1, 0) // PAGE_TOKENS

    def _moved_ring(self, new: Layout, sources: np.ndarray, lengths: np.ndarray) -> tuple[RingIndex, torch.Tensor]:
        """An index in which sequence `r` has row `r`, and the old row whose residuals go there."""
        old_ring, ring, rows = self.planner.ring, self._empty_ring(new), np.arange(new.rows)
        last = lengths[:, None] - 1
        positions = last - (last - np.arange(ring.depth)) % ring.depth  # each entry's latest
        is_kept = positions >= self.first_pages[sources, None] * PAGE_TOKENS
        slots = upload(np.where(is_kept, new.slot(rows[:, None], positions), -1), self.device)
        held, found_in = find_entries(old_ring, upload(self.layout.slot(sources[:, None], positions), self.device))
        old_rows = found_in.gather(1, upload(last % ring.depth, self.device))
        ring.entry_slots.copy_(slots.where(held & (found_in == old_rows), -1))
        ring.page_rows.copy_(upload(np.tile(rows, new.width), self.device))
        ring.last_pages.copy_(upload(new.page(rows, last[:, 0] // PAGE_TOKENS), self.device))
        ring.last_used.copy_(upload(lengths > 0, self.device))
        return ring, old_rows[:, 0]

    def _empty_ring(self, layout: Layout) -> RingIndex:
        """With a cell for each page and no more. The usual 2 MiB are 7% of a small model's cache at 4k tokens."""
        ring = RingIndex.allocate(layout.rows, ring_tokens=self.options.ring_tokens, device=self.device)
        return replace(ring, page_rows=ring.page_rows.new_zeros(layout.rows * layout.width))

    def _make_layers(self, rows: int) -> dict[int, AttentionLayer]:
        layers: dict[int, AttentionLayer] = {}
        writers: dict[int, AttentionLayer] = {}
        for turn, spec in self.specs.items():
            scales, (scale, soft_cap) = self.scales[spec.layer_index], spec.scoring
            layers[turn] = AttentionLayer(
                spec.heads,
                spec.kv_heads,
                spec.head_size,
                max_requests=rows,
                device=self.device,
                options=self.options,
                scale=scale,
                window=self.window,
                soft_cap=soft_cap,
                sinks=spec.sinks,
                smoothing=scales.key_scales,
                value_smoothing=scales.value_scales,
                shares_with=writers.get(spec.layer_index),
                value_size=spec.value_size,
            )
            writers.setdefault(spec.layer_index, layers[turn])
        return layers

    def _writers(self, layers: dict[int, AttentionLayer]) -> dict[int, AttentionLayer]:
        return {self.specs[turn].layer_index: layer for turn, layer in layers.items() if layer.owner is layer}
