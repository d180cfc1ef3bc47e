"""A process for each engine, since only its end returns all of the GPU's memory."""

import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import TypeVar

from tqdm import tqdm

from fp4_backend.integrations.vllm import names

Result = TypeVar("Result")


def run_in_processes(jobs: Mapping[str, Callable[[], Result]], *, together: bool, remedy: str) -> dict[str, Result]:
    """The first failure ends them all. `remedy` is what to do if a process is killed for its memory."""
    context, results = multiprocessing.get_context("forkserver"), {}
    context.set_forkserver_preload([names.LLM_MODULE])  # takes ten seconds, and leaves CUDA untouched
    for group in [list(jobs)] if together else [[label] for label in jobs]:
        pools = {label: ProcessPoolExecutor(1, context, _set_up_process) for label in group}
        others = set(multiprocessing.active_children())
        futures = {label: pool.submit(jobs[label]) for label, pool in pools.items()}
        try:
            for label, future in futures.items():
                results[label] = future.result()
        except BrokenProcessPool:
            raise ValueError(f"the {label} engine's process died; if memory ran out, {remedy}") from None
        finally:
            if not set(group) <= set(results):
                for process in set(multiprocessing.active_children()) - others:
                    process.terminate()
            for pool in pools.values():
                pool.shutdown()
    return results


def _set_up_process() -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # stdout is for the report
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a terminated process would leak
