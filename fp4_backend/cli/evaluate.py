"""`fp4-backend eval`."""

import argparse
import sys
from contextlib import closing
from dataclasses import fields
from functools import partial
from typing import TYPE_CHECKING, Any

from fp4_backend.cli import arguments as kinds
from fp4_backend.evals.gates import GATES, PAGES_READ_GATE, check_applicable, judge, shortfalls
from fp4_backend.evals.settings import CPU_SIZES, GPU_SIZES, TASKS, Settings, Sizes
from fp4_backend.integrations.vllm.tools.peers import LOW_BIT, LOW_BIT_CACHES
from fp4_backend.options import Options, is_stream, user_path

if TYPE_CHECKING:
    from fp4_backend.evals.evaluation import Evaluation, Plan

GATE_FAILED = 3  # 1 is an error, and 2 a malformed argument


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "eval",
        help="measure a model's accuracy with FP4_STREAM, beside 16-bit and FP8 caches",
        description="Runs one engine for each cache, and says which preset to use. Every scored token reads the cache.",
    )
    kinds.add_model_flags(parser)
    parser.add_argument(
        "--tasks", type=str.lower, nargs="+", choices=TASKS, metavar="TASK", help=f"{', '.join(TASKS)} (default: all)"
    )
    parser.add_argument(
        "--gsm8k", metavar="FILE", help="records of a question and an answer (default: the hub's GSM8K)"
    )
    kinds.add_report_flag(parser)
    kinds.add_plot_flag(parser)
    parser.add_argument("--seed", type=kinds.whole, default=0, help="of the look-up's documents (default: %(default)s)")
    parser.add_argument(
        "--no-prefill", action="store_true", help="decode the look-ups' documents too, in place of prefix hits"
    )
    parser.add_argument(
        "--no-look-alikes", action="store_true", help="leave out the look-up's distractors; easier, for small models"
    )
    parser.add_argument("--no-chat-template", action="store_true", help="ask GSM8K as plain text, as of a base model")
    parser.add_argument("--parallel", action="store_true", help="run the engines together, with 4 GiB of cache each")

    rows = parser.add_argument_group(
        "caches to compare (each flag may repeat, and adds a row)",
        "Without --preset, --options, --parallel or a gate, the presets default, accurate and sparse get rows.",
    )
    kinds.add_variant_flags(rows)
    meaning = f"such as FLASHINFER:fp8; or one of {', '.join(LOW_BIT_CACHES)}, or {LOW_BIT} for all that can run"
    rows.add_argument("--peer", action="append", default=[], metavar="BACKEND[:DTYPE]", help=meaning)

    sizes = parser.add_argument_group("sizes (defaults on a GPU / in the CPU mode)")
    for name, kind, meaning in (
        ("samples", kinds.positive, "samples of prose"),
        ("length", kinds.token_count, "tokens in each, and in a reply at most"),
        ("replies", kinds.positive, "replies from the chat log"),
        ("lookup_keys", kinds.positive, "questions about a look-up's document, at most"),
        ("problems", kinds.positive, "GSM8K problems"),
        ("shots", kinds.whole, "worked examples before each: none in a chat, or else"),
        (
            "max_tokens",
            kinds.token_count,
            f"in an answer: {GPU_SIZES.reasoning_tokens} in a chat on a GPU, or else",
        ),
    ):
        defaults = f"{getattr(GPU_SIZES, name)} / {getattr(CPU_SIZES, name)}"
        sizes.add_argument(f"--{name.replace('_', '-')}", type=kind, metavar="N", help=f"{meaning} ({defaults})")
    meaning = "tokens of prose to prefill before each sample, with --samples for each number (none)"
    sizes.add_argument("--contexts", type=kinds.token_count, nargs="+", metavar="N", help=meaning)
    meaning = f"documents of each length ({GPU_SIZES.shortest_documents} of the shortest, and fewer of longer ones / 2)"
    sizes.add_argument("--lookup-samples", type=kinds.positive, metavar="N", help=meaning)
    sizes.add_argument("--max-length", type=kinds.token_count, metavar="N", help="of any context (the model's limit)")
    sizes.add_argument(
        "--lookup-lengths",
        type=kinds.token_count,
        nargs="+",
        metavar="N",
        help="of the look-up's documents (the longest, halved up to three times / 256)",
    )

    limits = parser.add_argument_group(f"gates (exit status {GATE_FAILED} if FP4_STREAM fails one)")
    for flag, gate in GATES.items():
        if gate.is_share:
            limits.add_argument(
                flag, dest=flag, type=kinds.share, metavar="SHARE", help=f"{gate.meaning}, as 2%% or 0.02"
            )
        else:
            limits.add_argument(flag, dest=flag, type=kinds.amount, metavar="X", help=gate.meaning)
    parser.set_defaults(run=_run)


