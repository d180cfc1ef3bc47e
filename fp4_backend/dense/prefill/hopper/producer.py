"""The prefill kernel's producers, and the shared memory through which they feed the consumers."""

from typing import NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from fp4_backend.common.kernels.rows import Rows, row_starts
from fp4_backend.common.tuning import registers_for
from fp4_backend.dense.prefill.distant.tiles import TILE, near_tile, pair_row, read_divided_task
from fp4_backend.dense.prefill.tasks import KeyTile, Work, key_tile, name_rows, read_task

CONSUMER_ROWS = gl.constexpr(64)  # a warp group's share of a task
BUFFER_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2))
_DESCRIPTOR_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=4)
_QUERY_ROWS_AT_ONCE = gl.constexpr(16)


class Ring(NamedTuple):
    """Buffers that are filled and emptied in turn. Use number `n` takes buffer `n % stages`."""

    buffers: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


class Sources(NamedTuple):
    key: tma.tensor_descriptor
    value: tma.tensor_descriptor
    workspace: tma.tensor_descriptor


class TaskRange(NamedTuple):
    work: Work
    first: gl.tensor
    stop: gl.tensor
    least_keys: gl.tensor | None  # for 8 bits


class AlignedDescriptor(TensorDescriptor):
    def __post_init__(self) -> None:
        """Triton's checks would repeat those of `aligned`, in every layer."""


def registers_at_launch(consumer_warps: int) -> int:
    """The producers are one more warp group, which then hands most of its share to the consumers."""
    return registers_for(consumer_warps + 4)


def aligned(rows: torch.Tensor) -> torch.Tensor:
    """A copy, where the asynchronous loads could not read [token, head, dim] rows as they lie."""
    token_stride, head_stride, _ = rows.stride()
    if rows.data_ptr() % 16 or token_stride % 16 or head_stride % 16 or not token_stride or not head_stride:
        return rows.new_empty(rows.shape).copy_(rows)
    return rows


def tile_descriptor(rows: torch.Tensor, tile_tokens: int) -> TensorDescriptor:
    """Reads [token, head, dim] rows as [first token, head, token of the tile, dim].

    A short tile starts at a negative token of the tile, where the hardware reads zeros. So no tile
    holds another request's rows, whose NaN would survive a weight of 0.
    """
    rows = aligned(rows)
    (tokens, heads, head_size), (token_stride, head_stride, _) = rows.shape, rows.stride()
    shape, strides = [tokens, heads, tile_tokens, head_size], [token_stride, head_stride, token_stride, 1]
    return AlignedDescriptor(rows, shape, strides, [1, 1, tile_tokens, head_size], _DESCRIPTOR_LAYOUT)


@gluon.constexpr_function
def whole_lines(warps: int) -> gl.BlockedLayout:
    """[row, dim] of 16 bits, with eight lanes on each 128 bytes."""
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.jit
def allocate_ring(
    dtype: gl.constexpr,
    STAGES: gl.constexpr,
    ROWS: gl.constexpr,
    HEAD_SIZE: gl.constexpr,
    WRITERS: gl.constexpr,
    READERS: gl.constexpr,
) -> Ring:
    return ring_over(gl.allocate_shared_memory(dtype, [STAGES, ROWS, HEAD_SIZE], BUFFER_LAYOUT), WRITERS, READERS)


@gluon.jit
def ring_over(buffers: gl.shared_memory_descriptor, WRITERS: gl.constexpr, READERS: gl.constexpr) -> Ring:
    STAGES: gl.constexpr = buffers.shape[0]
    ring = Ring(
        buffers,
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.filled.index(stage), count=WRITERS)
        mbarrier.init(ring.emptied.index(stage), count=READERS)
    return ring


