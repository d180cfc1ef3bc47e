"""The sparse prefill's pass over queries on Hopper: the dense kernel's consumers, fed two selected pages at a time."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.common.device import DeviceInfo
from fp4_backend.common.kernels.combine import Partials
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.rows import Rows, as_rows
from fp4_backend.common.kernels.softmax import MINUS_INFINITY
from fp4_backend.dense.prefill.hopper import mainloop
from fp4_backend.dense.prefill.hopper.barriers import as_uniform
from fp4_backend.dense.prefill.hopper.mainloop import Feed
from fp4_backend.dense.prefill.hopper.producer import (
    BUFFER_LAYOUT,
    CONSUMER_ROWS,
    AlignedDescriptor,
    Ring,
    allocate_ring,
    await_empty,
    registers_at_launch,
    whole_lines,
)
from fp4_backend.dense.prefill.plan import prefill_settings
from fp4_backend.sparse.kernels.budget import load_tile_queries
from fp4_backend.sparse.kernels.tiles import SLOTS_AT_ONCE, SelectedPages, add_to_partial, find_selected

_CONSUMERS = gl.constexpr(2)
ROWS = _CONSUMERS.value * CONSUMER_ROWS.value
_BOX_DIMS = gl.constexpr(64)  # the width of the swizzle: only within it do a page's rows lie together in a buffer


def attend(
    grid: tuple[int, int, int],
    query: torch.Tensor,
    workspace: torch.Tensor,
    rest: tuple[object, ...],
    gpu: DeviceInfo,
) -> None:
    """`rest` is the kernel's arguments after the workspace."""
    (_, _, kv_heads), (_, heads, head_size) = grid, query.shape
    shape, box = [workspace.shape[0], 2 * head_size], [PAGE.value, _BOX_DIMS.value]
    _launch(
        grid,
        query.device,
        as_rows(query),
        AlignedDescriptor(workspace, shape, [shape[1], 1], box, BUFFER_LAYOUT.value),
        *rest,
        GROUP=heads // kv_heads,
        HEAD_SIZE=head_size,
        STAGES=prefill_settings(gpu, head_size, tuned=True).stages,
        num_warps=4,
        maxnreg=registers_at_launch(4 * _CONSUMERS.value),
    )


@gluon.jit(
    do_not_specialize=["slots", "first_block", "blocks", "first_token"], do_not_specialize_on_alignment=["tiles"]
)
def selected_pages_kernel(
    query: Rows,
    workspace: tma.tensor_descriptor,
    tiles: gl.tensor,
    selected: gl.tensor,
    slots: gl.tensor,
    first_block: gl.tensor,
    blocks: gl.tensor,
    scale: gl.tensor,
    soft_cap: gl.tensor | None,
    partials: Partials,
    first_token: gl.tensor,
    GROUP: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    lanes = gl.arange(0, SLOTS_AT_ONCE, gl.BlockedLayout([1], [32], [4], [0]))
    selection = find_selected(tiles, selected, slots, first_block, blocks, lanes)
    selection = SelectedPages(selection.tile, selection.pages, as_uniform(selection.count), selection.shift)
    if selection.count <= 0:
        return

    key_ring = allocate_ring(workspace.dtype, STAGES, 2 * PAGE, HEAD_SIZE, 1, _CONSUMERS)
    value_ring = allocate_ring(workspace.dtype, STAGES, 2 * PAGE, HEAD_SIZE, 1, _CONSUMERS)
    fence_async_shared()
    feed = Feed(key_ring, value_ring, scale, soft_cap)
    gl.warp_specialize(
        [
            (_consume, (query, selection, feed, partials, first_token, 0, GROUP)),
            (_consume, (query, selection, feed, partials, first_token, 1, GROUP)),
            (_load_pairs, (workspace, selection, key_ring, value_ring)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[232, 40],
    )


@gluon.jit
def _consume(
    query: Rows,
    selection: SelectedPages,
    feed: Feed,
    partials: Partials,
    first_token: gl.tensor,
    NUMBER: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    HEAD_SIZE: gl.constexpr = feed.key_ring.buffers.shape[2]
    line, dim = mainloop.indices(gl.zeros([CONSUMER_ROWS, HEAD_SIZE], gl.int32, whole_lines(4)), NUMBER)
    rows = load_tile_queries(query, selection.tile, gl.program_id(2), line[:, None], dim[None, :], GROUP)
    queries = gl.allocate_shared_memory(rows.dtype, rows.shape, BUFFER_LAYOUT, rows)
    fence_async_shared()
    gl.barrier()

    mainloop.begin_pingpong(NUMBER, _CONSUMERS)
    first, pairs = gl.to_tensor(0), gl.cdiv(selection.count, 2)
    state, use = mainloop.attend_to_tiles(
        feed, queries, first, pairs, first, _mask, (selection.count,), NUMBER, _CONSUMERS
    )
    output, row_max, totals = mainloop.add_last_values(feed, state, use)
    mainloop.end_pingpong(NUMBER)
    row, column = mainloop.indices(output, NUMBER)
    add_to_partial(partials, first_token, selection.tile, row[:, None], column[None, :], output, row_max, totals, GROUP)


@gluon.jit
def _mask(scores: gl.tensor, pair: gl.tensor, count: gl.tensor) -> gl.tensor:
    """Of an odd count, the first pair holds one page twice."""
    if pair <= 0:
        column = gl.arange(0, scores.shape[1], gl.SliceLayout(0, scores.type.layout))[None, :]
        scores = gl.where(column < count % 2 * PAGE, MINUS_INFINITY, scores)
    return scores


@gluon.jit
def _load_pairs(workspace: tma.tensor_descriptor, selection: SelectedPages, key_ring: Ring, value_ring: Ring) -> None:
    """Values go out a pair behind keys, as in the dense kernel."""
    HEAD_SIZE: gl.constexpr = key_ring.buffers.shape[2]
    pairs, behind = gl.cdiv(selection.count, 2), (gl.to_tensor(0), gl.to_tensor(0))
    for pair in range(pairs):
        slot = 2 * pair - selection.count % 2
        pages = gl.load(selection.pages + gl.maximum(slot, 0)), gl.load(selection.pages + slot + 1)
        indices = pages[0] + selection.shift, pages[1] + selection.shift
        _load_pair(workspace, indices, 0, key_ring, pair)
        if pair > 0:
            _load_pair(workspace, behind, HEAD_SIZE, value_ring, pair - 1)
        behind = indices
    _load_pair(workspace, behind, HEAD_SIZE, value_ring, pairs - 1)


@gluon.jit
def _load_pair(
    workspace: tma.tensor_descriptor, indices: gl.tuple, FIRST_COLUMN: gl.constexpr, ring: Ring, use: gl.tensor
) -> None:
    BOXES: gl.constexpr = ring.buffers.shape[2] // _BOX_DIMS
    stage = await_empty(ring, use)
    filled, buffer = ring.filled.index(stage), ring.buffers.index(stage)
    mbarrier.expect(filled, 2 * BOXES * workspace.block_type.nbytes)
    for page in gl.static_range(2):
        for box in gl.static_range(BOXES):
            target = buffer.slice(page * PAGE, PAGE).slice(box * _BOX_DIMS, _BOX_DIMS, 1)
            tma.async_load(workspace, [indices[page] * PAGE, FIRST_COLUMN + box * _BOX_DIMS], filled, target)


_launch = Relauncher(selected_pages_kernel)
