"""`fp4-backend bench serve`."""

import argparse
from dataclasses import asdict, replace
from typing import Any

from fp4_backend.bench.serve.backends import BACKENDS, DEFAULT_BACKENDS, OURS
from fp4_backend.bench.serve.models import DEFAULT_MODEL, MODELS
from fp4_backend.bench.shapes import TIMED_STEPS, EngineShape
from fp4_backend.cli import arguments as kinds

_DEFAULT_SHAPES = "32x8k fullx16k"
_MAX_CACHE_GIB = 1 << 20


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "serve",
        help="capacity, prefill and decode through vLLM, beside other backends",
        description="Starts one engine for each backend, one after another, and times every shape in it.",
    )
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help=f"a model id, a folder, or a shape with random weights: {', '.join(MODELS)} (default: {DEFAULT_MODEL})",
    )
    meaning = "full is as many requests as each engine's cache holds"
    kinds.add_shapes_flag(parser, EngineShape.parse, _DEFAULT_SHAPES, "REQUESTSxCONTEXT", meaning)
    parser.add_argument(
        "--backends", type=str.lower, nargs="+", choices=BACKENDS, help=f"default: {' '.join(DEFAULT_BACKENDS)}"
    )
    parser.add_argument(
        "--cache-memory", type=_gibibytes, metavar="GIB", help="of each engine's cache (default: vLLM's own sizing)"
    )
    parser.add_argument(
        "--steps", type=kinds.positive, default=TIMED_STEPS, metavar="N", help="decode steps to time (%(default)s)"
    )
    kinds.add_engine_flag(parser)
    kinds.add_report_flag(parser)
    rows = parser.add_argument_group("further engines of FP4_STREAM (each flag may repeat, and adds a row)")
    kinds.add_variant_flags(rows)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from fp4_backend.bench.harness.machine import describe_machine
    from fp4_backend.bench.serve import report as serve_report
    from fp4_backend.bench.serve.engines import ServeSettings, bench_serve
    from fp4_backend.evals.caches import our_caches
    from fp4_backend.integrations.vllm.tools.messages import printable
    from fp4_backend.integrations.vllm.tools.redaction import Redactor

    rows = our_caches(arguments.variants) if arguments.variants else {}
    settings = ServeSettings(
        shapes=arguments.shapes,
        model=arguments.model,
        backends=arguments.backends,
        cache_bytes=arguments.cache_memory,
        steps=arguments.steps,
        engine_arguments=arguments.engine_args,
        variants={label: row.options for label, row in rows.items() if row.options},
    )
    redactor = Redactor(arguments.engine_args, arguments.model or "")
    model, results = redactor.hide(arguments.model or DEFAULT_MODEL), {}
    machine: dict[str, Any] = {}
    for label, result in bench_serve(settings):
        results[label] = result = replace(
            result, failure=redactor.hide(result.failure), skipped=redactor.hide(result.skipped)
        )
        machine = machine or describe_machine()  # only now has the GPU or the CPU mode been chosen
        report = {
            **machine,
            "model": model,
            "cache_bytes": settings.cache_bytes,
            "steps": settings.steps,
            "engine_arguments": redactor.arguments,
            "variants": {label: asdict(options) for label, options in settings.variants.items()},
            "engines": serve_report.as_data(results),
        }
        kinds.write_report(arguments.json, "bench serve", report)
        print(result.render(label), flush=True)
    print(f"\n{printable(model)} on {machine['device']}\n")
    print(serve_report.render(results, list(dict.fromkeys(map(str, settings.shapes)))))
    ours = [result for label, result in results.items() if label == OURS or label in settings.variants]
    ours_are_whole = not any(result.skipped or result.failure for result in ours)
    return 0 if ours_are_whole and any(result.shapes for result in results.values()) else 1


def _gibibytes(text: str) -> int:
    if not 2**-30 <= (size := kinds.amount(text)) <= _MAX_CACHE_GIB:
        raise argparse.ArgumentTypeError(f"{text!r} is no size for a cache; give GiB, like 40 or 0.5")
    return int(size * 2**30)
