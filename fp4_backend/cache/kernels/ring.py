"""cache/reference/ring.py's plan as one program, so that a step needs no host sync."""

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, ROW_CELLS
from fp4_backend.cache.tensors import MAX_RING_ROWS, RingIndex
from fp4_backend.common.batch import PagedBatch
from fp4_backend.common.kernels.launch import Relauncher

STAMPS_PER_STEP = tl.constexpr(MAX_RING_ROWS)


def plan_ring(ring: RingIndex, batch: PagedBatch) -> None:
    rows = triton.next_power_of_2(ring.rows)
    _launch(
        (1,),
        ring.page_rows.device,
        batch.query_offsets,
        batch.kv_lens,
        batch.page_table,
        batch.page_table.stride(0),
        batch.slots,
        batch.num_requests,
        ring.page_rows,
        ring.entry_slots,
        ring.last_pages,
        ring.last_used,
        ring.rows,
        ROWS=rows,
        DEPTH=ring.depth,
        num_warps=min(max(rows // 128, 1), 32),
    )


@triton.jit(
    do_not_specialize=["table_stride", "num_requests", "num_rows"],
    do_not_specialize_on_alignment=["query_offsets", "kv_lens", "page_table", "slots"],
)
def plan_ring_kernel(
    query_offsets: tl.tensor,
    kv_lens: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    slots: tl.tensor,
    num_requests: tl.tensor,
    page_rows: tl.tensor,
    entry_slots: tl.tensor,
    last_pages: tl.tensor,
    last_used: tl.tensor,
    num_rows: tl.tensor,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    request = tl.arange(0, ROWS)
    start = tl.load(query_offsets + request, request < num_requests, 0)
    stop = tl.load(query_offsets + request + 1, request < num_requests, 0)
    last_slot = tl.load(slots + stop - 1, stop > start, -1).to(tl.int32)
    writes = last_slot >= 0
    first_page = tl.load(slots + start, writes, 0).to(tl.int32) // PAGE

    previous = tl.load(kv_lens + request, writes, 0) - (stop - start) - 1
    resumes = writes & (previous >= 0)
    previous_page = tl.load(page_table + request.to(tl.int64) * table_stride + previous // PAGE, resumes, 0)
    previous_slot = previous_page * PAGE + (previous & (PAGE - 1))
    row = tl.load(page_rows + previous_page % ROW_CELLS)
    resumes &= tl.load(entry_slots + row * DEPTH + previous_slot % DEPTH) == previous_slot
    last_page = tl.load(last_pages + row)
    resumes &= (previous_page == first_page) | (last_page == previous_page) | (last_page == first_page)

    # Stamps fall with the request's number, so the first of several claims on a row wins.
    any_row = tl.arange(0, ROWS)
    latest_step = tl.max(tl.load(last_used + any_row, any_row < num_rows, 0)) // STAMPS_PER_STEP
    first_stamp = (latest_step + 2) * STAMPS_PER_STEP - 1
    tl.debug_barrier()
    tl.atomic_max(last_used + row, first_stamp - request, resumes)
    tl.debug_barrier()
    resumes &= tl.load(last_used + row, volatile=True) == first_stamp - request
    stamps = tl.load(last_used + any_row, any_row < num_rows, 1 << 62, volatile=True)

    fresh = writes & ~resumes
    queue_index = tl.where(fresh, tl.cumsum(fresh.to(tl.int32), 0), 0)
    for index in range(1, tl.max(queue_index) + 1):
        oldest = tl.argmin(stamps, 0)
        stamps = tl.where(any_row == oldest, first_stamp, stamps)
        row = tl.where(queue_index == index, oldest, row)
    tl.debug_barrier()
    tl.store(last_used + row, first_stamp - request, fresh)

    # The chunk's tail lies in its last page and, at most, the one before.
    tail = tl.minimum(stop - start, DEPTH)
    offset = last_slot & (PAGE - 1)
    straddles = writes & (tail > offset + 1)
    page_before = tl.load(slots + stop - offset - 2, straddles, 0).to(tl.int32) // PAGE
    tl.store(last_pages + row, last_slot // PAGE, writes)
    tl.store(page_rows + last_slot // PAGE % ROW_CELLS, row, writes)
    tl.store(page_rows + page_before % ROW_CELLS, row, straddles)
    for age in range(DEPTH):
        slot = tl.where(age <= offset, last_slot - age, (page_before + 1) * PAGE + offset - age)
        entry = entry_slots + row * DEPTH + ((last_slot - age) & (DEPTH - 1))
        tl.store(entry, tl.where(age < tail, slot, -1), fresh | (writes & (age < tail)))


_launch = Relauncher(plan_ring_kernel)
