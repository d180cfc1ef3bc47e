"""`fp4-backend bench prefill`."""

import argparse
from typing import Any

from fp4_backend.bench import labels
from fp4_backend.cli import bench_layer

_DEFAULT_SHAPES = "1x512 1x2k 1x8k 1x32k 1x128k 8x2k 1x2k@32k 1x8k@120k 1x64@32k 16x64-8k 256x16-256 256x64-8k"


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "prefill", help="one layer's prefill attention, beside FlashAttention and FlashInfer"
    )
    bench_layer.add_prefill_flags(parser, _DEFAULT_SHAPES)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from fp4_backend.bench.prefill import Prefill

    peers = bench_layer.read_peers(arguments, labels.PREFILL_PEERS)
    return bench_layer.run(Prefill(*bench_layer.read_layer(arguments), peers), arguments)
