"""The bytes of a page and of a ring row. docs/cache-format.md describes them in prose."""

from dataclasses import dataclass
from functools import cache

import torch

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.options import ResidualPlanes

FORMAT_VERSION = 1

HEAD_SIZES = (64, 128, 256)
TILE_TOKENS = 32
GROUP_SIZE = 16  # values that share one E4M3 scale

# A row is divided by absmax / ROW_TARGET, which leaves its scales room for the search above them.
ROW_TARGET = 768.0
MIN_ROW_FACTOR = 2.0**-60
# E4M3 bit patterns of 2^-6 and 240. Between them, a shift turns a scale into a finite FP16.
MIN_SCALE_BITS, MAX_SCALE_BITS = 8, 119
FIRST_SCALE_STEP, LAST_SCALE_STEP = -2, 6
MAX_SMOOTHING = 256.0  # beyond this either way, small channels would sink below FP16's precision

# A tile's plane: where each section starts, and its size, in bytes per unit of head size.
KEY_CODES, VALUE_CODES, KEY_SCALES, VALUE_SCALES, PLANE_SIZE = 0, 16, 32, 34, 36
# A tile's row terms: where each section starts, and its size, in bytes.
KEY_TERMS, VALUE_FACTORS, TERMS_BYTES = 0, 128, 192

# A page's summary holds one channel in SUMMARY_RATIO of each key, on a grid of SUMMARY_STEPS steps.
SUMMARY_RATIO, SUMMARY_STEPS = 4, 15
MAX_SUMMARY_VALUE = 2.0**13  # differences of such values, and of the grid's span, then fit FP16


def check_head_size(head_size: int) -> None:
    if head_size not in HEAD_SIZES:
        raise ValueError(f"head size {head_size} is not supported; the supported sizes are {HEAD_SIZES}")


def stored_head_size(head_size: int) -> int:
    """The smallest size with a format that holds a head."""
    if not 0 < head_size <= HEAD_SIZES[-1]:
        raise ValueError(f"head size {head_size} is not supported; the largest is {HEAD_SIZES[-1]}")
    return next(size for size in HEAD_SIZES if size >= head_size)


def check_smoothing(scales: torch.Tensor) -> None:
    if not ((scales >= 1 / MAX_SMOOTHING) & (scales <= MAX_SMOOTHING)).all():
        raise ValueError(f"smoothing scales must lie between 1/{MAX_SMOOTHING:.0f} and {MAX_SMOOTHING:.0f}")


def check_summary_channels(channels: torch.Tensor, head_size: int) -> None:
    if not ((channels >= 0) & (channels < head_size)).all() or len(channels.unique()) != channels.numel():
        raise ValueError(f"summary_channels must be distinct, and lie between 0 and {head_size - 1}")


def tiles_bytes(head_size: int, tokens: int) -> int:
    """The planes and row terms of `tokens` tokens: a ring row, or a page without its anchor."""
    return tokens // TILE_TOKENS * (PLANE_SIZE * head_size + TERMS_BYTES)


def residual_sides(planes: ResidualPlanes | None) -> int:
    """How many of keys and values, in that order, keep their residuals in the page."""
    return (None, "keys", "both").index(planes)


def page_bytes(head_size: int, residual_planes: ResidualPlanes | None = None) -> int:
    """One KV head's page: its tiles, the FP16 anchor, and then any residual planes."""
    residuals = PAGE_TOKENS // TILE_TOKENS * PLANE_SIZE // 2 * residual_sides(residual_planes) * head_size
    return tiles_bytes(head_size, PAGE_TOKENS) + 2 * head_size + residuals


def summary_bytes(head_size: int) -> int:
    """One KV head's summary of a page: 4-bit codes, then each channel's FP16 lowest value, then its FP16 step."""
    return head_size // SUMMARY_RATIO * (PAGE_TOKENS // 2 + 4)


def token_bytes(head_size: int, *, summaries: bool = False, residual_planes: ResidualPlanes | None = None) -> int:
    """One token's share of a page, K and V together."""
    return (page_bytes(head_size, residual_planes) + summaries * summary_bytes(head_size)) // PAGE_TOKENS


