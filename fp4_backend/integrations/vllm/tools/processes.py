"""A process for each engine, since only its end returns all of the GPU's memory."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Generator, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager, suppress
from typing import TypeVar

from tqdm import tqdm

from fp4_backend.integrations.vllm import names
from fp4_backend.integrations.vllm.tools import logs
from fp4_backend.integrations.vllm.tools.messages import cause_of

Result = TypeVar("Result")


def run_in_processes(
    jobs: Mapping[str, Callable[[], Result]], *, together: bool, remedy: str
) -> Generator[tuple[str, Result | ValueError], None, None]:
    """Each job's result or failure, as it ends. Closing this ends the others.

    `remedy` is what to do if a process is killed for its memory.
    """
    for group in [list(jobs)] if together else [[label] for label in jobs]:
        with ExitStack() as running:
            labels = {running.enter_context(_process()).submit(jobs[label]): label for label in group}
            for job in as_completed(labels):
                yield labels[job], _outcome(job, labels[job], remedy)


def _outcome(job: Future[Result], label: str, remedy: str) -> Result | ValueError:
    if (error := job.exception()) is None:
        return job.result()
    if isinstance(error, BrokenExecutor):
        return ValueError(f"the {label} engine's process died; if memory ran out, {remedy}")
    if isinstance(error, ValueError) and not logs.is_debugging():
        return error
    traceback.print_exception(error)
    return ValueError(f"the {label} engine failed: {cause_of(error)}")


@contextmanager
def _process() -> Iterator[ProcessPoolExecutor]:
    """The executor would wait for its job, and knows nothing of the workers and compilers that an engine starts."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([logs.__name__, names.LLM_MODULE])  # takes ten seconds, and leaves CUDA untouched
    with ProcessPoolExecutor(1, context) as executor:
        group = executor.submit(_set_up_process).result()
        try:
            yield executor
        finally:
            with suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)


def _set_up_process() -> int:
    """Returns its new process group."""
    os.setsid()
    threading.Thread(target=_end_with, args=[multiprocessing.parent_process()], daemon=True).start()
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # stdout is for the report
    sys.stdout = sys.stderr
    tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a killed process would leak
    return os.getpgrp()


def _end_with(parent: multiprocessing.process.BaseProcess) -> None:
    parent.join()
    os.killpg(0, signal.SIGKILL)
