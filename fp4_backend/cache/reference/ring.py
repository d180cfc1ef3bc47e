"""Giving each request a row of the ring, and finding a slot's entry in it."""

import torch

from fp4_backend.cache.tensors import MAX_RING_ROWS, PAGE_ROW_CELLS, RingIndex
from fp4_backend.common.batch import PAGE_TOKENS, PagedBatch


def find_entries(ring: RingIndex, slots: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Whether the ring has an entry for each slot, and in which row."""
    rows = ring.page_rows[slots // PAGE_TOKENS % PAGE_ROW_CELLS].long()
    return ring.entry_slots[rows, slots % ring.depth] == slots, rows


def plan_ring(ring: RingIndex, batch: PagedBatch) -> None:
    offsets = batch.query_offsets.tolist()
    chunks = {request: batch.slots[offsets[request] : offsets[request + 1]] for request in range(batch.num_requests)}
    chunks = {request: slots for request, slots in chunks.items() if len(slots) and slots[-1] >= 0}
    latest_step = int(ring.last_used.max()) // MAX_RING_ROWS

    def stamp(request: int) -> int:
        return (latest_step + 2) * MAX_RING_ROWS - 1 - request

    rows: dict[int, int] = {}
    for request, slots in chunks.items():
        row = _row_to_resume(ring, batch, request, slots)
        if row is not None and row not in rows.values():
            rows[request] = row
            ring.last_used[row] = stamp(request)
    for request, slots in chunks.items():
        if request not in rows:
            rows[request] = int(ring.last_used.argmin())
            ring.last_used[rows[request]] = stamp(request)
            ring.entry_slots[rows[request]] = -1
        row, tail = rows[request], slots[-ring.depth :]
        ring.entry_slots[row, tail % ring.depth] = tail.int()
        ring.page_rows[tail // PAGE_TOKENS % PAGE_ROW_CELLS] = row
        ring.last_pages[row] = tail[-1] // PAGE_TOKENS


def _row_to_resume(ring: RingIndex, batch: PagedBatch, request: int, slots: torch.Tensor) -> int | None:
    """The row that holds the request's previous token, unless it belongs to another request."""
    previous = int(batch.kv_lens[request]) - len(slots) - 1
    if previous < 0:
        return None
    page = batch.page_table[request, previous // PAGE_TOKENS].long()
    held, row = find_entries(ring, page * PAGE_TOKENS + previous % PAGE_TOKENS)
    # Only a full page can be shared. Rejected drafts may have taken our own row past its end.
    first_page = slots[0] // PAGE_TOKENS
    ours = page == first_page or ring.last_pages[row] in (page, first_page)
    return int(row) if held and ours else None
