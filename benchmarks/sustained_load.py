"""One layer's decode attention on a rested GPU and under sustained load, with the clock and power, as JSON."""

import argparse
import json
import time
from statistics import median

import torch

from fp4_backend.bench.harness.machine import describe_machine, require_gpu
from fp4_backend.bench.harness.timing import Recording
from fp4_backend.bench.labels import BF16, FP8, OURS
from fp4_backend.bench.ours import decode_step
from fp4_backend.bench.peers import flash_attention
from fp4_backend.bench.workload import Attention, Heads, Workload

LENGTHS, HEADS = [16384] * 64, Heads(32, 8, 128)
RESTS, REST_SECONDS = 7, 0.2
LOAD_SECONDS = 1.5  # the driver averages power over a second
LOADED_REPLAYS = 31


def after_rests(recording: Recording) -> float:
    def once() -> float:
        time.sleep(REST_SECONDS)
        return recording.microseconds()

    return median(once() for _ in range(RESTS))


def under_load(recording: Recording) -> dict[str, float]:
    settled = time.perf_counter() + LOAD_SECONDS
    while time.perf_counter() < settled:
        recording.microseconds()
    microseconds = median(recording.microseconds() for _ in range(LOADED_REPLAYS))
    for _ in range(LOADED_REPLAYS):  # keeps the load up while the sensors are read
        recording.graph.replay()
    return {"loaded_us": microseconds, "megahertz": torch.cuda.clock_rate(), "watts": torch.cuda.power_draw() / 1e3}


def measure(recording: Recording) -> dict[str, float]:
    return {"rested_us": after_rests(recording), **under_load(recording)}


def measure_all(work: Workload) -> dict[str, dict[str, float]]:
    """FlashAttention counts at the setting that is fastest after a rest."""
    ours = decode_step(work)
    found = {OURS: measure(Recording(ours.attend, ours.copies))}
    for name, dtype in (BF16, torch.bfloat16), (FP8, torch.float8_e4m3fn):
        peer = flash_attention.enter(work, dtype)
        found[name] = measure(min((Recording(call, peer.caches) for call in peer.settings.values()), key=after_rests))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=1, help="of each request")
    try:
        attention = Attention(parser.parse_args().queries)
        require_gpu()
    except ValueError as error:
        parser.error(str(error))
    found = measure_all(Workload.draw(LENGTHS, HEADS, attention, "cuda"))
    print(json.dumps(describe_machine() | {"queries": attention.queries, "contenders": found}, indent=2))


if __name__ == "__main__":
    main()
