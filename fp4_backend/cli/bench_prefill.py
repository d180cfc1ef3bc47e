"""`fp4-backend bench prefill`."""

import argparse
from typing import TYPE_CHECKING, Any

from fp4_backend.bench import labels
from fp4_backend.bench.shapes import PrefillShape
from fp4_backend.cli import arguments as kinds
from fp4_backend.cli import bench_layer

if TYPE_CHECKING:
    from fp4_backend.bench.workload import Attention, Heads

_DEFAULT_SHAPES = "1x512 1x2k 1x8k 1x32k 1x128k 8x2k 1x2k@32k 1x8k@120k 1x64@32k 16x64-8k 256x16-256 256x64-8k"


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "prefill", help="one layer's prefill attention, beside FlashAttention and FlashInfer"
    )
    add_step_flags(parser, _DEFAULT_SHAPES)
    parser.set_defaults(run=_run)


def add_step_flags(parser: argparse.ArgumentParser, default_shapes: str) -> None:
    meaning = "in tokens; a range draws new tokens log-uniformly, and + joins groups"
    kinds.add_shapes_flag(parser, PrefillShape.parse, default_shapes, "REQUESTSxNEW[@CACHED]", meaning)
    bench_layer.add_peers_flag(parser, labels.PREFILL_PEERS)
    kinds.add_report_flag(parser)
    bench_layer.add_layer_flags(parser)


def prepare(arguments: argparse.Namespace) -> tuple["Heads", "Attention", list[str], str, dict[str, object]]:
    """Check the step's flags. The layer, the peers, a title, and the report without its results."""
    from fp4_backend.bench import prefill
    from fp4_backend.bench.flash_attention import require_gpu

    heads, attention = bench_layer.read_layer(arguments)
    for shape in arguments.shapes:
        prefill.check_shape(shape)
    require_gpu()
    for shape in arguments.shapes:
        prefill.check_fits(shape, heads, attention)
    peers = [name for name in labels.PREFILL_PEERS if name in arguments.peers]
    bench_layer.warn_of_compiling((labels.BF16, labels.UNPAGED, labels.FP8), peers)
    title, report = bench_layer.describe_run(heads, attention, peers)
    report["attention"] = {name: getattr(attention, name) for name in ("window", "sinks", "soft_cap")}
    return heads, attention, peers, title, report


def _run(arguments: argparse.Namespace) -> int:
    from fp4_backend.bench import prefill, prefill_report

    heads, attention, peers, title, report = prepare(arguments)
    print(title, prefill_report.LEGEND, prefill_report.HEADER, sep="\n", flush=True)
    coming = (prefill.bench_shape(shape, heads, attention, peers) for shape in arguments.shapes)
    results = bench_layer.report_each(coming, labels.PREFILL_HEADINGS, arguments.json, "bench prefill", report)
    print("", prefill_report.render_errors(results), "", prefill_report.render_plans(results), sep="\n", flush=True)
    return 0
