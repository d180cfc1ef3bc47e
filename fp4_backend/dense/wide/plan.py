"""The wide kernel's work for one step. Its task lists are the decode's, over blocks of a request's queries."""

from functools import cache

import torch

from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.device import HOPPER, DeviceInfo
from fp4_backend.common.tuning import registers_for, tuning_table
from fp4_backend.dense.decode.plan import DecodePlan, DecodeSettings, DecodeShape, TaskList, Worker

_RESERVED_BYTES = 3 << 10  # of shared memory: for reductions, and what CUDA takes of each block
_MMA_PROGRAMS = 2  # without wgmma, the right operands take registers too


@cache
def wide_settings(gpu: DeviceInfo, head_size: int, query_rows: int, tuned: bool) -> DecodeSettings:
    """For blocks with up to `query_rows` queries times heads on each KV head."""
    table, is_hopper = tuning_table()["wide"], gpu.capability == HOPPER
    kernels = table["tuned" if tuned else "portable"][str(head_size)]
    kernels = [each for each in kernels if is_hopper or each.get("worker") != "staged"]
    kernel = next((each for each in kernels if each["rows"] >= query_rows), kernels[-1])
    rows, programs, stages = kernel["rows"], kernel.get("programs", 1), kernel.get("stages", 2)
    if tuned and not is_hopper:
        stages, shared_bytes = 2, 160 * head_size + rows * (2 * head_size + 388) + _RESERVED_BYTES
        if not (programs := min(_MMA_PROGRAMS, gpu.shared_memory_bytes // shared_bytes)):
            return wide_settings(gpu, head_size, query_rows, tuned=False)
    worker: Worker = kernel.get("worker", "direct") if tuned else "portable"
    workers, registers = programs * gpu.multiprocessors, registers_for(16 if worker == "staged" else 4 * programs)
    return DecodeSettings(rows, registers, stages, workers, **table["splits"], worker=worker)


def block_queries(settings: DecodeSettings, group: int) -> int:
    """Of a chunk: as many as fill a task's rows."""
    return max(settings.rows // group, 1)


def most_blocks(settings: DecodeSettings, kv_heads: int, group: int, head_size: int) -> int:
    """That a step's chunks may have. Each takes its rotated queries and a partial result."""
    block_bytes = 2 * kv_heads * max(settings.rows, group) * 2 * head_size
    return max((tuning_table()["wide"]["blocks_mib"] << 20) // block_bytes, 1)


def wide_workspace_bytes(settings: DecodeSettings, kv_heads: int, group: int, head_size: int) -> int:
    blocks = most_blocks(settings, kv_heads, group, head_size)
    shape = DecodeShape(blocks, block_queries(settings, group), kv_heads, group, settings)
    return (blocks + shape.max_splits) * kv_heads * shape.row_sets * settings.rows * (2 * head_size + 8)


def plan_wide(
    shape: DecodeShape,
    batch: PagedBatch,
    requests: range,
    window: int,
    exact_chunks: bool,
    chosen: torch.Tensor | None = None,
    tasks: TaskList | None = None,
    unread: int = 0,
) -> DecodePlan:
    """For the `chosen` among these `requests`, or for all. `shape` counts blocks in place of requests."""
    from fp4_backend.dense.decode.plan_kernel import plan_decode
    from fp4_backend.dense.wide.blocks import list_blocks

    plan = DecodePlan(shape, tasks or TaskList.for_shape(shape, batch.kv_lens.device), unread)
    list_blocks(plan, batch, requests, chosen, window, exact_chunks)
    plan_decode(plan, batch, window)
    return plan
