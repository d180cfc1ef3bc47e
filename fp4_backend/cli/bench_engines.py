"""The flags and the report's fields that `bench serve` and `bench traffic` share."""

import argparse
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from fp4_backend.bench.serve.backends import BACKENDS
from fp4_backend.bench.serve.models import DEFAULT_MODEL, MODELS
from fp4_backend.cli import arguments as kinds
from fp4_backend.integrations.vllm.tools.peers import LOW_BIT, LOW_BIT_CACHES, spelled_out
from fp4_backend.integrations.vllm.tools.redaction import Redactor

if TYPE_CHECKING:
    from fp4_backend.bench.serve.lineup import Lineup

_MAX_CACHE_GIB = 1 << 20


def add_flags(parser: argparse.ArgumentParser, default_backends: Sequence[str], default_cache: str) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help=f"a model id, a folder, or a shape with random weights: {', '.join(MODELS)} (default: {DEFAULT_MODEL})",
    )
    meaning = f"{LOW_BIT} stands for {', '.join(LOW_BIT_CACHES)} (default: {' '.join(default_backends)})"
    parser.add_argument("--backends", type=str.lower, nargs="+", choices=[*BACKENDS, LOW_BIT], help=meaning)
    parser.add_argument(
        "--cache-memory", type=_gibibytes, metavar="GIB", help=f"of each engine's cache (default: {default_cache})"
    )
    kinds.add_engine_flag(parser)
    kinds.add_report_flag(parser)
    rows = parser.add_argument_group("further engines of FP4_STREAM (each flag may repeat, and adds a row)")
    kinds.add_variant_flags(rows)


def read_lineup(arguments: argparse.Namespace) -> "Lineup":
    from fp4_backend.bench.serve.lineup import Lineup
    from fp4_backend.evals.caches import our_caches

    rows = our_caches(arguments.variants) if arguments.variants else {}
    variants = {label: row.options for label, row in rows.items() if row.options}
    backends = spelled_out(arguments.backends or ())
    return Lineup(arguments.model, backends, arguments.cache_memory, arguments.engine_args, variants)


def describe(lineup: "Lineup", redactor: Redactor) -> dict[str, Any]:
    """Call it once the GPU or the CPU mode has been chosen."""
    from fp4_backend.bench.harness.machine import describe_machine

    return {
        **describe_machine(),
        "model": redactor.hide(lineup.model or DEFAULT_MODEL),
        "cache_bytes": lineup.cache_bytes,
        "engine_arguments": redactor.arguments,
        "variants": {label: asdict(options) for label, options in lineup.variants.items()},
    }


def _gibibytes(text: str) -> int:
    if not 2**-30 <= (size := kinds.amount(text)) <= _MAX_CACHE_GIB:
        raise argparse.ArgumentTypeError(f"{text!r} is no size for a cache; give GiB, like 40 or 0.5")
    return int(size * 2**30)
