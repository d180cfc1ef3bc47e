"""The flags and the output that the benchmarks of one layer share."""

import argparse
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fp4_backend.cli import arguments as kinds
from fp4_backend.options import MAX_SHORT_QUERIES

if TYPE_CHECKING:
    from fp4_backend.bench.decode_report import DecodeResult
    from fp4_backend.bench.fused_a import GemmResult
    from fp4_backend.bench.latent_decode import LatentResult
    from fp4_backend.bench.prefill_report import PrefillResult
    from fp4_backend.bench.sparse_report import SparseResult
    from fp4_backend.bench.workload import Attention, Heads

Result = TypeVar("Result", "DecodeResult", "GemmResult", "LatentResult", "PrefillResult", "SparseResult")


def add_peers_flag(parser: argparse.ArgumentParser, peers: Sequence[str]) -> None:
    parser.add_argument("--peers", type=str.lower, nargs="*", choices=peers, default=list(peers), help="default: all")


def add_layer_flags(parser: argparse.ArgumentParser, *, window: bool = True) -> Any:
    """Returns their group."""
    layer = parser.add_argument_group("the layer")
    layer.add_argument("--heads", type=kinds.positive, default=32, help="query heads (default: %(default)s)")
    layer.add_argument("--kv-heads", type=kinds.positive, default=8, help="default: %(default)s")
    layer.add_argument("--head-size", type=kinds.positive, default=128, help="default: %(default)s")
    parser.set_defaults(window=None)
    if window:
        meaning = "tokens that a query sees (default: all)"
        layer.add_argument("--window", type=kinds.token_count, metavar="N", help=meaning)
    layer.add_argument("--sinks", action="store_true", help="give each head an attention sink")
    layer.add_argument("--soft-cap", type=kinds.amount, metavar="X", help="cap the scores at X")
    return layer


def add_queries_flag(layer: Any) -> None:
    meaning = f"a decoding request, up to {MAX_SHORT_QUERIES} (default: 1)"
    layer.add_argument("--queries", type=kinds.positive, default=1, metavar="N", help=meaning)


def read_layer(arguments: argparse.Namespace, queries: int = 1) -> tuple["Heads", "Attention"]:
    from fp4_backend.bench.workload import Attention, Heads

    heads = Heads(arguments.heads, arguments.kv_heads, arguments.head_size)
    return heads, Attention(queries, arguments.window, arguments.sinks, arguments.soft_cap)


def warn_of_compiling(quick_peers: Sequence[str], peers: Sequence[str]) -> None:
    if set(peers) - set(quick_peers):
        quick = f"--peers {' '.join(quick_peers)}"
        print(f"FlashInfer compiles its kernels on first use, for minutes; {quick} leaves it out.", file=sys.stderr)


def describe_run(heads: "Heads", attention: "Attention", peers: Sequence[str]) -> tuple[str, dict[str, object]]:
    """A title, and the report without its results."""
    from fp4_backend.bench.flash_attention import flash_attention_version
    from fp4_backend.bench.layer_report import describe_layer
    from fp4_backend.bench.machine import describe_machine

    machine, peer = describe_machine(), f"FlashAttention-{flash_attention_version()}"
    title = f"{machine['device']}; {describe_layer(heads, attention)}; FA is {peer}"
    return title, {**machine, "heads": asdict(heads), "attention": asdict(attention), "peer": peer, "peers": peers}


def report_each(
    coming: Iterable[Result],
    headings: Mapping[str, str],
    path: Path | None,
    kind: str,
    report: dict[str, object],
    render: Callable[[Result], str] | None = None,
    plot: Callable[[list[Result]], None] | None = None,
) -> list[Result]:
    """Saves each result before it prints it, and plots at any end, so that a run that is cut short keeps them."""
    results: list[Result] = []
    told = set()
    try:
        for result in coming:
            results.append(result)
            kinds.write_report(path, kind, {**report, "results": list(map(asdict, results))})
            for name, reason in result.skipped.items():
                if (name, reason) not in told:
                    told.add((name, reason))
                    print(f"{headings[name]}: {reason}", file=sys.stderr)
            print(render(result) if render else result.render(), flush=True)
    finally:
        if plot and results:
            plot(results)
    return results
