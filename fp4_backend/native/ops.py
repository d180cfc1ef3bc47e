"""Planning and running all-FP4 attention: for plain sequences, and for the prefills of a paged step."""

from itertools import pairwise

import numpy as np
import torch

from fp4_backend.cache.checks import check_heads
from fp4_backend.cache.params import AttentionParams
from fp4_backend.cache.reference.quantize import rotate
from fp4_backend.common.batch import PAGE_TOKENS, HostLengths, PagedBatch, Span, split_batch
from fp4_backend.common.checks import check_batch
from fp4_backend.common.csr.table import INT32_MAX
from fp4_backend.common.device import HOPPER, DeviceInfo, choose_general, device_for, is_capturing, upload
from fp4_backend.common.scoring import Scoring, window_reach
from fp4_backend.dense import reference
from fp4_backend.dense.prefill.ops import make_plan, prefill_shape
from fp4_backend.dense.prefill.plan import PrefillShape, pages_in, workspace_bound
from fp4_backend.native import plan as native_plan
from fp4_backend.native import reference as native_reference
from fp4_backend.native.plan import NativePlan, Recipe, native_settings
from fp4_backend.options import MAX_SHORT_QUERIES, Kernels


def check_support(head_size: int, gpu: DeviceInfo, remedy: str) -> None:
    if head_size not in native_plan.HEAD_SIZES:
        raise ValueError(f"all-FP4 attention takes head sizes {native_plan.HEAD_SIZES}, not {head_size}; {remedy}")
    if gpu.capability is not None and gpu.capability < HOPPER:
        raise ValueError(f"all-FP4 attention needs a GPU of sm_90 (Hopper) or later, not {gpu.name}; {remedy}")


def plan_sequences(
    shape: PrefillShape, lengths: HostLengths, recipe: Recipe, device: torch.device, kernels: Kernels
) -> NativePlan:
    if choose_general(device_for(device, kernels), kernels) == "reference":
        return NativePlan(shape, recipe)
    if is_capturing(device):
        raise ValueError("all-FP4 attention plans on the host, so a CUDA graph cannot capture it; call it outside")
    tasks = make_plan(shape, lengths, device, balance=True)
    rounds = native_plan.list_rounds(tasks, recipe)
    if any(2 * this.tasks * this.slots > INT32_MAX for this in rounds):
        raise ValueError("these sequences select more tiles than int32 counts; pass fewer queries, or repair fewer")
    return NativePlan(
        shape, recipe, tasks, rounds, upload(native_plan.round_table(rounds, recipe, shape.kv_heads), device)
    )


def attend_to_sequences(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    of_queries: np.ndarray,
    of_keys: np.ndarray,
    scoring: Scoring,
    causal: bool,
    recipe: Recipe,
    out: torch.Tensor,
    lse: torch.Tensor,
    kernels: Kernels,
) -> None:
    """Of [token, head, dim] tensors, which the two arrays of offsets split."""
    device, (_, heads, head_size), kv_heads = query.device, query.shape, key.shape[1]
    gpu, lengths = device_for(device, kernels), HostLengths(np.diff(of_queries), np.diff(of_keys))
    span = Span(range(len(lengths.kv_lens)), range(of_queries[-1]), int(lengths.query_lens.max()))
    layer = kv_heads, heads // kv_heads, head_size, scoring.window, False
    plan = plan_sequences(PrefillShape(span, *layer, native_settings(gpu), causal), lengths, recipe, device, kernels)
    if plan.tasks is None:
        for query_ends, key_ends in zip(pairwise(of_queries), pairwise(of_keys), strict=True):
            queries, keys = slice(*query_ends), slice(*key_ends)
            rows = query[queries], key[keys], value[keys]
            out[queries], lse[queries] = native_reference.attend(*rows, scoring, causal, recipe)
        return
    from fp4_backend.native.kernels.rounds import Offsets, native_attention

    offsets = Offsets(*(upload(array.astype(np.int32), device) for array in (of_queries, of_keys, lengths.kv_lens)))
    native_attention(query, (key, value), None, offsets, plan, scoring, out, lse, gpu)


