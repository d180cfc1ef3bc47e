"""`fp4-backend bench traffic`."""

import argparse
from contextlib import closing
from pathlib import Path
from typing import Any

from fp4_backend.bench.serve.backends import TRAFFIC_BACKENDS
from fp4_backend.bench.traffic import workloads
from fp4_backend.cli import arguments as kinds
from fp4_backend.cli import bench_engines, engines
from fp4_backend.integrations.vllm.tools.messages import printable
from fp4_backend.integrations.vllm.tools.redaction import Redactor
from fp4_backend.options import user_path


def add_command(benchmarks: Any) -> None:
    parser = benchmarks.add_parser(
        "traffic",
        help="throughput and latency of real servers under load, beside other backends",
        description="Starts a server for each backend, side by side, and sends each the same requests in turn.",
    )
    meaning = f"{', '.join(workloads.read(workloads.BUILT_IN))}, or a TOML file of others (default: all of those)"
    parser.add_argument("--workloads", nargs="+", default=[], metavar="NAME", help=meaning)
    meaning = "requests a second, in place of a workload's own (chat's: 8 25 50)"
    parser.add_argument("--rates", type=_above_zero, nargs="+", metavar="RATE", help=meaning)
    meaning = "of load on each server at each point (default: %(default)s)"
    parser.add_argument("--seconds", type=_above_zero, default=30, help=meaning)
    meaning = "leave out a server that takes longer to start, or overruns a point by more (default: %(default)s)"
    parser.add_argument("--timeout", type=_above_zero, default=900, metavar="SECONDS", help=meaning)
    parser.add_argument("--logs", type=_folder, metavar="FOLDER", help="keep the servers' logs there")
    engines.add_choice(parser)
    kinds.add_plot_flag(parser)
    bench_engines.add_flags(parser, TRAFFIC_BACKENDS, "for a built-in shape, what fits")
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    kinds.check_distinct({"--json": arguments.json, "--plot": arguments.plot})
    chosen = workloads.choose(arguments.workloads, arguments.rates)
    from fp4_backend.bench.traffic.plot import draw_traffic
    from fp4_backend.bench.traffic.report import LEGEND, render
    from fp4_backend.bench.traffic.run import Timing, Traffic

    lineup = bench_engines.read_lineup(arguments)
    kind: type[Traffic] = Traffic
    if arguments.engine == engines.SGLANG:
        from fp4_backend.bench.traffic.sglang import SglangTraffic as kind

        if not arguments.workloads:  # the drafts of a built-in one are vLLM's
            chosen = {name: workload for name, workload in chosen.items() if not workload.engine_args}
    traffic = kind(lineup, chosen, Timing(arguments.seconds, arguments.timeout, arguments.logs))
    redactor = Redactor(arguments.engine_args, arguments.model or "")
    described = {name: workload.model_dump() for name, workload in chosen.items()}
    own = Redactor({"workloads": [workload.engine_args for workload in chosen.values()]})
    for fields, hidden in zip(described.values(), own.arguments["workloads"], strict=True):
        fields["engine_args"] = hidden
    setup = bench_engines.describe(lineup, redactor)
    setup |= {
        "engine": arguments.engine,
        "cache_bytes": traffic.cache_bytes,
        "seconds": arguments.seconds,
        "workloads": described,
    }
    title = f"{printable(setup['model'])} on {setup['device']}, with caches of {traffic.cache_bytes / 2**30:.3g} GiB"
    print(f"{title}\n{LEGEND}", flush=True)
    points: dict[str, dict[str, Any]] = {}
    try:
        with closing(traffic.run()) as records:
            for record in records:
                point = points[record["point"]] = record | {"failures": own.hide(redactor.hide(record["failures"]))}
                kinds.write_report(arguments.json, "bench traffic", {**setup, "points": list(points.values())})
                if point["finished"]:
                    print(f"\n{render(point)}", flush=True)
    except ValueError as error:
        raise ValueError(printable(own.hide(redactor.hide(str(error))))) from None
    finally:
        if measured := [point for point in points.values() if point["servers"]]:
            kinds.write_plot(arguments.plot, lambda: draw_traffic(measured, title))
    faulty = {label for point in points.values() for label in point["failures"]}
    faulty |= {label for point in measured for label, found in point["servers"].items() if found["failed"]}
    return 0 if measured and not any(map(lineup.is_ours, faulty)) else 1


def _above_zero(text: str) -> float:
    try:
        if number := kinds.amount(text):
            return number
    except argparse.ArgumentTypeError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")


def _folder(text: str) -> Path:
    if not (path := user_path(text)).is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must name a folder that exists")
    return path
