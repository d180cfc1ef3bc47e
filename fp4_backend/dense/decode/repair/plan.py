"""Which tiles a decode repairs from the residuals in their pages.

The ring serves a request's latest tokens. A tile that starts before them is old, and a decode selects
among the old tiles that it sees.
"""

from fp4_backend.cache.tensors import PagedCache
from fp4_backend.common.selection import SHARE_UNIT, fixed_share
from fp4_backend.common.tuning import tuning_table
from fp4_backend.options import MAX_SHORT_QUERIES, REPAIR_SHARE

# A first token and each head's own position take a few tiles however short the context is, so any
# share is raised to this many tiles, as far as that stays within a quarter.
MIN_SELECTED, QUARTER = 8, 4


def budget(old_tiles: int, share: float) -> int:
    return max(old_tiles * fixed_share(share) // SHARE_UNIT, min(old_tiles // QUARTER, MIN_SELECTED))


def bytes_for_each_tile(rows: int) -> int:
    """Of a selection's workspace: a weight for each row, a rank, a count and at most one list entry."""
    return 4 * rows + 13


def repair_bytes() -> int:
    return tuning_table()["repair_mib"] << 20


def repair_share(repair: float | None, cache: PagedCache) -> float:
    if repair is None:
        return REPAIR_SHARE
    if cache.residual_planes is None:
        raise ValueError('this cache has nothing to repair from; allocate it with residual_planes="keys"')
    if isinstance(repair, bool) or not isinstance(repair, int | float) or not 0 < repair <= 1:
        raise ValueError(f"repair must be a number above 0 and up to 1, not {repair!r}")
    return repair


def repair_workspace_bytes(heads: int, kv_heads: int, most_tiles: int, most_requests: int) -> int:
    """The most that a layer's selection for repair allocates, where a page table has room for `most_tiles`."""
    request_bytes = kv_heads * most_tiles * bytes_for_each_tile(MAX_SHORT_QUERIES * heads // kv_heads)
    return min(max(repair_bytes(), request_bytes), most_requests * request_bytes)
