"""`fp4-backend bench native`."""

import argparse
import sys
from functools import partial
from typing import Any

from fp4_backend.bench import labels
from fp4_backend.bench.shares import parse_share
from fp4_backend.cli import arguments as kinds
from fp4_backend.cli import bench_layer, bench_prefill

_DEFAULT_SHAPES = "1x2k 1x8k 1x32k 1x2k@32k"


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("native", help="one layer's all-FP4 prefill, beside the default and its peers")
    bench_prefill.add_step_flags(parser, _DEFAULT_SHAPES)
    meaning = "shares of the tiles to repair, beside none (default: the preset's)"
    parser.add_argument("--shares", type=kinds.parsed_by(parse_share), nargs="+", metavar="SHARE", help=meaning)
    parser.add_argument("--terms", type=int, choices=(2, 3, 4), help="of a repaired product (default: the preset's)")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from fp4_backend.bench import native, prefill

    heads, attention, peers, title, report = bench_prefill.prepare(arguments)
    device = native.checked_device(heads)
    if not device.multiplies_fp4:
        print(f"{device.name} emulates FP4 products, so these times say nothing of Blackwell's.", file=sys.stderr)
    shares = sorted({0.0, *(arguments.shares or [native.preset().native_repair])})
    terms = arguments.terms or native.preset().native_terms
    report |= {"shares": shares, "terms": terms, "emulated": not device.multiplies_fp4}
    print(f"{title}; {terms} terms", native.LEGEND, sep="\n", flush=True)
    ours = partial(native.entries, shares, terms)
    coming = (prefill.bench_shape(shape, heads, attention, peers, our_entries=ours) for shape in arguments.shapes)
    bench_layer.report_each(coming, labels.PREFILL_HEADINGS, arguments.json, "bench native", report, native.render)
    return 0
