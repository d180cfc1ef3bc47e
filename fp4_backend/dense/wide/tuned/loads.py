"""What a worker reads from global memory. Pages go to shared memory as they are, ahead of the one in use."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import PAGE, TILE, CacheArgs, part_size
from fp4_backend.cache.kernels.tiles import UNSWIZZLED
from fp4_backend.common.kernels.rows import padded
from fp4_backend.dense.wide.tasks import Task
from fp4_backend.dense.wide.tuned import operands
from fp4_backend.dense.wide.tuned.operands import CHUNK_DIMS, WARPS, Page, Planes, Recent, Section, Side

EACH_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS.value], [0]))
_COPIED = gl.constexpr(gl.BlockedLayout([4], [32], [WARPS.value], [0]))
_IN_EVERY_WARP = gl.constexpr(gl.BlockedLayout([2], [32], [WARPS.value], [0]))
_TERM_WORDS = gl.constexpr(layout.TERMS_BYTES.value // 4)  # of a tile


class Feed(NamedTuple):
    """A task's pages. Step 0 is its last."""

    key_codes: gl.tuple  # for each part, shared memory as [stage, word] with both tiles' codes
    value_codes: gl.shared_memory_descriptor
    rest: gl.shared_memory_descriptor  # both tiles' scales, then their terms, and the anchor
    cache: CacheArgs
    kv_head: gl.tensor
    last_page: gl.tensor  # a pointer into the page table
    last_position: gl.tensor  # of that page's first token
    stride: gl.tensor  # in pages
    steps: gl.tensor
    key_planes: gl.tensor | None  # how many sides the page's residual planes have, if keys are one
    value_planes: gl.tensor | None  # if values are one


