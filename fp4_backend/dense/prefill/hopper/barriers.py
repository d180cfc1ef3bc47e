"""What the prefill kernel's consumers need of PTX, and Gluon lacks: ping-pong barriers, and a branch for one warp."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def pingpong_wait(CONSUMER: gl.constexpr) -> None:
    _run(_meet("sync", CONSUMER))


@gluon.jit
def pingpong_signal(CONSUMER: gl.constexpr) -> None:
    _run(_meet("arrive", CONSUMER))


@gluon.constexpr_function
def _meet(verb: str, consumer: int) -> str:
    """Of two warp groups. Triton's own barriers take the low numbers."""
    return f"bar.{verb} {15 - consumer}, 256;"


@gluon.jit
def as_uniform(number: gl.tensor) -> gl.tensor:
    """Shows the assembler that all lanes agree. Under any other branch, `wgmma` gets its addresses the slow way."""
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [number], gl.int32, False, 1)


@gluon.jit
def declare_vote(CONSUMER: gl.constexpr) -> None:
    _run(_with_vote(".reg .pred VOTE;", CONSUMER))


@gluon.jit
def warp_exceeds(pairs: gl.tensor, LIMIT: gl.constexpr, CONSUMER: gl.constexpr) -> gl.tensor:
    """Whether any of this warp's numbers, two a lane, is above the limit. Under it, code must use no barrier.

    A reduction to a scalar would go through shared memory, so the vote is handed over in a named register.
    """
    VOTE: gl.constexpr = (
        "setp.gt.f32 VOTE, $2, 1.0; setp.gt.or.f32 VOTE, $3, 1.0, VOTE; vote.sync.any.pred VOTE, VOTE, -1;"
    )
    gl.inline_asm_elementwise(_with_vote(VOTE, CONSUMER), "=r,=r,f,f", [pairs * (1 / LIMIT)], gl.int32, False, 2)
    return _run(_with_vote("selp.b32 $0, 1, 0, VOTE;", CONSUMER)) != 0


@gluon.constexpr_function
def _with_vote(code: str, consumer: int) -> str:
    return code.replace("VOTE", f"vote_of_consumer_{consumer}")


@gluon.jit
def _run(CODE: gl.constexpr) -> gl.tensor:
    return gl.inline_asm_elementwise(CODE, "=r", [], gl.int32, False, 1)
