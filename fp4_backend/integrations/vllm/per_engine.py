"""Work that every layer asks for, done once for an engine. The next engine reads its files afresh."""

import weakref
from collections.abc import Callable, Hashable
from functools import wraps
from typing import Any, TypeVar

Result = TypeVar("Result")


def once_per_engine(compute: Callable[..., Result]) -> Callable[..., Result]:
    """Caches `compute(config, ...)` by the configuration's identity, without keeping it and its model alive."""
    results: dict[tuple[int, tuple[Hashable, ...]], Result] = {}

    @wraps(compute)
    def cached(config: Any, *arguments: Hashable) -> Result:
        if not hasattr(config, "__weakref__"):  # its identity could pass to another unnoticed
            return compute(config, *arguments)
        if (key := (id(config), arguments)) not in results:
            results[key] = compute(config, *arguments)
            weakref.finalize(config, results.pop, key)
        return results[key]

    return cached


def is_first(config: Any, kind: Hashable) -> bool:
    """True once in an engine for each `kind`."""
    seen = _kinds_seen(config)
    first = kind not in seen
    seen.add(kind)
    return first


@once_per_engine
def _kinds_seen(config: Any) -> set[Hashable]:
    return set()
