"""`fp4-backend bench sparse`."""

import argparse
from functools import partial
from typing import Any

from fp4_backend.bench import labels
from fp4_backend.bench.shapes import PrefillShape, Shape
from fp4_backend.bench.shares import parse_share, preset_share, sparse_preset, write_share
from fp4_backend.cli import arguments as kinds
from fp4_backend.cli import bench_layer
from fp4_backend.options import user_path

_DEFAULT_SHAPES = "8x128k 1x128k 64x16k 1x2k@126k 1x256@128k 1x64@128k 1x32@128k"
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
    from fp4_backend.bench import sparse, sparse_plot, sparse_report
    from fp4_backend.bench.flash_attention import require_gpu

    heads, attention = bench_layer.read_layer(arguments, arguments.queries)
    for shape in arguments.shapes:
        sparse.check_shape(shape, heads, attention)
    require_gpu()
    for shape in arguments.shapes:
        sparse.check_fits(shape, heads, attention)
    shares = sorted(set(arguments.shares or [*_SHARES, preset_share()]))
    title, report = bench_layer.describe_run(heads, attention, [labels.BF16])
    report |= {"shares": shares, "preset_share": preset_share(), "dense_below": sparse_preset().dense_below}
    report |= {"checked": sparse_report.CHECKED, "max_workspace_mib": sparse_report.MAX_WORKSPACE_MIB}
    print(title, sparse_report.LEGEND, sparse_report.HEADER, sep="\n", flush=True)
    coming = (sparse.bench_shape(shape, heads, attention, shares) for shape in arguments.shapes)

    def plot(results: list[sparse_report.SparseResult]) -> None:
        kinds.write_plot(arguments.plot, partial(sparse_plot.draw, results, accuracy, title))

    results = bench_layer.report_each(coming, labels.HEADINGS, arguments.json, "bench sparse", report, plot=plot)
    print(sparse_report.render_checks(results), flush=True)
    return 1 if any(result.failures for result in results) else 0


def _parse_shape(text: str) -> Shape | PrefillShape:
    """Only a prefill behind a prefix has pages to skip."""
    return PrefillShape.parse(text) if "@" in text else Shape.parse(text)
