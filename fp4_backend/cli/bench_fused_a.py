"""`fp4-backend bench fused-a`."""

import argparse
import re
from typing import Any

from fp4_backend.bench import labels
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
    from fp4_backend.bench.flash_attention import require_gpu

    require_gpu()

    from fp4_backend.bench import fused_a
    from fp4_backend.bench.machine import describe_machine

    weights = [fused_a.draw_weight(*shape) for shape in arguments.shapes]
    peers, after_norm = [name for name in labels.GEMM_PEERS if name in arguments.peers], arguments.after_norm
    report = {**describe_machine(), "peers": peers, "after_norm": after_norm}
    title = f"{report['device']}; {'each product with the norm before it' if after_norm else 'products back to back'}"
    print(title, fused_a.LEGEND, fused_a.HEADER, sep="\n", flush=True)
    coming = (fused_a.bench_gemm(weight, count, peers, after_norm) for weight in weights for count in arguments.tokens)
    bench_layer.report_each(coming, labels.GEMM_HEADINGS, arguments.json, "bench fused-a", report)
    return 0


def _weight_shape(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"\s*([1-9]\d*)\s*x\s*([1-9]\d*)\s*", text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a weight's shape; write it like 2112x7168")
    return int(match[1]), int(match[2])


def _tokens(text: str) -> int:
    if (tokens := kinds.positive(text)) > MAX_FUSED_A_TOKENS:
        raise argparse.ArgumentTypeError(f"{tokens} tokens take torch's matmul; give at most {MAX_FUSED_A_TOKENS}")
    return tokens
