"""Dividing requests' queries into blocks, on the device. The decode's plan then splits each block's keys."""

import torch
import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import TILE
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.kernels.launch import Relauncher
from fp4_backend.common.kernels.mask import Mask, cached_range, window_start
from fp4_backend.dense.decode.plan import DecodePlan, TaskList
from fp4_backend.dense.decode.plan_kernel import BLOCK_FIELDS, NUM_BLOCKS

_REQUESTS_AT_ONCE = tl.constexpr(256)


def list_blocks(
    plan: DecodePlan, batch: PagedBatch, requests: range, chosen: torch.Tensor | None, window: int, exact_chunks: bool
) -> None:
    """`chosen` has a flag for each of the `requests`. Without it, even padding gets a block, for when it is real."""
    _launch(
        (1,),
        batch.kv_lens.device,
        plan.tasks,
        batch.query_offsets,
        batch.kv_lens,
        batch.kv_lens.new_empty(0, dtype=torch.bool) if chosen is None else chosen,
        int(chosen is not None),
        requests.start,
        requests.stop,
        plan.shape.queries,
        plan.shape.requests,
        window,
        int(exact_chunks),
        plan.unread,
    )


@triton.jit(do_not_specialize=range(1, 12))  # all but the list
def list_blocks_kernel(
    tasks: TaskList,
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    chosen: tl.tensor,
    choosing: tl.tensor,
    first_request: tl.tensor,
    request_stop: tl.tensor,
    block_queries: tl.tensor,
    max_blocks: tl.tensor,
    window: tl.tensor,
    exact_chunks: tl.tensor,
    unread: tl.tensor,
) -> None:
    listed = 0
    for first in range(first_request, request_stop, _REQUESTS_AT_ONCE):
        request = first + tl.arange(0, _REQUESTS_AT_ONCE)
        real = request < request_stop
        real &= tl.load(chosen + request - first_request, real & (choosing != 0), 1) != 0
        query_len = tl.load(query_offsets + request + 1, real, 0) - tl.load(query_offsets + request, real, 0)
        kv_len = tl.load(kv_lens + request, real, 0)
        cached_stop = tl.minimum(cached_range(query_len, kv_len, Mask(window, exact_chunks))[1], kv_len - unread)
        count = tl.where(real, tl.maximum(tl.cdiv(query_len, block_queries), 1), 0)
        block = listed + tl.cumsum(count, 0) - count
        for number in range(tl.max(count)):
            position = kv_len - query_len + number * block_queries
            first_tile = window_start(position, window) // TILE
            tiles = tl.maximum(tl.cdiv(tl.minimum(cached_stop, position + block_queries), TILE) - first_tile, 0)
            fields, stored = (
                (request, number * block_queries, first_tile, tiles),
                (number < count) & (block < max_blocks),
            )
            for field in tl.static_range(BLOCK_FIELDS):
                tl.store(tasks.blocks + block * BLOCK_FIELDS + field, fields[field], stored)
            block += 1
        listed += tl.sum(count)
    tl.store(tasks.counts + NUM_BLOCKS, tl.minimum(listed, max_blocks))


_launch = Relauncher(list_blocks_kernel)
