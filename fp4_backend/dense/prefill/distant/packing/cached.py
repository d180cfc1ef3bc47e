"""The walk over the tiles that start in the cache."""

import triton
import triton.language as tl

from fp4_backend.cache.kernels.layout import PAGE, CacheArgs, page_block
from fp4_backend.dense.prefill.distant import formats
from fp4_backend.dense.prefill.distant.packing import recoding
from fp4_backend.dense.prefill.distant.packing.places import Source, Target, page_at, smoothing_of
from fp4_backend.dense.prefill.distant.tiles import TILE, TILE_PAGES, place_of, scales_of
from fp4_backend.dense.prefill.workspace import prefetch_page

_SIZE = tl.constexpr(formats.HEAD_SIZE)


@triton.jit
def recode_tiles(target: Target, tile: tl.tensor, stop: tl.tensor, cache: CacheArgs, source: Source) -> None:
    """Each side's bytes are on their way while the other side is recoded."""
    if tile < stop:
        centre = recoding.share_centre(target.centre)
        smoothing = recoding.share_smoothing(smoothing_of(cache.value_smoothing, source))
        blocks, next_blocks = _blocks_of(cache, source, tile), _blocks_of(cache, source, tile + 1)
        keys = recoding.read_keys(blocks[0], cache), recoding.read_keys(blocks[1], cache)
        while tile < stop:
            later_blocks = _blocks_of(cache, source, tile + 2)
            values = recoding.read_values(blocks[0], cache) + recoding.read_values(blocks[1], cache)
            for page in tl.static_range(TILE_PAGES):
                prefetch_page(cache, next_blocks[page])
            place = place_of(target.workspace, target.header, tile)
            scales = scales_of(target.scales, target.header, tile)
            tl.store(scales, recoding.recode_keys(keys, centre, place) * _SIZE**-0.5)
            keys = recoding.read_keys(next_blocks[0], cache), recoding.read_keys(next_blocks[1], cache)
            tl.store(scales + 1, recoding.recode_values(values, smoothing, place + 2 * _SIZE))
            tile, blocks, next_blocks = tile + 1, next_blocks, later_blocks


@triton.jit
def _blocks_of(cache: CacheArgs, source: Source, tile: tl.tensor) -> tl.tuple:
    low, high = page_at(source, (tile + 1) * TILE), page_at(source, (tile + 1) * TILE + PAGE)
    return page_block(cache, low, source.kv_head), page_block(cache, high, source.kv_head)
