"""Which tiles a decode repairs from the residuals in their pages.

The ring serves a request's latest tokens. A tile that starts before them is old, and a decode picks
among the old tiles that it sees.
"""

from fp4_backend.metadata.sparsity import SHARE_UNIT, share_parts

# A first token and each head's own place take a few tiles however short the context is, so any
# share is raised to this many tiles, as far as that stays within a quarter.
FEWEST_PICKS, QUARTER = 8, 4


def budget(old_tiles: int, share: float) -> int:
    return max(old_tiles * share_parts(share) // SHARE_UNIT, min(old_tiles // QUARTER, FEWEST_PICKS))


def bytes_for_each_tile(rows: int) -> int:
    """Of a selection's workspace: a weight for each row, a rank, a count and at most one pick."""
    return 4 * rows + 13