def _run(arguments: argparse.Namespace) -> int:
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    limits = {flag: given[flag] for flag in GATES if flag in given}
    check_applicable(limits, arguments.tasks or TASKS)
    if arguments.gsm8k and "gsm8k" not in (arguments.tasks or TASKS):
        raise ValueError("--gsm8k would go unused; add gsm8k to --tasks")
    if PAGES_READ_GATE in limits and all(Options.parse(row).sparse_share == "off" for row in arguments.variants):
        raise ValueError(f"{PAGES_READ_GATE} has nothing to judge; add --preset sparse")
    for source in arguments.text, arguments.gsm8k:
        files = {f"the input {source!r}": source and user_path(source), "--json": arguments.json}
        kinds.check_distinct(files | {"--plot": arguments.plot})
    from fp4_backend.evals.evaluation import NOT_FINISHED, make_plan

    plan = make_plan(
        Settings(
            model=arguments.model,
            tasks=arguments.tasks,
            text=arguments.text,
            problems_file=arguments.gsm8k,
            sizes={size.name: given[size.name] for size in fields(Sizes) if size.name in given},
            seed=arguments.seed,
            prefill=not arguments.no_prefill,
            variants=arguments.variants,
            # A gate would judge the further rows too, and engines that run together share the GPU's memory.
            compares_presets=not (arguments.variants or limits or arguments.parallel),
            peers=arguments.peer,
            engine_arguments=arguments.engine_args,
            parallel=arguments.parallel,
            look_alikes=not arguments.no_look_alikes,
            chat_template=not arguments.no_chat_template,
        )
    )
    for task, cause in shortfalls(limits, {name: task.size for name, task in plan.tasks.items()}).items():
        print(f"No gate can pass on {task}: {cause}.", file=sys.stderr)
    evaluation = _run_and_report(plan, limits, arguments)
    if failures := [cause for cause in evaluation.unfinished.values() if cause != NOT_FINISHED]:
        raise ValueError(failures[0])
    return 0 if all(verdict.passed for verdict in judge(limits, evaluation)) else GATE_FAILED


def _run_and_report(plan: "Plan", limits: dict[str, float], arguments: argparse.Namespace) -> "Evaluation":
    """Saves after each engine, in case this process is killed, and reports what it has at any other end."""
    from fp4_backend.evals import plot, report

    def save(evaluation: "Evaluation") -> None:
        kinds.write_report(arguments.json, "eval", report.as_data(evaluation, judge(limits, evaluation)))

    evaluation = plan.blank
    try:
        with closing(plan.run()) as stages:
            for evaluation in stages:
                if evaluation.caches and arguments.json and not is_stream(arguments.json):
                    save(evaluation)
    finally:
        if evaluation.caches:  # or an earlier report would give way to an empty one
            save(evaluation)
            if all(task.has_reference for task in evaluation.tasks.values()):
                kinds.write_plot(arguments.plot, partial(plot.draw, evaluation))
            print(report.render(evaluation, judge(limits, evaluation)), flush=True)
    return evaluation
