"""One attention layer, with the features that its options ask for. It knows no engine.

Kernel modules are imported on first use, so that CPU tensors need no Triton.
"""

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch

from fp4_backend.cache import formats
from fp4_backend.cache.checks import check_heads, check_pages, check_tensors
from fp4_backend.cache.formats import PageFormat
from fp4_backend.cache.ops import widen_heads
from fp4_backend.cache.params import AttentionParams
from fp4_backend.cache.reference import pages as reference_pages
from fp4_backend.cache.tensors import PagedCache, RingIndex, allocate_residuals
from fp4_backend.common.batch import PlannedBatch, split_batch
from fp4_backend.common.cascade.planner import CascadePlan
from fp4_backend.common.checks import check_rows, check_vector
from fp4_backend.common.device import DeviceInfo, KernelChoice, choose_kernels, device_for, is_capturing
from fp4_backend.common.replay import APPENDS, fixed_operands
from fp4_backend.common.scoring import allocate_lse, make_scoring
from fp4_backend.dense import reference
from fp4_backend.dense.cascade import DenseCascadePlanner, attend_in_cascade
from fp4_backend.dense.decode.plan import DecodePlan
from fp4_backend.dense.decode.repair.counters import RepairCounters
from fp4_backend.dense.decode.repair.plan import repair_workspace_bytes
from fp4_backend.dense.lookahead.ops import LookaheadPlan, look_ahead
from fp4_backend.dense.mixed import MixedPlans
from fp4_backend.dense.ops import attend_to_decodes, attend_to_prefills
from fp4_backend.dense.prefill.plan import prefill_settings, workspace_bound
from fp4_backend.dense.routing import ChunkPlans
from fp4_backend.dense.wide.plan import wide_settings, wide_workspace_bytes
from fp4_backend.native.ops import attend_natively, check_support, native_workspace_bytes
from fp4_backend.native.plan import NativePlan, Recipe
from fp4_backend.options import REPAIR_SHARE, Kernels, Options, PrefillBits
from fp4_backend.sparse import reference as sparse_reference
from fp4_backend.sparse.counters import PageCounters
from fp4_backend.sparse.ops import attend_sparsely, sparse_workspace_bytes
from fp4_backend.sparse.plan import SparsePlan
from fp4_backend.sparse.sparsity import Sparsity


class LayerKind(NamedTuple):
    """Layers that agree on these share their plans."""

    heads: int
    kv_heads: int
    head_size: int  # of keys, as stored
    window: int | None
    exact_chunks: bool
    sparsity: Sparsity | None
    native: Recipe | None
    kernels: Kernels
    shares_prefixes: bool
    prefill_bits: PrefillBits


class DensePlans(NamedTuple):
    decode: DecodePlan | None = None
    prefill: ChunkPlans | NativePlan | None = None
    cascade: CascadePlan | None = None  # which the decodes then take


