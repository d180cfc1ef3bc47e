"""Which keys take 8 bits, in what form, and where they lie in a unit's segment of the workspace.

Tiles are aligned to a request's first token. The first tile, which has the attention sink, stays in 16 bits, and so do
those that come near a task's queries. The others are distant. Each of the task's queries sees the whole of a distant
tile, so it needs no mask, and its keys share one scale with no query depending on a later token. A short
request has no distant tiles.

A segment holds, in this order:

- The cached pages that are not distant from every task, in 16 bits.
- A header. In place of keys it has the matrix that smooths and rotates queries, and in place of values the keys'
  centre, as a sum of an even row and an odd one.
- Pairs of distant tiles, side by side in the rows of one 16-bit tile. Keys are INT8 [key, dim], smoothed and rotated,
  less their centre. Values are E4M3 [dim, key], since 8-bit operands must lie along the axis that is summed. A tile
  that starts in the cache is read from it whole.
"""

import numpy as np

from fp4_backend.common.batch import PAGE_TOKENS

HEAD_SIZE = TILE_TOKENS = 128
TILE_PAGES = TILE_TOKENS // PAGE_TOKENS
NEAR_TOKENS = 32  # so many keys before a query are never distant
MOST_NEAR_PAGES = -(-(2 * TILE_TOKENS + NEAR_TOKENS) // PAGE_TOKENS)
# The centre is the mean of this page's keys in the cache, which come after the sink and before any distant key.
CENTRE_PAGE = 1

LARGEST_INT8 = 127
VALUE_HEADROOM = 2.0**7  # a tile's largest value is scaled to between this and twice this
LEAST_SIZE = 2.0**-60
# An E4M3 code is nearly eight times the logarithm of its number. So a weight's code is its score, scaled and rounded,
# with no exponential. A tile's largest weight takes the largest code, where the error of that line equals its mean.
CODES_AN_OCTAVE, LARGEST_CODE, LARGEST_WEIGHT = 8, 126, 448.0


def segment_pages(cached_pages: np.ndarray, kv_lens: np.ndarray, least_keys: int) -> np.ndarray:
    """They never shrink as a request grows, so a plan serves shorter lengths too."""
    tiles = np.maximum((kv_lens - (NEAR_TOKENS + 1)) // TILE_TOKENS - 1, 0)
    packed = np.minimum(cached_pages, MOST_NEAR_PAGES) + (tiles > 0) * ((tiles + 3) // 2 * TILE_PAGES)
    unpacked = np.minimum(cached_pages, -(-least_keys // PAGE_TOKENS))
    return np.maximum(packed * (kv_lens >= least_keys), unpacked)
