"""What a worker reads from global memory. Pages go to shared memory as they are, two ahead of the one in use."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import PAGE, TILE, CacheArgs
from fp4_backend.cache.kernels.tiles import UNSWIZZLED
from fp4_backend.dense.wide import plan
from fp4_backend.dense.wide.tasks import Task
from fp4_backend.dense.wide.tuned import operands
from fp4_backend.dense.wide.tuned.operands import CHUNK_DIMS, WARPS, Planes, Section

STAGES = gl.constexpr(plan.STAGES)
EACH_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [WARPS.value], [0]))
_COPIED = gl.constexpr(gl.BlockedLayout([4], [32], [WARPS.value], [0]))
_TERM_WORDS = gl.constexpr(layout.TERMS_BYTES.value // 4)  # of a tile


class Feed(NamedTuple):
    """A task's pages. Step 0 is its last."""

    codes: gl.shared_memory_descriptor  # [stage, word]
    rest: gl.shared_memory_descriptor  # the same, with both tiles' scales and then their terms
    cache: CacheArgs
    kv_head: gl.tensor
    last_page: gl.tensor  # a pointer into the page table
    steps: gl.tensor
    key_planes: gl.tensor | None  # how many sides the page's residual planes have, if keys are one
    value_planes: gl.tensor | None  # if values are one


