"""The bytes of a page and of a ring row. docs/cache-format.md describes them in prose."""

from dataclasses import dataclass
from functools import cache
from typing import Self

import torch

from fp4_backend.common.batch import PAGE_TOKENS
from fp4_backend.options import Options, ResidualPlanes, check_choice

FORMAT_VERSION = 1
SUMMARY_VERSION = 2

HEAD_SIZES = (64, 128, 256, 512)
KEY_SIZES = (64, 128, 192, 256, 512)  # beside smaller values
MAX_PRESET_HEAD_SIZE = 256  # with residual planes or summaries
TILE_TOKENS = 32
GROUP_SIZE = 16  # values that share one E4M3 scale

# A row is divided by absmax / ROW_TARGET, which leaves its scales room for the search above them.
ROW_TARGET = 768.0
MIN_ROW_FACTOR = 2.0**-60
# The range of scales, and its E4M3 bit patterns. Within it, a shift turns a scale into a finite FP16.
MIN_SCALE, MAX_SCALE = 2.0**-6, 240.0
MIN_SCALE_BITS, MAX_SCALE_BITS = 8, 119
FIRST_SCALE_STEP, LAST_SCALE_STEP = -2, 6
MAX_SMOOTHING = 256.0  # beyond this either way, small channels would sink below FP16's precision

# A tile's plane has the codes of its keys and values, and then their scales: so many bytes for each dim.
CODE_BYTES, SCALE_BYTES, PLANE_BYTES = 16, 2, 18
# A tile's row terms: where each section starts, and its size, in bytes.
KEY_TERMS, VALUE_FACTORS, TERMS_BYTES = 0, 128, 192

MAX_SUMMARY_VALUE = 2.0**13  # differences of such values then fit FP16


def check_head_size(head_size: int, sizes: tuple[int, ...] = HEAD_SIZES) -> None:
    if head_size not in sizes:
        raise ValueError(f"head size {head_size} is not supported; the supported sizes are {sizes}")


def padded_size(head_size: int, sizes: tuple[int, ...] = HEAD_SIZES) -> int:
    """The smallest of the sizes that holds a head."""
    if not 0 < head_size <= sizes[-1]:
        raise ValueError(f"head size {head_size} is not supported; the largest is {sizes[-1]}")
    return next(size for size in sizes if size >= head_size)


def part_size(head_size: int) -> int:
    """A key is rotated and laid out in parts, each a power of two: three of 64 for 192, and otherwise just one."""
    return head_size & -head_size


def check_smoothing(scales: torch.Tensor) -> None:
    if not ((scales >= 1 / MAX_SMOOTHING) & (scales <= MAX_SMOOTHING)).all():
        raise ValueError(f"smoothing scales must lie between 1/{MAX_SMOOTHING:.0f} and {MAX_SMOOTHING:.0f}")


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


