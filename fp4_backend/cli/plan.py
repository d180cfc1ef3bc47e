"""`fp4-backend plan`."""

import argparse
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

from fp4_backend.cli.arguments import add_report_flag, parsed_by, write_report
from fp4_backend.integrations.vllm.tools.planning import gpus


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "plan",
        help="say whether a launch command will work and what fits, with no weights and no GPU",
        usage="%(prog)s MODEL [vllm serve's flags] [--gpu NAME] [--json PATH]",
        allow_abbrev=False,  # all other flags are vLLM's
    )
    parser.add_argument(
        "--gpu",
        type=parsed_by(gpus.named),
        metavar="NAME",
        help=f"one of {', '.join(gpus.GPUS)} (default: this machine's, or else {gpus.DEFAULT.name})",
    )
    add_report_flag(parser)
    parser.set_defaults(run=_run, serve_arguments=[])


def _run(arguments: argparse.Namespace) -> int:
    if not arguments.serve_arguments:
        raise ValueError("give a model id or a folder with its config.json, and then vllm serve's flags")
    from fp4_backend.integrations.vllm.tools.planning import stand_ins

    gpu = arguments.gpu or gpus.on_this_machine()
    with redirect_stdout(sys.stderr):  # vLLM logs to stdout, which is for the plan
        stand_ins.install()
        from fp4_backend.integrations.vllm.tools.planning.compare import make_plan

        plan = make_plan(arguments.serve_arguments, gpu)
    write_report(arguments.json, "plan", asdict(plan))
    print(plan.render())
    return 0 if plan.supported else 1
