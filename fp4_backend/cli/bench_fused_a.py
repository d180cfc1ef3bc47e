"""`fp4-backend bench fused-a`."""

import argparse
import re
from typing import Any

from fp4_backend.bench import labels
from fp4_backend.bench.shapes import GemmShape
from fp4_backend.cli import arguments as kinds
from fp4_backend.cli import bench_layer
from fp4_backend.options import MAX_FUSED_A_TOKENS


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser("fused-a", help="an MLA model's down-projection, beside cuBLAS and vLLM's kernels")
    kinds.add_shapes_flag(parser, _weight_shape, "2112x7168 6144x7168", "OUTPUTSxDEPTH", "of the weight")
    parser.add_argument("--tokens", type=_tokens, nargs="+", default=[1, 8, 16], metavar="N", help="default: 1 8 16")
    meaning = "time each product together with an RMS norm before it, as in a model"
    parser.add_argument("--after-norm", action="store_true", help=meaning)
    bench_layer.add_peers_flag(parser, labels.GEMM_PEERS)
    kinds.add_report_flag(parser)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from fp4_backend.bench.fused_a import FusedA

    shapes = [GemmShape(outputs, depth, tokens) for outputs, depth in arguments.shapes for tokens in arguments.tokens]
    peers = bench_layer.read_peers(arguments, labels.GEMM_PEERS)
    return bench_layer.run(FusedA(peers, arguments.after_norm), arguments, shapes)


def _weight_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*x\s*([1-9]\d*)\s*", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a weight's shape; write it like 2112x7168")
    return int(match[1]), int(match[2])


def _tokens(text: str) -> int:
    if (tokens := kinds.positive(text)) > MAX_FUSED_A_TOKENS:
        raise argparse.ArgumentTypeError(f"{tokens} tokens take torch's matmul; give at most {MAX_FUSED_A_TOKENS}")
    return tokens
