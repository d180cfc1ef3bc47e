"""`fp4-backend bench native`."""

import argparse
from typing import Any

from fp4_backend.bench import labels
from fp4_backend.bench.shapes import parse_share
from fp4_backend.cli import arguments as kinds
from fp4_backend.cli import bench_layer
from fp4_backend.options import Options

_DEFAULT_SHAPES = "1x2k 1x8k 1x32k 1x2k@32k"


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("native", help="one layer's all-FP4 prefill, beside the default and its peers")
    bench_layer.add_prefill_flags(parser, _DEFAULT_SHAPES)
    meaning = "shares of the tiles to repair, beside none (default: the preset's)"
    parser.add_argument("--shares", type=kinds.parsed_by(parse_share), nargs="+", metavar="SHARE", help=meaning)
    parser.add_argument("--terms", type=int, choices=(2, 3, 4), help="of a repaired product (default: the preset's)")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from fp4_backend.bench.native import Native

    preset, peers = Options.parse({"preset": "native"}), bench_layer.read_peers(arguments, labels.PREFILL_PEERS)
    shares, terms = sorted({0.0, *(arguments.shares or [preset.native_repair])}), arguments.terms or preset.native_terms
    return bench_layer.run(Native(*bench_layer.read_layer(arguments), peers, shares, terms), arguments)
