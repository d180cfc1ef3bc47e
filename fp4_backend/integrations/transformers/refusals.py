"""The wording of refusals, and objects that refuse to be taken for tensors."""

from typing import Any, NoReturn

IMPLEMENTATION = "fp4_stream"


def refusal(what: str, remedy: str = "use another attn_implementation, without FP4Cache") -> ValueError:
    return ValueError(f"{IMPLEMENTATION} does not support {what}; {remedy}")


class _MisuseError(ValueError, AttributeError):
    """Code that only looks for tensors, by `hasattr`, passes over it."""


class StandIn:
    """Goes through a model in a tensor's place, to our attention. Whatever else computes with it gets `misuse`."""

    misuse: str

    @classmethod
    def _refuse(cls, *_: Any, **__: Any) -> NoReturn:
        raise _MisuseError(cls.misuse)

    __torch_function__ = __getattr__ = __getitem__ = __invert__ = _refuse
    __add__ = __sub__ = __rsub__ = __mul__ = __truediv__ = __matmul__ = __lt__ = _refuse
