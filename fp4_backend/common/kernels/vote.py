"""A vote among all threads of a Gluon program, in one barrier.

A reduction to a scalar would go through shared memory, so the result is handed over in a named register.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

# The second vote shows the assembler that all lanes agree, so that it keeps addresses in uniform registers.
_VOTE = gl.constexpr(
    "setp.gt.f32 above, $1, $2; barrier.red.or.aligned.pred above, 0, above; vote.sync.any.pred above, above, -1;"
)


@gluon.jit
def declare() -> None:
    """Once, at the top of the kernel."""
    gl.inline_asm_elementwise(".reg .pred above;", "=r", [], gl.int32, False, 1)


@gluon.jit
def any_above(numbers: gl.tensor, LIMIT: gl.constexpr) -> gl.tensor:
    """Of FP32 numbers, one in each thread."""
    gl.inline_asm_elementwise(_VOTE, "=r,f,f", [numbers, gl.full_like(numbers, LIMIT)], gl.int32, False, 1)
    return gl.inline_asm_elementwise("selp.b32 $0, 1, 0, above;", "=r", [], gl.int32, False, 1) != 0
