"""Which module holds which. vLLM tells an attention backend nothing of the projections beside it."""

import weakref
from functools import cache

from torch import nn

_parents: weakref.WeakKeyDictionary[nn.Module, weakref.ref[nn.Module]] = weakref.WeakKeyDictionary()


@cache
def watch_modules() -> None:
    """Call it before the model is built."""
    nn.modules.module.register_module_module_registration_hook(_remember)


def parent_of(module: nn.Module) -> nn.Module | None:
    reference = _parents.get(module)
    return reference() if reference else None


def _remember(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    # The first holder is the one that built it; wrappers and traced graphs come later.
    if child is not None and parent_of(child) is None:
        _parents[child] = weakref.ref(parent)