@dataclass(frozen=True)
class PageFormat:
    """One KV head's page: its tiles, the FP16 anchor, and then any residual planes or a summary."""

    head_size: int  # of keys
    residual_planes: ResidualPlanes | None = None
    summaries: bool = False
    value_size: int = 0  # by default the keys'

    def __post_init__(self) -> None:
        object.__setattr__(self, "value_size", self.value_size or self.head_size)
        check_head_size(self.value_size)
        check_head_size(self.head_size, KEY_SIZES)
        if self.value_size > self.head_size:
            raise ValueError(f"value_size must be at most the head size, {self.head_size}, not {self.value_size}")
        if self.residual_planes is not None:
            check_choice("residual_planes", self.residual_planes)
        if (self.residual_planes or self.summaries) and self.head_size > MAX_PRESET_HEAD_SIZE:
            raise ValueError(
                f"repair and sparse attention take heads up to {MAX_PRESET_HEAD_SIZE}; use the default preset"
            )
        if (self.residual_planes or self.summaries) and self.value_size != self.head_size:
            raise ValueError("repair and sparse attention take keys and values of one size; pad the values")

    @classmethod
    def for_heads(cls, head_size: int, options: Options, value_size: int | None = None) -> Self:
        """Heads of any size up to the largest, which are padded. Only the default preset stores smaller values."""
        size, value_size = padded_size(head_size), head_size if value_size is None else value_size
        if not 0 < value_size <= head_size:
            raise ValueError(f"value_size must be between 1 and the head size, {head_size}, not {value_size}")
        if options.goes_beyond_dense or padded_size(value_size) == size:
            return cls(size, options.stored_planes, options.sparse_share != "off")
        return cls(padded_size(head_size, KEY_SIZES), value_size=padded_size(value_size))

    @property
    def sizes(self) -> tuple[int, int]:
        return self.head_size, self.value_size

    @property
    def residual_sides(self) -> int:
        """How many of keys and values, in that order, keep their residuals in the page."""
        return (None, "keys", "both").index(self.residual_planes)

    def tiles_bytes(self, tokens: int) -> int:
        """The planes and row terms of `tokens` tokens: a ring row, or a page up to its anchor."""
        return tokens // TILE_TOKENS * (PLANE_BYTES * (self.head_size + self.value_size) + TERMS_BYTES)

    @property
    def anchor(self) -> slice:
        start = self.tiles_bytes(PAGE_TOKENS)
        return slice(start, start + 2 * self.head_size)

    @property
    def page_bytes(self) -> int:
        """Without the summary, which may lie elsewhere."""
        return self.anchor.stop + PAGE_TOKENS // TILE_TOKENS * PLANE_BYTES * self.residual_sides * self.head_size

    @property
    def summary_bytes(self) -> int:
        """The keys' signs around their mean, then that mean in FP16, then each key's FP16 size."""
        return self.summaries * (PAGE_TOKENS * self.head_size // 8 + 2 * self.head_size + 2 * PAGE_TOKENS)

    @property
    def token_bytes(self) -> int:
        """One token's share of a page and its summary, K and V together."""
        return (self.page_bytes + self.summary_bytes) // PAGE_TOKENS

    def row_offsets(self, tokens: int, device: torch.device) -> tuple[RowOffsets, RowOffsets]:
        """Of keys and of values, in a page or ring row of `tokens` tokens."""
        return _row_offsets(self.head_size, self.value_size, tokens, device)

    def residual_offsets(self, device: torch.device) -> tuple[RowOffsets, ...]:
        """Of a page's residuals: those of keys, and then of values, as far as it has them.

        A residual plane is laid out like a base plane, less the sections of values where only keys have
        one. The row terms are the base plane's.
        """
        missing = (2 - self.residual_sides) * self.head_size
        tile = torch.arange(PAGE_TOKENS, device=device)[:, None] // TILE_TOKENS
        shift = self.anchor.stop - tile * (PLANE_BYTES * missing)
        return tuple(
            RowOffsets(base.codes + shift, base.scales + shift - CODE_BYTES * missing, base.terms)
            for base in self.row_offsets(PAGE_TOKENS, device)[: self.residual_sides]
        )


@cache
def _row_offsets(head_size: int, value_size: int, tokens: int, device: torch.device) -> tuple[RowOffsets, RowOffsets]:
    """Within a section, each lane of an m16n8k16 MMA finds its share of a tile side by side."""
    tile = torch.arange(tokens // TILE_TOKENS, device=device)[:, None, None]
    dims, part = head_size + value_size, part_size(head_size)
    codes, terms = tile * PLANE_BYTES * dims, len(tile) * PLANE_BYTES * dims + tile * TERMS_BYTES
    scales = codes + CODE_BYTES * dims

    def section(starts: torch.Tensor, stored: tuple[int, ...], token_major: tuple[int, ...]) -> torch.Tensor:
        within = torch.arange(torch.Size(stored).numel(), device=device).view(stored).permute(token_major)
        return (starts + within.reshape(TILE_TOKENS, -1)).flatten(0, 1)

    keys = RowOffsets(
        # [part][token][byte]
        codes=section(codes, (head_size // part, TILE_TOKENS, part // 2), (1, 0, 2)),
        # [part][token % 8][group][token / 8]
        scales=section(scales, (head_size // part, 8, part // GROUP_SIZE, 4), (3, 1, 0, 2)),
        # [token % 8][token / 8][byte]
        terms=section(terms + KEY_TERMS, (8, 4, 4), (1, 0, 2)),
    )
    values = RowOffsets(
        # [token / 8][eighth of the row][token / 2 % 4][4 dims][token % 2][byte]
        codes=section(codes + CODE_BYTES * head_size, (4, 8, 4, value_size // 32, 2, 2), (0, 2, 4, 1, 3, 5)),
        # [group][token / 2 % 4][token / 16][token % 2][token / 8 % 2]
        scales=section(scales + SCALE_BYTES * head_size, (value_size // GROUP_SIZE, 4, 2, 2, 2), (2, 4, 1, 3, 0)),
        # [token % 8][token / 8][byte]
        terms=section(terms + VALUE_FACTORS, (8, 4, 2), (1, 0, 2)),
    )
    return keys, values
