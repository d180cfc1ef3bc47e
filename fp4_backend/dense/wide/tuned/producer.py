"""A producer of the staged kernel: four warps that unpack pages into shared memory, as plain FP16 keys and values.

FP16 lacks the range of a model's numbers, so each page's keys are divided by one power of two, and its values by
another. What is lost is under 2^-25 of the page's largest.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import PAGE
from fp4_backend.cache.kernels.operands import halves
from fp4_backend.cache.kernels.unpack import PLANE_UNIT
from fp4_backend.common.kernels import pairs
from fp4_backend.dense.prefill.hopper.producer import Ring, await_empty
from fp4_backend.dense.wide.tasks import Task
from fp4_backend.dense.wide.tuned import loads, operands
from fp4_backend.dense.wide.tuned.loads import Feed
from fp4_backend.dense.wide.tuned.operands import CHUNK_DIMS, WARPS, Page, Section

TILE_PAGES = gl.constexpr(2)  # each has a producer of its own
_BY_LANE = gl.constexpr(operands.spread(32 * WARPS.value, [1, 2, 4, 8, 16], [32, 64]))
_LEFT = gl.constexpr(gl.DotOperandLayout(0, operands.accumulator_layout(PAGE.value, True), 2))
_EXPONENT, _INFINITY = gl.constexpr(0x7F800000), gl.constexpr(float("inf"))
_ANCHOR_ROOM = gl.constexpr(2.0**-13)  # an anchor's values are below 2, and FP16 ends below 2^16


class Unpacked(NamedTuple):
    """Tiles for the consumers."""

    key_ring: Ring  # [stage, token, dim in operand order]
    value_ring: Ring  # [stage, dim in output order, token]
    units: gl.shared_memory_descriptor  # [stage and page, warp and side]: the powers of two. They go with the keys


@gluon.jit
def count_tiles(task: Task) -> gl.tensor:
    """They go from its last page backwards, so the final tile may lack its first page."""
    return (task.stop_page - task.first_page + (TILE_PAGES - 1)) // TILE_PAGES


@gluon.jit
def units_of(unpacked: Unpacked, use: gl.tensor, PAGE_OF_TILE: gl.constexpr, like: gl.tensor) -> gl.tuple:
    """Of the keys and of the values, in every element."""
    units = unpacked.units.index((use & (unpacked.key_ring.buffers.shape[0] - 1)) * TILE_PAGES + PAGE_OF_TILE)
    return units.gather(like * 0, 0), units.gather(like * 0 + 1, 0)


@gluon.jit
def unpack_pages(
    unpacked: Unpacked, use: gl.tensor, feed: Feed, task: Task, PAGE_OF_TILE: gl.constexpr, RING_DEPTH: gl.constexpr
) -> None:
    """The first few steps may have recent residuals, or bytes that were never written."""
    at_edge = gl.maximum(feed.last_position // PAGE - task.stop_plain + TILE_PAGES, 0) // TILE_PAGES
    for step in range(gl.minimum(at_edge, feed.steps)):
        _unpack_page(unpacked, use + step, feed, step, task, PAGE_OF_TILE, RING_DEPTH)
    for step in range(at_edge, feed.steps):
        _unpack_page(unpacked, use + step, feed, step, task, PAGE_OF_TILE, None)
    if feed.steps < count_tiles(task):
        HEAD_SIZE: gl.constexpr = unpacked.key_ring.buffers.shape[2]
        VALUE_SIZE: gl.constexpr = unpacked.value_ring.buffers.shape[1]
        stage = await_empty(unpacked.key_ring, use + feed.steps)
        ones = gl.full((2 * WARPS,), 1, gl.float32, loads.EACH_THREAD)
        _give_keys(unpacked, stage, gl.zeros((PAGE, HEAD_SIZE), gl.float16, _LEFT), ones, PAGE_OF_TILE)
        stage = await_empty(unpacked.value_ring, use + feed.steps)
        _give_values(unpacked, stage, gl.zeros((VALUE_SIZE, PAGE), gl.float16, _LEFT), PAGE_OF_TILE)


@gluon.jit
def _unpack_page(
    unpacked: Unpacked,
    use: gl.tensor,
    feed: Feed,
    step: gl.tensor,
    task: Task,
    PAGE_OF_TILE: gl.constexpr,
    RING_DEPTH: gl.constexpr,
) -> None:
    HEAD_SIZE: gl.constexpr = unpacked.key_ring.buffers.shape[2]
    VALUE_SIZE: gl.constexpr = unpacked.value_ring.buffers.shape[1]
    ahead, page = loads.look_ahead(feed, step), loads.page_at(feed, step)
    loads.await_next(feed)
    gl.barrier()
    key_words, value_ratios, units = _scale_tokens(page.terms, task, loads.first_position(feed, step))
    recent = None if RING_DEPTH is None else loads.find_recent(feed, step, page.terms, task.rows.kv_len, RING_DEPTH)
    token = (operands.in_quarter_rows(4) // 4).reshape(WARPS, PAGE)
    key_ratios, weights = halves(gl.gather(key_words, token, 1).reshape(PAGE * 4), MAKE_FINITE=False)

    stage = await_empty(unpacked.key_ring, use)
    keys = operands.unpack_keys(operands.read_keys(page.own, HEAD_SIZE), page, recent, key_ratios, HEAD_SIZE, _LEFT)
    _give_keys(unpacked, stage, _side_by_side(_add_anchor(keys, page, weights)), units, PAGE_OF_TILE)
    words, stage = operands.read_values(page.own, VALUE_SIZE), await_empty(unpacked.value_ring, use)
    values = operands.unpack_values(words, page, recent, value_ratios, VALUE_SIZE, _LEFT)
    _give_values(unpacked, stage, _side_by_side(values), PAGE_OF_TILE)
    loads.refill(feed, step, ahead)


@gluon.jit
def _give_keys(
    unpacked: Unpacked, stage: gl.tensor, keys: gl.tensor, units: gl.tensor, PAGE_OF_TILE: gl.constexpr
) -> None:
    unpacked.key_ring.buffers.index(stage).slice(PAGE_OF_TILE * PAGE, PAGE).store(keys)
    unpacked.units.index(stage * TILE_PAGES + PAGE_OF_TILE).store(units)
    mbarrier.arrive(unpacked.key_ring.filled.index(stage))


@gluon.jit
def _give_values(unpacked: Unpacked, stage: gl.tensor, values: gl.tensor, PAGE_OF_TILE: gl.constexpr) -> None:
    unpacked.value_ring.buffers.index(stage).slice(PAGE_OF_TILE * PAGE, PAGE, 1).store(values)
    mbarrier.arrive(unpacked.value_ring.filled.index(stage))


@gluon.jit
def _scale_tokens(terms: Section, task: Task, first: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Each warp works out all tokens, two a lane, and so needs no other.

    Returns FP16 pairs in words: [warp, token] of a key's ratio and anchor weight, and [warp, token / 2] of two values'
    ratios. A token that is not read gets zeros. One that is not finite gets a key of NaN, and no value.
    """
    pair = gl.arange(0, 32 * WARPS, _BY_LANE) % 32
    token = gl.join(2 * pair, 2 * pair + 1).reshape(WARPS * PAGE)
    key_terms, factor_bits = operands.read_terms(terms, token)
    weights, factors = layout.low_bfloat16(key_terms), layout.high_bfloat16(key_terms) * PLANE_UNIT
    value_factors = layout.low_bfloat16(factor_bits)
    read = (token >= task.first_position - first) & (token < task.stop_position - first)
    counts = read & (gl.abs(weights) + factors + value_factors < _INFINITY)
    factors, value_factors = (
        gl.where(counts, factors, 0.0).reshape(WARPS, PAGE),
        gl.where(counts, value_factors, 0.0).reshape(WARPS, PAGE),
    )
    weights = gl.where(counts, weights, gl.where(read, float("nan"), 0.0)).reshape(WARPS, PAGE)
    key_unit, key_inverse = _power_above(gl.maximum(factors, gl.abs(weights) * _ANCHOR_ROOM))
    value_unit, value_inverse = _power_above(value_factors)
    even, odd = gl.split((value_factors * value_inverse[:, None]).reshape(WARPS, PAGE // 2, 2))
    units = gl.join(key_unit, value_unit).reshape(2 * WARPS)
    return pairs.pack(factors * key_inverse[:, None], weights * key_inverse[:, None]), pairs.pack(even, odd), units


@gluon.jit
def _power_above(sizes: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Of two, for each warp, and its inverse. As integers, one instruction finds the largest."""
    bits = (gl.max(sizes.to(gl.int32, bitcast=True), 1) & _EXPONENT) + (1 << 23)
    bits = gl.minimum(gl.maximum(bits, 60 << 23), 253 << 23)
    return bits.to(gl.float32, bitcast=True), ((254 << 23) - bits).to(gl.float32, bitcast=True)


@gluon.jit
def _add_anchor(keys: gl.tuple, page: Page, weights: gl.tensor) -> gl.tuple:
    HEAD_SIZE: gl.constexpr = len(keys) * CHUNK_DIMS
    for _ in gl.static_range(4):
        weights = gl.join(weights, weights)
    weights = operands.as_key_operand(weights, _LEFT)
    sums: gl.tuple = ()
    word = gl.arange(0, 1024, operands.spread(1024, [8, 16, 32, 64, 128], [256, 512])) % 32  # [warp, token % 8, word]
    for chunk in gl.static_range(len(keys)):
        words = operands.read(page.terms, 2, word // 8 * (HEAD_SIZE // 8) + chunk * 8 + word % 8)  # behind both tiles'
        low, high = halves(words, MAKE_FINITE=False)
        anchors = gl.join(gl.join(low, high), gl.join(low, high)).reshape(WARPS, 8 * CHUNK_DIMS, 2).permute(0, 2, 1)
        given = [operands.as_key_operand(anchors, _LEFT), weights, keys[chunk]]
        sums += (gl.inline_asm_elementwise("fma.rn.f16x2 $0, $1, $2, $3;", "=r,r,r,r", given, gl.float16, True, 2),)
    return sums


@gluon.jit
def _side_by_side(parts: gl.tuple) -> gl.tensor:
    """Of one or two, so that they take one store, and no barrier comes between."""
    if len(parts) == 1:
        return parts[0]
    else:
        return gl.join(parts[0], parts[1]).permute(0, 2, 1).reshape(parts[0].shape[0], 2 * parts[0].shape[1])
