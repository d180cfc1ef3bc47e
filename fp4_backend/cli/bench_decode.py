"""`fp4-backend bench decode`."""

import argparse
from functools import partial
from typing import Any

from fp4_backend.bench import labels
from fp4_backend.bench.shapes import Shape, parse_share
from fp4_backend.cli import arguments as kinds
from fp4_backend.cli import bench_layer
from fp4_backend.options import Options, valid_values

_DEFAULT_SHAPES = "1x512 8x512 64x512 1x8k 1x128k 16x8k 64x4k 64x16k 256x1k 512x1k 64x128-128k 1x128k+63x1k"
_DENSE_FLAGS = (
    "kv_heads",
    "head_size",
    "value_size",
    "window",
    "sinks",
    "soft_cap",
    "repair",
    "residual_planes",
    "plot",
)


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("decode", help="one layer's decode attention, beside FlashAttention and FlashInfer")
    meaning = "a range draws lengths log-uniformly, and + joins groups"
    kinds.add_shapes_flag(parser, Shape.parse, _DEFAULT_SHAPES, "BATCHxCONTEXT", meaning)
    bench_layer.add_peers_flag(parser, labels.PEERS + labels.MLA_PEERS)
    meaning = "an MLA layer, whose --heads share 512 + 64 dims a token, beside FlashMLA and FlashAttention-3"
    parser.add_argument("--mla", action="store_true", help=meaning)
    meaning = "with --mla: sparse MLA, in which each query reads so many random tokens (DeepSeek-V3.2: 2048)"
    parser.add_argument("--top-k", type=kinds.token_count, metavar="TOKENS", help=meaning)
    meaning = "repair this share of the tiles, as the accurate preset does with 1/16 (default: the plain cache)"
    parser.add_argument("--repair", type=kinds.parsed_by(parse_share), metavar="SHARE", help=meaning)
    meaning = "with --repair: what the pages keep (default: keys)"
    parser.add_argument("--residual-planes", type=str.lower, choices=valid_values("residual_planes"), help=meaning)
    kinds.add_report_flag(parser)
    kinds.add_plot_flag(parser)
    layer = bench_layer.add_layer_flags(parser)
    meaning = "of V heads, if smaller (MiMo-V2: 128 beside --head-size 192)"
    layer.add_argument("--value-size", type=kinds.positive, metavar="N", help=meaning)
    bench_layer.add_queries_flag(layer)
    parser.set_defaults(run=partial(_run, parser))


def _run(parser: argparse.ArgumentParser, arguments: argparse.Namespace) -> int:
    own_peers = labels.MLA_PEERS if arguments.mla else labels.PEERS
    if arguments.peers != parser.get_default("peers") and (strays := set(arguments.peers) - set(own_peers)):
        raise ValueError(f"{min(strays)} is no peer of this layer; choose --peers from {', '.join(own_peers)}")
    peers = bench_layer.read_peers(arguments, own_peers)
    if arguments.top_k and not arguments.mla:
        raise ValueError("--top-k would go unused; add --mla")
    if not arguments.mla:
        return _run_dense(arguments, peers)
    for name in _DENSE_FLAGS:
        if getattr(arguments, name) != parser.get_default(name):
            raise ValueError(f"--{name.replace('_', '-')} does not apply to --mla; leave it out")
    from fp4_backend.bench.mla import MlaDecode

    return bench_layer.run(MlaDecode(arguments.heads, arguments.queries, peers, arguments.top_k), arguments)


def _run_dense(arguments: argparse.Namespace, peers: list[str]) -> int:
    kinds.check_distinct({"--json": arguments.json, "--plot": arguments.plot})
    if arguments.residual_planes and not arguments.repair:
        raise ValueError("--residual-planes would go unused; add --repair")
    if arguments.repair and arguments.value_size not in (None, arguments.head_size):
        raise ValueError("--repair takes keys and values of one size; leave out --value-size")
    options = Options(repair_share=arguments.repair or "off", residual_planes=arguments.residual_planes or "keys")
    from fp4_backend.bench.decode import Decode
    from fp4_backend.bench.plots import draw_decode

    benchmark = Decode(*bench_layer.read_layer(arguments, arguments.queries), peers, options)
    return bench_layer.run(benchmark, arguments, draw=draw_decode)
