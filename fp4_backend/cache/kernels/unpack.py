"""Turning a run of one page's tokens into FP16 operands, whatever the range of the model's values."""

import triton
import triton.language as tl

from fp4_backend.cache.kernels import layout
from fp4_backend.cache.kernels.layout import MAX_SCALE_BITS, PAGE, CacheArgs
from fp4_backend.common.kernels.rows import load_padded, padded

# Masked in place, an E2M1 code is the FP16 number code * 2^-14, subnormal included.
CODE_MASK = tl.constexpr(0x8E008E00 - (1 << 32))
SIGN_BITS = tl.constexpr(0x80808080 - (1 << 32))
CODE_UNIT = tl.constexpr(2.0**14)
# Scales are widened times 2^8, so a code times its scale comes out divided by this.
PLANE_UNIT = tl.constexpr(64.0)


@triton.jit
def load_rows(
    cache: CacheArgs,
    page: tl.tensor,
    head: tl.tensor,
    first_position: tl.tensor,
    kv_len: tl.tensor,
    TOKENS: tl.constexpr,
    RING_DEPTH: tl.constexpr,
    repaired: tl.tensor | None = None,
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Rotated keys and values as FP16 [token, dim], each followed by its FP32 factor a token.

    Keys are padded with zeros. Values are finite even where the page was never written. A RING_DEPTH of 0 leaves the
    ring out. The page's own residuals are added to the tokens marked as `repaired`, or else to all.
    """
    HEAD_SIZE: tl.constexpr = cache.head_size
    VALUE_SIZE: tl.constexpr = cache.value_size
    DIMS: tl.constexpr = HEAD_SIZE + VALUE_SIZE
    block = layout.page_block(cache, page, head)
    first = tl.multiple_of(first_position % PAGE, TOKENS)
    token = first + tl.arange(0, TOKENS)
    terms = tl.load(layout.key_terms(block, token, DIMS, PAGE))
    factor_bits = tl.load(layout.value_factors(block, token, DIMS, PAGE))

    # Each key is divided by a bound on its size, and the anchor's part is then added in FP16.
    weights, row_factors = layout.low_bfloat16(terms), layout.high_bfloat16(terms)
    key_factors = tl.maximum(tl.abs(weights) * (1 / 4), row_factors * 128)
    scale_factors = (row_factors / key_factors * CODE_UNIT)[:, None]
    dim = tl.arange(0, padded(HEAD_SIZE))
    anchor = load_padded(layout.anchor_of(block, DIMS) + dim, dim, HEAD_SIZE)
    keys = _key_plane(block, first, scale_factors, HEAD_SIZE, DIMS, TOKENS)
    values = _value_plane(block, first, VALUE_SIZE, DIMS, TOKENS)

    if repaired is None:
        repaired = tl.full((TOKENS,), True, tl.int1)
    if RING_DEPTH > 0:
        row = layout.ring_row_of(cache, page)
        ring = layout.ring_block(cache, row, head)
        held = first_position + tl.arange(0, TOKENS) >= kv_len - RING_DEPTH
        held &= layout.ring_holds(cache, row, page * PAGE + token, RING_DEPTH)
        held &= tl.load(layout.key_terms(ring, token % RING_DEPTH, DIMS, RING_DEPTH)) == terms
        held &= tl.load(layout.value_factors(ring, token % RING_DEPTH, DIMS, RING_DEPTH)) == factor_bits
        keys += tl.where(
            held[:, None], _key_plane(ring, first, scale_factors, HEAD_SIZE, DIMS, TOKENS, RING_DEPTH), 0.0
        )
        values += tl.where(held[:, None], _value_plane(ring, first, VALUE_SIZE, DIMS, TOKENS, RING_DEPTH), 0.0)
        repaired &= ~held
    SIDES: tl.constexpr = cache.residual_sides
    if SIDES > 0:  # noqa: SIM102 - this test is made at compile time
        if tl.max(repaired.to(tl.int32)) > 0:
            planes, wanted = layout.residuals_of(block, HEAD_SIZE), repaired[:, None]
            keys += tl.where(
                wanted, _key_plane(planes, first, scale_factors, HEAD_SIZE, SIDES * HEAD_SIZE, TOKENS), 0.0
            )
            if SIDES > 1:
                values += tl.where(wanted, _value_plane(planes, first, VALUE_SIZE, DIMS, TOKENS), 0.0)

    keys += (weights / key_factors).to(tl.float16)[:, None] * anchor[None, :]
    return keys, key_factors, values, layout.low_bfloat16(factor_bits) * PLANE_UNIT


@triton.jit
def _key_plane(
    block: tl.tensor,
    first: tl.tensor,
    scale_factors: tl.tensor,
    HEAD_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr = PAGE,
) -> tl.tensor:
    token = ((first + tl.arange(0, TOKENS)) % BLOCK_TOKENS)[:, None]
    word = tl.arange(0, padded(HEAD_SIZE) // 8)[None, :]
    scales = widen_scales(
        load_padded(layout.key_scales(block, token, word // 2, HEAD_SIZE, DIMS), word, HEAD_SIZE // 8)
    )
    scales = (scales.to(tl.float32) * (scale_factors * 2.0**-8)).to(tl.float16)
    words = load_padded(layout.key_words(block, token, word, HEAD_SIZE, DIMS), word, HEAD_SIZE // 8)
    return unpack_words(words, scales, scales).reshape(TOKENS, padded(HEAD_SIZE))


@triton.jit
def _value_plane(
    block: tl.tensor,
    first: tl.tensor,
    VALUE_SIZE: tl.constexpr,
    DIMS: tl.constexpr,
    TOKENS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr = PAGE,
) -> tl.tensor:
    even = ((first + 2 * tl.arange(0, TOKENS // 2)) % BLOCK_TOKENS)[:, None]
    word = tl.arange(0, VALUE_SIZE // 4)[None, :]
    even_scales = widen_scales(tl.load(layout.value_scales(block, even, word // 4, VALUE_SIZE, DIMS)))
    odd_scales = widen_scales(tl.load(layout.value_scales(block, even + 1, word // 4, VALUE_SIZE, DIMS)))
    words = tl.load(layout.value_words(block, even, word, VALUE_SIZE, DIMS))
    return unpack_words(words, even_scales, odd_scales).permute(0, 2, 1, 3, 4).reshape(TOKENS, VALUE_SIZE)


@triton.jit
def widen_scales(bits: tl.tensor) -> tl.tensor:
    """E4M3 bytes to FP16, times 2^8. The clamp keeps unwritten bytes finite."""
    return (tl.minimum(bits.to(tl.int32), MAX_SCALE_BITS) << 7 | 0x4000).to(tl.int16).to(tl.float16, bitcast=True)


@triton.jit
def widen_scale_pairs(pairs: tl.tensor) -> tl.tensor:
    """The same, of a byte in each half of a word, and with no clamp."""
    return pairs * 128 + 0x40004000


@triton.jit
def second_codes(words: tl.tensor) -> tl.tensor:
    """Each byte's, moved to where its first is."""
    return (words >> 3 & ~SIGN_BITS) | (words << 7 & SIGN_BITS)


@triton.jit
def unpack_words(words: tl.tensor, low_scales: tl.tensor, high_scales: tl.tensor) -> tl.tensor:
    """[row, word] to scaled FP16 [row, word, half of the word, byte, code of the byte]."""
    seconds = second_codes(words)
    pairs = tl.join(tl.join(words << 8, words), tl.join(seconds << 8, seconds)) & CODE_MASK
    low = pairs.to(tl.int16).to(tl.float16, bitcast=True) * low_scales[:, :, None, None]
    high = (pairs >> 16).to(tl.int16).to(tl.float16, bitcast=True) * high_scales[:, :, None, None]
    return tl.join(low, high).permute(0, 1, 4, 2, 3)


@triton.jit
def reorder_dims(rows: tl.tensor) -> tl.tensor:
    """[row, dim] in the order in which lanes that each unpack a quarter of a key give it to the tensor cores."""
    # [row, quarter, word, half of the word, code]
    return rows.reshape(rows.shape[0], 4, rows.shape[1] // 32, 2, 4).permute(0, 2, 4, 1, 3).reshape(rows.shape)