def plan_native(
    batch: PagedBatch,
    heads: int,
    kv_heads: int,
    head_size: int,
    recipe: Recipe,
    *,
    window: int | None = None,
    exact_chunks: bool = True,
    kernels: Kernels = "auto",
) -> NativePlan | None:
    """A `prefill_plan` that makes `paged_attention` multiply in FP4. None where the step has no prefill to plan."""
    device = batch.kv_lens.device
    gpu = device_for(device, kernels)
    check_batch(batch, device)
    check_heads(heads, kv_heads, head_size)
    check_support(head_size, gpu, "use plan_prefill")
    span, settings = split_batch(batch)[1], native_settings(gpu)
    if not span.tokens or span.max_query_len <= MAX_SHORT_QUERIES:
        return None
    if batch.host_lengths is None:
        raise ValueError("plan_native needs the lengths on the host; pass host_kv_lens to PagedBatch.from_offsets")
    shape = PrefillShape(span, kv_heads, heads // kv_heads, head_size, window_reach(window), exact_chunks, settings)
    return plan_sequences(shape, batch.host_lengths, recipe, device, kernels)


def attend_natively(params: AttentionParams, plan: NativePlan) -> None:
    query, chunk, cache, batch, scoring, out, lse, gpu, _ = params
    tasks = plan.tasks
    fits = tasks is None or (tasks.splits.device == cache.device and tasks.covers(batch.host_lengths))
    if plan.shape != prefill_shape(params, native_settings(gpu)) or not fits:
        raise ValueError("prefill_plan was made for another batch, heads, window or exact_chunks; plan this step")
    if tasks is None:
        _attend_by_reference(params, plan)
        return
    from fp4_backend.native.kernels.rounds import Offsets, native_attention

    offsets = Offsets(batch.query_offsets, batch.query_offsets, batch.kv_lens)
    native_attention(query, chunk, (cache, batch), offsets, plan, scoring, out, lse, gpu)


def native_workspace_bytes(
    heads: int, kv_heads: int, head_size: int, recipe: Recipe, tokens: int, requests: int, visible: int, gpu: DeviceInfo
) -> int:
    """The most that a layer allocates, for up to that many `tokens` and `requests`, each with `visible` keys."""
    settings = native_settings(gpu)
    most_tiles = (visible + PAGE_TOKENS) // native_plan.TILE_TOKENS + 1
    tiles = pages_in(settings.round_bytes, head_size) // native_plan.TILE_PAGES + most_tiles + 1
    tasks = tokens * heads // native_plan.TILE_ROWS + min(requests, tokens) * kv_heads
    packed_tile = native_plan.TILE_TOKENS * (head_size * 9 // 8 + 12)  # two planes, and three numbers a row
    scratch = (
        gpu.multiprocessors * native_plan.SELECTORS_PER_MULTIPROCESSOR * most_tiles * 4 * (native_plan.SAMPLED_ROWS + 1)
    )
    selection = tasks * 2 * (most_tiles + 8 * recipe.max_selected(most_tiles) + 8)
    unpacked = workspace_bound(settings, head_size, most_tiles * native_plan.TILE_TOKENS)
    return unpacked + (tasks + 2 * tiles) * packed_tile + scratch + selection + requests * kv_heads * 12 * head_size


def _attend_by_reference(params: AttentionParams, plan: NativePlan) -> None:
    query, chunk, cache, batch, scoring, out, lse, *_ = params
    offsets, kv_lens = batch.query_offsets.tolist(), batch.kv_lens.tolist()
    for request in plan.shape.span.requests:
        tokens = slice(offsets[request], offsets[request + 1])
        if tokens.start == tokens.stop:
            continue
        # A segment starts with a page.
        first_query = kv_lens[request] - (tokens.stop - tokens.start)
        reach = scoring.window + max(first_query - scoring.window + 1, 0) % PAGE_TOKENS
        keys, values = reference.read_request(chunk, cache, batch.page_table[request], tokens, kv_lens[request], reach)
        keys = rotate(keys) if cache.smoothing is None else rotate(keys) * cache.smoothing
        if query.dtype == torch.float16:  # quantising can take a value just past the range
            keys, values = (rows.clamp(-65504, 65504) for rows in (keys, values))
        rows = keys.to(query.dtype), values.to(query.dtype)
        out[tokens], log_sums = native_reference.attend(query[tokens], *rows, scoring, True, plan.recipe)
        if lse is not None:
            lse[tokens] = log_sums
