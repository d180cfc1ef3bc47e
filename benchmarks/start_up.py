"""Seconds until `vllm serve` answers, with FP4_STREAM and with FLASH_ATTN, once their compile caches are warm.

    python benchmarks/start_up.py MODEL [--rounds N] [further flags for vllm serve]

The two start at the same moment, so that both meet the same load on the machine. Give each a share of the GPU.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from fp4_backend.bench.traffic.server import serving

BACKENDS = ("FP4_STREAM", "FLASH_ATTN")


def seconds_to_start(model: str, flags: list[str], backend: str) -> float:
    started = time.monotonic()
    with (
        tempfile.TemporaryDirectory() as folder,
        serving(model, [*flags, "--attention-backend", backend], Path(folder, "log"), os.environ) as server,
    ):
        server.wait_until_ready().post("v1/completions", prompt=[5] * 100, max_tokens=2)
        return time.monotonic() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0], allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3, help="the first fills the caches")
    arguments, flags = parser.parse_known_args()
    for number in range(arguments.rounds):
        with ThreadPoolExecutor() as pool:
            seconds = list(pool.map(partial(seconds_to_start, arguments.model, flags), BACKENDS))
        times = ", ".join(f"{backend} {taken:.1f} s" for backend, taken in zip(BACKENDS, seconds, strict=True))
        print(f"{'Warm' if number else 'First'}: {times}", flush=True)


if __name__ == "__main__":
    main()
