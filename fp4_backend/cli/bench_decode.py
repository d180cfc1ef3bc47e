"""`fp4-backend bench decode`."""

import argparse
from functools import partial
from typing import Any

from fp4_backend.bench import labels
from fp4_backend.bench.shapes import Shape
from fp4_backend.bench.shares import parse_share, write_share
from fp4_backend.cli import arguments as kinds
from fp4_backend.cli import bench_layer
from fp4_backend.options import Options, valid_values

_DEFAULT_SHAPES = "1x512 8x512 64x512 1x8k 1x128k 16x8k 64x4k 64x16k 256x1k 512x1k 64x128-128k 1x128k+63x1k"
_DENSE_FLAGS = ("kv_heads", "head_size", "window", "sinks", "soft_cap", "repair", "residual_planes", "plot")


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("decode", help="one layer's decode attention, beside FlashAttention and FlashInfer")
    meaning = "a range draws lengths log-uniformly, and + joins groups"
    kinds.add_shapes_flag(parser, Shape.parse, _DEFAULT_SHAPES, "BATCHxCONTEXT", meaning)
    bench_layer.add_peers_flag(parser, labels.PEERS + labels.MLA_PEERS)
    meaning = "an MLA layer, whose --heads share 512 + 64 dims a token, beside FlashMLA and FlashAttention-3"
    parser.add_argument("--mla", action="store_true", help=meaning)
    meaning = "repair this share of the tiles, as the accurate preset does with 1/16 (default: the plain cache)"
    parser.add_argument("--repair", type=kinds.parsed_by(parse_share), metavar="SHARE", help=meaning)
    meaning = "with --repair: what the pages keep (default: keys)"
    parser.add_argument("--residual-planes", type=str.lower, choices=valid_values("residual_planes"), help=meaning)
    kinds.add_report_flag(parser)
    kinds.add_plot_flag(parser)
    bench_layer.add_queries_flag(bench_layer.add_layer_flags(parser))
    parser.set_defaults(run=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    own_peers = labels.MLA_PEERS if arguments.mla else labels.PEERS
    if arguments.peers != parser.get_default("peers") and (strays := set(arguments.peers) - set(own_peers)):
        raise ValueError(f"{min(strays)} is no peer of this layer; choose --peers from {', '.join(own_peers)}")
    peers = [name for name in own_peers if name in arguments.peers]
    if not arguments.mla:
        return _run_dense(arguments, peers)
    for name in _DENSE_FLAGS:
        if getattr(arguments, name) != parser.get_default(name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to --mla; leave it out")
    return _run_latent(arguments, peers)


def _run_latent(arguments: argparse.Namespace, peers: list[str]) -> int:
    from fp4_backend.bench.flash_attention import require_gpu
    from fp4_backend.bench.workload import Attention

    heads, queries = arguments.heads, arguments.queries
    for shape in arguments.shapes:
        Attention(queries).check(shape)
    require_gpu()

    from fp4_backend.bench import latent_decode
    from fp4_backend.bench.machine import describe_machine

    for shape in arguments.shapes:
        latent_decode.check_fits(shape)
    report = {**describe_machine(), "heads": heads, "queries": queries, "peers": peers}
    title = f"{report['device']}; MLA with {heads} heads{f', {queries} queries a request' if queries > 1 else ''}"
    print(title, latent_decode.LEGEND, latent_decode.HEADER, sep="\n", flush=True)
    coming = (latent_decode.bench_shape(shape, heads, queries, peers) for shape in arguments.shapes)
    bench_layer.report_each(coming, labels.MLA_HEADINGS, arguments.json, "bench decode mla", report)
    return 0


def _run_dense(arguments: argparse.Namespace, peers: list[str]) -> int:
    kinds.check_distinct({"--json": arguments.json, "--plot": arguments.plot})
    if arguments.residual_planes and not arguments.repair:
        raise ValueError("--residual-planes would go unused; add --repair")
    options = Options(repair_share=arguments.repair or "off", residual_planes=arguments.residual_planes or "keys")
    from fp4_backend.bench import decode_report
    from fp4_backend.bench.flash_attention import require_gpu

    heads, attention = bench_layer.read_layer(arguments, arguments.queries)
    for shape in arguments.shapes:
        attention.check(shape)
    require_gpu()

    from fp4_backend.bench import decode, decode_plot

    for shape in arguments.shapes:
        decode.check_fits(shape, heads, attention)
    bench_layer.warn_of_compiling((labels.BF16, labels.FP8), peers)
    title, report = bench_layer.describe_run(heads, attention, peers)
    report |= {"repair_share": options.repair_share, "residual_planes": options.stored_planes}
    if arguments.repair:
        title += f"; FP4 repairs {write_share(arguments.repair)} of its tiles ({options.residual_planes})"
    print(title, decode_report.LEGEND, decode_report.HEADER, sep="\n", flush=True)
    coming = (decode.bench_shape(shape, heads, attention, peers, options=options) for shape in arguments.shapes)

    def plot(results: list[decode_report.DecodeResult]) -> None:
        kinds.write_plot(arguments.plot, partial(decode_plot.draw, results, title))

    results = bench_layer.report_each(coming, labels.HEADINGS, arguments.json, "bench decode", report, plot=plot)
    print(f"\n{decode_report.render_bandwidths(results)}", flush=True)
    return 0
