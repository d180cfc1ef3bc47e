"""Carrying a refusal from the engine's processes to the caller, to whom vLLM only says that they failed."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_FILE_VARIABLE = "FP4_BACKEND_REFUSALS"


@contextmanager
def raising_refusals(wanted: bool = True) -> Iterator[None]:
    """Around the start of the processes, which inherit the name of a file to write to."""
    if not wanted:
        yield
        return
    with tempfile.NamedTemporaryFile("r", encoding="utf-8", prefix="fp4-refusals-") as file:
        os.environ[_FILE_VARIABLE] = file.name
        try:
            yield
        except RuntimeError as error:
            if reasons := dict.fromkeys(file.read().splitlines()):  # every rank gives the same
                raise ValueError("\n".join(reasons)) from error
            raise
        finally:
            os.environ.pop(_FILE_VARIABLE, None)


@contextmanager
def relaying_refusals() -> Iterator[None]:
    try:
        yield
    except ValueError as refusal:
        with suppress(KeyError, OSError):  # nobody is listening, or not on this machine
            listener = os.open(os.environ[_FILE_VARIABLE], os.O_WRONLY | os.O_APPEND)
            with open(listener, "w", encoding="utf-8") as file:
                file.write(f"{refusal}\n")
        raise