@gluon.constexpr_function
def operand_layout(rows: int, columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for([rows, columns], gl.float16)


@gluon.jit
def start_feed(
    cache: CacheArgs,
    pages: gl.tensor,
    task: Task,
    HEAD_SIZE: gl.constexpr,
    VALUE_SIZE: gl.constexpr,
    STAGES: gl.constexpr,
    SIDES: gl.constexpr,
    SKIPPED: gl.constexpr = 0,
    STRIDE: gl.constexpr = 1,
) -> Feed:
    keys: gl.tuple = ()
    for _ in gl.static_range(HEAD_SIZE // part_size(HEAD_SIZE)):
        keys += (gl.allocate_shared_memory(gl.int32, [STAGES, 8 * part_size(HEAD_SIZE)], UNSWIZZLED),)
    values = gl.allocate_shared_memory(gl.int32, [STAGES, 8 * VALUE_SIZE], UNSWIZZLED)
    REST: gl.constexpr = padded(HEAD_SIZE + VALUE_SIZE + 2 * _TERM_WORDS + HEAD_SIZE // 2)
    rest = gl.allocate_shared_memory(gl.int32, [STAGES, REST], UNSWIZZLED)
    steps = (task.stop_page - task.first_page + (STRIDE - 1 - SKIPPED)) // STRIDE
    last = gl.where(steps > 0, task.stop_page - 1 - SKIPPED, 0)
    planes = SIDES if SIDES > 0 else None, SIDES if SIDES > 1 else None
    feed = Feed(keys, values, rest, cache, task.rows.kv_head, pages + last, last * PAGE, STRIDE, steps, *planes)
    numbers: gl.tuple = ()
    for step in gl.static_range(STAGES):
        numbers += (look_up(feed, step),)
    for step in gl.static_range(STAGES):
        _start_page(feed, gl.to_tensor(step), numbers[step])
    return feed


@gluon.jit
def look_up(feed: Feed, step: gl.tensor) -> gl.tensor:
    """Past the last step, its page stands in."""
    return gl.load(feed.last_page - gl.minimum(step, gl.maximum(feed.steps - 1, 0)) * feed.stride)


@gluon.jit
def first_position(feed: Feed, step: gl.tensor) -> gl.tensor:
    return feed.last_position - step * feed.stride * PAGE


@gluon.jit
def look_ahead(feed: Feed, step: gl.tensor) -> gl.tensor:
    """The page that is to follow this step's in its stage."""
    return look_up(feed, step + feed.rest.shape[0])


@gluon.jit
def refill(feed: Feed, step: gl.tensor, ahead: gl.tensor) -> None:
    """Once every warp has read this step's page."""
    _start_page(feed, step + feed.rest.shape[0], ahead)


@gluon.jit
def _start_page(feed: Feed, step: gl.tensor, page: gl.tensor) -> None:
    """A plane has 4 words of codes a dim and then half a word of scales. The terms and the anchor follow the second."""
    HEAD_SIZE: gl.constexpr = len(feed.key_codes) * feed.key_codes[0].shape[1] // 8
    DIMS: gl.constexpr = HEAD_SIZE + feed.value_codes.shape[1] // 8
    block, stage, real = layout.page_block(feed.cache, page, feed.kv_head), _stage(feed, step), step < feed.steps
    for part in gl.static_range(len(feed.key_codes)):
        _copy_codes(feed.key_codes[part].index(stage), block, part * feed.key_codes[0].shape[1] // 2, real, DIMS)
    _copy_codes(feed.value_codes.index(stage), block, 4 * HEAD_SIZE, real, DIMS)
    word = gl.arange(0, feed.rest.shape[1], _COPIED)
    wanted = (word // 4 < (DIMS + 2 * _TERM_WORDS + HEAD_SIZE // 2) // 4) & real
    _copy(feed.rest.index(stage), block, word + gl.where(word < DIMS // 2, 4, 8) * DIMS, wanted)
    async_copy.commit_group()
    if feed.key_planes is not None:
        _prefetch(layout.residuals_of(block, HEAD_SIZE), feed.key_planes * layout.PLANE_BYTES * DIMS, HEAD_SIZE)


@gluon.jit
def _copy_codes(
    target: gl.shared_memory_descriptor, block: gl.tensor, FIRST: gl.constexpr, mask: gl.tensor, DIMS: gl.constexpr
) -> None:
    """The same section of both planes."""
    WORDS: gl.constexpr = target.shape[0] // 2
    word = gl.arange(0, 2 * WORDS, _COPIED)
    _copy(target, block, FIRST + word + word // WORDS * (layout.PLANE_BYTES * DIMS // 4 - WORDS), mask)


@gluon.jit
def await_next(feed: Feed) -> None:
    """After a refill, for the next step's page. A barrier must follow."""
    async_copy.wait_group(feed.rest.shape[0] - 1)


@gluon.jit
def page_at(feed: Feed, step: gl.tensor) -> Page:
    PART: gl.constexpr = feed.key_codes[0].shape[1] // 8
    HEAD_SIZE: gl.constexpr = len(feed.key_codes) * PART
    DIMS: gl.constexpr = HEAD_SIZE + feed.value_codes.shape[1] // 8
    stage = _stage(feed, step)
    rest = feed.rest.index(stage)
    keys: gl.tuple = ()
    for part in gl.static_range(len(feed.key_codes)):
        keys += (
            Side(Section(feed.key_codes[part].index(stage), 0, 4 * PART), Section(rest, part * PART // 2, DIMS // 2)),
        )
    values = Section(feed.value_codes.index(stage), 0, 4 * (DIMS - HEAD_SIZE))
    return Page(
        Planes(keys, Side(values, Section(rest, HEAD_SIZE // 2, DIMS // 2))),
        Section(rest, DIMS, _TERM_WORDS),
        _residual_planes(feed, step, feed.key_planes),
        _residual_planes(feed, step, feed.value_planes),
    )


@gluon.jit
def find_recent(feed: Feed, step: gl.tensor, terms: Section, kv_len: gl.tensor, depth: gl.tensor) -> Recent:
    HEAD_SIZE: gl.constexpr = len(feed.key_codes) * feed.key_codes[0].shape[1] // 8
    DIMS: gl.constexpr = HEAD_SIZE + feed.value_codes.shape[1] // 8
    first_recent, tiles = kv_len - depth - first_position(feed, step), depth // TILE
    ring, held = _words(feed.cache.residuals), gl.to_tensor(0).to(gl.int64)
    if first_recent < PAGE:
        page, token = look_up(feed, step), gl.arange(0, PAGE, _IN_EVERY_WARP)
        row = layout.ring_row_of(feed.cache, page)
        ring = _words(layout.ring_block(feed.cache, row, feed.kv_head))
        keys, factors = operands.read_terms(terms, token)
        copies = operands.read_terms(
            Section(ring, tiles * (layout.PLANE_BYTES * DIMS // 4), (tiles - 1) * _TERM_WORDS), token
        )
        holds = layout.ring_holds(feed.cache, row, page * PAGE + token, depth) & (token >= first_recent)
        held = gl.sum((holds & (keys == copies[0]) & (factors == copies[1])).to(gl.int64) << token.to(gl.int64), 0)
    return Recent(_planes_at(ring, DIMS, tiles - 1, HEAD_SIZE), held)


@gluon.jit
def load_anchors(feed: Feed, first_step: gl.tensor, PAGES: gl.constexpr) -> gl.tuple:
    """[page, dim] in quarter rows, for each chunk of the dims."""
    PART: gl.constexpr = feed.key_codes[0].shape[1] // 8
    DIMS: gl.constexpr = len(feed.key_codes) * PART + feed.value_codes.shape[1] // 8
    index = operands.in_quarter_rows(CHUNK_DIMS).reshape(PAGES, CHUNK_DIMS)
    page = look_up(feed, first_step + gl.arange(0, PAGES, gl.SliceLayout(1, index.type.layout)))
    dim = gl.arange(0, CHUNK_DIMS, gl.SliceLayout(0, index.type.layout))
    dim = gl.max_contiguous(gl.multiple_of(dim // 16 * (PART // 4) + dim % 16, 16), 16)
    anchors = layout.anchor_of(layout.page_block(feed.cache, page, feed.kv_head), DIMS)
    chunks: gl.tuple = ()
    for part in gl.static_range(len(feed.key_codes)):
        for chunk in gl.static_range(PART // CHUNK_DIMS):
            chunks += (gl.load(anchors[:, None] + (part * PART + chunk * 16 + dim)[None, :]),)
    return chunks


@gluon.jit
def start_queries(queries: gl.tensor, HEAD_SIZE: gl.constexpr, ROWS: gl.constexpr) -> gl.shared_memory_descriptor:
    """As [chunk, row, index]."""
    LINES: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [WARPS, 1], [1, 0])
    CHUNKS: gl.constexpr = HEAD_SIZE // CHUNK_DIMS
    shared = gl.allocate_shared_memory(gl.float16, [CHUNKS, ROWS, CHUNK_DIMS], operand_layout(ROWS, CHUNK_DIMS))
    row, index = gl.arange(0, ROWS, gl.SliceLayout(1, LINES)), gl.arange(0, CHUNK_DIMS, gl.SliceLayout(0, LINES))
    for chunk in gl.static_range(CHUNKS):
        sources = queries + chunk * CHUNK_DIMS + (row[:, None] * HEAD_SIZE + index[None, :])
        async_copy.async_load(shared.index(chunk), sources, cache_modifier=".cg")
    async_copy.commit_group()
    return shared


@gluon.jit
def _residual_planes(feed: Feed, step: gl.tensor, sides: gl.tensor | None) -> Planes | None:
    HEAD_SIZE: gl.constexpr = len(feed.key_codes) * feed.key_codes[0].shape[1] // 8
    if sides is not None:
        planes = layout.residuals_of(layout.page_block(feed.cache, look_up(feed, step), feed.kv_head), HEAD_SIZE)
        return _planes_at(_words(planes), sides * HEAD_SIZE, 1, HEAD_SIZE)
    else:
        return None


@gluon.jit
def _planes_at(words: gl.tensor, dims: gl.tensor, tile_step: gl.tensor, HEAD_SIZE: gl.constexpr) -> Planes:
    """In a ring row of one tile, a step of 0 lets that stand for both."""
    PART: gl.constexpr = part_size(HEAD_SIZE)
    stride = tile_step * (layout.PLANE_BYTES * dims // 4)
    keys: gl.tuple = ()
    for first in gl.static_range(0, HEAD_SIZE, PART):
        keys += (Side(Section(words, 4 * first, stride), Section(words, 4 * dims + first // 2, stride)),)
    return Planes(keys, Side(Section(words, 4 * HEAD_SIZE, stride), Section(words, 4 * dims + HEAD_SIZE // 2, stride)))


@gluon.jit
def _prefetch(start: gl.tensor, size: gl.tensor, HEAD_SIZE: gl.constexpr) -> None:
    """To L2, of up to 128 bytes a dim."""
    lines = start + gl.minimum(gl.arange(0, HEAD_SIZE, EACH_THREAD) * 128, size - 1)
    gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], gl.int32, False, 1)


@gluon.jit
def _copy(target: gl.shared_memory_descriptor, block: gl.tensor, word: gl.tensor, mask: gl.tensor) -> None:
    word = gl.max_contiguous(gl.multiple_of(word, 4), 4)
    async_copy.async_load(target, _words(block) + word, mask, cache_modifier=".cg")


@gluon.jit
def _stage(feed: Feed, step: gl.tensor) -> gl.tensor:
    return step & (feed.rest.shape[0] - 1)


@gluon.jit
def _words(block: gl.tensor) -> gl.tensor:
    return block.to(gl.pointer_type(gl.int32))