@gluon.jit
def _stage_of(ring: Ring, use: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The buffer, and the phase of its barriers."""
    STAGES: gl.constexpr = ring.buffers.shape[0]
    use = use.to(gl.uint32)
    return (use % STAGES).to(gl.int32), (use // STAGES & 1).to(gl.int32)


@gluon.jit
def take(ring: Ring, use: gl.tensor) -> gl.shared_memory_descriptor:
    stage, phase = _stage_of(ring, use)
    mbarrier.wait(ring.filled.index(stage), phase)
    return ring.buffers.index(stage)


@gluon.jit
def buffer_of(ring: Ring, use: gl.tensor) -> gl.shared_memory_descriptor:
    return ring.buffers.index(_stage_of(ring, use)[0])


@gluon.jit
def release(ring: Ring, use: gl.tensor, wanted: gl.tensor = True) -> None:
    mbarrier.arrive(ring.emptied.index(_stage_of(ring, use)[0]), pred=wanted)


@gluon.jit
def await_empty(ring: Ring, use: gl.tensor) -> gl.tensor:
    stage, phase = _stage_of(ring, use)
    mbarrier.wait(ring.emptied.index(stage), phase ^ 1)
    return stage


@gluon.jit
def load_tiles(
    tasks: TaskRange, sources: Sources, key_ring: Ring, value_ring: Ring, GROUP: gl.constexpr, ROWS: gl.constexpr
) -> None:
    """Values go out a tile behind keys, which is the order in which their buffers come free."""
    TOKENS: gl.constexpr = key_ring.buffers.shape[1]
    use = gl.to_tensor(0)
    behind, head_behind = KeyTile(use, use, use != 0, use), use
    for index in range(tasks.first, tasks.stop):
        task = read_task(tasks.work, index, GROUP, ROWS, TOKENS)
        for number in range(task.first_tile, task.stop_tile):
            tile = key_tile(task, number, TOKENS)
            _load_tile(sources.key, task.kv_head, sources.workspace, 0, tile, key_ring, use)
            if use > 0:
                _load_tile(sources.value, head_behind, sources.workspace, 1, behind, value_ring, use - 1)
            behind, head_behind, use = tile, task.kv_head, use + 1
    _load_tile(sources.value, head_behind, sources.workspace, 1, behind, value_ring, use - 1)


@gluon.jit
def load_divided_tiles(
    tasks: TaskRange, sources: Sources, key_ring: Ring, value_ring: Ring, GROUP: gl.constexpr, ROWS: gl.constexpr
) -> None:
    """A task's near tiles, its header and its pairs of distant tiles. A pair's two buffers come free in this order."""
    use = gl.to_tensor(0)
    for index in range(tasks.first, tasks.stop):
        task, opening, distant = read_divided_task(tasks.work, tasks.least_keys, index, GROUP, ROWS)
        for number in range(task.first_tile, task.stop_tile):
            _load_both(sources, task.kv_head, near_tile(task, opening, number, TILE), key_ring, value_ring, use)
            use += 1
        if distant.first < distant.stop:
            pairs = (distant.stop + 1) // 2
            for turn in range(pairs - distant.first // 2 + 1):
                first_row = pair_row(distant.header, gl.where(turn == 0, -1, pairs - turn))
                _load_both(sources, task.kv_head, KeyTile(0, TILE, False, first_row), key_ring, value_ring, use)
                use += 1


@gluon.jit
def _load_both(
    sources: Sources, kv_head: gl.tensor, tile: KeyTile, key_ring: Ring, value_ring: Ring, use: gl.tensor
) -> None:
    _load_tile(sources.key, kv_head, sources.workspace, 0, tile, key_ring, use)
    _load_tile(sources.value, kv_head, sources.workspace, 1, tile, value_ring, use)


@gluon.jit
def _load_tile(
    chunk: tma.tensor_descriptor,
    kv_head: gl.tensor,
    workspace: tma.tensor_descriptor,
    KEY_OR_VALUE: gl.constexpr,
    tile: KeyTile,
    ring: Ring,
    use: gl.tensor,
) -> None:
    stage = await_empty(ring, use)
    filled, buffer = ring.filled.index(stage), ring.buffers.index(stage)
    first = tile.stop - tile.start - buffer.shape[0]
    mbarrier.expect(filled, chunk.block_type.nbytes)
    if tile.exact:
        tma.async_load(chunk, [tile.first_row, kv_head, first, 0], filled, buffer)
    else:
        tma.async_load(workspace, [tile.first_row, KEY_OR_VALUE, first, 0], filled, buffer)


@gluon.jit
def load_queries(
    tasks: TaskRange, query: Rows, ring: Ring, GROUP: gl.constexpr, ROWS: gl.constexpr, TOKENS: gl.constexpr
) -> None:
    """A buffer a consumer. Rows are gathered by address, since a group of any size fits no descriptor's box."""
    HEAD_SIZE: gl.constexpr = ring.buffers.shape[2]
    CONSUMERS: gl.constexpr = ROWS // CONSUMER_ROWS
    LAYOUT: gl.constexpr = whole_lines(gl.num_warps())
    row = gl.arange(0, _QUERY_ROWS_AT_ONCE, gl.SliceLayout(1, LAYOUT))[:, None]
    dim = gl.arange(0, HEAD_SIZE, gl.SliceLayout(0, LAYOUT))[None, :]
    for index in range(tasks.first, tasks.stop):
        task = read_task(tasks.work, index, GROUP, ROWS, TOKENS)
        for consumer in range(CONSUMERS):
            stage = await_empty(ring, (index - tasks.first) * CONSUMERS + consumer)
            for first in gl.static_range(0, CONSUMER_ROWS, _QUERY_ROWS_AT_ONCE):
                in_chunk, head, real = name_rows(task, consumer * CONSUMER_ROWS + first + row, GROUP)
                rows = row_starts(query, task.first_token + in_chunk, head) + dim
                buffer = ring.buffers.index(stage).slice(first, _QUERY_ROWS_AT_ONCE)
                async_copy.async_load(buffer, rows, real, cache_modifier=".cg")
            async_copy.mbarrier_arrive(ring.filled.index(stage), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)