def pack_codes(codes: torch.Tensor) -> torch.Tensor:
    """Pairs of E2M1 codes to bytes.

    The first code's sign and magnitude sit at bits 7 and 3..1, where a mask alone makes them the
    high byte of an FP16. The second code fills the gaps: magnitude at bits 6..4, sign at bit 0.
    """
    first, second = codes[..., 0::2], codes[..., 1::2]
    return (first & 8) << 4 | (first & 7) << 1 | (second & 7) << 4 | second >> 3


def unpack_codes(packed: torch.Tensor) -> torch.Tensor:
    first = packed >> 4 & 8 | packed >> 1 & 7
    second = (packed & 1) << 3 | packed >> 4 & 7
    return torch.stack([first, second], -1).flatten(-2)


@dataclass(frozen=True)
class RowOffsets:
    """Where each token's key, or each token's value, lies: byte offsets as [token, byte]."""

    codes: torch.Tensor
    scales: torch.Tensor
    terms: torch.Tensor  # BF16: a key's anchor weight and row factor, or a value's row factor


@cache
def row_offsets(head_size: int, tokens: int, device: torch.device) -> tuple[RowOffsets, RowOffsets]:
    """The offsets of keys and of values in a page or ring row of `tokens` tokens.

    Within a section, bytes are ordered so that each lane of an m16n8k16 MMA finds its share of a
    tile side by side.
    """
    tile = torch.arange(tokens // TILE_TOKENS, device=device)[:, None, None]
    planes = tile * PLANE_SIZE * head_size
    terms = len(tile) * PLANE_SIZE * head_size + tile * TERMS_BYTES
    groups = head_size // GROUP_SIZE

    def section(starts: torch.Tensor, stored: tuple[int, ...], token_major: tuple[int, ...]) -> torch.Tensor:
        within = torch.arange(torch.Size(stored).numel(), device=device).view(stored).permute(token_major)
        return (starts + within.reshape(TILE_TOKENS, -1)).flatten(0, 1)

    keys = RowOffsets(
        # [token][byte]
        codes=section(planes + KEY_CODES * head_size, (TILE_TOKENS, head_size // 2), (0, 1)),
        # [token % 8][group][token / 8]
        scales=section(planes + KEY_SCALES * head_size, (8, groups, 4), (2, 0, 1)),
        # [token % 8][token / 8][byte]
        terms=section(terms + KEY_TERMS, (8, 4, 4), (1, 0, 2)),
    )
    values = RowOffsets(
        # [token / 8][eighth of the row][token / 2 % 4][4 dims][token % 2][byte]
        codes=section(planes + VALUE_CODES * head_size, (4, 8, 4, head_size // 32, 2, 2), (0, 2, 4, 1, 3, 5)),
        # [group][token / 2 % 4][token / 16][token % 2][token / 8 % 2]
        scales=section(planes + VALUE_SCALES * head_size, (groups, 4, 2, 2, 2), (2, 4, 1, 3, 0)),
        # [token % 8][token / 8][byte]
        terms=section(terms + VALUE_FACTORS, (8, 4, 2), (1, 0, 2)),
    )
    return keys, values


@cache
def residual_offsets(head_size: int, planes: ResidualPlanes | None, device: torch.device) -> tuple[RowOffsets, ...]:
    """The offsets of a page's residuals: those of keys, and then of values, as far as it has them.

    A residual plane is laid out like a base plane, less the sections of values where only keys have
    one. The row terms are the base plane's.
    """
    sides, tile = residual_sides(planes), torch.arange(PAGE_TOKENS, device=device)[:, None] // TILE_TOKENS
    shift = page_bytes(head_size) - tile * (PLANE_SIZE // 2 * (2 - sides) * head_size)
    missing_codes = VALUE_CODES * (2 - sides) * head_size
    return tuple(
        RowOffsets(base.codes + shift, base.scales + shift - missing_codes, base.terms)
        for base in row_offsets(head_size, PAGE_TOKENS, device)[:sides]
    )