@gluon.constexpr_function
def operand_layout(rows: int, columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout.get_default_for([rows, columns], gl.float16)


@gluon.jit
def start_feed(cache: CacheArgs, pages: gl.tensor, task: Task, HEAD_SIZE: gl.constexpr) -> Feed:
    codes = gl.allocate_shared_memory(gl.int32, [STAGES, 16 * HEAD_SIZE], UNSWIZZLED)
    rest = gl.allocate_shared_memory(gl.int32, [STAGES, 4 * HEAD_SIZE], UNSWIZZLED)
    SIDES: gl.constexpr = cache.residual_sides
    steps = task.stop_page - task.first_page
    last_page = pages + gl.where(steps > 0, task.stop_page - 1, 0)
    planes = SIDES if SIDES > 0 else None, SIDES if SIDES > 1 else None
    feed = Feed(codes, rest, cache, task.rows.kv_head, last_page, steps, *planes)
    numbers = [look_up(feed, step) for step in (0, 1, 2)]
    for step in gl.static_range(STAGES):
        start_page(feed, gl.to_tensor(step), numbers[step])
    return feed


@gluon.jit
def look_up(feed: Feed, step: gl.tensor) -> gl.tensor:
    """Past the last step, its page stands in."""
    return gl.load(feed.last_page - gl.minimum(step, gl.maximum(feed.steps - 1, 0)))


@gluon.jit
def start_page(feed: Feed, step: gl.tensor, page: gl.tensor) -> None:
    """All but its anchor."""
    HEAD_SIZE: gl.constexpr = feed.rest.shape[1] // 4
    block = layout.page_block(feed.cache, page, feed.kv_head)
    if step < feed.steps:
        # A plane has 8 words of codes a dim and then 1 of scales, and the terms follow the second plane.
        word = gl.arange(0, 16 * HEAD_SIZE, _COPIED)
        _copy(feed.codes.index(_stage(step)), block, word + word // (8 * HEAD_SIZE) * HEAD_SIZE, None)
        word = gl.arange(0, 4 * HEAD_SIZE, _COPIED)
        wanted = word // 4 < (2 * HEAD_SIZE + 2 * _TERM_WORDS) // 4
        _copy(feed.rest.index(_stage(step)), block, word + gl.where(word < HEAD_SIZE, 8, 16) * HEAD_SIZE, wanted)
        if feed.key_planes is not None:
            lines = gl.arange(0, HEAD_SIZE, EACH_THREAD) * 128
            lines = gl.minimum(lines, feed.key_planes * layout.PLANE_SIZE * HEAD_SIZE - 1)
            lines += layout.residuals_of(block, HEAD_SIZE)
            gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [lines], gl.int32, False, 1)
    async_copy.commit_group()


@gluon.jit
def await_page(feed: Feed, step: gl.tensor) -> tuple[Planes, Section]:
    """Also its terms."""
    HEAD_SIZE: gl.constexpr = feed.rest.shape[1] // 4
    async_copy.wait_group(STAGES - 1)
    gl.barrier()
    codes, rest = feed.codes.index(_stage(step)), feed.rest.index(_stage(step))
    planes = Planes(Section(codes, 0, 8 * HEAD_SIZE), Section(rest, 0, HEAD_SIZE))
    return planes, Section(rest, 2 * HEAD_SIZE, _TERM_WORDS)


@gluon.jit
def residual_planes(feed: Feed, step: gl.tensor, sides: gl.tensor | None) -> Planes | None:
    HEAD_SIZE: gl.constexpr = feed.rest.shape[1] // 4
    if sides is not None:
        planes = layout.residuals_of(layout.page_block(feed.cache, look_up(feed, step), feed.kv_head), HEAD_SIZE)
        return _planes_at(_words(planes), sides, 1, HEAD_SIZE)
    else:
        return None


@gluon.jit
def find_recent(
    feed: Feed,
    step: gl.tensor,
    first_position: gl.tensor,
    kv_len: gl.tensor,
    key_terms: gl.tensor,
    factor_bits: gl.tensor,
    depth: gl.tensor,
) -> tuple[Planes, gl.tensor]:
    """The page's row of the ring, and a bit for each token whose residual is there."""
    HEAD_SIZE: gl.constexpr = feed.rest.shape[1] // 4
    token, tiles = gl.arange(0, PAGE, key_terms.type.layout), depth // TILE
    ring, held = _words(feed.cache.residuals), gl.to_tensor(0).to(gl.int64)
    if first_position + PAGE > kv_len - depth:
        page = look_up(feed, step)
        row = layout.ring_row_of(feed.cache, page)
        ring = _words(layout.ring_block(feed.cache, row, feed.kv_head))
        keys, factors = operands.read_terms(Section(ring, tiles * 9 * HEAD_SIZE, (tiles - 1) * _TERM_WORDS), token)
        tagged = layout.ring_holds(feed.cache, row, page * PAGE + token, depth)
        holds = tagged & (keys == key_terms) & (factors == factor_bits) & (first_position + token >= kv_len - depth)
        held = gl.sum(holds.to(gl.int64) << token.to(gl.int64), 0)
    return _planes_at(ring, 2, tiles - 1, HEAD_SIZE), held


@gluon.jit
def load_anchors(feed: Feed, first_step: gl.tensor, PAGES: gl.constexpr) -> gl.tuple:
    """[page, dim] in quarter rows, for each chunk of the dims."""
    HEAD_SIZE: gl.constexpr = feed.rest.shape[1] // 4
    index = operands.in_quarter_rows(CHUNK_DIMS).reshape(PAGES, CHUNK_DIMS)
    page = look_up(feed, first_step + gl.arange(0, PAGES, gl.SliceLayout(1, index.type.layout)))
    dim = gl.arange(0, CHUNK_DIMS, gl.SliceLayout(0, index.type.layout))
    dim = gl.max_contiguous(gl.multiple_of(dim // 16 * (HEAD_SIZE // 4) + dim % 16, 16), 16)
    anchors, chunks = layout.anchor_of(layout.page_block(feed.cache, page, feed.kv_head), HEAD_SIZE), ()
    for chunk in gl.static_range(HEAD_SIZE // CHUNK_DIMS):
        chunks += (gl.load(anchors[:, None] + (chunk * 16 + dim)[None, :]),)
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
def _planes_at(words: gl.tensor, sides: gl.tensor, tile_step: gl.tensor, HEAD_SIZE: gl.constexpr) -> Planes:
    """In a ring row of one tile, a step of 0 lets that stand for both."""
    stride = tile_step * sides * (layout.PLANE_SIZE * HEAD_SIZE // 8)
    return Planes(Section(words, 0, stride), Section(words, sides * 4 * HEAD_SIZE, stride))


@gluon.jit
def _copy(target: gl.shared_memory_descriptor, block: gl.tensor, word: gl.tensor, mask: gl.tensor | None) -> None:
    word = gl.max_contiguous(gl.multiple_of(word, 4), 4)
    async_copy.async_load(target, _words(block) + word, mask, cache_modifier=".cg")


@gluon.jit
def _stage(step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % STAGES).to(gl.int32)


@gluon.jit
def _words(block: gl.tensor) -> gl.tensor:
    return block.to(gl.pointer_type(gl.int32))
