"""`fp4-backend bench decode`."""

import argparse
import sys
from dataclasses import asdict
from typing import Any

from fp4_backend.bench import labels
from fp4_backend.bench.shapes import Shape
from fp4_backend.cli import arguments as kinds
from fp4_backend.config import MAX_SHORT_QUERIES

_DEFAULT_SHAPES = "1x512 8x512 64x512 1x8k 1x128k 16x8k 64x4k 64x16k 256x1k 512x1k 64x128-128k 1x128k+63x1k"


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("decode", help="one layer's decode attention, beside FlashAttention and FlashInfer")
    parser.add_argument(
        "--shapes",
        type=kinds.parsed_by(Shape.parse),
        nargs="+",
        default=[Shape.parse(shape) for shape in _DEFAULT_SHAPES.split()],
        metavar="BATCHxCONTEXT",
        help=f"a range draws lengths log-uniformly, and + joins groups (default: {_DEFAULT_SHAPES})",
    )
    parser.add_argument(
        "--peers", type=str.lower, nargs="*", choices=labels.PEERS, default=list(labels.PEERS), help="default: all"
    )
    kinds.add_report_flag(parser)
    kinds.add_plot_flag(parser)
    layer = parser.add_argument_group("the layer")
    layer.add_argument("--heads", type=kinds.positive, default=32, help="query heads (default: %(default)s)")
    layer.add_argument("--kv-heads", type=kinds.positive, default=8, help="default: %(default)s")
    layer.add_argument("--head-size", type=kinds.positive, default=128, help="default: %(default)s")
    layer.add_argument(
        "--queries",
        type=kinds.positive,
        default=1,
        metavar="N",
        help=f"a request, up to {MAX_SHORT_QUERIES} (default: 1)",
    )
    layer.add_argument("--window", type=kinds.token_count, metavar="N", help="tokens that a query sees (default: all)")
    layer.add_argument("--sinks", action="store_true", help="give each head an attention sink")
    layer.add_argument("--soft-cap", type=kinds.amount, metavar="X", help="cap the scores at X")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    if arguments.json and arguments.plot and arguments.json.resolve() == arguments.plot.resolve():
        raise ValueError("--plot would overwrite --json; give each its own file")
    from fp4_backend.bench import decode_report
    from fp4_backend.bench.flash_attention import flash_attention_version
    from fp4_backend.bench.workload import Attention, Heads

    heads = Heads(arguments.heads, arguments.kv_heads, arguments.head_size)
    attention = Attention(arguments.queries, arguments.window, arguments.sinks, arguments.soft_cap)
    for shape in arguments.shapes:
        attention.check(shape)
    peer = f"FlashAttention-{flash_attention_version()}"

    from fp4_backend.bench import decode
    from fp4_backend.bench.machine import describe_machine

    for shape in arguments.shapes:
        decode.check_fits(shape, heads, attention)
    peers = [name for name in labels.PEERS if name in arguments.peers]
    if {labels.XQA_FP8, labels.NVFP4} & set(peers):
        quick = f"--peers {labels.BF16} {labels.FP8}"
        print(f"FlashInfer compiles its kernels on first use, for minutes; {quick} leaves it out.", file=sys.stderr)
    machine = describe_machine()
    title = f"{machine['device']}; {decode_report.describe_layer(heads, attention)}; FA is {peer}"
    print(title, decode_report.LEGEND, decode_report.HEADER, sep="\n", flush=True)
    report = {
        **machine,
        "heads": asdict(heads),
        "attention": asdict(attention),
        "peer": peer,
        "peers": peers,
    }
    results, told = [], set()
    for shape in arguments.shapes:
        results.append(result := decode.bench_shape(shape, heads, attention, peers))
        for name, reason in result.skipped.items():
            if (name, reason) not in told:
                told.add((name, reason))
                print(f"{labels.HEADINGS[name]}: {reason}", file=sys.stderr)
        print(result.render(), flush=True)
        kinds.write_report(arguments.json, "bench decode", {**report, "results": list(map(asdict, results))})
    print(f"\n{decode_report.render_bandwidths(results)}", flush=True)
    if arguments.plot:
        from fp4_backend.bench.decode_plot import save_plot

        save_plot(results, title, arguments.plot)
    return 0
