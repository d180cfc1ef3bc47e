"""The `fp4-backend` command. Each subcommand imports what it needs, so that --help is quick."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec

from fp4_backend.cli import (
    bench_decode,
    bench_fused_a,
    bench_native,
    bench_prefill,
    bench_serve,
    bench_sparse,
    bench_traffic,
    calibrate,
    engines,
    evaluate,
    plan,
)
from fp4_backend.cli.arguments import add_report_flag, positive, write_report
from fp4_backend.cli.endings import run_to_an_end
from fp4_backend.integrations.shared.releases import installed_version
from fp4_backend.integrations.vllm.tools.redaction import Redactor

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXTRAS = {
    "vllm": ("vllm",),
    "sglang": ("sglang",),
    "tools": ("matplotlib", "pyarrow", "scipy", "tabulate", "tqdm", "webencodings"),
}


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    arguments, others = parser.parse_known_args(argv)
    if "serve_arguments" in arguments:
        arguments.serve_arguments = others
    elif others:
        parser.error(f"unrecognized arguments: {' '.join(others)}")
    return run_to_an_end(partial(_run, arguments))


def _run(arguments: argparse.Namespace) -> int:
    try:
        # The engine is imported late, where its absence would pass for the fault of a model or a peer.
        if arguments.run is not _doctor and not find_spec(engine := getattr(arguments, "engine", engines.VLLM)):
            raise ModuleNotFoundError(f"No module named {engine!r}", name=engine)
        return arguments.run(arguments)
    except BrokenPipeError:
        raise
    except (ValueError, OSError, ImportError) as error:
        remedy = f"; {_import_remedy(error)}" if isinstance(error, ImportError) else ""
        cause = Redactor(getattr(arguments, "engine_args", {})).hide(str(error))
        print(f"fp4-backend: {cause}{remedy}", file=sys.stderr)
        return 1


def _import_remedy(error: ImportError) -> str:
    for extra, packages in EXTRAS.items():
        if isinstance(error, ModuleNotFoundError) and error.name in packages:
            return f"this command needs the {extra} extra. Run: pip install 'fp4-backend[{extra}]'"
    return "install this package and its extras again in a fresh environment"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="fp4-backend", description="A 4-bit KV cache for vLLM, SGLang and Transformers."
    )
    version = installed_version("fp4-backend") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"%(prog)s {version}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    reporting = argparse.ArgumentParser(add_help=False)
    add_report_flag(reporting)

    generate = commands.add_parser("generate", help="answer a prompt through FP4_STREAM")
    generate.add_argument("prompt")
    generate.add_argument("--model", default=DEFAULT_MODEL, help="a model id or folder (default: %(default)s)")
    generate.add_argument("--max-tokens", type=positive, default=64, help="default: %(default)s")
    generate.set_defaults(run=_generate)

    plan.add_command(commands)
    evaluate.add_command(commands)
    calibrate.add_command(commands)

    doctor = commands.add_parser("doctor", parents=[reporting], help="show versions, kernels and what to fix")
    engines.add_choice(doctor)
    doctor.set_defaults(run=_doctor)

    bench = commands.add_parser("bench", help="time FP4_STREAM beside its peers")
    benchmarks = bench.add_subparsers(required=True, metavar="BENCHMARK")
    bench_decode.add_command(benchmarks)
    bench_prefill.add_command(benchmarks)
    bench_sparse.add_command(benchmarks)
    bench_native.add_command(benchmarks)
    bench_fused_a.add_command(benchmarks)
    bench_serve.add_command(benchmarks)
    bench_traffic.add_command(benchmarks)
    return parser


def _generate(arguments: argparse.Namespace) -> int:
    if not arguments.prompt.strip():
        raise ValueError("the prompt is empty; give some text to answer")
    from fp4_backend.integrations.vllm.tools.generate import generate

    print(generate(arguments.prompt, arguments.model, arguments.max_tokens))
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from fp4_backend.integrations.sglang.plugin import PLUGIN
    from fp4_backend.integrations.vllm.tools.doctor import diagnose

    diagnosis = diagnose(PLUGIN if arguments.engine == engines.SGLANG else None)
    write_report(arguments.json, "doctor", asdict(diagnosis))
    print(diagnosis.render())
    return 1 if diagnosis.problems else 0
