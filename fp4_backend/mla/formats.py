"""The bytes of an MLA model's page and ring row. docs/mla.md describes them in prose."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from fp4_backend.cache.formats import GROUP_SIZE
from fp4_backend.common.batch import PAGE_TOKENS

FORMAT_VERSION = 1

LATENT_SIZE, ROPE_SIZE = 512, 64
ROW_SIZE = LATENT_SIZE + ROPE_SIZE
ROTATED_BLOCK = 64  # dims that one Hadamard matrix mixes
STRIP_TOKENS = 16  # the tokens whose bytes are interleaved: one side of a tensor-core operand

# A latent is factor * (anchor + code * scale / PLANE_UNIT). Its RoPE key is factor * step * integer.
PLANE_UNIT = 64.0
ANCHOR_SIZE = 0.25  # an anchor's largest value lies between this and twice this
# The most that a latent and a RoPE key may be, in units of the factor: the scales and FP16 end soon after.
LATENT_REACH, ROPE_REACH = 11.0, 2.0**14
ROPE_STEPS, ROPE_ZERO = 127, 128


class Sections(NamedTuple):
    """Where each starts, in bytes for each token of the page or ring row. The codes come first."""

    scales: int
    terms: int
    end: int


IN_PAGE, IN_RING = Sections(scales=320, terms=368, end=372), Sections(scales=256, terms=288, end=292)
ROPE, ANCHOR = 256, 352  # sections of pages alone
TOKEN_BYTES = IN_PAGE.end
PAGE_BYTES = PAGE_TOKENS * TOKEN_BYTES


def ring_bytes(depth: int) -> int:
    return depth * IN_RING.end


@dataclass(frozen=True)
class LatentOffsets:
    """Where each token's bytes lie, as [token, byte]."""

    codes: torch.Tensor
    scales: torch.Tensor
    terms: torch.Tensor  # the RoPE key's FP16 step, then the BF16 factor
    rope: torch.Tensor  # of pages alone


@cache
def row_offsets(sections: Sections, tokens: int, device: torch.device) -> LatentOffsets:
    """Sections are cut into the 8 x 8 matrices of half words that `ldmatrix` reads, either way round."""
    strips, eights = tokens // STRIP_TOKENS, LATENT_SIZE // GROUP_SIZE // 8

    def section(start: int, stored: tuple[int, ...], token_major: tuple[int, ...]) -> torch.Tensor:
        within = torch.arange(torch.Size(stored).numel(), device=device).view(stored)
        return start * tokens + within.permute(token_major).reshape(tokens, -1)

    return LatentOffsets(
        # [token / 16][group / 8][4 dims of the group][token % 16][group % 8][byte]
        codes=section(0, (strips, eights, 4, 16, 8, 2), (0, 3, 1, 4, 2, 5)),
        # [token / 16][group / 8][token % 8][group % 8][token / 8 % 2]
        scales=section(sections.scales, (strips, eights, 8, 8, 2), (0, 4, 2, 1, 3)),
        terms=section(sections.terms, (tokens, 4), (0, 1)),
        # [token / 16][dim / 16][token % 16][dim % 16]
        rope=section(ROPE, (strips, ROPE_SIZE // 16, 16, 16), (0, 2, 1, 3)),
    )


@cache
def anchor_places(device: torch.device) -> torch.Tensor:
    """Each dim's place among the anchor's FP16 numbers."""
    # [group / 8][4 dims of the group][group / 2 % 4][dim % 4][group % 2]
    return torch.arange(LATENT_SIZE, device=device).view(4, 4, 4, 4, 2).permute(0, 2, 4, 1, 3).flatten()
