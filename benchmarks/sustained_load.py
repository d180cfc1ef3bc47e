"""One layer's decode attention on a rested GPU and under sustained load, with the clock and power, as JSON."""

import argparse
import json
import time
from statistics import median

import torch

from fp4_backend.bench.harness.machine import describe_machine, require_gpu
from fp4_backend.bench.harness.race import Entry
from fp4_backend.bench.harness.timing import Recording
from fp4_backend.bench.labels import BF16, FA_MLA, FP8, OURS
from fp4_backend.bench.ours import decode_step, latent_step
from fp4_backend.bench.peers import flash_attention, mla
from fp4_backend.bench.workload import Attention, Heads, LatentWorkload, Workload
from fp4_backend.options import Options

LENGTHS, HEADS, LATENT_HEADS = [16384] * 64, Heads(32, 8, 128), 16
RESTS, REST_SECONDS = 5, 0.1
LOAD_SECONDS = 1.5  # the driver averages power over a second
LOADED_REPLAYS = 31


def after_rests(recording: Recording) -> float:
    def once() -> float:
        time.sleep(REST_SECONDS)
        return recording.microseconds()

    return median(once() for _ in range(RESTS))


def keep_busy(recording: Recording, seconds: float) -> None:
    end = time.perf_counter() + seconds
    while time.perf_counter() < end:
        recording.microseconds()


def under_load(recording: Recording) -> dict[str, float]:
    keep_busy(recording, LOAD_SECONDS)
    microseconds = median(recording.microseconds() for _ in range(LOADED_REPLAYS))
    for _ in range(LOADED_REPLAYS):  # keeps the load up while the sensors are read
        recording.graph.replay()
    return {"loaded_us": microseconds, "megahertz": torch.cuda.clock_rate(), "watts": torch.cuda.power_draw() / 1e3}


def fastest(peer: Entry) -> Recording:
    """At the setting that is fastest after a rest."""
    return min((Recording(call, peer.caches) for call in peer.settings.values()), key=after_rests)


def record(queries: int) -> dict[str, tuple[object, Recording]]:
    """With what each graph reads, which must outlive it. Ours write their cache, and the peers do not."""
    dense = Workload.draw(LENGTHS, HEADS, Attention(queries), "cuda")
    latent = LatentWorkload.draw(LENGTHS, LATENT_HEADS, queries, "cuda")
    entries = {
        OURS: decode_step(dense).entry(append=True),
        f"{OURS}, accurate": decode_step(dense, Options.parse({"preset": "accurate"})).entry(append=True),
        BF16: flash_attention.enter(dense, torch.bfloat16),
        FP8: flash_attention.enter(dense, torch.float8_e4m3fn),
        f"{OURS}, MLA": latent_step(latent).entry(append=True),
        FA_MLA: mla.enter(FA_MLA, latent),
    }
    return {name: (entry, fastest(entry)) for name, entry in entries.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--queries", type=int, default=1, help="of each request")
    parser.add_argument("--seconds", type=float, default=30, help="of our load, before any is timed under its own")
    arguments = parser.parse_args()
    try:
        Attention(arguments.queries)
        require_gpu()
    except ValueError as error:
        parser.error(str(error))
    recordings = record(arguments.queries)
    found = {name: {"rested_us": after_rests(recording)} for name, (_, recording) in recordings.items()}
    keep_busy(recordings[OURS][1], arguments.seconds)
    for name, (_, recording) in recordings.items():
        found[name] |= under_load(recording)
    print(json.dumps(describe_machine() | vars(arguments) | {"contenders": found}, indent=2))


if __name__ == "__main__":
    main()
