"""Loads and stores that leave each lane the same few neighbouring dims of one row.

Triton deals a tensor out to lanes by its pointers: at most 16 bytes each, along the axis that it knows to be
contiguous, and then from the last axis to the first. Two ways of dealing would cost a trip through shared memory, and
addresses worked out twice. So what belongs to a whole row, such as its start or its mask, comes as [row, lane].
"""

import triton
import triton.language as tl


@triton.jit
def count_from(first: tl.tensor, offsets: tl.tensor) -> tl.tensor:
    """`first + offsets`, which share no bits. Triton would see that a sum is contiguous, and deal along it."""
    return first | offsets


@triton.jit
def pointers(starts: tl.tensor, IN_LANE: tl.constexpr) -> tl.tensor:
    """To whole rows, as [access, row, lane, dim]. The lanes run out before the first axis."""
    WIDTH: tl.constexpr = min(IN_LANE, 128 // starts.dtype.element_ty.primitive_bitwidth)
    starts += tl.arange(0, starts.shape[1])[None, :] * IN_LANE
    access = tl.arange(0, IN_LANE // WIDTH)[:, None, None, None]
    return starts[None, :, :, None] + (access * WIDTH + tl.arange(0, WIDTH)[None, None, None, :])


@triton.jit
def within(mask: tl.tensor, SIZE: tl.constexpr, IN_LANE: tl.constexpr) -> tl.tensor:
    """Without the lanes that lie beyond a shorter row."""
    if mask.shape[1] * IN_LANE > SIZE:
        mask &= tl.arange(0, mask.shape[1])[None, :] < SIZE // IN_LANE
    return mask


@triton.jit
def load(starts: tl.tensor, mask: tl.tensor | None, IN_LANE: tl.constexpr, OTHER: tl.constexpr = 0.0) -> tl.tensor:
    """[row, dim], with OTHER where masked."""
    places = pointers(starts, IN_LANE)
    rows = tl.load(places) if mask is None else tl.load(places, mask[None, :, :, None], OTHER)
    return rows.permute(1, 2, 0, 3).reshape(starts.shape[0], starts.shape[1] * IN_LANE)


@triton.jit
def store(starts: tl.tensor, rows: tl.tensor, mask: tl.tensor) -> None:
    places = pointers(starts, rows.shape[1] // starts.shape[1])
    rows = rows.reshape(places.shape[1], places.shape[2], places.shape[0], places.shape[3])
    tl.store(places, rows.permute(2, 0, 1, 3), mask[None, :, :, None])


@triton.jit
def repeat(columns: tl.tensor, TIMES: tl.constexpr) -> tl.tensor:
    """[row, column] with each column so many times, side by side."""
    ROWS: tl.constexpr = columns.shape[0]
    return tl.broadcast_to(columns[:, :, None], ROWS, columns.shape[1], TIMES).reshape(ROWS, columns.shape[1] * TIMES)
