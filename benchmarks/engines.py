"""What the whole-engine scripts share: the backends to compare, and one process for each."""

import os
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import TypeVar

from fp4_backend.bench.backends import BACKENDS
from fp4_backend.integrations.vllm.processes import run_in_processes

__all__ = ["BACKENDS", "measure_each"]

Result = TypeVar("Result")


def measure_each(measure: Callable[[str], Result], backends: list[str], *, together: bool) -> dict[str, Result]:
    """Call `measure` for each backend in a fresh process, whose engine it can step by hand."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    jobs = {backend: partial(measure, backend) for backend in backends}
    results = {}
    with closing(run_in_processes(jobs, together=together, remedy="ask for less work")) as outcomes:
        for backend, outcome in outcomes:
            if isinstance(outcome, ValueError):
                raise outcome
            results[backend] = outcome
    return {backend: results[backend] for backend in backends}
