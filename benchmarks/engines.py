"""What the whole-engine benchmarks share: the backends to compare, and one process for each."""

import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeVar

BACKENDS: dict[str, dict[str, Any]] = {
    "bf16": {"attention_backend": "FLASH_ATTN"},
    "fp8": {"attention_backend": "FLASH_ATTN", "kv_cache_dtype": "fp8"},
    "flashinfer-fp8": {"attention_backend": "FLASHINFER", "kv_cache_dtype": "fp8"},
    "fp4": {"attention_backend": "FP4_STREAM"},
}

Result = TypeVar("Result")


def measure_each(measure: Callable[[str], Result], backends: list[str], *, together: bool) -> dict[str, Result]:
    """Call `measure` for each backend in a fresh process, whose engine it can step by hand."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    results = {}
    for group in [backends] if together else [[backend] for backend in backends]:
        pools = {backend: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for backend in group}
        futures = {backend: pool.submit(measure, backend) for backend, pool in pools.items()}
        for backend, future in futures.items():
            results[backend] = future.result()
            print(f"{backend} is done: {results[backend]!s:.200}", file=sys.stderr)  # in case a later one fails
            pools[backend].shutdown()  # waits for the process, and so frees its GPU memory
    return results
