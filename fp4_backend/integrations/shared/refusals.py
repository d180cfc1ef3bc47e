"""How a refusal is worded and raised."""

from collections.abc import Iterable

from fp4_backend.options import BACKEND_NAME

USE_ANOTHER_BACKEND = "serve this model with another --attention-backend"


def refusal(what: str, remedy: str = USE_ANOTHER_BACKEND) -> str:
    return f"{BACKEND_NAME} does not support {what}; {remedy}"


def refuse(reasons: Iterable[str]) -> None:
    """All together, a line each."""
    if distinct := dict.fromkeys(reasons):
        raise ValueError("\n".join(distinct))
