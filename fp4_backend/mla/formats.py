"""The bytes of an MLA model's page and ring row. docs/mla.md describes them in prose."""

from dataclasses import dataclass
from functools import cache
from itertools import product, starmap
from typing import NamedTuple

import torch

from fp4_backend.cache.formats import GROUP_SIZE
from fp4_backend.common.batch import PAGE_TOKENS

FORMAT_VERSION = 1

LATENT_SIZES, ROPE_SIZE = (256, 512), 64
LATENT_SIZE = 512  # DeepSeek's, and the default
ROW_SIZE = LATENT_SIZE + ROPE_SIZE
ROTATED_BLOCK = 64  # dims that one Hadamard matrix mixes
STRIP_TOKENS = 16  # the tokens whose bytes are interleaved: one side of a tensor-core operand

# A latent is factor * (anchor + code * scale / PLANE_UNIT). Its RoPE key is factor * step * integer.
PLANE_UNIT = 64.0
ANCHOR_SIZE = 0.25  # an anchor's largest value lies between this and twice this
# The most that a latent and a RoPE key may be, in units of the factor: the scales and FP16 end soon after.
LATENT_REACH, ROPE_REACH = 11.0, 2.0**14
ROPE_STEPS, ROPE_ZERO = 127, 128
_TERM_BYTES = 4


class Sections(NamedTuple):
    """Where each starts, in bytes for each token of the page or ring row. The codes come first."""

    scales: int
    terms: int
    end: int


@dataclass(frozen=True)
class LatentOffsets:
    """Where each token's bytes lie, as [token, byte]."""

    codes: torch.Tensor
    scales: torch.Tensor
    terms: torch.Tensor  # the RoPE key's FP16 step, then the BF16 factor
    rope: torch.Tensor  # of pages alone


@dataclass(frozen=True)
class LatentFormat:
    """For latents of `size` dims. Starts count bytes for each token, as those of `Sections` do.

    Sparse MLA reads single tokens, so its pages are `token_major`: the sections before the terms are one row for each
    token. Their anchor is 0, and in its place the first token keeps its residual, since it may be an attention sink.
    """

    size: int = LATENT_SIZE
    token_major: bool = False

    def __post_init__(self) -> None:
        if self.size not in LATENT_SIZES:
            raise ValueError(f"a latent must have {' or '.join(map(str, LATENT_SIZES))} dims, not {self.size}")

    @property
    def rope_start(self) -> int:
        return self.in_ring.terms if self.token_major else self.size // 2

    @property
    def anchor_start(self) -> int:
        return self.rope_start + ROPE_SIZE + (_TERM_BYTES if self.token_major else self.size // GROUP_SIZE)

    @property
    def in_page(self) -> Sections:
        if self.token_major:
            end = self.anchor_start + -(-self.in_ring.terms // PAGE_TOKENS)
            return Sections(self.in_ring.scales, self.anchor_start - _TERM_BYTES, end)
        terms = self.anchor_start + 2 * self.size // PAGE_TOKENS
        return Sections(self.rope_start + ROPE_SIZE, terms, terms + _TERM_BYTES)

    @property
    def in_ring(self) -> Sections:
        terms = self.size // 2 + self.size // GROUP_SIZE
        return Sections(self.size // 2, terms, terms + _TERM_BYTES)

    @property
    def token_bytes(self) -> int:
        return self.in_page.end

    @property
    def page_bytes(self) -> int:
        return PAGE_TOKENS * self.token_bytes

    def ring_bytes(self, depth: int) -> int:
        return depth * self.in_ring.end

    def page_offsets(self, device: torch.device) -> LatentOffsets:
        return _row_offsets(self, self.in_page, PAGE_TOKENS, device)

    def ring_offsets(self, depth: int, device: torch.device) -> LatentOffsets:
        return _row_offsets(self, self.in_ring, depth, device)

    def first_residual_offsets(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """Of its codes and its scales, in a token-major page."""
        row, start = self.page_offsets(device), self.anchor_start * PAGE_TOKENS
        return start + row.codes[0], start + row.scales[0]

    def anchor_places(self, device: torch.device) -> torch.Tensor:
        """Each dim's place among the anchor's FP16 numbers."""
        # [group / 8][4 dims of the group][group / 2 % 4][dim % 4][group % 2]
        return torch.arange(self.size, device=device).view(-1, 4, 4, 4, 2).permute(0, 2, 4, 1, 3).flatten()


BY_PAGE_BYTES = {each.page_bytes: each for each in starmap(LatentFormat, product(LATENT_SIZES, (False, True)))}


@cache
def _row_offsets(latents: LatentFormat, sections: Sections, tokens: int, device: torch.device) -> LatentOffsets:
    """Sections are cut into the 8 x 8 matrices of half words that `ldmatrix` reads, either way round."""
    strips, eights = tokens // STRIP_TOKENS, latents.size // GROUP_SIZE // 8

    def section(start: int, stored: tuple[int, ...], by_token: tuple[int, ...]) -> torch.Tensor:
        within = torch.arange(torch.Size(stored).numel(), device=device).view(stored)
        return start * tokens + within.permute(by_token).reshape(tokens, -1)

    terms = section(sections.terms, (tokens, _TERM_BYTES), (0, 1))
    if latents.token_major:
        codes, scales, rope = section(0, (tokens, sections.terms), (0, 1)).tensor_split(latents.in_ring[:2], 1)
        # [group / 8][4 dims of the group][group % 8][byte]
        return LatentOffsets(codes.view(tokens, eights, 4, 8, 2).transpose(2, 3).flatten(1), scales, terms, rope)
    return LatentOffsets(
        # [token / 16][group / 8][4 dims of the group][token % 16][group % 8][byte]
        codes=section(0, (strips, eights, 4, 16, 8, 2), (0, 3, 1, 4, 2, 5)),
        # [token / 16][group / 8][token % 8][group % 8][token / 8 % 2]
        scales=section(sections.scales, (strips, eights, 8, 8, 2), (0, 4, 2, 1, 3)),
        terms=terms,
        # [token / 16][dim / 16][token % 16][dim % 16]
        rope=section(latents.rope_start, (strips, ROPE_SIZE // 16, 16, 16), (0, 2, 1, 3)),
    )
