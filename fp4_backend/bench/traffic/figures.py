"""One server's figures at one point, from the load generator's result, and ours against the best peer's."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fp4_backend.bench.harness.tables import Record
from fp4_backend.bench.traffic.points import Request

THROUGHPUT = "output_tokens_per_second"
LATENCIES = {"ttft": "First token", "itl": "Between tokens (ITL)", "tpot": "Per output token (TPOT)"}
PERCENTILES = {"median": 50, "p99": 99}
COMPARED = (THROUGHPUT, *(f"{rank}_{latency}_ms" for latency in LATENCIES for rank in PERCENTILES))


def summarize(result: Mapping[str, Any], requests: Sequence[Request]) -> Record:
    """By vLLM's definitions, except that a reply which is cut short has failed."""
    lengths, errors = result["output_lens"], Counter[str]()
    whole = []
    for number, (request, error) in enumerate(zip(requests, result["errors"], strict=True)):
        if lengths[number] == request.reply:
            whole.append(number)
        else:
            errors[error.strip().rpartition("\n")[2] or "the reply was cut short"] += 1  # a traceback's last line
    firsts, ends = result["ttfts"], result["latencies"]
    seconds = {
        "ttft": [firsts[number] for number in whole],
        "itl": [gap for number in whole for gap in result["itls"][number]],
        "tpot": [(ends[number] - firsts[number]) / (lengths[number] - 1) for number in whole if lengths[number] > 1],
    }
    return {
        "failed": errors.total(),
        "errors": dict(errors),
        "seconds": result["duration"],
        "requests_per_second": len(whole) / result["duration"],
        THROUGHPUT: sum(lengths[number] for number in whole) / result["duration"],
        **{
            f"{rank}_{latency}_ms": 1000 * float(np.percentile(times, percentile)) if times else None
            for latency, times in seconds.items()
            for rank, percentile in PERCENTILES.items()
        },
        "acceptance_length": result.get("spec_decode_acceptance_length"),
    }


def against_best(ours: Record, peers: Mapping[str, Record]) -> dict[str, Record]:
    """For each figure, the best peer and ours over its. A server that failed requests did less work, so has no part."""
    compared = {}
    for figure in () if ours["failed"] else COMPARED:
        theirs = {label: peer[figure] for label, peer in peers.items() if peer[figure] and not peer["failed"]}
        if theirs and ours[figure]:
            best = (max if figure == THROUGHPUT else min)(theirs, key=theirs.__getitem__)
            compared[figure] = {"peer": best, "ratio": ours[figure] / theirs[best]}
    return compared
