"""`fp4-backend plan`."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from fp4_backend.cli import engines
from fp4_backend.cli.arguments import add_report_flag, parsed_by, write_report
from fp4_backend.integrations.vllm.tools.planning import gpus
from fp4_backend.integrations.vllm.tools.planning.report import Plan


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="say whether a launch command will work and what fits, with no weights and no GPU",
        usage="%(prog)s MODEL [the server's flags] [--engine NAME] [--gpu NAME] [--json PATH]",
        allow_abbrev=False,  # all other flags are the engine's
    )
    parser.add_argument(
        "--gpu",
        type=parsed_by(gpus.named),
        metavar="NAME",
        help=f"one of {', '.join(gpus.GPUS)} (default: this machine's, or else {gpus.DEFAULT.name})",
    )
    engines.add_choice(parser)
    add_report_flag(parser)
    parser.set_defaults(run=_run, serve_arguments=[])


def _run(arguments: argparse.Namespace) -> int:
    if not arguments.serve_arguments:
        raise ValueError("give a model id or a folder with its config.json, and then the server's flags")
    gpu = arguments.gpu or gpus.on_this_machine()
    with redirect_stdout(sys.stderr):  # the engines log to stdout, which is for the plan
        plan = (_for_sglang if arguments.engine == engines.SGLANG else _for_vllm)(arguments.serve_arguments, gpu)
    write_report(arguments.json, "plan", asdict(plan))
    print(plan.render())
    return 0 if plan.supported else 1


def _for_vllm(words: list[str], gpu: gpus.Gpu | None) -> Plan:
    from fp4_backend.integrations.vllm.tools.planning import stand_ins

    stand_ins.install()
    from fp4_backend.integrations.vllm.tools.planning.compare import make_plan

    return make_plan(words, gpu)


def _for_sglang(words: list[str], gpu: gpus.Gpu | None) -> Plan:
    from fp4_backend.integrations.sglang.planning import make_plan

    gpu = gpu if gpu and gpu.memory else gpus.DEFAULT
    return Plan(**make_plan(words if words[0].startswith("-") else ["--model-path", *words], gpu.name, gpu.memory))
