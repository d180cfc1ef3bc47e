"""`fp4-backend bench sparse`."""

import argparse
from functools import partial
from typing import Any

from fp4_backend.bench import labels
from fp4_backend.bench.shapes import PrefillShape, Shape, parse_share, write_share
from fp4_backend.cli import arguments as kinds
from fp4_backend.cli import bench_layer
from fp4_backend.options import Options, user_path

_DEFAULT_SHAPES = "8x128k 8x60k 1x128k 64x16k 1x2k@126k 1x2k@60k 1x256@128k"
_SHARES = 1 / 16, 1 / 8, 1 / 4, 1 / 2


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("sparse", help="one layer's sparse attention, beside dense FP4 and FlashAttention")
    meaning = "BATCHxCONTEXT is a decode, and REQUESTSxNEW@CACHED a prefill"
    kinds.add_shapes_flag(parser, _parse_shape, _DEFAULT_SHAPES, "SHAPE", meaning)
    parser.add_argument(
        "--shares",
        type=kinds.parsed_by(parse_share),
        nargs="+",
        metavar="SHARE",
        help=f"of the pages, like 1/8 or 0.125 (default: {' '.join(map(write_share, _SHARES))} and the preset's)",
    )
    kinds.add_report_flag(parser)
    kinds.add_plot_flag(parser)
    parser.add_argument(
        "--accuracy",
        type=user_path,
        metavar="FILE",
        help="a report of `eval --json`, whose look-up scores join the plot",
    )
    bench_layer.add_queries_flag(bench_layer.add_layer_flags(parser, window=False))
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.accuracy and not arguments.plot:
        raise ValueError("--accuracy would go unused; add --plot")
    kinds.check_distinct({"--accuracy": arguments.accuracy, "--json": arguments.json, "--plot": arguments.plot})
    from fp4_backend.bench.accuracy import read_accuracy

    accuracy = read_accuracy(arguments.accuracy) if arguments.accuracy else None
    from fp4_backend.bench.plots import draw_sparse
    from fp4_backend.bench.sparse import Sparse

    preset = Options.parse({"preset": "sparse"})
    shares = sorted(set(arguments.shares or [*_SHARES, float(preset.sparse_share)]))
    benchmark = Sparse(*bench_layer.read_layer(arguments, arguments.queries), [labels.BF16], shares, preset)
    return bench_layer.run(benchmark, arguments, draw=partial(draw_sparse, accuracy=accuracy))


def _parse_shape(text: str) -> Shape | PrefillShape:
    """Only a prefill behind a prefix has pages to skip."""
    return PrefillShape.parse(text) if "@" in text else Shape.parse(text)
