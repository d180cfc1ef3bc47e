"""Compiling kernels on other threads, while an engine goes on starting."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from contextvars import Context, ContextVar, copy_context

_compiling = ContextVar("compiling", default=False)
_unfinished: list[tuple[Context, ExitStack]] = []


def compile_kernels_of(steps: Callable[[], None]) -> None:
    """Run `steps` with their launches left out. A later launch waits only for its own kernel."""
    from triton import AsyncCompileMode

    context, stack = copy_context(), ExitStack()  # the mode holds within that context alone
    _unfinished.append((context, stack))
    context.run(stack.enter_context, AsyncCompileMode(stack.enter_context(ThreadPoolExecutor())))
    context.run(_compiling.set, True)
    context.run(steps)


def is_compiling() -> bool:
    return _compiling.get()


def await_kernels() -> None:
    """Raises any error of the compiler."""
    while _unfinished:
        context, stack = _unfinished.pop()
        context.run(stack.close)