class AttentionLayer:
    """Causal attention over an FP4 cache. What is fixed for a layer is checked here, once.

    `options` are those of docs/serving.md, but for `smoothing`: give the scales themselves, as FP32
    [KV head, size in `format`]. A layer that `shares_with` another reads that one's cache, and writes none.
    With `both_ways`, a query also sees the later tokens of its range, among those that the planner was given.
    """

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_size: int,
        *,
        max_requests: int,
        device: torch.device | str = "cpu",
        options: Options | Mapping[str, Any] | None = None,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks: torch.Tensor | None = None,
        alibi_slopes: torch.Tensor | None = None,
        smoothing: torch.Tensor | None = None,
        value_smoothing: torch.Tensor | None = None,
        shares_with: "AttentionLayer | None" = None,
        both_ways: bool = False,
        value_size: int | None = None,
    ) -> None:
        self.options = options = options if isinstance(options, Options) else Options.parse(options or {})
        self.device = torch.empty(0, device=device).device  # with its index, as tensors report it
        self.gpu = device_for(self.device, options.kernels)
        self.kernels = choose_kernels(self.gpu, options.kernels)
        self.format = PageFormat.for_heads(head_size, options, value_size)
        self.head_size, stored_size, self.max_requests = head_size, self.format.head_size, max_requests
        check_heads(heads, kv_heads, stored_size, formats.KEY_SIZES)
        self.scoring = make_scoring(heads, head_size, self.device, scale, window, soft_cap, sinks, alibi_slopes)
        self.repair = REPAIR_SHARE if options.repair_share == "off" else options.repair_share
        self.value_size = head_size if value_size is None else value_size
        self.pads = (head_size, self.value_size) != self.format.sizes
        self.counters: PageCounters | None = None  # an evaluation or an engine's metrics may set these
        self.repair_counters: RepairCounters | None = None

        # A window reads few pages as it is.
        sparsity, native = Sparsity.from_options(options) if window is None else None, Recipe.from_options(options)
        # Each of these tells a group's queries apart, by their positions or by the pages that they weigh most.
        reads_apart = window is not None or alibi_slopes is not None or sparsity or options.stored_planes
        shares_prefixes = options.share_prefixes and not reads_apart and self.kernels.general != "reference"
        is_plain = not (window or soft_cap or sparsity or native) and alibi_slopes is None
        bits = options.prefill_bits if is_plain and self.format.value_size == stored_size else 16
        self.kind = LayerKind(
            heads,
            kv_heads,
            stored_size,
            window,
            not shares_with,
            sparsity,
            native,
            options.kernels,
            shares_prefixes,
            bits,
        )
        if alibi_slopes is not None and (sparsity or native or options.stored_planes):
            raise ValueError("alibi_slopes work only with plain dense attention; use the default preset")
        if alibi_slopes is not None and both_ways:
            raise ValueError("alibi_slopes work only with causal attention; leave out both_ways")
        if native is not None:
            check_support(stored_size, self.gpu, "use the default preset, or set native_prefill to false")

        self._operands = fixed_operands(self.kind, self.scoring, self.repair)
        self.owner: AttentionLayer = shares_with or self  # of the cache
        self.both_ways, self._keeps_chunk = both_ways, False
        self._chunk: tuple[torch.Tensor, torch.Tensor] | None = None  # for readers of the cache that look ahead
        self.owner._keeps_chunk |= both_ways and shares_with is not None
        self.smoothing, self.value_smoothing = smoothing, value_smoothing
        if shares_with is None:
            if options.calibration_file and smoothing is None:
                raise ValueError("a layer does not know which of a file's scales are its own; pass them as smoothing")
            for scales in smoothing, value_smoothing:
                if scales is not None:
                    formats.check_smoothing(scales)
            self.residuals = allocate_residuals(max_requests, options.ring_tokens, kv_heads, self.format, self.device)

    @property
    def variant(self) -> Hashable:
        """Layers that agree on this launch the same kernels, so only one of them needs to warm up."""
        scoring, sinks = self.scoring, None if self.scoring.sinks is None else self.scoring.sinks.dtype
        tiles = prefill_settings(self.gpu, self.kind.head_size, self.kernels.tuned_prefill, scoring.window)
        features = scoring.soft_cap, sinks, scoring.slopes is None, self.both_ways
        return self.kind._replace(window=None), self.format.value_size, tiles, *features

    def allocate_cache(self, num_pages: int, ring: RingIndex) -> PagedCache:
        size = self.format.page_bytes + self.format.summary_bytes
        memory = torch.zeros(num_pages, self.kind.kv_heads, size, dtype=torch.uint8, device=self.device)
        return self.view_cache(memory, ring)

    def view_cache(self, memory: torch.Tensor, ring: RingIndex) -> PagedCache:
        """An engine's uint8 [page, KV head, bytes] as the layer's cache. It may have bytes to spare."""
        owner, head_size, planes = self.owner, self.kind.head_size, self.options.stored_planes
        size = self.format.page_bytes
        summaries = memory[..., size : size + self.format.summary_bytes] if owner.kind.sparsity else None
        recipe = owner.smoothing, self.options.refit_keys, summaries, planes, owner.value_smoothing
        return PagedCache(memory[..., :size], owner.residuals, ring, head_size, *recipe, self.format.value_size)

    def make_cascade_planner(self) -> DenseCascadePlanner | None:
        if not self.kind.shares_prefixes:
            return None
        sizes = self.kind[:3], self.max_requests, self.options.ring_tokens
        return DenseCascadePlanner(*sizes, self.device, self.gpu, self.kernels)

    def __call__(
        self,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        cache: PagedCache,
        step: PlannedBatch,
        *,
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        appended: bool = False,
    ) -> torch.Tensor:
        """Append this step's [token, head, dim] keys and values, unless they are `appended`, and attend.

        Without `key` and `value`, everything is read from the cache.
        """
        if cache.residuals is not self.owner.residuals:
            raise ValueError("this cache is another layer's; make one with this layer's allocate_cache or view_cache")
        if self.owner is not self:
            key = value = None  # the cache holds another layer's
        heads = self.kind.heads
        result = out = query.new_empty(len(query), heads, self.value_size) if out is None else out
        for name, rows, size in ("query", query, self.head_size), ("out", out, self.value_size):
            if rows.shape[1:] != (heads, size):
                raise ValueError(f"{name} must be [tokens, {heads}, {size}]")
        if self.pads:
            query, key, value = self._padded(query, key, value)
            out = query.new_empty(len(query), heads, self.format.value_size)
        if self.both_ways:
            query = query.clone() if query.data_ptr() == out.data_ptr() else query
            lse = allocate_lse(query) if lse is None else lse
        call = partial(self._attend, query, key, value, cache, step, out, lse, appended)
        fixed, given = (cache.operands, self._operands), (query, key, value, out, lse)
        step.replays.run(call, fixed, given, appended, is_capturing(self.device))
        if self.both_ways or self._keeps_chunk:
            chunk = None if key is None or value is None else (key, value)
            params = AttentionParams(query, chunk, cache, step, self.scoring, out, lse, self.gpu, self.kernels)
            self._look_ahead(params, step.plans.get(LookaheadPlan))
        return result.copy_(out[..., : self.value_size]) if self.pads else result

    def _padded(
        self, query: torch.Tensor, key: torch.Tensor | None, value: torch.Tensor | None
    ) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]:
        query, key, value = widen_heads(query, key, value, self.value_size, self.kernels)
        if key is not None and value is not None:
            key, value = key[..., : self.format.head_size], value[..., : self.format.value_size]
        return query[..., : self.format.head_size], key, value

    def _look_ahead(self, params: AttentionParams, plan: LookaheadPlan | None) -> None:
        if self._keeps_chunk and params.chunk:  # as copies, since an engine reuses their memory
            self._chunk = plan and (params.chunk[0].clone(), params.chunk[1].clone())
        if self.both_ways and plan:
            look_ahead(params._replace(chunk=params.chunk or self.owner._chunk), plan)

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        cache: PagedCache,
        step: PlannedBatch,
        out: torch.Tensor,
        lse: torch.Tensor | None,
        appended: bool,
    ) -> None:
        plans = step.plans_for(self.kind)
        batch = plans.prefills if isinstance(plans, MixedPlans) else step
        chunk = check_tensors(query, key, value, out, lse, cache, batch)
        writes = chunk is not None and not appended
        check_pages(step, cache.pages, writes=writes)
        if chunk is not None and writes:
            append(*chunk, cache, step.slots[: batch.num_tokens], self.gpu, self.kernels, quarantine=True)

        params = AttentionParams(query, chunk, cache, batch, self.scoring, out, lse, self.gpu, self.kernels)
        as_planned = params.exact_chunks == self.kind.exact_chunks  # a looped model calls again with queries alone
        if isinstance(plans, MixedPlans):
            params = params.keeping_query()  # the decodes' combine clears the rows that it takes for padding
            attend(params._replace(batch=plans.decodes), DensePlans(plans.decode, None, plans.cascade), self.repair)
            attend(params, DensePlans(None, plans.prefill if as_planned else None), self.repair)
        elif isinstance(plans, SparsePlan) and as_planned:
            attend_sparsely(params, plans)
        elif isinstance(plans, SparsePlan):
            attend(params, DensePlans(), self.repair)
        elif plans.prefill is None or (as_planned and not is_capturing(self.device)):  # replays have other lengths
            attend(params, plans, self.repair)
        else:
            attend(params, plans._replace(prefill=None), self.repair)

    def append(self, key: torch.Tensor, value: torch.Tensor, cache: PagedCache, slots: torch.Tensor) -> None:
        """For an engine that writes its cache in a call of its own. A negative slot is skipped."""
        if self.pads:
            key = torch.nn.functional.pad(key, (0, self.kind.head_size - self.head_size))
            value = torch.nn.functional.pad(value, (0, self.format.value_size - self.value_size))
        call = partial(append, key, value, cache, slots, self.gpu, self.kernels, quarantine=True)
        APPENDS.run(call, (cache.operands,), (key, value, slots))

    def workspace_bytes(self, max_tokens: int, max_len: int) -> int:
        """The most that a call allocates, in steps of `max_tokens` on requests of `max_len`."""
        if self.kernels.prefill == "reference":
            return 0
        heads, kv_heads, head_size, window, _, sparsity, native, *_ = self.kind
        seen = min(max_len, (window or max_len) + max_tokens)
        needs = [workspace_bound(prefill_settings(self.gpu, head_size, self.kernels.tuned_prefill), head_size, seen)]
        if self.format.value_size < head_size:  # the prefill kernel's padded copies
            needs[0] += 2 * max_tokens * (heads + 2 * kv_heads) * formats.padded_size(head_size)
        wide = wide_settings(self.gpu, head_size, max_tokens * heads, self.kernels.decode == "gluon")
        needs.append(wide_workspace_bytes(wide, kv_heads, heads // kv_heads, head_size))
        if sparsity is not None:
            needs.append(sparse_workspace_bytes())
        if self.options.stored_planes:
            needs.append(repair_workspace_bytes(heads, kv_heads, -(-max_len // formats.TILE_TOKENS), self.max_requests))
        if native is not None:
            step = max_tokens, self.max_requests, seen
            needs.append(native_workspace_bytes(heads, kv_heads, head_size, native, *step, self.gpu))
        return max(needs)  # each kind of work frees its workspace before the next starts


def append(
    key: torch.Tensor,
    value: torch.Tensor,
    cache: PagedCache,
    slots: torch.Tensor,
    device: DeviceInfo,
    kernels: KernelChoice,
    *,
    quarantine: bool,
) -> None:
    """A page fills from its first slot on, and the tokens of one page follow each other, as in `PagedBatch.slots`."""
    check_vector("slots", slots, torch.int64, 0, cache.device)
    for name, rows, size in ("key", key, cache.head_size), ("value", value, cache.value_size):
        check_rows(name, rows, slots.shape[0], cache.kv_heads, size, cache.device)
    if kernels.general == "reference":
        reference_pages.append(key, value, cache, slots)
        if quarantine:
            reference_pages.count_broken(value, cache.ring, slots)
            reference_pages.quarantine(key, value)
        if cache.summaries is not None:
            sparse_reference.summarize(cache, slots)
    elif slots.shape[0]:
        from fp4_backend.cache.kernels import append as kernel

        kernel.append(key, value, cache, slots, device, quarantine)
        if cache.summaries is not None:
            from fp4_backend.sparse.kernels.summaries import summarize

            summarize(cache, slots, device)


def attend(params: AttentionParams, plans: DensePlans, repair: float) -> None:
    """To every cached token. What has no plan makes its own."""
    decodes, prefills = split_batch(params.batch)
    by_reference = params.kernels.general == "reference"
    if by_reference:
        reference.paged_attention(params, repair, decodes.requests if isinstance(plans.prefill, NativePlan) else None)
    elif plans.cascade is not None:
        attend_in_cascade(params, plans.cascade)
    elif decodes.tokens:
        attend_to_decodes(params, plans.decode, repair)
    if isinstance(plans.prefill, NativePlan):
        attend_natively(params, plans.prefill)
    elif prefills.tokens and not by_reference:
        attend_to_prefills(params, plans.prefill)
