"""The `fp4-backend` command. Each subcommand imports what it needs, so that --help is quick."""

import argparse
import re
import sys
from collections.abc import Sequence
from dataclasses import asdict

from fp4_backend.cli import calibrate, evaluate
from fp4_backend.cli.arguments import REPORT_VERSION, add_report_flag, positive, write_report

__all__ = ["DEFAULT_MODEL", "REPORT_VERSION", "main"]

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_DEFAULT_SHAPES = ("1x512", "1x8k", "1x128k", "16x8k", "64x4k", "64x16k", "256x1k")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ValueError, OSError) as error:
        print(f"fp4-backend: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="fp4-backend", description="A 4-bit KV cache for vLLM.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    reporting = argparse.ArgumentParser(add_help=False)
    add_report_flag(reporting)

    generate = commands.add_parser("generate", help="answer a prompt through FP4_STREAM")
    generate.add_argument("prompt")
    generate.add_argument("--model", default=DEFAULT_MODEL, help="a model id or folder (default: %(default)s)")
    generate.add_argument("--max-tokens", type=positive, default=64, help="default: %(default)s")
    generate.set_defaults(run=_generate)

    evaluate.add_command(commands)
    calibrate.add_command(commands)

    doctor = commands.add_parser("doctor", parents=[reporting], help="show versions, kernels and what to fix")
    doctor.set_defaults(run=_doctor)

    benchmarks = commands.add_parser("bench", help="time kernels").add_subparsers(required=True, metavar="BENCHMARK")
    decode = benchmarks.add_parser("decode", parents=[reporting], help="decode attention beside FlashAttention")
    decode.add_argument(
        "--shapes",
        type=_shape,
        nargs="+",
        default=[_shape(shape) for shape in _DEFAULT_SHAPES],
        metavar="BATCHxCONTEXT",
        help=f"default: {' '.join(_DEFAULT_SHAPES)}",
    )
    decode.add_argument("--heads", type=positive, default=32, help="query heads (default: %(default)s)")
    decode.add_argument("--kv-heads", type=positive, default=8, help="default: %(default)s")
    decode.add_argument("--head-size", type=positive, default=128, help="default: %(default)s")
    decode.set_defaults(run=_bench_decode)
    return parser


def _generate(arguments: argparse.Namespace) -> int:
    if not arguments.prompt.strip():
        raise ValueError("the prompt is empty; give some text to answer")
    from fp4_backend.integrations.vllm.generate import generate

    print(generate(arguments.prompt, arguments.model, arguments.max_tokens))
    return 0


def _doctor(arguments: argparse.Namespace) -> int:
    from fp4_backend.integrations.vllm.doctor import diagnose

    diagnosis = diagnose()
    print(diagnosis.render())
    write_report(arguments.json, "doctor", asdict(diagnosis))
    return 1 if diagnosis.problems else 0


def _bench_decode(arguments: argparse.Namespace) -> int:
    from fp4_backend.bench import decode
    from fp4_backend.integrations.vllm.doctor import diagnose

    heads = decode.Heads(arguments.heads, arguments.kv_heads, arguments.head_size)
    peer = f"FlashAttention-{decode.flash_attention_version()}"
    machine = diagnose()
    print(f"{machine.device.name}; {heads.query} query and {heads.kv} KV heads of size {heads.size}; FA is {peer}")
    print(decode.HEADER)
    report = {"device": machine.device.name, "versions": machine.versions, "heads": asdict(heads), "peer": peer}
    rows = []
    for requests, context in arguments.shapes:
        result = decode.bench_decode(requests, context, heads)
        print(result.render(), flush=True)
        rows.append(asdict(result))
        write_report(arguments.json, "bench decode", {**report, "results": rows})
    return 0


def _shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*([1-9]\d*)\s*x\s*([1-9]\d*)(k?)\s*", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a shape; write it like 64x4096 or 64x4k")
    return int(match[1]), int(match[2]) * (1024 if match[3] else 1)
