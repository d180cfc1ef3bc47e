"""The flags that the benchmarks of one layer share, and what they give the harness."""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from fp4_backend.bench import labels
from fp4_backend.bench.shapes import PrefillShape
from fp4_backend.cli import arguments as kinds
from fp4_backend.options import MAX_SHORT_QUERIES

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from fp4_backend.bench.harness.benchmark import Benchmark
    from fp4_backend.bench.workload import Attention, Heads


def add_peers_flag(parser: argparse.ArgumentParser, peers: Sequence[str]) -> None:
    parser.add_argument("--peers", type=str.lower, nargs="*", choices=peers, default=list(peers), help="default: all")


def add_layer_flags(parser: argparse.ArgumentParser, *, window: bool = True) -> Any:
    """Returns their group."""
    layer = parser.add_argument_group("the layer")
    layer.add_argument("--heads", type=kinds.positive, default=32, help="query heads (default: %(default)s)")
    layer.add_argument("--kv-heads", type=kinds.positive, default=8, help="default: %(default)s")
    layer.add_argument("--head-size", type=kinds.positive, default=128, help="default: %(default)s")
    parser.set_defaults(window=None, value_size=None)
    if window:
        meaning = "tokens that a query sees (default: all)"
        layer.add_argument("--window", type=kinds.token_count, metavar="N", help=meaning)
    layer.add_argument("--sinks", action="store_true", help="give each head an attention sink")
    layer.add_argument("--soft-cap", type=kinds.amount, metavar="X", help="cap the scores at X")
    return layer


def add_queries_flag(layer: Any) -> None:
    meaning = f"a decoding request, up to {MAX_SHORT_QUERIES} (default: 1)"
    layer.add_argument("--queries", type=kinds.positive, default=1, metavar="N", help=meaning)


def add_prefill_flags(parser: argparse.ArgumentParser, default_shapes: str) -> None:
    meaning = "in tokens; a range draws new tokens log-uniformly, and + joins groups"
    kinds.add_shapes_flag(parser, PrefillShape.parse, default_shapes, "REQUESTSxNEW[@CACHED]", meaning)
    add_peers_flag(parser, labels.PREFILL_PEERS)
    kinds.add_report_flag(parser)
    add_layer_flags(parser)


def read_layer(arguments: argparse.Namespace, queries: int = 1) -> tuple["Heads", "Attention"]:
    from fp4_backend.bench.workload import Attention, Heads

    heads = Heads(arguments.heads, arguments.kv_heads, arguments.head_size, arguments.value_size or arguments.head_size)
    return heads, Attention(queries, arguments.window, arguments.sinks, arguments.soft_cap)


def read_peers(arguments: argparse.Namespace, known: Sequence[str]) -> list[str]:
    """Once each, in the order of the columns."""
    return [name for name in known if name in arguments.peers]


def run(
    benchmark: "Benchmark[Any]",
    arguments: argparse.Namespace,
    shapes: Sequence[object] | None = None,
    draw: Callable[..., "Figure"] | None = None,
) -> int:
    def plot(results: Sequence[object], title: str) -> None:
        if draw:
            kinds.write_plot(arguments.plot, partial(draw, results, title))

    return benchmark.run(shapes or arguments.shapes, partial(kinds.write_report, arguments.json), plot)
