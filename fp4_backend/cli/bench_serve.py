"""`fp4-backend bench serve`."""

import argparse
from dataclasses import replace
from typing import Any

from fp4_backend.bench.serve.backends import DEFAULT_BACKENDS
from fp4_backend.bench.shapes import TIMED_STEPS, EngineShape
from fp4_backend.cli import arguments as kinds
from fp4_backend.cli import bench_engines
from fp4_backend.integrations.vllm.tools.messages import printable
from fp4_backend.integrations.vllm.tools.redaction import Redactor

_DEFAULT_SHAPES = "32x8k fullx16k"


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "serve",
        help="capacity, prefill and decode through vLLM, beside other backends",
        description="Starts one engine for each backend, one after another, and times every shape in it.",
    )
    meaning = "full is as many requests as each engine's cache holds"
    kinds.add_shapes_flag(parser, EngineShape.parse, _DEFAULT_SHAPES, "REQUESTSxCONTEXT", meaning)
    parser.add_argument(
        "--steps", type=kinds.positive, default=TIMED_STEPS, metavar="N", help="decode steps to time (%(default)s)"
    )
    bench_engines.add_flags(parser, DEFAULT_BACKENDS, "vLLM's own sizing")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    from fp4_backend.bench.serve import report as serve_report
    from fp4_backend.bench.serve.engines import bench_serve

    lineup = bench_engines.read_lineup(arguments)
    redactor, results = Redactor(arguments.engine_args, arguments.model or ""), {}
    setup: dict[str, Any] = {}
    for label, result in bench_serve(lineup, arguments.shapes, arguments.steps):
        results[label] = result = replace(
            result, failure=redactor.hide(result.failure), skipped=redactor.hide(result.skipped)
        )
        setup = setup or bench_engines.describe(lineup, redactor)
        report = {**setup, "steps": arguments.steps, "engines": serve_report.as_data(results)}
        kinds.write_report(arguments.json, "bench serve", report)
        print(result.render(label), flush=True)
    print(f"\n{printable(setup['model'])} on {setup['device']}\n")
    print(serve_report.render(results, list(dict.fromkeys(map(str, arguments.shapes)))))
    ours = [result for label, result in results.items() if lineup.is_ours(label)]
    ours_are_whole = not any(result.skipped or result.failure for result in ours)
    return 0 if ours_are_whole and any(result.shapes for result in results.values()) else 1
