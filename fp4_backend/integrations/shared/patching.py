"""Wrapping an engine's functions, where it has no extension point."""

from collections.abc import Callable
from functools import wraps
from pkgutil import resolve_name
from typing import Any


def replace_name(qualified_name: str, value: object) -> None:
    owner, name = qualified_name.rsplit(".", 1)
    setattr(resolve_name(owner), name, value)


def patch(owner: object, method: str, around: Callable[..., Any], *, static: bool = False) -> None:
    original = getattr(owner, method)

    @wraps(original)
    def patched(*arguments: Any, **keywords: Any) -> Any:
        return around(original, *arguments, **keywords)

    setattr(owner, method, staticmethod(patched) if static else patched)
