"""Tensors described by the bits of their indices, so that a layout in memory and one in registers can be read off.

Axes are written as names of bits, the highest first, with commas between axes:

    p      the page of a step, where it has two       o1 o0      group / 8
    s1 s0  the strip of 16 tokens within the page     g2 g1 g0   group % 8
    t3-t0  the token within the strip                 r1 r0      the run of four dims within the group
    n5-n0  the query row                              c1 c0      the dim within the run

A holder names the bits that pick a register, a lane and a warp, the lowest first. A tensor that lacks
one of them is the same across it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


class Holder(NamedTuple):
    registers: str
    lanes: str
    warps: str


@gluon.constexpr_function
def held(axes: str, holder: Holder) -> gl.DistributedLinearLayout:
    named = [axis.split() for axis in axes.split(",")]

    def basis(bit: str) -> list[int]:
        return [1 << axis[::-1].index(bit) if bit in axis else 0 for axis in named]

    registers, lanes, warps = ([basis(bit) for bit in bits.split()] for bits in holder)
    return gl.DistributedLinearLayout([step for step in registers if any(step)], lanes, warps, [], shape_of(axes))


@gluon.constexpr_function
def shape_of(axes: str) -> list[int]:
    return [1 << len(axis.split()) for axis in axes.split(",")]


@gluon.constexpr_function
def _names(axes: str) -> list[str]:
    return axes.replace(",", " ").split()


@gluon.constexpr_function
def _twos(axes: str) -> list[int]:
    return [2] * len(_names(axes))


@gluon.constexpr_function
def _order(source: str, target: str) -> list[int]:
    return [_names(source).index(name) for name in _names(target)]


@gluon.constexpr_function
def _with_missing(source: str, target: str) -> str:
    """Two axes: the bits that the source lacks, and its own."""
    return " ".join([*(name for name in _names(target) if name not in _names(source)), ",", *_names(source)])


@gluon.jit
def rearrange(tensor: gl.tensor, SOURCE: gl.constexpr, TARGET: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """Only renames registers."""
    tensor = tensor.reshape(_twos(TARGET)).permute(_order(SOURCE, TARGET)).reshape(shape_of(TARGET))
    return gl.convert_layout(tensor, LAYOUT, assert_trivial=True)


@gluon.jit
def repeat(
    tensor: gl.tensor, SOURCE: gl.constexpr, TARGET: gl.constexpr, HOLDER: gl.constexpr, LAYOUT: gl.constexpr
) -> gl.tensor:
    """`rearrange`, with the same values across the bits that the source lacks."""
    WIDE: gl.constexpr = _with_missing(SOURCE, TARGET)
    flat = gl.convert_layout(tensor.reshape(tensor.numel), gl.SliceLayout(0, held(WIDE, HOLDER)), assert_trivial=True)
    return rearrange(flat[None, :].broadcast_to(shape_of(WIDE)), WIDE, TARGET, LAYOUT)
