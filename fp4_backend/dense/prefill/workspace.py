"""Unpacking cached prefixes, once for all of a chunk's queries, into keys and values like the model's own.

Unpacking for every tile of queries would make a 2k chunk four times as slow.
"""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.formats import padded_size
from fp4_backend.cache.kernels.layout import PAGE, TILE, CacheArgs, cache_args, page_block, part_size, terms_start
from fp4_backend.cache.kernels.quantize import round_to_bfloat16
from fp4_backend.cache.kernels.rotation import hadamard_signs, rotate_parts, unsmooth
from fp4_backend.cache.kernels.unpack import load_rows
from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.launch import Relauncher, follow_previous_kernel
from fp4_backend.common.kernels.mask import Mask, cached_range
from fp4_backend.common.kernels.rows import padded
from fp4_backend.common.kernels.softmax import INTERPRETED
from fp4_backend.dense.prefill.plan import PrefillPlan
from fp4_backend.dense.prefill.units import Round, round_of, segment_at, share_of_round, units_of

_LARGEST_FP16 = tl.constexpr(torch.finfo(torch.float16).max)
_LINE_BYTES = tl.constexpr(128)


def allocate_workspace(pages: int, query: torch.Tensor) -> torch.Tensor:
    """[row, key or value, dim]."""
    return query.new_empty(pages * PAGE_TOKENS, 2, query.shape[2])


def unpack_tiling(head_size: int) -> tuple[int, int, int]:
    """Measured on an H200: tokens at once, programs on a multiprocessor, and the registers that leave them room."""
    return (PAGE_TOKENS, 3, 168) if head_size <= 128 else (PAGE_TOKENS * 128 // head_size, 2, 255)


def unpack_prefixes(
    workspace: torch.Tensor,
    cache: PagedCache,
    batch: PagedBatch,
    plan: PrefillPlan,
    this_round: int,
    gpu: DeviceInfo,
) -> None:
    tokens, programs, registers = unpack_tiling(padded_size(cache.head_size))
    _launch(
        (min(plan.layout.workspace_pages, programs * gpu.multiprocessors),),
        workspace.device,
        workspace,
        cache_args(cache),
        round_of(plan, batch, this_round),
        plan.shape.window,
        int(plan.shape.exact_chunks),
        RING_DEPTH=cache.ring.depth,
        TOKENS=tokens,
        DEPENDENT_LAUNCH=gpu.has_dependent_launch,
        num_warps=4,
        maxnreg=registers,
        launch_pdl=gpu.has_dependent_launch,
    )


@triton.jit(do_not_specialize=["work", "window", "exact_chunks"])
def unpack_kernel(
    workspace: tl.tensor,
    cache: CacheArgs,
    work: Round,
    window: tl.tensor,
    exact_chunks: tl.tensor,
    RING_DEPTH: tl.constexpr,
    TOKENS: tl.constexpr,
    DEPENDENT_LAUNCH: tl.constexpr,
) -> None:
    """A program takes neighbouring pages, so that it builds the rotation and looks up a request seldom."""
    signs = hadamard_signs(min(part_size(cache.head_size), 128))
    follow_previous_kernel(DEPENDENT_LAUNCH)
    units = units_of(work)
    round_start, index, last_index = share_of_round(units, work.number)
    while index < last_index:
        unit, segment, segment_pages = segment_at(units, round_start, index)
        next_index = tl.minimum(segment + segment_pages, last_index)
        request, kv_head = work.first_request + unit.request, unit.kv_head
        kv_len, pages = tl.load(work.kv_lens + request), work.page_table + request.to(tl.int64) * work.table_stride
        query_len = tl.load(work.query_offsets + request + 1) - tl.load(work.query_offsets + request)
        start, stop = cached_range(query_len, kv_len, Mask(window, exact_chunks))
        shift = (segment - start // PAGE) * PAGE  # from a position to its row of the workspace
        stop = tl.minimum(stop, next_index * PAGE - shift)

        first = index * PAGE - shift
        while first < stop:
            page = tl.load(pages + first // PAGE)
            next_page = tl.load(pages + tl.minimum(first + PAGE, stop - 1) // PAGE)
            prefetch_page(cache, page_block(cache, next_page, kv_head))
            if first + TOKENS > kv_len - RING_DEPTH:
                rows = load_rows(cache, page, kv_head, first, kv_len, TOKENS, RING_DEPTH)
            else:
                rows = load_rows(cache, page, kv_head, first, kv_len, TOKENS, 0)
            store_rows(workspace, first + shift, rows, signs, cache, kv_head)
            first += TOKENS
        index = next_index


@triton.jit
def store_rows(
    workspace: tl.tensor,
    first_row: tl.tensor,
    rows: tl.tuple,
    signs: tl.tensor,
    cache: CacheArgs,
    kv_head: tl.tensor,
) -> None:
    """Of what `load_rows` gives. Values are padded like the keys."""
    keys, key_factors, values, value_factors = rows
    WIDTH: tl.constexpr = keys.shape[1]
    targets = workspace + first_row.to(tl.int64) * (2 * WIDTH)
    values = unsmooth(values.to(tl.float32) * value_factors[:, None], cache.value_smoothing, kv_head)
    store_side(targets + WIDTH, values, WIDTH)
    for first in tl.static_range(cache.value_size, WIDTH, cache.value_size):
        store_side(targets + WIDTH + first, tl.zeros_like(values), WIDTH)
    keys = unsmooth(rotate_parts(keys, signs, cache.head_size), cache.smoothing, kv_head, cache.head_size)
    store_side(targets, keys * (key_factors * part_size(cache.head_size) ** -0.5)[:, None], WIDTH)


@triton.jit
def prefetch_page(cache: CacheArgs, page: tl.tensor) -> None:
    anchor = terms_start(PAGE // TILE, cache.head_size + cache.value_size, PAGE)
    last_byte = anchor + 2 * cache.head_size - 1
    prefetch_lines(page + tl.minimum(tl.arange(0, padded(cache.head_size)) * _LINE_BYTES, last_byte))


@triton.jit
def prefetch_lines(lines: tl.tensor) -> None:
    if not INTERPRETED:
        tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)


@triton.jit
def store_side(first_row: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr) -> None:
    pointers = first_row + tl.arange(0, rows.shape[0])[:, None] * (2 * WIDTH) + tl.arange(0, rows.shape[1])
    if pointers.dtype.element_ty == tl.float16:  # quantising can take a value just past the range
        rows = tl.clamp(rows, -_LARGEST_FP16, _LARGEST_FP16, tl.PropagateNan.ALL)
    elif INTERPRETED:  # which would truncate
        rows = round_to_bfloat16(rows)
    tl.store(pointers, rows)


_launch = Relauncher(unpack_kernel)
